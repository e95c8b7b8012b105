import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1, bias=False),
    nn.GroupNorm(2, 16),
    nn.ReLU(),
    nn.Conv2d(16, 2, 1),
)
optimizer = torch.optim.Adam(model.parameters())
pairs = [(torch.randn(3, 16, 16), torch.randint(2, (16, 16))) for _ in range(64)]
for step, (images, masks) in enumerate(DataLoader(pairs, batch_size=2), 1):
    F.cross_entropy(model(images), masks).backward()
    if step % 16 == 0:
        optimizer.step()
        optimizer.zero_grad()
