from torch import nn


def make_mlp():
    return nn.Sequential(
        nn.Linear(20, 64),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.BatchNorm1d(64),  # flagged
        nn.Linear(64, 3),
    )
