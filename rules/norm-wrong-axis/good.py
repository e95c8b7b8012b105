import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.rnn = nn.GRU(8, width, batch_first=True, bidirectional=True)
        self.mix = nn.Linear(2 * width, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 5)

    def forward(self, sequence):
        x = self.mix(self.rnn(sequence)[0])
        return self.head(self.norm(x.mT).mT.relu())


if __name__ == "__main__":
    Tagger()(torch.randn(4, 32, 8))
