"""Trains small configurations on Fashion-MNIST, and compares what a scan flags with what trains badly.

A configuration is harmed if its mean accuracy is 5 points or more below that of its best sibling: the same
architecture, depth, activation, optimizer and batch size, with another init or norm. Families alternate between the
half that thresholds were set on and the half that is held back.

python benchmarks/calibrate.py [--data FOLDER] [--results FILE]
"""

import argparse
import itertools
import json
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from common import DEBIAN_FASHION_MNIST, accuracy_after, fashion_mnist, in_parallel, machine, table
from torch import nn

from normaudit.findings import Fact, Setup
from normaudit.options import Options
from normaudit.probe.subject import Subject
from normaudit.rewrite.planner import Request
from normaudit.rules.engine import audit
from normaudit.trace.example import Example
from normaudit.verify.fixer import Measures, fix_live

SEEDS = (0, 1, 2)
HARM = 0.05
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "sigmoid": nn.Sigmoid, "elu": nn.ELU}
INITS = {
    "default": None,
    "he": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_uniform_,
    "std 0.01": partial(nn.init.normal_, std=0.01),
    "std 1": partial(nn.init.normal_, std=1.0),
    "constant": partial(nn.init.constant_, val=0.02),
    "bias -3": nn.init.kaiming_normal_,
}


class Config(NamedTuple):
    kind: str
    depth: int
    activation: str
    optimizer: str
    batch: int
    init: str
    norm: str = "none"

    @property
    def family(self):
        return self[:5]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class RowReader(nn.Module):
    def __init__(self, norm, activation, width=64):
        super().__init__()
        self.step, self.norm, self.activation = nn.Linear(56 + width, width), norm(width), activation()
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        state = images.new_zeros(len(images), self.head.in_features)
        for rows in images.reshape(len(images), 14, 56).unbind(1):
            state = self.activation(self.norm(self.step(torch.cat([rows, state], 1))))
        return self.head(state)


def build(config):
    act = ACTIVATIONS[config.activation]
    flat = {"none": nn.Identity, "bn": nn.BatchNorm1d, "gn": nn.LayerNorm}[config.norm]
    spatial = {"none": nn.Identity, "bn": nn.BatchNorm2d, "gn": partial(nn.GroupNorm, 2)}[config.norm]
    if config.kind == "recurrent":
        model = RowReader(flat, act)
    elif config.kind == "mlp":
        widths = [784, *[96] * config.depth]
        hidden = (layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), flat(b), act()))
        model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(96, 10))
    elif config.kind == "residual":
        blocks = (Residual(flat(64), nn.Linear(64, 64), act(), nn.Linear(64, 64)) for _ in range(config.depth))
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), *blocks, nn.Linear(64, 10))
    else:
        convs = (nn.Conv2d(16 if n else 1, 16, 3, 1 + (n < 2), 1) for n in range(config.depth))
        body = [layer for conv in convs for layer in (conv, spatial(16), act())]
        head = [nn.Linear(784, 64), flat(64), act()] if config.kind == "cnn+head" else []
        model = nn.Sequential(*body, nn.Flatten(), *head, nn.Linear(64 if head else 784, 10))
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    for layer in layers if INITS[config.init] else ():
        INITS[config.init](layer.weight)
        nn.init.constant_(layer.bias, -3.0 if config.init == "bias -3" and layer is not layers[-1] else 0.0)
    return model


def configurations():
    shapes = [
        *(("mlp", depth, name) for depth in (3, 6, 10, 20) for name in ("relu", "tanh")),
        *(("mlp", depth, name) for depth in (4, 12) for name in ("gelu", "elu", "sigmoid")),
        *(("cnn", depth, name) for depth, name in ((3, "relu"), (8, "relu"), (14, "relu"), (6, "tanh"))),
        *(("residual", depth, "relu") for depth in (3, 8, 16)),
        *(("recurrent", 1, name) for name in ("tanh", "relu")),
    ]
    signal = [
        Config(*shape, optimizer, 64, init)
        for shape, optimizer, init in itertools.product(shapes, ("SGD", "Adam"), INITS)
        if init != "bias -3" or shape[2] == "relu"
    ]
    normalized = [
        ("mlp", 3, "relu"),
        ("cnn", 3, "relu"),
        ("cnn+head", 2, "relu"),
        ("residual", 3, "relu"),
        ("recurrent", 1, "tanh"),
    ]
    batch = [
        Config(*shape, "Adam", size, "default", norm)
        for shape in normalized
        for size in (2, 4, 8, 32)
        for norm in ("bn", "gn")
    ]
    return signal + batch


