import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(20, 64, bias=False), nn.Linear(64, 3)

    def forward(self, x):
        x = self.hidden(x)
        return self.out(F.normalize(x.float(), dim=1).to(x.dtype).relu())


model = Net().half().eval()
rows = F.pad(torch.randn(30, 20), (0, 0, 0, 2))
print(model(rows.half()))
