"""Keeps user code in a worker from writing files, reaching the network or starting programs.

This stops accidents. It is no sandbox for hostile code.
"""

from __future__ import annotations

import builtins
import ctypes
import io
import os
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES_PATHS = {
    "os.mkdir": (0,),
    "os.remove": (0,),
    "os.rmdir": (0,),
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "os.truncate": (0,),
    "os.chmod": (0,),
    "os.chown": (0,),
    "os.utime": (0,),
    "shutil.rmtree": (0,),
    "sqlite3.connect": (0,),
}
_NETWORK = {
    "socket.connect",
    "socket.bind",
    "socket.getaddrinfo",
    "socket.gethostbyname",
    "socket.sendto",
    "urllib.Request",
}
_PROGRAMS = {
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.startfile",
    "os.kill",
}


class Refused(PermissionError):
    pass


def install(scratch: str, note_read: Callable[[str], Any]) -> None:
    """Only `scratch` stays writable. `note_read` is told of each file and folder that Python opens to read."""
    writable = tuple(os.path.join(os.path.realpath(folder), "") for folder in (scratch, "/proc"))
    os.environ.update(TMPDIR=scratch, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", MPLCONFIGDIR=scratch)
    os.environ.update(
        TRITON_CACHE_DIR=scratch, NUMBA_CACHE_DIR=scratch, TORCHINDUCTOR_CACHE_DIR=scratch, MPLBACKEND="agg"
    )
    tempfile.tempdir = scratch
    sys.dont_write_bytecode = True

    def allowed(path: Any) -> bool:
        if isinstance(path, int) or path in (os.devnull, ":memory:"):
            return True
        real = os.path.realpath(os.fsdecode(path))
        return os.path.join(real, "").startswith(writable) or Path(real).is_char_device()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir"):
            writes = event == "open" and args[2] & _WRITE_FLAGS
            if writes and not allowed(args[0]):
                raise Refused(f"a scan does not write files ({args[0]})")
            # The project's own file list covers what the import system sees in a folder.
            importing = event != "open" and sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
            if not writes and not importing and isinstance(args[0], str | os.PathLike):
                note_read(os.path.abspath(args[0]))
        elif event in _CHANGES_PATHS:
            in_open_folder = event in ("os.remove", "os.rmdir") and args[-1] not in (None, -1)
            if not in_open_folder and not all(allowed(args[position]) for position in _CHANGES_PATHS[event]):
                raise Refused(f"a scan does not change files ({args[0]})")
        elif event in _NETWORK:
            raise Refused("a scan does not download anything")
        elif event in _PROGRAMS and not _only_asks(args):
            raise Refused("a scan does not start other programs")

    _pretend_to_write(allowed)
    _restrict_in_kernel((*writable, "/dev"))  # CUDA and shared memory need it
    sys.addaudithook(audit)


def _only_asks(args: tuple[Any, ...]) -> bool:
    """The standard library runs these to find shared libraries and name the processor."""
    return bool(args) and isinstance(args[0], str) and os.path.basename(args[0]) in ("ldconfig", "uname")


def _pretend_to_write(allowed: Callable[[Any], bool]) -> None:
    """Log files and output folders appear to work, so that the code around them still runs."""
    real_open, real_mkdir, is_folder, exists = builtins.open, os.mkdir, os.path.isdir, os.path.exists
    made: set[str] = set()

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        file = os.fspath(file) if isinstance(file, os.PathLike) else file  # a stand-in is no file descriptor
        if set(mode) & set("wax") and "opener" not in kwargs and not allowed(file):
            file, mode = os.devnull, mode.replace("x", "w")
        return real_open(file, mode, *args, **kwargs)

    def mkdir(path: Any, *args: Any, **kwargs: Any) -> None:
        if allowed(path):
            real_mkdir(path, *args, **kwargs)
        else:
            made.add(os.path.abspath(path))

    def or_made(test: Callable[[Any], bool]) -> Any:
        return lambda path: test(path) or (not isinstance(path, int) and os.path.abspath(path) in made)

    builtins.open = io.open = open_
    os.mkdir, os.path.isdir, os.path.exists = mkdir, or_made(is_folder), or_made(exists)


def _restrict_in_kernel(writable: tuple[str, ...]) -> None:
    """Landlock (Linux 5.13) also stops C extensions, which Python's audit events do not see."""
    if sys.platform != "linux":
        return
    create_ruleset, add_rule, restrict_self, no_new_privileges = 444, 445, 446, 38
    libc = ctypes.CDLL(None)
    version = libc.syscall(create_ruleset, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return
    changes = 0b1_1111_1111_0010 | (version >= 2) << 13 | (version >= 3) << 14  # write, remove, make, move, truncate
    handled = struct.pack("QQ", changes, 0b11) if version >= 4 else struct.pack("Q", changes)  # and TCP
    ruleset = libc.syscall(create_ruleset, handled, ctypes.c_size_t(len(handled)), 0)
    for folder in filter(os.path.isdir, writable):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(add_rule, ruleset, 1, struct.pack("=Qi", changes, descriptor), 0)
        os.close(descriptor)
    libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(restrict_self, ruleset, 0)
    os.close(ruleset)
