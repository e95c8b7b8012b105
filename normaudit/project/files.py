"""The files of a project."""

from __future__ import annotations

import ast
import json
import os
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from normaudit.findings import AuditError, Location
from normaudit.project import notebooks

MAX_SOURCE_BYTES = 5_000_000
MAX_NOTEBOOK_BYTES = 200_000_000
MAX_FILES = 200_000
SOURCE_SUFFIXES = (".py", ".ipynb")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg", "normaudit.toml")
SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
DOCUMENT_SUFFIXES = (".md", ".MD", ".rst")
_KEPT = (*SOURCE_SUFFIXES, *CONFIG_SUFFIXES, *SHELL_SUFFIXES, *DOCUMENT_SUFFIXES)
_NEVER_SOURCE = {"__pycache__", "node_modules", "site-packages"}


def find_root(target: Path) -> Path:
    """The repository around a file; failing that, the working directory or the top of its package."""
    folder = target if target.is_dir() else target.parent
    too_wide = {Path.home(), Path(folder.anchor)}
    around = [parent for parent in (folder, *folder.parents) if parent not in too_wide]
    for markers in (_ROOT_MARKERS[:1], _ROOT_MARKERS[1:]):
        for parent in around:
            if any((parent / marker).exists() for marker in markers):
                return parent
    if Path.cwd() in around:
        return Path.cwd()
    while (folder / "__init__.py").exists() and folder.parent != folder:
        folder = folder.parent
    return folder


def list_files(root: Path) -> list[Path]:
    """Source, configuration and launch files, less what git ignores, hidden folders and environments."""
    found = []
    for path in _walk(root, [], recurse=root not in (Path.home(), Path(root.anchor))):
        found.append(path)
        if len(found) > MAX_FILES:
            raise AuditError(f"{root} is past the limit of {MAX_FILES:,} source and configuration files")
    return sorted({*found, *_tracked(root)})


def _tracked(root: Path) -> Iterator[Path]:
    """Git ignores no file that it tracks, whatever the patterns say."""
    if (root / ".git").exists():
        command = [
            "git",
            "-c",
            "core.fsmonitor=",
            "-c",
            f"safe.directory={root}",
            "ls-files",
            "-zci",
            "--exclude-standard",
        ]
        with suppress(OSError):
            for name in os.fsdecode(subprocess.run(command, cwd=root, capture_output=True).stdout).split("\0"):
                hidden = any(part.startswith(".") or part in _NEVER_SOURCE for part in name.split("/"))
                if name.endswith(_KEPT) and not hidden and (root / name).is_file():
                    yield root / name


def _walk(folder: Path, ignores: list[tuple[Path, Any]], recurse: bool = True) -> Iterator[Path]:
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError:
        return
    if "pyvenv.cfg" in entries or "conda-meta" in entries:
        return
    if ".gitignore" in entries:
        from pathspec import GitIgnoreSpec

        lines = (folder / ".gitignore").read_text("utf-8-sig", "surrogateescape").splitlines()
        ignores = [
            (
                folder,
                GitIgnoreSpec.from_lines(line for line in lines if not line.endswith("\\") and line.strip() != "!"),
            ),
            *ignores,
        ]
    for name, entry in entries.items():
        is_folder = entry.is_dir(follow_symlinks=False)
        wanted = recurse and name not in _NEVER_SOURCE if is_folder else name.endswith(_KEPT) and entry.is_file()
        if name.startswith(".") or not wanted:
            continue
        verdicts = (
            spec.check_file(entry.path[len(str(base)) + 1 :] + "/" * is_folder).include for base, spec in ignores
        )
        if not next((verdict for verdict in verdicts if verdict is not None), False):
            yield from _walk(folder / name, ignores) if is_folder else (folder / name,)


def read_source(path: Path, data: bytes | None = None) -> str:
    """A file's code as Python reads it. A notebook gives its code cells, one after the other."""
    limit = MAX_NOTEBOOK_BYTES if path.suffix == ".ipynb" else MAX_SOURCE_BYTES
    start = Location(str(path), 1)
    try:
        if path.stat().st_size > limit:
            raise AuditError(f"the file is past the limit of {limit // 1_000_000} MB", start)
        data = path.read_bytes() if data is None else data
        return notebooks.code_of(json.loads(data)) if path.suffix == ".ipynb" else decode_source(data)
    except (OSError, SyntaxError, ValueError, LookupError, TypeError) as error:
        raise AuditError(f"cannot read the file: {error}", start) from None


def parse(path: Path, text: str | bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the user's escapes, in files that they did not name
            return ast.parse(text, str(path))
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise AuditError(f"SyntaxError: {getattr(error, 'msg', error)}", Location(str(path), line)) from None
