"""Keeps a scan's result until anything that it depended on changes. Any trouble with the cache is only a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from normaudit import __version__
from normaudit.project.dependencies import Dependencies
from normaudit.project.files import list_files

_KEPT_ENTRIES = 200


def _state(roots: Iterable[Path], needs: Dependencies) -> tuple[str, int]:
    sources = (str(path) for root in roots for path in list_files(root))
    return needs.state({*sources, *(folder for folder in sys.path if "-packages" in folder)})


class Cache:
    def __init__(self, *request: Any) -> None:
        self.folder = Path(os.environ.get("NORMAUDIT_CACHE_DIR") or user_cache_path("normaudit"))
        machine = (sys.executable, sys.version, os.cpu_count())
        key = repr((__version__, machine, os.environ.get("PYTHONPATH"), os.getcwd(), request))
        self.path = self.folder / f"{hashlib.sha256(key.encode('utf-8', 'surrogateescape')).hexdigest()}.scan"
        self.started = time.time_ns()

    def load(self) -> Any:
        with contextlib.suppress(Exception):
            data = self.path.read_bytes()
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                roots, needs, digest, result = pickle.loads(data[32:])
                return result if _state(roots, needs)[0] == digest else None
        return None

    def store(self, result: Any, roots: list[Path], needs: Dependencies) -> None:
        if not needs.repeatable:
            return
        digest, newest = _state(roots, needs)
        if newest > self.started - 20_000_000:  # edited during the scan, within the clock's grain
            return
        data = pickle.dumps((roots, needs, digest, result))
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".scan", delete=False) as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(file.name, self.path)
            for old in sorted(self.folder.glob("*.scan"), key=os.path.getmtime)[:-_KEPT_ENTRIES]:
                old.unlink()
