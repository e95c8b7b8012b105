from torch import nn


def make_mlp():
    return nn.Sequential(
        nn.Linear(20, 64),
        nn.ReLU(),
        nn.BatchNorm1d(64),
        nn.Dropout(0.5),
        nn.Linear(64, 3),
    )
