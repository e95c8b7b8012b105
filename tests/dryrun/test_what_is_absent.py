"""Absent data, weights, packages and programs cost only themselves, and lead to no made-up fact."""

import pytest
from programs import FIT, NET

ABSENT = """
class Files(torch.utils.data.Dataset):
    def __init__(self):
        self.names = open("absent.txt").readlines()

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.load(self.names[index]), 0
"""
TRAIN = "from loop import fit\nfrom models import Net\n"


@pytest.fixture
def project(repo):
    repo.write("models.py", NET)
    repo.write("loop.py", FIT)
    return repo


def facts(scan, name="Net"):
    return scan.model(name)["status"], scan.setup(name, "batch_size"), scan.setup(name, "loss")


def test_a_loss_that_needs_the_shape_of_absent_data(repo):
    script = """
def denoising_loss(model, clean):
    noise = torch.randn_like(clean)
    noisy = torch.lerp(clean, noise, 0.5)
    mean, spread = model(noisy).split(noisy.shape[1], dim=1)
    return F.smooth_l1_loss(torch.sub(mean, noise), torch.zeros_like(clean)) + spread.square().mean()

model = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 8, 1))
optimizer = torch.optim.Adam(model.parameters())
for x, _ in torch.utils.data.DataLoader(Files(), 24):
    denoising_loss(model, x).backward()
    optimizer.step()
"""
    repo.write("train.py", ABSENT + script)
    (model,) = repo.scan("train.py").models
    assert (model["setup"]["batch_size"]["value"], model["setup"]["loss"]["value"]) == (24, "smooth_l1_loss")
    assert not model["gaps"]


def test_a_criterion_gets_the_targets_that_the_model_ran_on(repo):
    script = """
class Detector(Net):
    def forward(self, images, targets=None):
        return super().forward(images) + torch.cat([target["boxes"] for target in targets])

model = Detector()
optimizer = torch.optim.Adam(model.parameters())
for images, targets in torch.utils.data.DataLoader(Files(), 32):
    boxes = model(images, targets=targets)
    F.l1_loss(boxes, torch.cat([target["boxes"] for target in targets])).backward()
    optimizer.step()
"""
    repo.write("train.py", NET + ABSENT + script)
    assert facts(repo.scan("train.py:Detector"), "Detector") == ("audited", 32, "l1_loss")


@pytest.mark.parametrize("size", ["int(1.0 * 192 / devices)", "round(0.03 * devices)"])
def test_a_size_computed_in_floats_from_what_is_absent_is_not_a_fact(project, size):
    project.write("train.py", TRAIN + f"devices = len(open('hosts').readlines())\nfit(Net(), {size})\n")
    scan = project.scan("models.py")
    assert facts(scan)[:2] == ("partial", None)
    assert not scan.alarms()


def test_the_rows_of_a_made_up_answer_are_not_a_batch_size(repo):
    script = """
import a_data_library
body, head = Net(), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()])
for x, y in a_data_library.batches():
    y.view(1, -1)
    head(body(x)).sum().backward()
    optimizer.step()
"""
    repo.write("train.py", NET + script)
    scan = repo.scan("train.py")
    assert [model["setup"].get("batch_size", {}).get("value") for model in scan.models] == [None, None]
    assert not scan.alarms()


def test_a_budget_of_frames_is_not_a_batch_size(project):
    script = "import a_library\nbatch_size = 40000\nmodel = Net()\na_library.fit(model, batch_size)\n"
    project.write("train.py", "from models import Net\n" + script)
    assert project.scan("models.py").model("Net")["setup"].get("batch_size", {}).get("value") is None


def test_an_epoch_to_resume_from_that_is_absent(project):
    project.write("train.py", TRAIN + "done = int(open('log').read())\nfor _ in range(done, 5):\n    fit(Net(), 32)\n")
    assert facts(project.scan("models.py")) == ("audited", 32, "cross_entropy")


def test_one_setting_that_fails_leaves_the_rest_of_its_class(project):
    settings = """
import os, subprocess
class Settings:
    revision: str = subprocess.check_output(["git", "rev-parse", "HEAD"]).decode()
    rows: int = 48
fit(Net(), Settings().rows if os.getlogin() else 0)
"""
    project.write("train.py", TRAIN + settings)
    assert facts(project.scan("models.py")) == ("audited", 48, "cross_entropy")


def test_a_missing_base_class_is_named_as_the_cause(repo):
    model = """
from a_toolbox import BaseBackbone
class Net(BaseBackbone):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        return self.stages(self.stem(x))
"""
    repo.write("models.py", model)
    reason = repo.scan("models.py:Net").model("Net")["reason"]
    assert "install a_toolbox" in reason
    assert "--input" not in reason


def test_the_projects_own_folder_wins_over_an_installed_package(project):
    project.write("h5py/sizes.py", "ROWS = 40\n")
    project.write("train.py", TRAIN + "from h5py.sizes import ROWS\nfit(Net(), ROWS)\n")
    assert facts(project.scan("models.py")) == ("audited", 40, "cross_entropy")


def test_weights_that_a_constructor_downloads_are_withheld(project):
    model = """
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import ViTConfig

class Tuned(Net):
    def __init__(self):
        super().__init__(ViTConfig.from_pretrained("nobody/nothing").patch_size)
        self.load_state_dict(load_file(hf_hub_download("nobody/nothing", "model.safetensors")))

fit(Tuned(), 32)
"""
    project.write("train.py", TRAIN + model)
    scan = project.scan("train.py:Tuned")
    assert facts(scan, "Tuned") == ("audited", 32, "cross_entropy")
    assert scan.setup("Tuned", "pretrained")


