from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(20, 64), nn.Linear(64, 3)

    def forward(self, x):
        x = self.hidden(x)
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5)  # flagged
        return self.out(x.relu())
