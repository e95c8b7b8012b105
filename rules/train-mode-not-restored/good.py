import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 3))
optimizer = torch.optim.Adam(model.parameters())
x, y = torch.randn(32, 20), torch.randint(3, (32,))
for _ in range(3):
    model.train()
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        print(F.cross_entropy(model(x), y))
