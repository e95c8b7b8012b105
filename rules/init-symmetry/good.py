import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(20, 32)
        self.out = nn.Linear(32, 4)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.hidden.bias)

    def forward(self, x):
        return self.out(torch.relu(self.hidden(x)))
