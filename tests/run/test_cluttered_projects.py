"""The clutter around a real model: leftover blocks, other frameworks, missing config libraries and samplers."""

import json

import pytest
from conftest import IMPORTS
from programs import FIT, NET, SMALL_BATCH

TRAIN = "from loop import fit\nfrom models import *\n"


@pytest.fixture
def project(repo):
    repo.write("models.py", NET)
    repo.write("loop.py", FIT)
    return repo


def test_a_leftover_block_neither_fails_the_gate_nor_blocks_a_fix(project):
    blocks = """
class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(768, 4, 3)

    def forward(self, x):
        return self.conv(x)

class Stale(Wide):
    def forward(self, x):
        return self.removed(x)

class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(512, 4, 3)

    def forward(self, x):
        return self.conv(x)
"""
    project.write("models.py", NET + blocks)
    project.write("train.py", TRAIN + "fit(Net(), 2)\n")
    scan = project.scan()
    assert (scan.status, scan.model("Spare")["status"]) == (1, "audited")
    assert [model["name"] for model in scan.document["unused"]] == ["Stale"]
    assert "1 unused and not audited" in project.run("scan").stdout
    assert project.run("fix", "--write").returncode == 0
    project.write("other.py", "from models import Stale\n")
    assert project.scan().model("Stale")["status"] != "audited"


def test_a_missing_config_library_still_reads_its_file(project):
    project.write("configs/small.yaml", "GPUS: (0,1)\nTRAIN:\n  BATCH_SIZE_PER_GPU: 3\n")
    project.write(
        "train.py",
        TRAIN
        + """
from absent_config_library import Node

config = Node()
config.GPUS = (0,)
config.TRAIN = Node()
config.TRAIN.BATCH_SIZE_PER_GPU = 32
config.TRAIN.WIDTH = 24
config.merge_from_file("configs/small.yaml")

def main():
    if torch.cuda.device_count() != len(config.GPUS):
        return
    model = nn.DataParallel(Net(config.TRAIN.WIDTH), device_ids=list(config.GPUS))
    fit(model, config.TRAIN.BATCH_SIZE_PER_GPU * len(config.GPUS))

main()
""",
    )
    scan = project.scan("models.py")
    assert [scan.setup("Net", key) for key in ("batch_size", "devices", "stand_ins")] == [3, 2, None]


def test_scripts_that_train_no_torch_model_are_not_run(project):
    project.write("train.py", TRAIN + "fit(Net(), 32)\n")
    project.write("eval.py", TRAIN + "if __name__ == '__main__':\n    print(Net(width=8))\n")
    project.write("old/train.py", "import os, keras\nkeras.Sequential().fit()\nos.abort()\n", imports=False)
    scan = project.scan()
    assert (scan.status, [model["name"] for model in scan.models]) == (0, ["Net"])


def test_a_sampler_and_a_search_that_work_on_stand_ins_are_cut_short(project):
    project.write(
        "train.py",
        TRAIN
        + """
import absent

class Sampler(nn.Module):
    def step(self, x):
        assert absent.denoise(x).shape == x.shape

    def forward(self, x):
        for _ in range(10**9):
            self.step(x)

def search(depth):
    assert absent.is_legal(depth)
    return depth and [search(depth - 1) for _ in "ab"]

with torch.no_grad():
    Sampler()(torch.zeros(1))
model = Net()
fit(model, 2)
other = Net(8)
search(60)
""",
    )
    scan = project.scan("train.py", "--timeout", "60")
    assert scan.setup("Net", "loss") == "cross_entropy" and scan.alarms("Net") == {"bn-small-batch"}


def test_a_model_flag_finds_a_class_in_a_sibling_file(project):
    project.write("wide.py", NET.replace("class Net", "class WideNet"))
    project.write(
        "train.py",
        TRAIN
        + """
import argparse
from wide import WideNet

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="NET")
settings = {}
settings["batch_size"] = 3
fit({"Net": Net, "WideNet": WideNet}[parser.parse_args().model](), settings["batch_size"])
""",
    )
    scan = project.scan("models.py", "wide.py")
    assert scan.setup("Net", "loss") == scan.setup("WideNet", "loss") == "cross_entropy"
    assert scan.model("Net")["setup"]["batch_size"]["source"] == f"train.py:{project.line_of('train.py', '= 3')}"


