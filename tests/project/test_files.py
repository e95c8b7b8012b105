"""Projects as people keep them: tracked files that match an ignore pattern, and untidy notebooks."""

import json
import subprocess

from conftest import IMPORTS
from programs import FIT, NET, SMALL_BATCH


def test_git_ignores_no_tracked_file(repo):
    repo.write("models/net.py", SMALL_BATCH)
    for command in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *command], cwd=repo.root, check=True)
    repo.write(".gitignore", "models/\n!\n")
    assert repo.scan().alarms() == {"bn-small-batch"}


def test_a_notebook_runs_as_in_jupyter_and_ci_points_into_its_json(repo):
    cells = [
        "%%writefile nets.py\n" + IMPORTS + NET,
        "import asyncio\nawait asyncio.sleep(0)",
        "def unfinished(",
        IMPORTS + FIT + "from nets import Net\nfit(Net(), 2)",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]}
    repo.write("run.ipynb", json.dumps(notebook, indent=1))
    (issue,) = json.loads(repo.run("scan", "--format", "gitlab").stdout)
    assert issue["check_name"] == "bn-small-batch"
    assert issue["location"]["lines"]["begin"] == repo.line_of("run.ipynb", "BatchNorm2d")
