from torch import nn


def make_head():
    return nn.Sequential(
        nn.Linear(20, 32),
        nn.GroupNorm(32, 32),  # flagged
        nn.ReLU(),
        nn.Linear(32, 3),
    )
