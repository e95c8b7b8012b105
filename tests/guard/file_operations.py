"""Applies seeded random file operations to the working folder, and prints what each gave. `guarded` uses the shadow."""

import glob
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/a", "n", "n/a", "link", "link/a", "d/../b"]


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def overwrite_start(path):
    with open(path, "r+") as file:
        file.write("#")


def save_atomically(folder, target):
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write("atomic")
    try:
        os.replace(file.name, target)
    finally:
        Path(file.name).unlink(missing_ok=True)


def from_inside(folder):
    home = os.getcwd()
    os.chdir(folder)
    try:
        Path("a").write_text("inside")
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir())
    finally:
        os.chdir(home)


def copy_tree(source, target):
    if not os.path.realpath(target).startswith(os.path.realpath(source)):
        shutil.copytree(source, target, symlinks=True)


OPERATIONS = [
    lambda p, q: Path(p).write_text(q),
    lambda p, q: append(p, q),
    lambda p, q: overwrite_start(p),
    lambda p, q: open(p, "x").close(),
    lambda p, q: Path(p).touch(),
    lambda p, q: os.truncate(p, 1),
    lambda p, q: os.mkdir(p),
    lambda p, q: os.makedirs(p, exist_ok=True),
    lambda p, q: os.remove(p),
    lambda p, q: os.rmdir(p),
    lambda p, q: shutil.rmtree(p),
    lambda p, q: os.replace(p, q),
    lambda p, q: os.replace(p, q),
    lambda p, q: shutil.copy2(p, q),
    lambda p, q: os.symlink(os.path.basename(q), p),
    lambda p, q: sorted(glob.glob(f"{p}/*")),
    lambda p, q: sorted(map(str, Path(p).iterdir())),
    save_atomically,
    lambda p, q: from_inside(p),
    copy_tree,
]


def tree():
    found = {}
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            found[str(path)] = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()
    return sorted(found.items())


def run(seed):
    choose = random.Random(seed).choice
    for _ in range(25):
        operation, first, second = choose(OPERATIONS), choose(NAMES), choose(NAMES)
        try:
            result = operation(first, second)
        except OSError:
            result = "error"
        print(json.dumps([seed, OPERATIONS.index(operation), first, second, result, tree()]))


if __name__ == "__main__":
    if sys.argv[1] == "guarded":
        from normaudit import guard

        guard.install(sys.argv[2])
    top = os.getcwd()
    for name in sorted(os.listdir()):
        os.chdir(os.path.join(top, name))
        run(int(name))
