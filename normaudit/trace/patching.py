"""Changes a library's attributes: for the length of a block, or as soon as it is imported."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from normaudit.trace import frames


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    missing = object()
    original = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is missing:
            with suppress(AttributeError):
                delattr(owner, name)
        else:
            setattr(owner, name, original)


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class Patches(ExitStack):
    """Changes that are undone together, the latest first."""

    def set(self, owner: object, name: str, value: object) -> None:
        self.enter_context(patched(owner, name, value))

    def wrap(self, owner: object, name: str, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
        """`wrapper` is given the function that is there. Its result keeps that one's name and signature."""
        real = getattr(owner, name)
        replacement = wrapper(real)
        if inspect.isfunction(replacement):
            functools.update_wrapper(replacement, real, updated=())
            with suppress(TypeError, ValueError):  # a built-in has none
                replacement.__signature__ = inspect.signature(real)  # type: ignore[attr-defined]
        self.set(owner, name, replacement)

    def after(self, kind: type, name: str, hook: Callable[[Any], None]) -> None:
        """Calls `hook` with the instance each time that a method returns."""

        def wrapper(real: Callable[..., Any]) -> Callable[..., Any]:
            def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = real(instance, *args, **kwargs)
                hook(instance)
                return result

            return method

        self.wrap(kind, name, wrapper)

    def for_users(self, owner: object, name: str, fake: Callable[..., Any]) -> None:
        """Replaces a function for the user's code only. Libraries still see the real machine."""

        def wrapper(real: Callable[..., Any]) -> Callable[..., Any]:
            def choose(*args: Any, **kwargs: Any) -> Any:
                return (fake if frames.is_users(sys._getframe(1).f_code.co_filename) else real)(*args, **kwargs)

            return choose

        if hasattr(owner, name):
            self.wrap(owner, name, wrapper)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        callbacks = self.waiting.pop(name)  # so that the search below does not come back here
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.waiting[name] = callbacks
        if spec and spec.loader and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                for callback in callbacks:
                    callback(sys.modules[name])

            spec.loader.exec_module = exec_module
        return spec


_WATCHER = _ImportWatcher()


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back with a module, now if it is loaded, and otherwise once something imports it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _WATCHER.waiting[name].append(callback)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
