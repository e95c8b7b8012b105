import torch
import torch.nn.functional as F
from torch import nn


class Projection(nn.Module):
    def __init__(self, inputs=20, outputs=8):
        super().__init__()
        self.weight = nn.Parameter(torch.Tensor(outputs, inputs))  # flagged

    def forward(self, x):
        return F.linear(x, self.weight)
