from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.out = nn.Linear(20, 64), nn.LayerNorm(64), nn.Linear(64, 3)

    def forward(self, x):
        x = self.hidden(x)
        self.norm(x)  # flagged
        return self.out(x.relu())
