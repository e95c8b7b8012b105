"""Which script, flags and config a scan takes for the ones that train a model."""

import pytest
from programs import FIT, NET

TRAIN = "from models import *\n" + FIT
FLAGS = "import argparse, yaml\nparser = argparse.ArgumentParser()\nparser.add_argument('-c', '--config')\n"


def test_a_smoke_test_in_the_model_file_is_not_the_training(repo):
    smoke = "Model = Net\nif __name__ == '__main__':\n    Net()(torch.randn(64, 3, 8, 8)).sum().backward()\n"
    repo.write("models.py", NET + smoke)
    repo.write("train.py", TRAIN + "fit(Model(), 2)\n")
    assert repo.scan("models.py:Net").setup("Net", "batch_size") == 2


def test_the_documented_whole_config_is_chosen(repo):
    repo.write("models.py", NET)
    repo.write("train.py", TRAIN + FLAGS + "fit(Net(), yaml.safe_load(open(parser.parse_args().config))['batch'])\n")
    repo.write("README.md", "It starts from base.yaml. Train with configs/published.yaml\n")
    for name, text in {"base": "batch: 5", "a": "batch: 7", "published": "include: base.yaml\nbatch: 3"}.items():
        repo.write(f"configs/{name}.yaml", text)
    assert repo.scan("models.py").setup("Net", "batch_size") == 3


def test_a_helpers_default_is_not_the_batch_size_and_a_reshape_is(repo):
    repo.write("models.py", NET)
    repo.write("store.py", "def pack(folder, batch=3000):\n    pass\n")
    step = "net = Net()\noptimizer = torch.optim.Adam(net.parameters())\nnet(DATA).sum().backward()\noptimizer.step()\n"
    script = "import store\nfrom models import Net\nvalues = open('absent').read()\n" + step
    repo.write("train.py", script.replace("DATA", "values"))
    scan = repo.scan("models.py")
    assert (scan.status, scan.setup("Net", "batch_size")) == (2, None)
    repo.write("train.py", script.replace("DATA", "values.view(4, 3, 8, 8)"))
    assert repo.scan("models.py").setup("Net", "batch_size") == 4


def test_a_detector_that_needs_targets_is_audited_on_its_inference_branch(repo):
    forward = "def forward(self, x, targets=None):\n        assert not self.training or targets.boxes\n"
    repo.write("models.py", NET.replace("def forward(self, x):\n", forward))
    scan = repo.scan("models.py", "--batch-size", "2")
    assert scan.alarms() == {"bn-small-batch"} and [g["missing"] for g in scan.model("Net")["gaps"]] == ["the loss"]


def test_the_only_launch_script_is_followed_whole(repo):
    repo.write("models.py", NET)
    flags = "parser.add_argument('--batch', type=int, default=64)\nparser.add_argument('--gpus', default='0')\n"
    wrapped = "nn.DataParallel(Net(), list(map(int, args.gpus.split(','))))"
    repo.write("train.py", TRAIN + FLAGS + flags + f"args = parser.parse_args()\nfit({wrapped}, args.batch)\n")
    repo.write("train.sh", "python train.py --batch 16 --gpus 0,1,2,3\n")
    assert repo.scan("models.py").setup("Net", "batch_size") == 4


def test_a_function_that_shares_the_name_of_the_training_function_is_not_it(repo):
    repo.write("models.py", NET)
    repo.write("val.py", "def run(path):\n    return open(path).read()\n")
    ending = "def run():\n    fit(Net(), 32)\nrun()\nprint(val.run('absent') + 1)\n"
    repo.write("train.py", "import val\n" + TRAIN + ending)
    assert repo.scan("models.py").status == 0


def test_a_sub_projects_command_and_a_config_made_of_includes(repo):
    repo.write("new/models.py", NET)
    load = "config = yaml.safe_load(open(parser.parse_args().config))\nbatch = yaml.safe_load(open(config['base']))\n"
    spread = (
        "torch.distributed.init_process_group()\nfit(Net(), batch['batch'] // torch.distributed.get_world_size())\n"
    )
    repo.write("new/train.py", TRAIN + FLAGS + load + spread)
    repo.write("new/configs/sizes.yaml", "batch: 12\n")
    repo.write("new/configs/whole.yaml", "base: ../new/configs/sizes.yaml\ninclude: sizes.yaml\n")
    repo.write("new/README.md", "torchrun --nproc_per_node=4 train.py -c path/to/config\n")
    repo.write("old/train.py", "print('another program')\n")
    repo.write("old/README.md", "python train.py\n")
    assert repo.scan("new/models.py").setup("Net", "batch_size") == 3


def test_required_arguments_come_from_the_readme(repo):
    repo.write(
        "models.py",
        "class Net(nn.Sequential):\n    def __init__(self, shape):\n        super().__init__(nn.Linear(*shape))\n",
    )
    repo.write("README.md", "```python\nsizes = (7, 2)\nnet = Net(sizes)\n```\n")
    assert repo.scan("models.py").setup("Net", "inputs") == "7"


