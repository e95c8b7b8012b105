"""An LSTM with BatchNorm on its hidden term. One set of running statistics serves every step."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH_SIZE = 64


class BNLSTMCell(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_input = nn.Linear(inputs, 4 * hidden)
        self.from_state = nn.Linear(hidden, 4 * hidden, bias=False)
        self.norm = nn.BatchNorm1d(4 * hidden)

    def forward(self, x, h, c):
        enter, keep, candidate, emit = (self.from_input(x) + self.norm(self.from_state(h))).chunk(4, 1)
        c = keep.sigmoid() * c + enter.sigmoid() * candidate.tanh()
        return emit.sigmoid() * c.tanh(), c


class SequenceClassifier(nn.Module):
    def __init__(self, inputs=28, hidden=64, classes=10):
        super().__init__()
        self.cell = BNLSTMCell(inputs, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, sequence):
        h = c = sequence.new_zeros(len(sequence), self.head.in_features)
        for step in sequence.unbind(1):
            h, c = self.cell(step, h, c)
        return self.head(h)


if __name__ == "__main__":
    model = SequenceClassifier()
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.randn(BATCH_SIZE, 28, 28)), torch.randint(10, (BATCH_SIZE,)))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
