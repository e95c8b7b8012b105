"""What a result depends on, and the state that those things are in now."""

from __future__ import annotations

import hashlib
import importlib.machinery
import os
import stat
from dataclasses import dataclass, field


@dataclass
class Dependencies:
    files: set[str] = field(default_factory=set)  # read, or listed
    probed: set[str] = field(default_factory=set)  # looked for
    import_folders: set[str] = field(default_factory=set)  # searched for modules, whether or not git ignores them
    variables: set[str] = field(default_factory=set)
    whole_environment: bool = False
    repeatable: bool = True  # False after a crash or a time-out, or if something was read that cannot be tracked

    def add(self, other: Dependencies) -> None:
        self.files |= other.files
        self.probed |= other.probed
        self.import_folders |= other.import_folders
        self.variables |= other.variables
        self.whole_environment |= other.whole_environment
        self.repeatable &= other.repeatable

    def state(self, more_files: set[str]) -> tuple[str, int]:
        """A digest of it all, and when the newest of the files changed."""
        files = self.files | more_files
        stamps = {path: _stamp(path, path in files) for path in sorted(files | self.probed)}
        modules = [(folder, _modules_in(folder)) for folder in sorted(self.import_folders)]
        names = self.variables | set(os.environ if self.whole_environment else ())
        variables = [(name, os.environ.get(name)) for name in sorted(names - {"HF_HUB_OFFLINE"})]
        digest = hashlib.sha256(repr((stamps, modules, variables)).encode("utf-8", "surrogateescape")).hexdigest()
        times = (*stamps.values(), *(_stamp(folder, True) for folder in self.import_folders))
        return digest, max((stamp[0] for stamp in times if stamp), default=0)


def _stamp(path: str, was_read: bool) -> tuple[int, ...] | None:
    """The change time moves even when a tool puts the modification time back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(status.st_mode) and not was_read:
        return ()
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


def _modules_in(folder: str) -> list[str]:
    suffixes = tuple(importlib.machinery.all_suffixes())
    try:
        return sorted(
            n for n in os.listdir(folder) if n.endswith(suffixes) or (n.isidentifier() and n != "__pycache__")
        )
    except OSError:
        return []
