import torch
import torch.nn.functional as F
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(64, 32)
        self.out = nn.Linear(32, 10)

    def forward(self, pixels):
        return self.out(F.relu(self.hidden(pixels / 255)))


def batches():
    """Scan with --data file.py:batches."""
    yield torch.rand(64, 64) * 255, torch.randint(10, (64,))
