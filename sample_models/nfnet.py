"""A network in the style of NFNet-F0 (Brock et al., arXiv 2102.06171), at a quarter of the width."""

import torch
import torch.nn.functional as F
from torch import nn

from normaudit.nn import AdaptiveGradientClipping, SkipInit, WSConv2d, activation_gain

BATCH_SIZE = 4
ALPHA = 0.2
GAMMA = activation_gain(F.gelu)


def conv(inputs, outputs, size=1, stride=1, groups=1, gamma=GAMMA):
    return WSConv2d(inputs, outputs, size, stride, size // 2, groups=groups, gamma=gamma)


class Block(nn.Module):
    """h + alpha * f(h / beta), where beta is the predicted standard deviation of h."""

    def __init__(self, inputs, outputs, stride, beta):
        super().__init__()
        width = outputs // 2
        self.beta = beta
        self.branch = nn.Sequential(
            *(conv(inputs, width), nn.GELU()),
            *(conv(width, width, 3, stride, width // 32), nn.GELU()),
            *(conv(width, width, 3, 1, width // 32), nn.GELU()),
            conv(width, outputs),
        )
        self.excite = nn.Sequential(nn.Conv2d(outputs, width, 1), nn.ReLU(), nn.Conv2d(width, outputs, 1), nn.Sigmoid())
        self.skip = SkipInit(ALPHA)
        is_transition = stride > 1 or inputs != outputs
        self.transition = (
            nn.Sequential(nn.AvgPool2d(stride, ceil_mode=True), conv(inputs, outputs)) if is_transition else None
        )

    def forward(self, x):
        activated = F.gelu(x / self.beta)
        branch = self.branch(activated)
        branch = 2 * self.excite(branch.mean((2, 3), keepdim=True)) * branch
        return (self.transition(activated) if self.transition else x) + self.skip(branch)


class NFNet(nn.Module):
    def __init__(self, widths=(64, 128, 384, 384), depths=(1, 2, 6, 3), classes=100):
        super().__init__()
        self.stem = nn.Sequential(
            *(conv(3, 8, 3, 2, gamma=1), nn.GELU(), conv(8, 16, 3), nn.GELU()),
            *(conv(16, 16, 3), nn.GELU(), conv(16, 32, 3, 2)),
        )
        self.blocks = nn.Sequential()
        inputs, variance = 32, 1.0
        for stage, (width, depth) in enumerate(zip(widths, depths)):
            for position in range(depth):
                self.blocks.append(Block(inputs, width, 2 if stage and not position else 1, variance**0.5))
                inputs, variance = width, (variance if position else 1.0) + ALPHA**2
        self.expand = conv(inputs, 2 * inputs, gamma=variance**-0.5)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * inputs, classes))

    def forward(self, images):
        return self.head(F.gelu(self.expand(self.blocks(self.stem(images)))).mean((2, 3)))


if __name__ == "__main__":
    model = NFNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, nesterov=True)
    AdaptiveGradientClipping(optimizer, model, exclude=[model.head])
    for _ in range(3):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(torch.randn(BATCH_SIZE, 3, 96, 96)), torch.randint(100, (BATCH_SIZE,)))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.3f}")
