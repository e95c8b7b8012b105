import copy

import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(20, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))
average = copy.deepcopy(model).eval()
optimizer = torch.optim.Adam(model.parameters())
x, y = torch.randn(32, 20), torch.randint(3, (32,))
optimizer.zero_grad()
F.cross_entropy(model(x), y).backward()
optimizer.step()
with torch.no_grad():
    for own, new in zip(average.parameters(), model.parameters()):
        own.lerp_(new, 0.01)  # flagged
    print(average(x).argmax(1))
