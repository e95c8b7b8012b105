"""Times whole commands against a floor: a process that only imports and constructs the same model.

python benchmarks/speed.py
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
from common import machine, median_seconds, table
from torch import nn

import normaudit
from normaudit.run.targets import find_targets

SMALL = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, {0}, 3, 2), nn.BatchNorm2d({0}), nn.ReLU())
        self.body.extend([nn.Conv2d({0}, 32, 3, 2), nn.ReLU()])
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))
"""
FILES = {
    "small": SMALL.format(16),
    "resnet": "import torchvision\n\ndef Net():\n    model = torchvision.models.resnet50()\n    return model\n",
    "vit": "import torchvision\n\ndef Net():\n    return torchvision.models.vit_l_16()\n",
    "llama": (
        "from transformers import LlamaConfig, LlamaForCausalLM\n\ndef Net():\n"
        "    return LlamaForCausalLM(LlamaConfig())\n"
    ),
}
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def process(folder, *arguments):
    def run():
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def command(folder, *arguments):
    return process(folder, "-m", "normaudit", *arguments)


def whole_processes(root):
    for name, text in FILES.items():
        (root / name).mkdir()
        (root / name / "model.py").write_text(text)
    (root / "many").mkdir()
    for number in range(100):
        (root / "many" / f"model_{number}.py").write_text(SMALL.format(8 + number))
    time.sleep(0.1)

    def floor(name, meta=False):
        return process(
            root / name,
            "-c",
            "import model, torch\nwith torch.device('meta'): model.Net()" if meta else "import model; model.Net()",
        )

    def scan(name, *more):
        return command(root / name, "scan", "." if name == "many" else "model.py", *more)

    cases = [
        ("Cold scan, small CNN", "1.25x floor", scan("small", "--no-cache"), floor("small")),
        ("Cold scan, ResNet-50", "1.25x floor", scan("resnet", "--no-cache"), floor("resnet")),
        ("Scan with nothing changed", "0.15x floor", scan("small"), floor("small")),
        ("Folder of 100 small models", "12x one scan", scan("many", "--no-cache"), scan("small", "--no-cache")),
        ("ViT-L", "1.5x meta construction", scan("vit", "--no-cache"), floor("vit", True)),
        ("Llama 7B from its config", "1.5x meta construction", scan("llama", "--no-cache"), floor("llama", True)),
        (
            "`fix --to gn` with its checks, ResNet-50",
            "2x one scan",
            command(root / "resnet", "fix", "model.py", "--to", "gn", "--device", "cpu"),
            scan("resnet", "--no-cache"),
        ),
    ]
    for title, target, ours, theirs in cases:
        seconds, base = median_seconds([ours, theirs], 3)
        yield title, target, f"{seconds / base:.2f}x", f"{seconds:.2f} s"
    for name, title in (("vit", "ViT-L"), ("llama", "Llama 7B")):
        peak = process(root / name, "-c", PEAK, sys.executable, "-m", "normaudit", "scan", "model.py", "--no-cache")()
        yield f"{title}, peak memory", "2 GB", f"{int(peak) / 1e6:.2f} GB", ""


def discovery(root):
    package = shutil.copytree(
        Path(timm.__file__).parent, root / "large" / "timm", ignore=shutil.ignore_patterns("__pycache__")
    )
    (root / "large" / ".git").mkdir()
    files = list(package.rglob("*.py"))
    seconds, base = median_seconds(
        [lambda: find_targets([str(package)]), lambda: [ast.parse(f.read_bytes()) for f in files]], 3
    )
    yield "Finding the models in timm", "2x `ast.parse`", f"{seconds / base:.2f}x", f"{seconds:.2f} s"


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(128, 64)

    def forward(self, steps):
        state = torch.zeros_like(steps[:, 0])
        for x in steps.unbind(1):
            state = self.cell(torch.cat([x, state], 1)).tanh()
        return state


def scaling():
    def deep(size):
        layers = (layer for _ in range(size) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()))
        return partial(normaudit.scan, nn.Sequential(*layers), torch.randn(8, 64))

    def long(size):
        return partial(normaudit.scan, Unrolled(), torch.randn(8, size, 64))

    def peak(function):
        tracemalloc.start()
        function()
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    for title, make in (("depth", deep), ("time steps", long)):
        large, small = make(1000), make(100)
        seconds, base = median_seconds([large, small], 3)
        yield (
            f"Ten times the {title} (100 to 1,000)",
            "12x time and memory",
            f"{seconds / base:.1f}x, {peak(large) / peak(small):.1f}x",
            f"{seconds:.2f} s",
        )


def profiling():
    model, x = torchvision.models.resnet50().requires_grad_(False), torch.randn(8, 3, 224, 224)
    seconds, base = median_seconds([partial(normaudit.profile, model, x, device="cpu"), partial(model, x)], 7)
    yield "`profile`, ResNet-50, batch 8", "1.2x bare forward", f"{seconds / base:.2f}x", f"{seconds:.2f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NORMAUDIT_CACHE_DIR"] = str(Path(folder, "cache"))
        rows = [*whole_processes(Path(folder)), *discovery(Path(folder)), *scaling(), *profiling()]
    table(["Work", "Target", "Measured", "Time"], rows)
    print(machine())
