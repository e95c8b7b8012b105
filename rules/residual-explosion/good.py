import torch.nn.functional as F
from torch import nn


class Stream(nn.Module):
    def __init__(self, width=64, depth=12):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        for branch in self.branches:
            nn.init.kaiming_normal_(branch.weight)

    def forward(self, x):
        for branch in self.branches:
            x = x + branch(F.relu(x)) / len(self.branches) ** 0.5
        return x
