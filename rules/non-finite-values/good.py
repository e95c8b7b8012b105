import torch
from torch import nn

model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
state = model.state_dict() | {"2.bias": torch.tensor([0.1, 0.2, 0.3])}
model.load_state_dict(state)
