"""Points Python's file functions at the shadow. pathlib, shutil, glob and tempfile are built on these."""

from __future__ import annotations

import functools
import importlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from normaudit.guard.shadow import WRITE_FLAGS, Shadow, real

_READERS = {  # with whether each follows a link
    **dict.fromkeys(("stat", "access", "statvfs", "listxattr", "getxattr"), True),
    **dict.fromkeys(("lstat", "readlink"), False),
}
_SETS_METADATA = "chmod fchmod lchmod chown fchown lchown chflags lchflags utime setxattr removexattr".split()
_UNTOUCHED = ("_io", "posix", "nt")  # the import system reads through these
_open_file = io.open


def _is_descriptor(file: Any) -> bool:
    return isinstance(file, int) and not isinstance(file, os.PathLike)  # a placeholder is both


def _plain(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


class _Redirected:
    """Passes for a built-in function: it has the same signature, and does not become a method inside a class."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._replacement = replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._replacement(*args, **kwargs)
        except OSError as error:
            if error.filename is not None and args:
                error.filename = _plain(args[0])
            raise


class _Entry:
    """An `os.DirEntry` for a folder with changes."""

    def __init__(self, name: Any, path: Any, logical: str) -> None:
        self.name, self.path, self._logical = name, path, logical

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._logical, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._logical)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._logical) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._logical) and (follow_symlinks or not self.is_symlink())


class _Entries(Iterator[_Entry]):
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *error: Any) -> None:
        self._entries = iter(())

    __exit__ = close


class _Functions:
    """The functions of `os` that take a path, under their own names."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        shadow = self._shadow
        if not flags & WRITE_FLAGS:
            descriptor = real.open(shadow.for_reading(path, dir_fd), flags, mode)
            shadow.open_folders.pop(descriptor, None)
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                shadow.open_folders[descriptor] = shadow.resolve(path, dir_fd)
            return descriptor
        logical = shadow.resolve(path, dir_fd)
        if logical.endswith(".py") and not logical.startswith(shadow.scratch):
            self._show_to_imports()
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return real.open(shadow.for_creating(logical), flags, mode)
        creates = os.O_CREAT if shadow.mode(logical) and not stat.S_ISDIR(shadow.mode(logical)) else 0
        return real.open(shadow.for_writing(logical, keep=not flags & os.O_TRUNC), flags | creates, mode)

    def _show_to_imports(self) -> None:
        """Only once a script writes a module, since it slows every import."""
        vars(importlib.import_module(os.name)).update(stat=os.stat, listdir=os.listdir)
        importlib.invalidate_caches()

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        real.mkdir(self._new(path, dir_fd))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        real.symlink(src, self._new(dst, dir_fd), target_is_directory)

    def link(self, src: Any, dst: Any, **options: Any) -> None:
        source = self._shadow.for_writing(self._shadow.resolve(src, options.get("src_dir_fd")), keep=True)
        real.link(source, self._new(dst, options.get("dst_dir_fd")))

    def _new(self, path: Any, dir_fd: int | None) -> str:
        return self._shadow.for_creating(self._shadow.resolve(path, dir_fd, follow=False))

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.remove(self._shadow.resolve(path, dir_fd, follow=False), is_folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._shadow.remove(self._shadow.resolve(path, dir_fd, follow=False), is_folder=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        resolve = functools.partial(self._shadow.resolve, follow=False)
        self._shadow.rename(resolve(src, src_dir_fd), resolve(dst, dst_dir_fd))

    unlink, replace = remove, rename

    def truncate(self, path: Any, length: int) -> None:
        with open(path, "r+b", closefd=not _is_descriptor(path)) as file:
            file.truncate(length)

    def chdir(self, path: Any) -> None:
        self._shadow.change_folder(self._folder(path))

    def getcwd(self) -> str:
        return self._shadow.working_folder()

    def _folder(self, path: Any) -> str:
        return (
            self._shadow.resolve(os.curdir, path) if _is_descriptor(path) else self._shadow.resolve(path or os.curdir)
        )

    def listdir(self, path: Any = None) -> list[Any]:
        path = _plain(path)
        if self._shadow.is_empty:
            return real.listdir(path)
        names = self._shadow.names(self._folder(path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        path = _plain(path)
        if self._shadow.is_empty:
            return real.scandir(path)
        folder, prefix = self._folder(path), "" if _is_descriptor(path) else path or os.curdir
        return _Entries(
            [_Entry(n, os.path.join(prefix, n), os.path.join(folder, os.fsdecode(n))) for n in self.listdir(path)]
        )


def _read(shadow: Shadow, name: str, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> Any:
    if not _is_descriptor(path):
        path = shadow.for_reading(path, dir_fd, options.get("follow_symlinks", _READERS[name]))
    return getattr(real, name)(path, *args, **options)


def _drop_metadata(path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
    """Modes, owners, times and attributes are accepted for any file that exists, and not kept."""
    os.stat(path, dir_fd=dir_fd, follow_symlinks=options.get("follow_symlinks", True))


def _open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    settings = (mode, buffering, encoding, errors, newline, closefd)
    if _is_descriptor(file):
        return _open_file(file, *settings, opener)
    name, opener = os.fspath(file), opener or functools.partial(os.open, mode=0o666)
    # The audit hook sees the first argument, and then the path that the opener really opens.
    stream: Any = _open_file(os.devnull, *settings, lambda _, flags: opener(name, flags))
    binary = getattr(stream, "buffer", stream)
    getattr(binary, "raw", binary).name = name
    return stream


def redirect_file_functions(shadow: Shadow) -> None:
    functions = _Functions(shadow)
    replacements: dict[str, Any] = {name: getattr(functions, name) for name in vars(_Functions) if name[0] != "_"}
    replacements |= {name: functools.partial(_read, shadow, name) for name in _READERS}
    replacements |= dict.fromkeys(_SETS_METADATA, _drop_metadata)
    pairs = [
        (_open_file, _open),
        *((getattr(os, name), new) for name, new in replacements.items() if hasattr(os, name)),
    ]
    redirected = {id(old): _Redirected(old, new) for old, new in pairs}
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.update([redirected[id(function)] for function in supported if id(function) in redirected])
    for holder in _holders():
        for name, value in list(vars(holder).items()):
            if new := redirected.get(id(value.__func__ if isinstance(value, staticmethod) else value)):
                with suppress(TypeError):  # a built-in class
                    setattr(holder, name, new)
    if os.name == "nt":  # where these do not call os.stat
        generic = importlib.import_module("genericpath")
        vars(os.path).update(exists=generic.exists, isdir=generic.isdir, isfile=generic.isfile)


def _holders() -> Iterator[Any]:
    """The standard library keeps its own references to these functions, in modules and in a few classes."""
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names and name not in _UNTOUCHED and hasattr(module, "__dict__"):
            yield module
            if package in ("pathlib", "glob", "tempfile"):
                yield from (value for value in list(vars(module).values()) if isinstance(value, type))
