from torch import nn


def make_stem():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.InstanceNorm2d(16),
        nn.ReLU(),
    )
