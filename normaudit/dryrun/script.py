"""Runs a file as its author would: as the main program, from the right folder, with its imports in reach."""

from __future__ import annotations

import importlib
import inspect
import os
import random
import sys
import types
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.trace.patching import returning


def seed_everything() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


class Script:
    def __init__(self, job: Job, project: Project, runtime: Runtime) -> None:
        self.job, self.project, self.runtime = job, project, runtime
        self.scope: dict[str, Any] = {}

    def run(self) -> None:
        path = self.job.script
        files = [candidate.file for candidate in self.job.wanted if not candidate.module]
        roots = self.project.import_roots([*([path] if path else []), *files])
        sys.path[:0] = map(str, dict.fromkeys([*([path.parent] if path else []), *roots]))
        sys.path += map(str, self.project.package_folders(files))
        sys.argv = [str(path or ""), *self.job.options.script_args]
        if path and not self.job.options.script_args and "fire" in self.project.outline(path).imports:
            words = self.job.steering.documented  # Fire has no parser to ask what it requires
            sys.argv += next((words[n + 1 :] for n, word in enumerate(words) if word.endswith(path.name)), ())
        os.chdir(self.job.folder)
        seed_everything()
        if path is None:
            return
        outline = self.project.outline(path)
        module = types.ModuleType("__main__" if self.job.as_main else path.stem)
        module.__file__ = str(path)
        if any(name.startswith(".") for name in outline.imports):
            above = (root for root in roots if path.is_relative_to(root) and root != path.parent)
            top = next(above, path.parent.parent)
            sys.path.append(str(top))
            module.__package__ = ".".join(path.parent.relative_to(top).parts)
        sys.modules[module.__name__] = module
        self.scope = vars(module)
        if path.suffix == ".ipynb":
            self.scope.update(get_ipython=Placeholder("ipython"), display=returning(None))
        if inspect.iscoroutine(cells := eval(self.runtime.compile(path), self.scope)):  # Jupyter allows `await`
            importlib.import_module("asyncio").run(cells)
        if self.job.as_main and not self.runtime.observer.backwards and outline.trains and not outline.is_script:
            self._call_entry_point()

    def _call_entry_point(self) -> None:
        """A file whose training is started from elsewhere, as by a console script."""
        for name in ("main", "train", "run", "fit"):
            function = self.scope.get(name)
            if inspect.isfunction(function) and function.__code__.co_argcount == len(function.__defaults__ or ()):
                with suppress(*self.runtime.errors):
                    function()
                return

    def scope_of(self, file: Path) -> dict[str, Any]:
        """The variables of the script, or of a module that it imported."""
        if file == self.job.script:
            return self.scope
        loaded = (vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType)
        return next((scope for scope in loaded if scope.get("__file__") == str(file)), {})
