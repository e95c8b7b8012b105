"""MoCo on one device, with no shuffling of the keys. Batch statistics give the positives away."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

BATCH_SIZE = 64


def encoder(dim):
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, dim))


class MoCo(nn.Module):
    def __init__(self, dim=32, queue_size=1024, momentum=0.99, temperature=0.2):
        super().__init__()
        self.momentum, self.temperature = momentum, temperature
        self.query_encoder = encoder(dim)
        self.key_encoder = copy.deepcopy(self.query_encoder).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, dim), dim=1))

    def forward(self, query_images, key_images):
        queries = F.normalize(self.query_encoder(query_images), dim=1)
        with torch.no_grad():
            for slow, fast in zip(self.key_encoder.parameters(), self.query_encoder.parameters()):
                slow.lerp_(fast, 1 - self.momentum)
            keys = F.normalize(self.key_encoder(key_images), dim=1)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T], 1)
        self.queue = torch.cat([keys, self.queue[: -len(keys)]])
        return logits / self.temperature


if __name__ == "__main__":
    model = MoCo()
    optimizer = torch.optim.SGD(model.query_encoder.parameters(), 0.03, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(*torch.randn(2, BATCH_SIZE, 3, 32, 32)), torch.zeros(BATCH_SIZE, dtype=torch.long))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
