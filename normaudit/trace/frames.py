"""Tells the user's code from libraries, on the call stack and in tracebacks."""

from __future__ import annotations

import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from normaudit.findings import AuditError, Location
from normaudit.project.outline import Outline

_PLUMBING = tuple(str(Path(folder)) + os.sep for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent))
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_libraries = [
    str(Path(folder)) + os.sep
    for folder in {
        *site.getsitepackages(),
        site.getusersitepackages(),
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    }
]


@cache
def is_plumbing(file: str) -> bool:
    """Torch, normaudit and generated code: never the place to report."""
    return file.startswith(("<", *_PLUMBING))


@cache
def is_users(file: str) -> bool:
    installed = file.startswith(tuple(_libraries)) or any(part.endswith("-packages") for part in Path(file).parts)
    return not installed and not is_plumbing(file) and not file.endswith((".pyx", ".pxi", ".pxd"))


def set_project(root: Path, own_files: Collection[Path]) -> None:
    """Code on the import path is a library's, however it was installed, if it is not the project's.

    `own_files` are given for a script that defines its own models, such as an example beside the library that it shows.
    """
    for folder in (Path(entry).resolve() for entry in sys.path if entry):
        outside = not (folder.is_relative_to(root) or root.is_relative_to(folder))
        if outside or (folder != root and folder.is_relative_to(root) and any(folder.glob("*.dist-info"))):
            _libraries.append(f"{folder}{os.sep}")
    settings = "".join(path.read_text("utf-8", "replace") for name in _BUILD_FILES if (path := root / name).is_file())
    for package in (file.parent for file in root.glob("*/__init__.py") if own_files):
        is_product = re.search(rf"""name *= *["']?{package.name.replace("_", "[-_]")}["'\n]""", settings)
        if is_product and not any(file.is_relative_to(package) for file in own_files):
            _libraries.append(f"{package}{os.sep}")
    is_users.cache_clear()


_outermost: list[FrameType] = []


def stop_walks_here() -> None:
    """A forked worker's stack still holds the launcher script, which is not the user's code."""
    _outermost.append(sys._getframe(1))


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame not in _outermost:
        yield frame
        frame = frame.f_back


def location_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)


def user_frame(frame: FrameType | None) -> FrameType | None:
    return next((f for f in walk(frame) if is_users(f.f_code.co_filename)), None)


def user_location(frame: FrameType | None) -> Location | None:
    caller = user_frame(frame)
    return location_of(caller) if caller else None


def user_stack(frame: FrameType | None) -> tuple[Location, ...]:
    """Outermost first."""
    return tuple(location_of(one) for one in walk(frame) if is_users(one.f_code.co_filename))[::-1]


def home_of(kind: type) -> Path | None:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file).resolve() if file else None


def receiver(frame: FrameType) -> object:
    """The `self` of a running method."""
    code = frame.f_code
    return frame.f_locals.get("self") if code.co_argcount and code.co_varnames[0] == "self" else None


def _imported_as(name: str | None, file: str) -> str | None:
    """An import inside `try` fails in silence, and leaves its names undefined."""
    try:
        return Outline(Path(file)).aliases.get(name or "")
    except AuditError:
        return None


def describe(error: BaseException) -> AuditError:
    """An exception in one line, at the innermost line of the user's code."""
    if isinstance(error, SyntaxError) and error.filename:
        return AuditError(f"SyntaxError: {error.msg}", Location(error.filename, error.lineno or 1))
    lines = [Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    location = next((line for line in reversed(lines) if is_users(line.file)), None)
    if isinstance(error, AuditError):
        return AuditError(error.message, error.location or location)
    if type(error) is NameError and location and (package := _imported_as(error.name, location.file)):
        return AuditError(f"the model needs {package}, whose import failed; install or repair it", location)
    text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split())[:300]
    return AuditError(f"{type(error).__name__}: {text}" if text else type(error).__name__, location)


def blame(error: BaseException) -> AuditError:
    """An error that passed through none of the user's code, and is not one that we raise on purpose, is ours."""
    described = describe(error)
    if isinstance(error, AuditError | MemoryError) or described.location:
        return described
    return AuditError(
        f"normaudit itself failed ({described.message}); please report it, with the output of NORMAUDIT_DEBUG=1"
    )
