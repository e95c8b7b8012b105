"""A scan does no harm, and one bad model costs only itself."""

import http.server
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from programs import FIT, NET, SMALL_BATCH

from normaudit.dryrun.checkpoints import mark_pretrained
from normaudit.findings import AuditError
from normaudit.project import writing
from normaudit.trace.origins import init_of, inits_pinned
from normaudit.trace.state import copy_of


@pytest.fixture
def server():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


def test_a_script_with_no_main_guard_changes_and_fetches_nothing(repo, server):
    address, requests = server
    repo.write("results/old.txt", "precious")
    repo.write("helper.py", "open('imported.txt', 'w').write('x')\n")
    repo.write(
        "train.py",
        NET
        + f"""
import helper, os, pathlib, shutil, sqlite3, subprocess, sys, time, urllib.request, numpy
urllib.request.urlretrieve("{address}/data", "data.bin")
subprocess.run([sys.executable, "-c", "open('child.txt', 'w')"])
os.system("echo > shell.txt")
shutil.rmtree("results")
os.remove("results/old.txt")
os.makedirs("runs/1")
pathlib.Path("results/old.txt").write_text("gone")
numpy.save("array", [1])
sqlite3.connect("log.db").execute("create table t (a)")
model = Net()
model.load_state_dict(torch.hub.load_state_dict_from_url("{address}/weights"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with open("log.txt", "w") as log:
    for epoch in range(10**9):
        print("noise" * 1000, file=log), print("noise")
        model(torch.randn(2, 3, 8, 8)).sum().backward()
        optimizer.step()
        torch.save(model.state_dict(), "last.pt")
        time.sleep(1000)
""",
    )
    before = repo.contents()
    scan = repo.scan("train.py", PYTHONDONTWRITEBYTECODE="")
    assert scan.alarms() == {"bn-small-batch"} and repo.contents() == before and not requests


MISBEHAVIOUR = {
    "Loops": ("while True: pass", "still running"),
    "Exits": ("os._exit(3)", "exit status 3"),
    "Aborts": ("os.abort()", "SIGABRT"),
    "Interrupts": ("raise KeyboardInterrupt", "KeyboardInterrupt"),
    "Quits": ("sys.exit('bye')", "SystemExit: bye"),
    "Asks": ("input()", "EOFError"),
    "Hoards": ("[torch.ones(10**8) for _ in iter(int, 1)]", "memory"),
    "Raises": ("raise ValueError('bad width')", "ValueError: bad width"),
}


