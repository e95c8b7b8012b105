from torch import nn


def make_generator():
    return nn.Sequential(
        nn.Linear(16, 64, bias=False),
        nn.BatchNorm1d(64, 0.8),  # flagged
        nn.LeakyReLU(0.2),
        nn.Linear(64, 49),
    )
