import torch
import torch.nn.functional as F
from torch import nn

model = nn.Sequential(
    nn.Linear(20, 64),
    nn.ReLU(),
    nn.Linear(64, 10),
)
optimizer = torch.optim.Adam(model.parameters())
F.cross_entropy(model(torch.randn(32, 20)), torch.randint(10, (32,))).backward()
optimizer.step()