def test_code_in_the_hub_cache_is_used_and_other_code_is_not_fetched(project):
    home = project.root.parent / "torch"
    hubconf = "from torch import nn\ndef stem(width):\n    return nn.Conv2d(3, width, 1)\n"
    (home / "hub/lab_zoo_main").mkdir(parents=True)
    script = (
        "model = nn.Sequential(torch.hub.load('lab/zoo', 'stem', width=3, trust_repo=True), Net())\nfit(model, 32)\n"
    )
    project.write("train.py", TRAIN + script.replace("lab/zoo", "lab/other"))
    assert "not in torch.hub's cache" in str(project.scan("train.py", TORCH_HOME=str(home)).models)
    (home / "hub/lab_zoo_main/hubconf.py").write_text(hubconf)
    project.write("train.py", TRAIN + script)
    assert project.scan("train.py", TORCH_HOME=str(home)).status == 0


def test_a_model_that_the_script_traces_with_fx(project):
    project.write("train.py", TRAIN + "fit(torch.fx.symbolic_trace(nn.Sequential(Net())), 2)\n")
    assert project.scan("train.py").alarms() == {"bn-small-batch"}


def test_a_launcher_with_cuda_timers_and_a_library_that_uses_the_process_group(project):
    work = """
import timm.utils
def main(rows):
    torch.distributed.init_process_group("nccl")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    end.record()
    rows = int(timm.utils.reduce_tensor(torch.tensor(float(rows)), 1) * start.elapsed_time(end))
    fit(Net(), rows)

if __name__ == "__main__":
    main()
"""
    project.write("src/train.py", TRAIN + work)
    launcher = """
import multiprocessing
from src.train import main
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    multiprocessing.Process(target=main, args=(24,)).start()
"""
    project.write("go.py", launcher)
    project.write("README.MD", "    python go.py\n", imports=False)
    scan = project.scan("models.py")
    assert facts(scan) == ("audited", 24, "cross_entropy")
    assert not scan.model("Net")["gaps"]


STEP = "    F.cross_entropy(model(x), y).backward()\n    optimizer.step()\n"
LOOPS = {
    "counted by the loader's length": """
loader = torch.utils.data.DataLoader(Files(), batch_sampler=torch.utils.data.BatchSampler(range(5), 48, True))
batches = iter(loader)
for _ in range(len(loader)):
    x, y = next(batches)
""",
    "counted by the data's length": """
batches = iter(torch.utils.data.DataLoader(Files(), 48))
for _ in range(len(open("absent.txt").readlines()) // 500):
    x, y = next(batches)
""",
    "fed by a generator of indices": """
def draws(batch_size):
    while True:
        yield [0] * batch_size
for x, y in torch.utils.data.DataLoader(Files(), batch_sampler=draws(48)):
""",
    "through a library's loader that fails": """
for number, (x, y) in enumerate(map(torch.stack, torch.utils.data.DataLoader(Files(), 48))):
    if number >= 10:
        continue
""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_still_trains_without_its_data(project, loop):
    start = "from models import Net\nmodel = Net()\noptimizer = torch.optim.Adam(model.parameters())\n"
    project.write("train.py", start + ABSENT + LOOPS[loop] + STEP)
    assert facts(project.scan("models.py")) == ("audited", 48, "cross_entropy")


def test_a_prefetcher_does_not_run_out_of_batches(project):
    script = """
from models import Net
model = Net()
optimizer = torch.optim.Adam(model.parameters())
batches = iter(torch.utils.data.DataLoader([(torch.randn(3, 8, 8), 1)] * 4800, 48))
for step in range(100):
    if step in (20, 40, 60, 80):
        print("a fifth is done")
    x, y = next(batches, (None, None))
"""
    project.write("train.py", script + STEP)
    assert not project.scan("models.py").model("Net")["gaps"]


def test_a_data_sets_scaler_is_no_lost_training(project):
    script = """
class Table(Files):
    def __init__(self):
        self.__read__()

    def __read__(self):
        self.scaler.fit(open("absent.csv"))

model = Net()
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader(Table(), 48):
"""
    project.write("train.py", "from models import Net\n" + ABSENT + script + STEP)
    assert facts(project.scan("models.py")) == ("audited", 48, "cross_entropy")


@pytest.mark.parametrize("given", ["x.type(torch.FloatTensor)", "None"])
def test_an_input_that_is_no_tensor_and_no_placeholder(project, given):
    start = "from models import Net\nmodel = Net()\noptimizer = torch.optim.Adam(model.parameters())\n"
    loop = f"for x, y in torch.utils.data.DataLoader(Files(), 48):\n    x = {given}\n"
    project.write("train.py", start + ABSENT + loop + STEP)
    scan = project.scan("models.py")
    assert scan.setup("Net", "batch_size") == 48
    assert "normaudit itself" not in str(scan.models)


def test_a_costly_search_leaves_a_huge_model_sketched(repo):
    model = """
class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(4)))
        self.kinds = nn.Embedding(50, 8192)

    def forward(self, x, y):
        return self.layers(x[:, None].expand(-1, 64, -1) + self.kinds(y)[:, None])

model = Wide()
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader(Files(), 4):
    model(x, y).mean().backward()
    optimizer.step()
"""
    repo.write("train.py", ABSENT + model)
    assert repo.scan("train.py").setup("Wide", "sketched")
