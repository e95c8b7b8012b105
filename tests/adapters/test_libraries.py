"""Scripts that train through the real libraries, and through what stands in for Lightning where it is absent."""

import pytest
from conftest import Repository
from programs import NET

DATA = "pairs = [(torch.randn(3, 8, 8), 1)] * 64\nloader = lambda size: torch.utils.data.DataLoader(pairs, size)\n"
TASK = (
    "import lightning as L\n"
    + DATA
    + NET.replace("nn.Module", "L.LightningModule")
    + """
    def training_step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Freeze(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        module.norm.eval()
"""
)
LOOP = """
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
SET_UP
for x, y in batches:
    runner.backward(F.cross_entropy(model(x), y))
    optimizer.step()
"""
WITH_LOSS = NET.replace("self, x):", "self, x, labels):").replace("return self.head(", "scores = self.head(")
WITH_LOSS += "        return {'loss': F.cross_entropy(scores.softmax(1), labels)}\n"
# Each script, with its batch size, devices and alarms.
SCRIPTS = {
    "callback": (TASK + "L.Trainer(callbacks=[Freeze()], max_epochs=500).fit(Net(), loader(2))", 2, 1, set()),
    "listed_devices": (
        TASK + "L.Trainer(accelerator='gpu', devices='0,1,2').fit(Net(), loader(2))",
        2,
        3,
        {"bn-small-batch"},
    ),
    "old_keywords": (TASK + "L.Trainer(gpus=8, sync_batchnorm=True).fit(Net(), loader(2))", 2, 8, set()),
    "old_modes": (TASK + "L.Trainer(gpus=1).fit(Net().eval(), loader(2))", 2, 1, {"bn-small-batch"}),
    "absent_data": (TASK + "pairs = list(open('absent'))\nL.Trainer().fit(Net(), loader(4))", 4, 1, {"bn-small-batch"}),
    "fabric": (
        "import lightning as L\n"
        + DATA
        + NET
        + LOOP.replace(
            "SET_UP",
            "runner = L.Fabric(devices=4)\nmodel, optimizer = runner.setup(model, optimizer)\n"
            "batches = loader(64 // runner.world_size)",
        ),
        16,
        4,
        set(),
    ),
    "accelerate": (
        "import accelerate\n"
        + DATA
        + NET
        + LOOP.replace(
            "SET_UP",
            "runner = accelerate.Accelerator(mixed_precision='fp16')\n"
            "optimizer, model, batches = runner.prepare(optimizer, model, loader(4))",
        ),
        4,
        1,
        {"bn-small-batch"},
    ),
    "trainer": (
        "import transformers as T\n" + WITH_LOSS + "rows = [{'x': torch.randn(3, 8, 8), 'label': 1}] * 64\n"
        "arguments = T.TrainingArguments('out', per_device_train_batch_size=16, fp16=True, since_removed=1)\n"
        "T.Trainer(Net(), arguments, train_dataset=rows).train()",
        16,
        1,
        {"double-squash"},
    ),
}


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    pytest.importorskip("lightning"), pytest.importorskip("accelerate")
    repo = Repository(tmp_path_factory.mktemp("libraries"))
    for name, (text, *_) in SCRIPTS.items():
        repo.write(f"train_{name}.py", text.replace("Net", f"Net_{name}") + "\n")
    before = repo.contents()
    scan = repo.scan(*(f"train_{name}.py:Net_{name}" for name in SCRIPTS))
    assert repo.contents() == before
    return scan


@pytest.mark.xdist_group("libraries")
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_real_library_runs(scanned, name):
    model, (_, batch, devices, alarms) = f"Net_{name}", SCRIPTS[name]
    assert [scanned.setup(model, key) for key in ("batch_size", "devices", "loss")] == [batch, devices, "cross_entropy"]
    assert scanned.alarms(model) == alarms and scanned.model(model)["status"] == "audited"
    assert name == "absent_data" or not scanned.model(model)["gaps"]


def test_without_lightning_a_callback_is_a_gap(repo, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['lightning'] = None\n")
    repo.write("plain.py", SCRIPTS["listed_devices"][0].replace("Net", "Plain"))
    repo.write("frozen.py", SCRIPTS["callback"][0].replace("Net", "Frozen"))
    scan = repo.scan("plain.py", "frozen.py", PYTHONPATH=str(tmp_path))
    assert (scan.model("Plain")["status"], scan.alarms("Plain")) == ("audited", {"bn-small-batch"})
    assert not scan.alarms("Frozen") and "install lightning" in scan.model("Frozen")["reason"]