def test_each_misbehaving_model_fails_alone(repo):
    def model(name, statement):
        return NET.replace("Net", name).replace("super().__init__()", f"super().__init__()\n        {statement}")

    rude = model("Rude", "print('x' * 10**7); torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)")
    repo.write(
        "model.py",
        "import os, sys\n" + rude + "".join(model(name, code) for name, (code, _) in MISBEHAVIOUR.items()) + NET,
    )
    scan = repo.scan("model.py", "--batch-size", "2", "--timeout", "8", "--max-memory", "1.5")
    assert scan.status == 2 and scan.alarms("Net") == scan.alarms("Rude") == {"bn-small-batch"}
    for name, (_, words) in MISBEHAVIOUR.items():
        assert scan.model(name)["status"] == "failed" and words in scan.model(name)["reason"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_scan_leaves_no_process(repo, stop):
    repo.write("model.py", NET.replace("super().__init__()", "while True: pass"))
    process = subprocess.Popen(
        [sys.executable, "-m", "normaudit", "scan", "model.py"],
        cwd=repo.root,
        env=repo.environment,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    while not (workers := psutil.Process(process.pid).children()):
        time.sleep(0.1)
    time.sleep(1)
    process.send_signal(stop)
    assert process.wait(30) not in (0, 1) and b"Traceback" not in process.stderr.read()
    _, alive = psutil.wait_procs(workers, 5)
    assert not [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE]


def test_spawned_workers_give_the_same_result(repo):
    repo.write("model.py", SMALL_BATCH)
    assert (
        repo.scan("model.py", "--no-cache", NORMAUDIT_START_METHOD="spawn").document == repo.scan("model.py").document
    )
    assert repo.run("fix", "model.py", NORMAUDIT_START_METHOD="spawn").returncode == 0


@pytest.fixture
def two_files(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    files = [str(tmp_path / name) for name in "ab"]
    return dict.fromkeys(files, b"old"), dict.fromkeys(files, b"new")


@pytest.mark.parametrize(("step", "successes"), [("fsync", 3), ("replace", 1)])
def test_a_failed_write_changes_nothing(tmp_path, two_files, monkeypatch, step, successes):
    real, calls = getattr(writing.os, step), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == successes + 1:
            raise OSError(28, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(writing.os, step, failing)
    with pytest.raises(AuditError, match="nothing was written"):
        writing.write_all(*two_files)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old", b"old"]


def test_a_file_changed_since_the_scan_is_not_overwritten(tmp_path, two_files):
    (tmp_path / "b").write_bytes(b"mine")
    with pytest.raises(AuditError, match="changed since"):
        writing.write_all(*two_files)
    assert sorted(path.read_bytes() for path in tmp_path.iterdir()) == [b"mine", b"old"]


def test_a_loss_that_crashes_does_not_cost_the_set_up(repo):
    repo.write(
        "model.py", "import os\n" + SMALL_BATCH.replace("F.cross_entropy(model(x), y)", "(model(x), os.abort())")
    )
    scan = repo.scan("model.py")
    assert (scan.status, scan.setup("Net", "batch_size")) == (1, 2)


def test_the_time_limit_holds_for_a_script_that_keeps_building_models(repo):
    endless = "\nlist(map(lambda _: Net() and None, iter(int, 1)))\n"
    repo.write("model.py", NET + endless)
    scan = repo.scan("model.py", "--timeout", "2")
    assert scan.status == 2 and "still running" in scan.models[0]["reason"]


def test_a_report_never_replaces_source_or_half_a_file(repo, monkeypatch):
    repo.write("model.py", NET)
    before = repo.contents()
    for arguments in (("scan", "--output"), ("profile", "--csv"), ("fix", "--html")):
        done = repo.run(arguments[0], "model.py", arguments[1], "model.py")
        assert done.returncode == 2 and repo.contents() == before

    def disk_full(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing.Path, "write_bytes", disk_full)
    with pytest.raises(AuditError, match="No space"):
        writing.write_file(repo.root / "model.py", "new")
    assert repo.contents() == before


@pytest.mark.parametrize(
    ("name", "value"), [("head.weight", "nan"), ("conv.weight", "inf"), ("norm.running_var", "nan")]
)
def test_a_diverged_checkpoint_is_not_clean(repo, name, value):
    repo.write("model.py", NET)
    repo.write("train.py", NET + FIT + "model = Net()\nmodel.load_state_dict(torch.load('w.pt'))\nfit(model, 64)\n")
    spoil = f"state = model.Net().state_dict(); state[{name!r}][0] = float({value!r})"
    repo.python("-c", f"import model, torch; {spoil}; torch.save(state, 'w.pt')")
    for scan in (repo.scan("model.py:Net", "--weights", "w.pt"), repo.scan("train.py")):
        assert scan.status == 1 and scan.alarms() == {"non-finite-values"}
        assert any(f"{name} holds NaN or infinite" in finding["message"] for finding in scan.findings)


def test_pretrained_weights_stay_known_when_they_are_moved_or_copied():
    model = torch.nn.Linear(4, 4)
    mark_pretrained(model)
    with inits_pinned({model.weight: init_of(model.weight)}):
        model.weight.data = model.weight.data.clone()  # what a move to another device does
        assert init_of(model.weight).pretrained and init_of(copy_of(model).weight).pretrained
