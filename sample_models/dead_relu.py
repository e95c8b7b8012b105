"""A detector head whose low prior, meant for its last layer, is given to every layer. Its ReLUs start dead."""

import math

import torch
import torch.nn.functional as F
from torch import nn

BATCH_SIZE = 16


class ObjectnessHead(nn.Module):
    def __init__(self, width=32, prior=0.01):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(3, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU())
        self.score = nn.Conv2d(width, 1, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.constant_(module.bias, -math.log((1 - prior) / prior))

    def forward(self, images):
        return self.score(self.tower(images)).amax((1, 2, 3))


if __name__ == "__main__":
    model = ObjectnessHead()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(torch.randn(BATCH_SIZE, 3, 32, 32)), torch.ones(BATCH_SIZE))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
