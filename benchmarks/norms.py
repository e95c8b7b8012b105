"""Trains BatchNorm, GroupNorm, LayerNorm, InstanceNorm and Normalizer-Free versions of one ResNet, made by `fix`.

python benchmarks/norms.py [--data FOLDER] [--samples N]
"""

import argparse
import itertools
import statistics
from pathlib import Path

import torch
from common import DEBIAN_FASHION_MNIST, accuracy_after, fashion_mnist, in_parallel, machine, table
from torch import nn

import normaudit
from normaudit.nn import AdaptiveGradientClipping

VERSIONS = ("bn", "gn", "ln", "in", "nf")
BATCHES = (2, 8, 32)
SEEDS = (0, 1, 2)
HIGH_RATES = (0.2, 0.8)


def unit(inputs, outputs, size=3, stride=1):
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(*unit(inputs, outputs, stride=stride), nn.ReLU(), *unit(outputs, outputs))
        self.shortcut = nn.Sequential(*unit(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.shortcut(x) + self.branch(x)).relu()


def resnet():
    blocks = Block(16, 16), Block(16, 32), Block(32, 64)
    return nn.Sequential(
        *unit(1, 16, stride=2), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


def run(job):
    version, batch, seed, rate, clip = job
    torch.manual_seed(seed)
    model = resnet()
    if version != "bn":
        result = normaudit.fix(model, torch.randn(8, 1, 28, 28), to=version, device="cpu", timing=False)
        assert result.verified and not result.declined, result.declined
        model = result.model
    optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=1e-4)
    if clip:
        AdaptiveGradientClipping(optimizer, model, clipping=0.04)
    steps = ARGS.samples // batch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps, pct_start=0.1, cycle_momentum=False)
    return accuracy_after(model, optimizer, DATA, batch, steps, seed, schedule)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FASHION_MNIST)
    parser.add_argument("--samples", type=int, default=6000)
    ARGS = parser.parse_args()
    DATA = fashion_mnist(ARGS.data, train=30_000, test=5_000)
    usual = [
        (version, batch, seed, 0.05 * batch / 32, False)
        for batch, version, seed in itertools.product(BATCHES, VERSIONS, SEEDS)
    ]
    high = [("nf", 32, seed, rate, clip) for rate, clip, seed in itertools.product(HIGH_RATES, (False, True), SEEDS)]
    scores = dict(zip(usual + high, in_parallel(run, usual + high)))

    def cell(version, batch, rate, clip=False):
        runs = [100 * scores[version, batch, seed, rate, clip] for seed in SEEDS]
        return f"{statistics.mean(runs):.1f} ± {statistics.stdev(runs):.1f}"

    table(
        ["Version", *(f"Batch {b}" for b in BATCHES)],
        [[v.upper(), *(cell(v, b, 0.05 * b / 32) for b in BATCHES)] for v in VERSIONS],
    )
    table(
        ["NF at batch 32", "Without AGC", "With AGC"],
        [[f"Learning rate {r}", cell("nf", 32, r), cell("nf", 32, r, True)] for r in HIGH_RATES],
    )
    print(machine())
