"""Source text and models that several test files use."""

import runpy

from conftest import ROOT
from torch import nn

NET = """
class Net(nn.Module):
    def __init__(self, width=16, classes=4):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(F.relu(self.norm(self.conv(x))).mean((2, 3)))
"""
FIT = """
def fit(model, batch_size, **loader):
    data = torch.utils.data.TensorDataset(torch.randn(256, 3, 8, 8), torch.randint(4, (256,)))
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in torch.utils.data.DataLoader(data, batch_size, shuffle=True, **loader):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""
SMALL_BATCH = NET + FIT + "\nif __name__ == '__main__':\n    fit(Net(), 2)\n"


def convnet(width=16, norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, bias=False), norm(width), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, bias=False), norm(width), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4)),
    )


def mlp(depth, activation, init, width=500):
    layers = [nn.Linear(width, width, bias=False) for _ in range(depth)]
    for layer in layers:
        init(layer.weight)
    return nn.Sequential(*(part for layer in layers for part in (layer, activation())))


def alarms(report):
    return {finding.rule for finding in report.findings if finding.severity != "note"}


def state_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}, [m.training for m in model.modules()]


def same_state(model, state):
    now, modes = state_of(model)
    return (
        modes == state[1]
        and now.keys() == state[0].keys()
        and all(now[name].equal(value) for name, value in state[0].items())
    )


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def preactivation_resnet():
    return runpy.run_path(str(ROOT / "sample_models/resnet.py"))["ResNet"](depth=5)
