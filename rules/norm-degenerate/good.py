from torch import nn


def make_head():
    return nn.Sequential(
        nn.Linear(20, 32),
        nn.GroupNorm(4, 32),
        nn.ReLU(),
        nn.Linear(32, 3),
    )
