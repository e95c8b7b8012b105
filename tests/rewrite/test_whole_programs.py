"""Generated projects are really run before and after `fix --write`. FIX_SEEDS=40 tries more of them."""

import json
import os
import runpy
import sys

from conftest import Repository
from whole_programs import project


def really_run(repo, files, monkeypatch):
    """What the scripts found out about themselves, from a start with no checkpoint."""
    (repo.root / "best.pt").unlink(missing_ok=True)
    with monkeypatch.context() as patch:
        patch.chdir(repo.root)
        patch.syspath_prepend(repo.root)
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            return [runpy.run_path(name)["facts"] for name in ("train.py", "serve.py") if name in files]
        finally:
            sys.modules.pop("model", None)


def test_most_programs_are_repaired_and_none_is_broken(tmp_path, monkeypatch):
    seeds, declined = range(int(os.environ.get("FIX_SEEDS", 8))), {}
    for seed in seeds:
        repo, (rule, files) = Repository(tmp_path / str(seed)), project(seed)
        crashes = rule == "bn-single-value"  # so a training set without the last batch shows what is to be kept
        for name, text in files.items():
            repo.write(name, text.replace("loader(65", "loader(64"))
        before = really_run(repo, files, monkeypatch)
        if crashes:
            repo.write("train.py", files["train.py"])
        document = json.loads(repo.run("fix", ".", "--write", "--format", "json", "--device", "cpu").stdout)
        found = [{f["rule"] for m in document["models"] for f in m[when]["findings"]} for when in ("before", "after")]
        assert rule in found[0], seed
        if not document["written"]:
            declined[seed] = [entry["reason"] for model in document["models"] for entry in model["declined"]]
            assert "running_mean" in files["train.py"], declined
            continue
        assert rule not in found[1] and really_run(repo, files, monkeypatch) == before, seed
    print(f"repaired {len(seeds) - len(declined)} of {len(seeds)}", declined)
    assert len(declined) <= len(seeds) / 4, declined