def test_a_checkpoint_that_the_script_saved_is_not_pretrained(project):
    project.write(
        "train.py",
        TRAIN + "model = Net()\ntorch.save(model.state_dict(), 'best.pt')\n"
        "model.load_state_dict(torch.load('best.pt'))\nfit(model, 2)\n",
    )
    scan = project.scan("models.py")
    assert scan.setup("Net", "pretrained") is None and "GroupNorm" in scan.findings[0]["message"]


def test_only_layers_with_pretrained_statistics_are_frozen(project):
    project.write(
        "train.py",
        TRAIN + "model = Net()\nmodel.load_state_dict(torch.load('imagenet.pt'), strict=False)\nfit(model, 2)\n",
    )
    done = project.run("fix", "models.py")
    assert done.returncode == 1 and "covers only some layers" in done.stdout and "+++" not in done.stdout

    project.write(
        "train.py", TRAIN + "model = Net()\nmodel.conv.load_state_dict(torch.load('imagenet.pt'))\nfit(model, 2)\n"
    )
    scan = project.scan("models.py")
    assert scan.setup("Net", "pretrained") and "freeze" not in scan.findings[0]["message"]


def test_one_cause_on_several_lines_is_printed_once(repo):
    second = "(width)\n        self.again = nn.BatchNorm2d(width)\n"
    repo.write(
        "sub/model.py",
        "import absent\n"
        + SMALL_BATCH.replace("(width)\n", second)
        .replace("self.norm(", "self.again(self.norm(")
        .replace("(x)))", "(x))))"),
    )
    text = repo.run("scan", "sub/model.py", "--verbose").stdout
    assert text.count("[bn-small-batch]") == 1 and "1 error in" in text and "sub/model.py:11" in text
    assert f"also at: sub/model.py:{repo.line_of('sub/model.py', 'self.again =')}" in text
    assert "skipped      sub/model.py:4" in text


def test_a_demo_scripts_copy_of_a_model_is_not_reported_again(project):
    project.write("train.py", TRAIN + "fit(Net(), 2)\n")
    project.write("app.py", "from models import Net\n\nmodel = Net(width=8).eval()\n")
    assert [(model["name"], model["setup"]["batch_size"]["value"]) for model in project.scan().models] == [("Net", 2)]


def test_a_swallowed_import_is_named(repo):
    optional = "try:\n    from fast_kernels import scan\nexcept ImportError:\n    pass\n"
    repo.write("model.py", optional + NET.replace("self.conv(x)", "scan(self.conv(x))"))
    reason = repo.scan("model.py").model("Net")["reason"]
    assert "needs fast_kernels.scan" in reason and "--input" not in reason


def test_a_constructor_that_inspects_its_checkpoint(repo):
    repo.write(
        "model.py",
        NET
        + """
def load(backbone):
    saved = torch.load("absent.pth")
    if not [key for key in saved if key in backbone.state_dict()]:
        raise ValueError("wrong checkpoint")
    backbone.load_state_dict(saved)
    return backbone

class Tuned(nn.Sequential):
    def __init__(self):
        super().__init__(load(Net()), nn.Linear(4, 2))
""",
    )
    scan = repo.scan("model.py", "--batch-size", "2")
    assert scan.setup("Tuned", "pretrained") and "freeze it" in scan.findings[0]["message"]


def test_a_leak_is_found_when_the_script_calls_the_model_twice(repo):
    repo.write(
        "model.py",
        """
        class Causal(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.norm = nn.Conv1d(4, 8, 3, bias=False), nn.BatchNorm1d(8)

            def forward(self, x):
                return self.norm(self.conv(F.pad(x, (2, 0))))

        model = Causal()
        model(torch.randn(16, 4, 40)), model(torch.randn(16, 4, 40))
        """,
    )
    assert repo.scan("model.py").alarms() == {"norm-sequence-leak"}


def test_a_notebook_with_magics_as_people_write_them(repo):
    cells = ["cd ..", "ls -l data\npwd", "%%bash\necho $HOME", "  rate = 0.1", "files = !ls\n%time x = 1", "nn.Linear?"]
    cells = [IMPORTS, *cells, SMALL_BATCH]
    repo.write("run.ipynb", json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}))
    assert repo.scan("run.ipynb").alarms() == {"bn-small-batch"}


