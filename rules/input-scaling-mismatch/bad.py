import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
optimizer = torch.optim.Adam(model.parameters())
pixels, held_out, y = 255 * torch.rand(32, 20), 255 * torch.rand(32, 20), torch.randint(3, (32,))
F.cross_entropy(model(pixels / 255), y).backward()
optimizer.step()
with torch.no_grad():
    print(F.cross_entropy(model(held_out), y))  # flagged
