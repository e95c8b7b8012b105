import shutil
import subprocess
import sys
from pathlib import Path

from programs import FIT, NET


def snapshot(folder):
    return {path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_the_shadow_behaves_as_a_real_file_system_and_changes_nothing(tmp_path):
    for seed in range(50):
        home = tmp_path / "guarded" / str(seed)
        (home / "d/e").mkdir(parents=True)
        for name in ("a", "d/a", "d/e/a"):
            (home / name).write_text(f"old {name}")
        (home / "link").symlink_to("d")
    shutil.copytree(tmp_path / "guarded", tmp_path / "plain", symlinks=True)
    (tmp_path / "scratch").mkdir()
    before = snapshot(tmp_path / "guarded")

    def log(mode):
        command = [sys.executable, Path(__file__).with_name("file_operations.py"), mode, tmp_path / "scratch"]
        return subprocess.run(command, cwd=tmp_path / mode, capture_output=True, text=True, check=True).stdout

    guarded, plain = log("guarded").splitlines(), log("plain").splitlines()
    assert len(guarded) == len(plain) == 50 * 25
    assert next(((one, other) for one, other in zip(guarded, plain) if one != other), None) is None
    assert snapshot(tmp_path / "guarded") == before


def test_a_script_reads_back_what_it_saved(repo):
    repo.write("old.txt", "64")
    script = """
import io, os, shutil, sqlite3, numpy, safetensors.torch
from multiprocessing import shared_memory

os.makedirs("runs/1")
os.chdir("runs/1")
shutil.move("../../old.txt", "size.txt")
assert not os.path.exists("../../old.txt")
torch.save({"size": int(open("size.txt").read()) // 2}, "state.part")
os.replace("state.part", "state.pt")
numpy.save("size", torch.load("state.pt")["size"] // 2)
safetensors.torch.save_file({"size": torch.tensor(int(numpy.load("size.npy")) // 2)}, "size.safetensors")
torch.save(safetensors.torch.load_file("size.safetensors"), buffer := io.BytesIO())
buffer.seek(0)
with sqlite3.connect("log.db") as database:
    database.execute(f"create table sizes as select {int(torch.load(buffer)['size']) // 2}")
block = shared_memory.SharedMemory(create=True, size=1)
block.buf[0] = sqlite3.connect("log.db").execute("select * from sizes").fetchone()[0]
with open("../../generated.py", "w") as file:
    print("SIZE =", (again := shared_memory.SharedMemory(block.name)).buf[0] - 1, file=file)
from generated import SIZE
fit(Net(), SIZE)
"""
    repo.write("train.py", NET + FIT + script)
    before = repo.contents()
    assert repo.scan("train.py").setup("Net", "batch_size") == 3 and repo.contents() == before