def test_a_script_whose_trainer_is_found_by_name(repo):
    repo.write("lib/models.py", NET)
    repo.write("lib/recipes.py", "from lib.models import Net\n" + FIT + "def go():\n    fit(Net(), 24)\n")
    repo.write(
        "lib/registry.py", "import importlib\ndef find(name):\n    return importlib.import_module(f'lib.{name}')\n"
    )
    repo.write("train.py", "from lib.registry import find\nif __name__ == '__main__':\n    find('recipes').go()\n")
    assert repo.scan("lib/models.py").setup("Net", "batch_size") == 24


def test_a_command_that_only_evaluates_gives_no_flags(repo):
    repo.write("models.py", NET)
    flags = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--rows', required=True)\n"
    repo.write("train.py", TRAIN + flags + "fit(Net(), int(parser.parse_args().rows))\n")
    repo.write("README.rst", "python train.py --test-only --rows 1\n\npython train.py --rows 24\n")
    assert repo.scan("models.py").setup("Net", "batch_size") == 24


def test_a_flag_whose_default_is_a_librarys_model_picks_a_registered_one(repo):
    registry = "MODELS = {}\ndef register(make):\n    return MODELS.setdefault(make.__name__, make)\n"
    repo.write("models.py", NET + registry + "@register\ndef net_tiny():\n    return Net(8)\n")
    flags = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--model', default='resnet50')\n"
    choice = "from models import MODELS\nfit(MODELS.get(parser.parse_args().model, nn.Identity)(), 24)\n"
    repo.write("train.py", TRAIN + flags + choice)
    assert repo.scan("models.py:Net").setup("Net", "loss") == "cross_entropy"


def test_other_frameworks_and_factories_for_users_do_not_fail_a_folder(repo):
    repo.write("models.py", NET)
    repo.write("train.py", TRAIN + "fit(Net(), 32)\npattern = '\\d'\n")
    ported = "from paddle import nn\nclass Net(nn.Layer):\n    def __init__(self): ...\n    def forward(self, x): ...\n"
    repo.write("ported/models.py", ported, imports=False)
    repo.write("hubconf.py", "def published():\n    return nn.Sequential(*open('absent').read())\n")
    done = repo.run("scan")
    assert done.returncode == 0
    assert "ported" not in done.stdout
    assert "SyntaxWarning" not in done.stderr


def test_an_optional_command_is_not_chosen(repo):
    repo.write("models.py", NET)
    flags = (
        "import argparse\nparser = argparse.ArgumentParser()\nparser.add_subparsers(dest='job').add_parser('export')\n"
    )
    repo.write("train.py", TRAIN + flags + "if parser.parse_args().job is None:\n    fit(Net(), 24)\n")
    assert repo.scan("models.py").setup("Net", "loss") == "cross_entropy"


def test_a_launch_command_is_followed_if_the_defaults_leave_out_a_part(repo):
    holder = """
class Holder(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.body(x))
"""
    script = """
import argparse
from models import Holder
parser = argparse.ArgumentParser()
parser.add_argument("--sizes", type=int, nargs="+")
parser.add_argument("--rows", type=int, default=2)
flags = parser.parse_args()
body = Net(*flags.sizes)
model = Holder(body)
if flags.rows > 2:
    fit(model, flags.rows)
"""
    repo.write("models.py", NET + holder)
    repo.write("train.py", TRAIN + script)
    repo.write("scripts/a_export.sh", "python train.py --sizes 8 4 --rows 1\n")
    repo.write("scripts/a_train.sh", "python train.py --sizes 8 4 --rows 24\n")
    assert repo.scan("models.py:Holder").setup("Holder", "batch_size") == 24


def test_a_module_that_its_package_registers_is_run_once(repo):
    registry = """
        SEEN = set()
        def register(kind):
            assert kind.__name__ not in SEEN
            SEEN.add(kind.__name__)
            return kind
    """
    repo.write("zoo/registry.py", registry)
    repo.write("zoo/__init__.py", "from .nets import Net\n")
    repo.write("zoo/nets.py", "from .registry import register\n@register" + NET)
    assert repo.scan("zoo/nets.py").model("Net")["status"] == "audited"


def test_a_python_config_that_inherits_nothing(repo):
    repo.write("models.py", NET)
    repo.write("configs/small.py", "model = dict(type='Net')\noptimizer = dict(rows=24)\n", imports=False)
    script = "import argparse, runpy\nparser = argparse.ArgumentParser()\nparser.add_argument('config')\n"
    repo.write(
        "train.py", TRAIN + script + "fit(Net(), runpy.run_path(parser.parse_args().config)['optimizer']['rows'])\n"
    )
    assert repo.scan("models.py").setup("Net", "batch_size") == 24


def test_a_script_that_breaks_down_in_a_librarys_pipeline_leaves_a_gap(repo):
    repo.write("models.py", NET)
    repo.write(
        "train.py", "import importlib, models, zipfile\nif __name__ == '__main__':\n    zipfile.ZipFile('absent')\n"
    )
    repo.write("configs/net.yaml", "type: Net\n")
    model = repo.scan("models.py").model("Net")
    assert model["status"] == "partial" and "absent" in model["reason"]


@pytest.mark.parametrize("folder", ["v1.0", "json"])
def test_a_module_whose_package_cannot_be_imported_by_its_name(repo, folder):
    repo.write(f"{folder}/extras.py", "")
    repo.write(f"{folder}/decoder.py", "from . import extras\n" + NET)
    assert repo.scan(f"{folder}/decoder.py").model("Net")["status"] == "audited"