def train(model, config, data, seed):
    parameters = model.parameters()
    optimizer = (
        torch.optim.SGD(parameters, 0.01, 0.9) if config.optimizer == "SGD" else torch.optim.Adam(parameters, 1e-3)
    )
    return accuracy_after(
        model, optimizer, data, config.batch, 400 if config.norm == "none" else min(9600 // config.batch, 800), seed
    )


def subject_for(config, seed):
    """With the optimizer known, as it is when a training script is scanned."""
    torch.manual_seed(seed)
    setup = Setup(batch_size=Fact(config.batch), optimizer=Fact(config.optimizer))
    return Subject(
        build(config), config.kind, None, Example.of(torch.randn(8, 1, 28, 28)), setup, options=Options(device="cpu")
    )


def measure(known, config):
    """Scanning is quick, so it is always done again. Training is kept from an earlier run."""
    rules = sorted({f.rule for f in audit(subject_for(config, 0)).findings if f.reaches("warning")})
    earlier = known.get(repr(config), {})
    result = {
        "rules": rules,
        "accuracy": earlier.get("accuracy")
        or statistics.mean(train(subject_for(config, s).model, config, DATA, s) for s in SEEDS),
    }
    if rules and earlier.get("rules") == rules and not ARGS.refix:
        return earlier
    if rules:
        first = fix_live(subject_for(config, 0), Request(), Measures(timing=False))
        result["changes"] = list(first.changes)
        if first.changes:
            fixed = (
                fix_live(subject_for(config, s), Request(), Measures(timing=False)).model if s else first.model
                for s in SEEDS
            )
            same = earlier.get("changes") == result["changes"]
            result["fixed"] = (
                earlier["fixed"]
                if same
                else statistics.mean(train(model, config, DATA, s) for s, model in zip(SEEDS, fixed))
            )
    return result


def report(results):
    best = defaultdict(float)
    for config, result in results.items():
        best[config.family] = max(best[config.family], result["accuracy"])
    held_back = {family for number, family in enumerate(best) if (number + number // 2) % 2}
    rows = []
    for title, about_norms in (("init and activation", False), ("BatchNorm", True)):
        for half in ("tuning", "held back"):
            chosen = [
                c
                for c in results
                if (c.norm != "none") == about_norms and (c.family in held_back) == (half == "held back")
            ]
            harmed = {
                c for c in chosen if best[c.family] - results[c]["accuracy"] >= HARM or results[c]["accuracy"] < 0.15
            }
            flagged = {c for c in chosen if results[c]["rules"]}
            right = len(harmed & flagged)
            rows.append(
                [
                    title,
                    half,
                    len(chosen),
                    f"{right / len(flagged):.0%} ({right}/{len(flagged)})",
                    f"{right / len(harmed):.0%} ({right}/{len(harmed)})",
                ]
            )
            for config in sorted(harmed ^ flagged) if half == "tuning" else ():
                print(
                    "missed " if config in harmed else "needless",
                    *config,
                    f"{results[config]['accuracy']:.3f} of {best[config.family]:.3f}",
                    *results[config]["rules"],
                )
    table(["Rules", "Half", "Configurations", "Precision", "Recall"], rows)

    fixed = {config: result for config, result in results.items() if "fixed" in result}
    gaps = {
        c: (r["fixed"] - r["accuracy"]) / (best[c.family] - r["accuracy"])
        for c, r in fixed.items()
        if best[c.family] - r["accuracy"] >= HARM
    }
    worse = [c for c, r in fixed.items() if r["fixed"] < r["accuracy"] - 0.02]
    declined = [c for c, r in results.items() if r["rules"] and c not in fixed]
    print(
        f"fixed {len(fixed)}, declined {len(declined)}; median share of the gap "
        f"recovered {statistics.median(gaps.values()):.0%}"
    )
    print(f"more than 2 points worse after the fix: {len(worse)}")
    for config in worse:
        print("  ", *config, f"{fixed[config]['accuracy']:.3f} to {fixed[config]['fixed']:.3f}")
    print(machine())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FASHION_MNIST)
    parser.add_argument("--results", type=Path, help="a file that keeps training results between runs")
    parser.add_argument("--refix", action="store_true", help="plan the stored fixes again")
    ARGS = args = parser.parse_args()
    DATA = fashion_mnist(args.data)
    stored = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    configs, measured = configurations(), {}
    for one, outcome in zip(configs, in_parallel(partial(measure, stored), configs)):
        measured[one] = stored[repr(one)] = outcome
        if args.results:
            args.results.write_text(json.dumps(stored))
    report(measured)
