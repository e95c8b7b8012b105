import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(
    nn.Linear(20, 32, bias=False),
    nn.BatchNorm1d(32),
    nn.ReLU(),
    nn.Linear(32, 1),
)
optimizer = torch.optim.Adam(model.parameters())
rows = TensorDataset(torch.randn(321, 20), torch.randn(321, 1))
for features, targets in DataLoader(rows, batch_size=32, drop_last=True):
    optimizer.zero_grad()
    F.mse_loss(model(features), targets).backward()
    optimizer.step()
