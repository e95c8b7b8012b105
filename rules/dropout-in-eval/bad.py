import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(20, 64), nn.Linear(64, 3)

    def forward(self, x):
        return self.out(F.dropout(self.hidden(x).relu(), 0.3))  # flagged
