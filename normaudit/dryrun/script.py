"""Runs a file as its author would: as the main program, from the right folder, with its imports in reach."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import random
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.project.outline import Outline
from normaudit.trace import frames
from normaudit.trace.patching import returning


def seed_everything() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


def set_up(job: Job, project: Project) -> dict[str, Any]:
    """Sets the import path, arguments and folder. Gives the variables of the module that the script is to run in."""
    path = job.script
    files = [candidate.file for candidate in job.wanted if not candidate.module]
    roots = project.import_roots([*([path] if path else []), *files])
    is_in_package = path is not None and any(name.startswith(".") for name in project.outline(path).imports)
    sys.path[:0] = map(str, dict.fromkeys([*([path.parent] if path and not is_in_package else []), *roots]))
    _prefer_own_folders(project, roots)
    sys.path += map(str, project.package_folders(files))
    sys.argv = [str(path or ""), *job.options.script_args]
    if path and not job.options.script_args and "fire" in project.outline(path).imports:
        words = job.steering.documented  # Fire has no parser to ask what it requires
        sys.argv += next((words[n + 1 :] for n, word in enumerate(words) if word.endswith(path.name)), ())
    os.chdir(job.folder)
    if path is None:
        return {}
    module = types.ModuleType("__main__" if job.as_main else path.stem)
    module.__file__ = str(path)
    if is_in_package:
        sys.path.append(str(path.parent))
        above = (root for root in roots if path.is_relative_to(root) and root != path.parent)
        top = next(above, path.parent.parent)
        sys.path.append(str(top))
        module.__package__ = ".".join(path.parent.relative_to(top).parts)
    sys.modules[module.__name__] = module
    if path.suffix == ".ipynb":
        vars(module).update(get_ipython=Placeholder("ipython"), display=returning(None))
    return vars(module)


def _prefer_own_folders(project: Project, roots: list[Path]) -> None:
    """A folder with no `__init__.py`, such as `datasets`, loses to an installed package that its authors lacked."""
    for folder in {path.parent for path in project.sources if path.parent.parent in roots}:
        if (folder / "__init__.py").exists() or folder.name in sys.modules:
            continue
        rival = importlib.machinery.PathFinder.find_spec(folder.name)
        if rival and rival.origin and not frames.is_users(rival.origin):
            own = {f"{folder.name}.{path.stem}" for path in project.sources if path.parent == folder}
            if any(not own.isdisjoint(outline.imports) for outline in project.readable):
                spec = importlib.machinery.ModuleSpec(folder.name, None, is_package=True)
                spec.submodule_search_locations = [str(folder)]
                sys.modules[folder.name] = importlib.util.module_from_spec(spec)


def _leads_to(module: str, path: Path) -> bool:
    """A folder's name may be no name of a package, or that of another one."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path


def evaluate(code: types.CodeType, scope: dict[str, Any]) -> None:
    if inspect.iscoroutine(cells := eval(code, scope)):  # Jupyter allows `await`
        importlib.import_module("asyncio").run(cells)


def entry_point(outline: Outline, scope: dict[str, Any]) -> Callable[[], object] | None:
    """Of a file whose training is started from elsewhere, as by a console script."""
    for name in ("main", "train", "run", "fit") if outline.trains and not outline.is_script else ():
        function = scope.get(name)
        if inspect.isfunction(function) and function.__code__.co_argcount == len(function.__defaults__ or ()):
            return function
    return None


class Script:
    def __init__(self, job: Job, project: Project, runtime: Runtime) -> None:
        self.job, self.project, self.runtime = job, project, runtime
        self.scope: dict[str, Any] = {}

    def run(self) -> None:
        self.scope = set_up(self.job, self.project)
        seed_everything()
        if (path := self.job.script) is None:
            return
        name = f"{self.scope.get('__package__')}.{path.stem}".removesuffix(".__init__")
        if self.scope.get("__package__") and not self.project.outline(path).is_script and _leads_to(name, path):
            # Its package may import it too, and a registry refuses a class that comes twice.
            self.scope = vars(importlib.import_module(name))
        else:
            evaluate(self.runtime.compile(path), self.scope)
        has_trained = self.runtime.observer.backwards
        if self.job.as_main and not has_trained and (start := entry_point(self.project.outline(path), self.scope)):
            with suppress(*self.runtime.errors):
                start()

    def scope_of(self, file: Path) -> dict[str, Any]:
        """The variables of the script, or of a module that it imported."""
        if file == self.job.script:
            return self.scope
        loaded = (vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType)
        return next((scope for scope in loaded if scope.get("__file__") == str(file)), {})
