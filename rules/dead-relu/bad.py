import torch.nn.functional as F
from torch import nn


class Price(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(12, 64)
        self.out = nn.Linear(64, 1, bias=False)  # flagged
        nn.init.constant_(self.hidden.bias, 1.0)

    def forward(self, features):
        return F.relu(self.out(F.relu(self.hidden(features))))
