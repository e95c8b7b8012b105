import torch
import torch.nn.functional as F
from torch import nn

encoder = nn.Sequential(
    nn.Conv2d(3, 16, 3, 2, bias=False),
    nn.GroupNorm(2, 16),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, 8),
)
if torch.cuda.device_count() > 1:
    encoder = nn.DataParallel(encoder).cuda()
optimizer = torch.optim.Adam(encoder.parameters())
first, second = (F.normalize(encoder(view), dim=1) for view in torch.randn(2, 64, 3, 16, 16))
similarity = torch.einsum("nd,md->nm", first, second) / 0.1
F.cross_entropy(similarity, torch.arange(64, device=similarity.device)).backward()
optimizer.step()
