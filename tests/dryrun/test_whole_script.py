"""A dry run goes on to the last line, and says what it could not see."""

import json

import pytest
from conftest import Repository
from programs import FIT, NET

SQUASHED = NET.replace("mean((2, 3)))", "mean((2, 3))).softmax(1)")
PLAIN = NET.replace("nn.BatchNorm2d(width)", "nn.GroupNorm(4, width)")
STEP = "def step(net, rows):\n"
STEP += "    F.cross_entropy(net(torch.randn(rows, 3, 8, 8)), torch.zeros(rows).long()).backward()\n"
STEP += "    optimizer.step()\nnet = Net()\noptimizer = torch.optim.Adam(net.parameters())\n"
BY_HAND = """
class Norm(nn.Module):
    def forward(self, x):
        return (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True)
"""
ACT_NORM = """
class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.ready = nn.Parameter(torch.empty(16, 1, 1)), False

    def forward(self, x):
        if not self.ready:
            self.scale.data.copy_(1 / x.std((0, 2, 3))[:, None, None])
            self.ready = True
        return x * self.scale
"""
SMALL = {"bn-small-batch"}
# Each script, with its alarms and the gaps that decide a rule.
SCRIPTS = {
    "late_epoch": (
        NET + STEP + "for epoch in range(90):\n    size = 2 if epoch + 1 == 37 else 64\n"
        "    for _ in range(9):\n        step(net, size)",
        SMALL,
        [],
    ),
    "counted_while": (
        NET + STEP + "count, size = 0, 64\nwhile count < 5000:\n    if count == 3000:\n        size = 2\n"
        "    step(net, size)\n    count += 1",
        SMALL,
        [],
    ),
    "scheduled": (
        NET + FIT + "net, sizes = Net(), {0: 64, 20: 2, 28: 64}\nfor epoch in range(30):\n"
        "    if epoch in sizes:\n        size = sizes[epoch]\n    fit(net, size)",
        SMALL,
        [],
    ),
    "squashed_in_the_loop": (
        NET + FIT.replace("model(x)", "model(x).softmax(1)") + "fit(Net(), 64)",
        {"double-squash"},
        [],
    ),
    "absent_second_phase": (
        NET
        + FIT.replace("    optimizer =", "    data = list(open('absent'))\n    optimizer =")
        + "net = Net()\nfit(net, 64)\nfit(net, 2)",
        SMALL,
        [],
    ),
    "refused_command_named_like_the_training": (
        NET + STEP + "import subprocess\ndef run():\n    step(net, 64)\nsubprocess.run(['git', 'status'])\nrun()",
        set(),
        [],
    ),
    "by_autograd_grad": (
        NET + "net = Net()\nfor _ in range(9):\n    loss = net(torch.randn(2, 3, 8, 8)).square().mean()\n"
        "    for p, g in zip(net.parameters(), torch.autograd.grad(loss, net.parameters())):\n        p.data -= g",
        SMALL,
        [],
    ),
    "confident_only": (
        NET + FIT + "net = Net()\nfit(net, 64)\nif (net(torch.randn(64, 3, 8, 8)) > 99).any():\n    fit(net, 2)",
        set(),
        ["a training step"],
    ),
    "listed_sizes": (NET + FIT + "net = Net()\nfor size in (64, 64, 64, 32, 2):\n    fit(net, size)", SMALL, []),
    "frozen_in_time": (NET + FIT + "net = Net()\nfit(net, 64)\nnet.norm.eval()\nfit(net, 2)\nnet.train()", set(), []),
    "overwritten_later": (
        NET + FIT + "net = Net()\nnn.init.zeros_(net.conv.weight)\nfit(net, 64)\nnn.init.normal_(net.conv.weight)",
        {"init-symmetry"},
        [],
    ),
    "spoiled_later": (
        NET + FIT + "net = Net()\nfit(net, 64)\nnn.init.zeros_(net.conv.weight)\nnet.head = None",
        set(),
        [],
    ),
    "by_hand": (
        BY_HAND + NET.replace("nn.BatchNorm2d(width)", "Norm()") + FIT + "fit(Net(), 2)",
        SMALL | {"norm-train-eval-gap"},
        [],
    ),
    "act_norm": (ACT_NORM + NET.replace("nn.BatchNorm2d(width)", "Norm()") + FIT + "fit(Net(), 2)", set(), []),
    "named_sync": (
        "class SyncNorm(nn.BatchNorm2d):\n    pass\n"
        + NET.replace("nn.BatchNorm2d", "SyncNorm")
        + FIT
        + "fit(Net(), 2)",
        SMALL,
        [],
    ),
    "absent_class_weights": (
        SQUASHED
        + FIT.replace("F.cross_entropy(", "loss(")
        + "loss = nn.CrossEntropyLoss(torch.tensor(open('w')))\nfit(Net(), 64)",
        {"double-squash"},
        [],
    ),
    "skipped_logging": (NET + FIT + "net = Net()\nprint(open('absent').read(), net)\nfit(net, 64)", set(), []),
    "absent_classes": (NET + FIT + "fit(Net(classes=len(open('labels').readlines()) + 4), 64)", set(), []),
    "absent_width": (
        NET + FIT + "width = int(open('width').read())\nfit(Net(width), 64)",
        set(),
        ["a part of the model"],
    ),
    "absent_batch": (NET + FIT + "size = int(open('size').read())\nfit(Net(), size)", set(), ["the batch size"]),
    "absent_batch_no_norm": (PLAIN + FIT + "size = int(open('size').read())\nfit(Net(), size)", set(), []),
    "absent_loss": (
        SQUASHED + "import absent\n" + FIT.replace("F.cross_entropy", "absent.loss") + "fit(Net(), 64)",
        set(),
        ["the loss"],
    ),
    "skipped_init": (
        PLAIN + FIT + "net = Net()\nnn.init.constant_(net.conv.weight, float(open('v').read()))\nfit(net, 64)",
        set(),
        ["the initial weights"],
    ),
    "skipped_freeze": (
        NET + FIT + "net = Net()\nnet.norm.train({}['mode'])\nfit(net, 2)",
        set(),
        ["the layers' modes"],
    ),
    "failed_backward": (
        NET.replace("F.relu(self.norm(self.conv(x)))", "self.conv(x).tanh().mul_(2)")
        + FIT
        + "net = Net()\nnn.init.ones_(net.conv.weight)\nnet.conv.weight.data /= 30\nfit(net, 64)",
        set(),
        ["an experiment's result"],
    ),
    "crash_after_training": (
        NET + FIT + "import os\nfit(Net(), 2)\nos.abort()\nfit(Net(), 4)",
        SMALL,
        ["a training step"],
    ),
    "slow_after_training": (NET + FIT + "fit(Net(), 64)\nsum(1 for _ in iter(int, 1))", set(), []),
}


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    repo = Repository(tmp_path_factory.mktemp("scripts"))
    for name, (text, _, _) in SCRIPTS.items():
        repo.write(f"{name}.py", text.replace("Net", f"Net_{name}") + "\n")
    return repo.scan(".")


