"""Seeded training scripts, each with one known fault, and edits that must or must not change a scan of them."""

import ast
import builtins
import random
import re
import textwrap

HEAD = """import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
"""
MODEL = """
BATCH = {batch}
DEPTH = {depth}
MOMENTUM = {momentum}

class Tagger(nn.Module):
    def __init__(self, depth, width=24):
        super().__init__()
        layers = [nn.Linear(12, width, bias=False), nn.BatchNorm1d(width, momentum=MOMENTUM), nn.ReLU()]
        for _ in range(depth):
            layers += [nn.Linear(width, width), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(width, 5)

    def forward(self, rows):
        return {output}

def prepare(part):
    if isinstance(part, nn.Linear):
        nn.init.constant_(part.weight, 0.02)  # fault

samples = torch.randn(256, 12)
labels = torch.randint(5, (256,))
"""
SOURCES = {
    "loader": "for inputs, targets in DataLoader(TensorDataset(samples, labels), size, shuffle=True, drop_last=True):",
    "split": "for inputs, targets in zip(samples.split(size), labels.split(size)):",
    "slices": "for start in range(0, 256, size):\n"
    "    inputs, targets = samples[start:start + size], labels[start:start + size]",
}
STEPS = {
    "plain": "solver.zero_grad()\nscores = network(inputs)\ncost = F.cross_entropy(scores, targets)\n"
    "cost.backward()\nsolver.step()",
    "one line": "solver.zero_grad()\nF.cross_entropy(network(inputs), targets).backward()\nsolver.step()",
    "summed": "cost = network.head.weight.square().sum()\ncost += nn.CrossEntropyLoss()(network(inputs), targets)\n"
    "cost.backward()\nsolver.step()\nsolver.zero_grad()",
}
FAULTS = {
    "bn-small-batch": {"batch": "2"},
    "double-squash": {"output": "self.head(self.body(rows)).softmax(1)"},
    "init-mismatch": {"depth": "20"},
    "norm-train-eval-gap": {"momentum": "0.99"},
    "init-symmetry": {"before": "network.apply(prepare)  # fault"},
    "bn-small-batch later": {"after": "teach(network, 2)  # fault"},
}


def indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)


def faulty_script(seed):
    """Its text, with the places for extra lines marked, and the rule that it breaks."""
    choose = random.Random(seed).choice
    fault = list(FAULTS)[seed % len(FAULTS)]
    parts = {
        "batch": "32",
        "depth": "1",
        "momentum": "0.1",
        "output": "self.head(self.body(rows))",
        "before": "",
        "after": "",
    }
    parts |= FAULTS[fault]
    loop = f"{choose(list(SOURCES.values()))}\n{indented(choose(list(STEPS.values())))}"
    teach = (
        "def teach(network, size):\n    solver = torch.optim.Adam(network.parameters())\n"
        f"    for epoch in range(5):\n        network.train()\n{indented(loop, 2)}\n        # each epoch\n"
    )
    main = f"network = Tagger(DEPTH)\n{parts['before']}\n# before training\n"
    main += f"teach(network, BATCH)\n{parts['after']}\n# after training\n"
    main = choose([main, f"def launch():\n{indented(main)}\nif __name__ == '__main__':\n    launch()\n"])
    return HEAD + MODEL.format(**parts) + teach + main, fault.split()[0]


EXTRAS = {
    "# before training": [
        "print(network(torch.randn(2, 12)).shape)",
        "print(network(torch.randn(64, 12)).shape)",
        "network(torch.randn(48, 12)).sum().backward(); network.zero_grad()",
    ],
    "# each epoch": [
        "network.eval(); print(torch.no_grad()(network)(samples[:3]).argmax(1))",
        "network.eval(); print([F.cross_entropy(network(part), labels[:4]).item() for part in samples[:8].split(4)])",
    ],
    "# after training": [
        "network.eval(); print(network(samples[:1]).softmax(1))",
        "absent_logger.log(network.head.weight.norm())",
    ],
}
# Words that a rule on names would trip over, and some that mean nothing.
NAMES = (
    "evaluate validate test_step train learn update fit demo sample loop keep batch_size val_size "
    "model net opt loss x y z aa bb cc dd ee ff gg hh ii jj kk"
).split()


def with_extras(text, seed):
    choose = random.Random(seed).choice
    for marker, lines in EXTRAS.items():
        text = text.replace(marker, choose(lines))
    return text


def renamed(text, seed):
    nodes = list(ast.walk(ast.parse(text)))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own = sorted(own - {"self", "forward", "__init__", "_", *vars(builtins)})
    names = dict(zip(own, random.Random(seed).sample(NAMES, len(own))))
    return re.sub(r"(?<![\w.])\w+", lambda word: names.get(word[0], word[0]), text)


def broken_versions(text):
    """The script with each line failing in turn: by an error before its own work, and by being replaced with one."""
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.stmt) or isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        line, row = lines[node.lineno - 1], node.lineno - 1
        part = next((getattr(node, name) for name in ("value", "iter", "test") if hasattr(node, name)), None)
        versions = []
        if part:
            source = line[part.col_offset : part.end_col_offset]
            versions.append(f"{line[: part.col_offset]}({{}}['absent'], ({source}))[1]{line[part.end_col_offset :]}")
        if not hasattr(node, "body") and "# fault" not in line:
            versions.append(" " * node.col_offset + "raise RuntimeError('broken')")
        yield from ("\n".join([*lines[:row], version, *lines[row + 1 :]]) for version in versions)