@pytest.mark.parametrize(
    "then, pretrained",
    [
        ("torch.save(net.state_dict(), PATH)", None),
        ("torch.save(net.state_dict(), 'tuned.pt')", True),
        ("PATH = f'tuned_{1}.pt'\ntorch.save(net.state_dict(), PATH)", True),
        ("torch.save(net.state_dict(), os.path.join('.', 'la{}.pt'.format('st')))", None),
        ("torch.save(net.state_dict(), 'part')\nos.replace('part', PATH)", None),
    ],
)
def test_a_leftover_of_the_scripts_own_run_is_not_pretrained(project, then, pretrained):
    script = f"""
import os
PATH, net = "last.pt", Net()
if os.path.exists(PATH):
    net.load_state_dict(torch.load(PATH))
fit(net, 2)
{then}
"""
    project.write("train.py", TRAIN + script)
    project.python("-c", "import torch, models; torch.save(models.Net().state_dict(), 'last.pt')")
    assert project.scan().setup("Net", "pretrained") is pretrained


AGENT = """
net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3), nn.Softmax(1))
optimizer = torch.optim.Adam(net.parameters())
memory = []

def learn():
    if len(memory) >= WARM_UP:
        F.cross_entropy(net(torch.cat(memory[-32:])), torch.randint(3, (32,))).backward()
        optimizer.step()

for episode in range(100_000):
    for step in range(20):
        memory.append(torch.randn(1, 4))
        with torch.no_grad():
            net(memory[-1]).argmax()
        learn()
"""


def test_an_agent_is_followed_through_its_warm_up(repo):
    repo.write("agent.py", AGENT.replace("WARM_UP", "1000"))
    scan = repo.scan()
    assert (scan.setup("net", "batch_size"), scan.alarms()) == (32, {"double-squash"})
    repo.write("agent.py", AGENT.replace("WARM_UP", "1_000_000"))
    scan = repo.scan()
    assert scan.status == 2 and scan.model("net")["gaps"][0]["rules"] == ["double-squash"]


def test_a_sampler_around_the_model_is_cut_short(project):
    script = """
class Sampler(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        while True:
            x = x - self.model(x).mean()

with torch.no_grad():
    Sampler(Net()).eval()(torch.randn(2, 3, 8, 8))
fit(Net(), 2)
"""
    project.write("train.py", TRAIN + script)
    assert project.scan("models.py", "--timeout", "60").setup("Net", "loss") == "cross_entropy"


def test_a_missing_packages_layer_in_a_container_is_named(repo):
    layers = "nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), Reshape('b c h w -> b (c h w)')"
    repo.write("model.py", f"from absent.layers import Reshape\nmodel = nn.Sequential({layers})\n")
    scan = repo.scan("--batch-size", "2")
    assert (scan.status, scan.alarms()) == (2, {"bn-small-batch"})
    assert "needs absent.layers.Reshape" in scan.model("model")["reason"]


def test_a_model_whose_script_breaks_down_is_not_passed_off_as_unused(project):
    wide = """
class Wide(nn.Linear):
    def __init__(self, task):
        super().__init__(4, {"tag": 2}[task])

    def forward(self, x):
        return super().forward(x)
"""
    script = """
import argparse
from loop import fit
from wide import Wide

parser = argparse.ArgumentParser()
parser.add_argument("--task", required=True, default="other")
task = parser.parse_args().task
if task == "tag":
    build = Wide
fit(build(task), 16)
"""
    project.write("train.py", TRAIN + "fit(Net(), 64)\n")
    project.write("wide.py", wide)
    project.write("train_wide.py", script)
    assert project.scan().model("Wide")["status"] == "failed"
    assert "NameError" in project.scan("train_wide.py").models[0]["reason"]
    project.write("README.md", "python train_wide.py --task tag\n")
    assert project.scan().model("Wide")["status"] == "audited"


def test_a_state_without_a_batch_axis_is_one_sample(repo):
    repo.write("agent.py", AGENT.replace("randn(1, 4)", "randn(4)").replace("WARM_UP", "1e9").replace("(1))", "(-1))"))
    assert repo.scan().setup("net", "inputs") == "4"


def test_a_trained_part_that_cannot_run_is_not_clean(repo):
    script = """
from absent import Spectrogram, batches

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.out = Spectrogram(), nn.Linear(40, 16)

    def forward(self, x):
        return self.out(self.features(x))

class System(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(), nn.Sequential(nn.Linear(16, 4))

system = System()
for x, y in batches():
    F.cross_entropy(system.head(system.encoder(x)), y).backward()
"""
    repo.write("train.py", script)
    scan = repo.scan("train.py:System")
    assert scan.status == 2 and "absent.Spectrogram" in scan.model("System")["reason"]