@pytest.mark.xdist_group("whole_script")
@pytest.mark.parametrize("name", SCRIPTS)
def test_alarms_and_gaps(scanned, name):
    model, (_, alarms, gaps) = scanned.model(f"Net_{name}"), SCRIPTS[name]
    assert scanned.alarms(f"Net_{name}") == alarms
    assert [gap["missing"] for gap in model["gaps"] if gap["rules"]] == gaps
    assert model["status"] == ("partial" if gaps else "audited")
    stated = [fact["value"] for fact in model["setup"].values() if "search" not in str(fact["source"])]
    assert "96" not in json.dumps(stated)


def test_a_gap_shows_in_every_format_and_a_baseline_accepts_it(repo):
    repo.write("train.py", SCRIPTS["absent_batch"][0] + "\n")
    (gap,) = repo.scan().model("Net")["gaps"]
    assert (gap["file"], gap["line"]) == ("train.py", repo.line_of("train.py", "open('size')"))
    for form in ("text", "sarif", "github", "gitlab", "markdown"):
        done = repo.run("scan", "--format", form)
        assert (
            done.returncode == 2 and "the batch size could not be seen" in done.stdout and "--batch-size" in done.stdout
        )
    assert repo.scan("--batch-size", "64").status == repo.scan("--ignore", "bn-small-batch").status == 0
    assert repo.scan("--baseline", "known.json", "--update-baseline").status == 0
    accepted = repo.scan("--baseline", "known.json")
    assert (accepted.status, accepted.model("Net")["status"], accepted.model("Net")["gaps"][0]["accepted"]) == (
        0,
        "partial",
        True,
    )
    repo.write("train.py", repo.read("train.py").replace("Net()", "Net(int(open('width').read()))"), imports=False)
    assert repo.scan("--baseline", "known.json").status == 2


def test_with_no_script_the_skipped_rules_are_named(repo):
    repo.write("model.py", NET)
    scan = repo.scan()
    assert scan.status == 0 and {"bn-small-batch", "double-squash"} <= set(scan.model("Net")["skipped_rules"])
    assert "no training script" in repo.run("scan").stdout


def test_a_launch_script_is_used_and_a_readme_example_is_named(repo):
    flags = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('-b', type=int, default=64)\n"
    repo.write("train.py", NET + FIT + flags + "fit(Net(), parser.parse_args().b)\n")
    repo.write("README.md", "python train.py -b 2\n")
    launch = (scan := repo.scan()).model("Net")["setup"]["launch"]
    assert (scan.setup("Net", "batch_size"), launch["value"], launch["source"]) == (64, "-b 2", "README.md:1")
    repo.write("run.sh", "python train.py -b 2\n")
    assert repo.scan().setup("Net", "batch_size") == 2


def test_a_number_that_the_script_works_out_is_not_taken_from_one_of_several_commands(repo):
    flags = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('-b', type=int)\n"
    repo.write("train.py", NET + FIT + flags + "fit(Net(), parser.parse_args().b or 2)\n")
    repo.write("run.sh", "python train.py -b 64\npython train.py -b 128\n")
    assert repo.scan().setup("Net", "batch_size") == 2


def test_fix_repairs_the_phase_that_needs_it(repo):
    repo.write("train.py", NET + FIT + "net = Net()\nfit(net, 64)\nfit(net, 2)\n")
    assert repo.scan().model("Net")["later_phases"][0]["batch_size"]["value"] == 2
    assert repo.run("fix", "--write").returncode == 0 and repo.scan().status == 0
