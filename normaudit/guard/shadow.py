"""A copy-on-write view of the file system, whose changes live in the scratch folder.

A path as the script names it is *logical*. Its *copy* is in the shadow folder, and its *original* is the real file,
unless the script has removed or moved that. A copy hides the original, and folders show the entries of both.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
MAX_COPIED_BYTES = 1_000_000_000
_MAX_LINKS = 40
real = SimpleNamespace(**vars(os))  # its functions as they are before they are redirected


class Refused(PermissionError):
    """Something that a scan does not let code do."""


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _mode(path: str | None) -> int:
    """0 if nothing is there."""
    try:
        return real.lstat(path).st_mode if path else 0
    except OSError:
        return 0


class Shadow:
    """`on_lookup` is told of each path whose real state matters to the script."""

    def __init__(self, scratch: str, on_lookup: Callable[[str], None]) -> None:
        self.scratch, self.on_lookup = scratch, on_lookup
        self.root = os.path.join(scratch, "shadow")
        self.is_empty = True
        self.open_folders: dict[int, str] = {}
        self._folders: set[str] = set()  # known to be no links, since every import passes through them
        self._logical: dict[str, str] = {}  # of the working folder
        self._originals: dict[str, str | None] = {}  # where a moved path came from; None for a removed one

    def working_folder(self) -> str:
        return self._logical.get(real.getcwd()) or real.getcwd()

    def absolute(self, path: Any, dir_fd: int | None = None) -> str:
        name = os.fsdecode(path)
        if not name:
            raise _error(errno.ENOENT, name)
        if not os.path.isabs(name):
            if dir_fd is not None and dir_fd not in self.open_folders:
                raise Refused(f"a scan cannot tell which folder holds {name}")
            name = os.path.join(self.working_folder() if dir_fd is None else self.open_folders[dir_fd], name)
        self.on_lookup(name)
        return name

    def resolve(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """The logical path with no links in it, so that each file has one name."""
        drive, name = os.path.splitdrive(self.absolute(path, dir_fd))
        done, waiting, links = drive + os.sep, _parts(name), 0
        while waiting:
            if waiting[-1] in (os.curdir, os.pardir) and not stat.S_ISDIR(self.mode(done)):
                raise self._missing(os.path.join(done, waiting[-1]))
            step = os.path.normpath(os.path.join(done, waiting.pop()))
            # The links in /proc lead to pipes and deleted files, which have no path.
            if (waiting or follow) and not is_within(step, "/proc") and self._is_link(step):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP, name)
                drive, name = os.path.splitdrive(os.path.join(done, real.readlink(self.locate(step))))
                done, waiting = drive + os.sep, waiting + _parts(name)
            else:
                done = step
        return done

    def _is_link(self, path: str) -> bool:
        if path in self._folders:
            return False
        mode = _mode(self.locate(path))
        if stat.S_ISDIR(mode):
            self._folders.add(path)
        return stat.S_ISLNK(mode)

    def locate(self, path: str) -> str:
        """Where a logical path is read. A real folder stands for itself, since C extensions see only real ones."""
        copy, original = self._copy(path), self._original(path)
        mode = _mode(copy)
        merged = stat.S_ISDIR(mode) and stat.S_ISDIR(_mode(original))
        return original if original and (merged or not mode) else copy

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        return self.absolute(path, dir_fd) if self.is_empty else self.locate(self.resolve(path, dir_fd, follow))

    def for_writing(self, path: str, keep: bool) -> str:
        """Where a logical path is written. `keep` carries the original's contents over."""
        source = self.locate(path)
        if source == os.devnull:
            return source
        copy, mode = self._prepare(path), _mode(source)
        if stat.S_ISDIR(mode):
            return copy if source == copy else self._make_folder(copy)
        if source != copy and stat.S_ISREG(mode) and keep:
            if real.stat(source).st_size > MAX_COPIED_BYTES:
                raise Refused(f"a scan does not open a file of over 1 GB for writing ({path}); open it to read only")
            with (
                open(real.open(source, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as old,
                open(copy, "wb") as new,
            ):
                shutil.copyfileobj(old, new)
        return copy

    def for_creating(self, path: str) -> str:
        if self.mode(path):
            raise _error(errno.EEXIST, path)
        return self._prepare(path)

    def mode(self, path: str) -> int:
        return _mode(self.locate(path))

    def names(self, folder: str) -> list[str]:
        names = dict.fromkeys(real.listdir(self.locate(folder)))
        if stat.S_ISDIR(_mode(self._copy(folder))):
            names |= dict.fromkeys(real.listdir(self._copy(folder)))
        changed = {os.path.basename(path) for path in self._originals if os.path.dirname(path) == folder}
        names |= dict.fromkeys(sorted(changed))
        return [name for name in names if name not in changed or self.mode(os.path.join(folder, name))]

    def change_folder(self, path: str) -> None:
        real.chdir(self.locate(path))
        self._logical = {real.getcwd(): path}

    def remove(self, path: str, is_folder: bool) -> None:
        mode = self.mode(path)
        if not mode:
            raise self._missing(path)
        if stat.S_ISDIR(mode) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.names(path):
            raise _error(errno.ENOTEMPTY, path)
        if _mode(copy := self._copy(path)):
            (real.rmdir if is_folder else real.unlink)(copy)
        self._move_originals(path, None)

    def rename(self, source: str, target: str) -> None:
        """No contents are copied: the target points at the source's original."""
        mode = self.mode(source)
        if not mode or is_within(os.path.dirname(target), source):
            raise _error(errno.EINVAL if mode else errno.ENOENT, source)
        if source == target:
            return
        destination = self._prepare(target)
        if self.mode(target):
            self.remove(target, stat.S_ISDIR(mode))
        if _mode(self._copy(source)):
            self._move_copy(self._copy(source), destination)
        self._move_originals(source, target)

    @staticmethod
    def _move_copy(source: str, target: str) -> None:
        """Before Linux 5.19, Landlock lets nothing move from one folder to another."""
        try:
            real.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV or not stat.S_ISREG(_mode(source)):
                raise
            shutil.copyfile(source, target)
            real.unlink(source)

    def _move_originals(self, source: str, target: str | None) -> None:
        self._folders.clear()
        moved = {path: self._original(path) for path in (source, *self._originals) if is_within(path, source)}
        for path, original in moved.items():
            self._originals.pop(path, None)
            if target and (path != source or self._is_real(original)):
                self._originals[target + path[len(source) :]] = original
        if self._is_real(self._original(source)):
            self._originals[source] = None
        self.is_empty = self.is_empty and not self._originals

    def _missing(self, path: str) -> OSError:
        return _error(errno.ENOTDIR if stat.S_ISREG(self.mode(os.path.dirname(path))) else errno.ENOENT, path)

    def _is_real(self, path: str | None) -> bool:
        return bool(path and _mode(path) and not is_within(path, self.scratch))

    def _copy(self, path: str) -> str:
        if is_within(path, self.scratch):
            return path
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self.root, drive.strip(":\\/"), rest.lstrip(os.sep))

    def _original(self, path: str) -> str | None:
        above = path
        while self._originals and above not in self._originals and above != os.path.dirname(above):
            above = os.path.dirname(above)
        original = self._originals.get(above, above)
        return original and original + path[len(above) :]

    def _prepare(self, path: str) -> str:
        """The place for a path's copy, with the folders above it made."""
        if not stat.S_ISDIR(self.mode(os.path.dirname(path))):
            raise self._missing(path)
        copy = self._copy(path)
        self.is_empty = self.is_empty and copy == path
        self._make_folder(os.path.dirname(copy))
        return copy

    def _make_folder(self, folder: str) -> str:
        if not _mode(folder):
            self._make_folder(os.path.dirname(folder))
            real.mkdir(folder)
        return folder


def _parts(path: str) -> list[str]:
    """Last first."""
    return [part for part in path.replace(os.altsep or os.sep, os.sep).split(os.sep) if part][::-1]
