"""A healthy pre-activation ResNet."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH_SIZE = 128


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm2, self.conv2 = nn.BatchNorm2d(outputs), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x):
        activated = F.relu(self.norm1(x))
        shortcut = self.project(activated) if self.project else x
        return shortcut + self.conv2(F.relu(self.norm2(self.conv1(activated))))


class ResNet(nn.Module):
    def __init__(self, widths=(32, 64, 128), depth=3, classes=10):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.blocks = nn.Sequential()
        for stage, (inputs, width) in enumerate(zip((16, *widths), widths)):
            self.blocks.append(Block(inputs, width, 2 if stage else 1))
            self.blocks.extend(Block(width, width, 1) for _ in range(depth - 1))
        self.norm = nn.BatchNorm2d(widths[-1])
        self.head = nn.Linear(widths[-1], classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    def forward(self, images):
        return self.head(F.relu(self.norm(self.blocks(self.stem(images)))).mean((2, 3)))


if __name__ == "__main__":
    model = ResNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.randn(BATCH_SIZE, 3, 32, 32)), torch.randint(10, (BATCH_SIZE,)))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
