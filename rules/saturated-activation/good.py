from torch import nn


def make_net(width=500, depth=10):
    layers = []
    for _ in range(depth):
        linear = nn.Linear(width, width, bias=False)
        nn.init.xavier_uniform_(linear.weight)
        layers += [linear, nn.Tanh()]
    return nn.Sequential(*layers)
