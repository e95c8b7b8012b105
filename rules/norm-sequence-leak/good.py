import torch.nn.functional as F
from torch import nn


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 16, 3)
        self.out = nn.Conv1d(16, 8, 1)

    def forward(self, signal):
        x = self.conv(F.pad(signal, (2, 0)))
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / (x.std(1, keepdim=True) + 1e-5)
        return self.out(x.relu())
