"""A deep ReLU network with Xavier init, which was derived for tanh. The signal halves at each layer."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH_SIZE = 128


class DeepMLP(nn.Module):
    def __init__(self, inputs=784, width=256, depth=20, classes=10):
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width if n else inputs, width) for n in range(depth))
        self.head = nn.Linear(width, classes)
        for layer in (*self.hidden, self.head):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, images):
        x = images.flatten(1)
        for layer in self.hidden:
            x = F.relu(layer(x))
        return self.head(x)


if __name__ == "__main__":
    model = DeepMLP()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.randn(BATCH_SIZE, 1, 28, 28)), torch.randint(10, (BATCH_SIZE,)))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
