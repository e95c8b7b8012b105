"""Watches the user's model classes and factories being called, and completes the arguments that are placeholders."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from normaudit.dryrun.arguments import Arguments
from normaudit.dryrun.placeholders import MissingLayer, Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.findings import AuditError
from normaudit.observe.events import ModelBuilt
from normaudit.project.candidates import Candidate
from normaudit.project.job import Job
from normaudit.trace import frames
from normaudit.trace.patching import Patches
from normaudit.trace.recorder import unwrap


class Construction:
    """`announce` is told which wanted model is being built, so that a hang or crash can be laid at its door."""

    def __init__(
        self, job: Job, runtime: Runtime, arguments: Arguments, announce: Callable[[Candidate | None], None]
    ) -> None:
        self.job, self.runtime, self.arguments, self.announce = job, runtime, arguments, announce
        self.instances: dict[Candidate, list[nn.Module]] = {}
        self.outermost: list[nn.Module] = []  # those that were not built as part of another
        self.errors: dict[Candidate, AuditError] = {}

    def install(self, patches: Patches) -> None:
        def accepting_placeholders(add: Callable[..., None]) -> Callable[..., None]:
            def add_module(parent: nn.Module, name: str, module: Any) -> None:
                add(parent, name, MissingLayer(module) if isinstance(module, Placeholder) and module._gap else module)

            return add_module

        def strictly(apply: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
            def strict_apply(module: nn.Module, fn: Callable[[nn.Module], None]) -> nn.Module:
                with self.runtime.model_code():
                    return apply(module, fn)

            return strict_apply

        def watch_class(kind: Any, **kwargs: Any) -> None:
            super(nn.Module, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
            callers = (frame.f_code for frame in frames.walk(sys._getframe(1)))
            file = next(code.co_filename for code in callers if code.co_name not in ("__new__", "__init_subclass__"))
            if frames.is_users(file):
                self._watch_class(patches, kind, file)

        patches.wrap(nn.Module, "add_module", accepting_placeholders)
        patches.wrap(nn.Module, "apply", strictly)
        patches.set(nn.Module, "__init_subclass__", classmethod(watch_class))
        self.runtime.watch, self.runtime.call_with_defaults = self._watch_factory, self.call_with_defaults

    def _candidate_for(self, file: str, name: str) -> Candidate | None:
        return next((c for c in self.job.wanted if (c.name, str(c.file), c.module) == (name, file, None)), None)

    def _watch_class(self, patches: Patches, kind: Any, file: str) -> None:
        candidate = self._candidate_for(file, kind.__name__)
        crashes = any((c.name, str(c.file)) == (kind.__name__, file) for c in self.job.crashed)

        def watching(construct: Callable[..., None]) -> Callable[..., None]:
            def __init__(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
                own = candidate if type(module) is kind else None
                if crashes:
                    raise AuditError(f"{kind.__name__} hangs or crashes")
                if own is None and self.runtime.in_model:
                    return construct(module, *args, **kwargs)
                self._build(own, construct, (module, *args), kwargs, module)

            return __init__

        if candidate or "__init__" in vars(kind):
            patches.wrap(kind, "__init__", watching)
        for name in _methods_that_may_run_layers(kind):
            patches.wrap(kind, name, functools.partial(self.runtime.observer.watching, method=name))

    def _watch_factory(self, function: Any) -> Any:
        candidate = self._candidate_for(sys._getframe(1).f_code.co_filename, getattr(function, "__name__", ""))

        @functools.wraps(function)
        def factory(*args: Any, **kwargs: Any) -> Any:
            return self._build(candidate, function, args, kwargs)

        return factory if candidate else function

    def _build(
        self,
        candidate: Candidate | None,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        module: Any = None,
    ) -> Any:
        outermost, decided = not self.runtime.in_model, len(self.runtime.decisions)
        try:
            overrides = self.job.options.args if candidate else {}
            args, kwargs, assumed = self.arguments.complete(function, args, kwargs, overrides, fill=False)
            if candidate:
                self.announce(candidate)
            with self.runtime.model_code():
                result = function(*args, **kwargs)
        except self.runtime.errors as error:
            if candidate:
                self.errors.setdefault(candidate, frames.describe(error))
            raise
        finally:
            if candidate and outermost:
                self.announce(None)
        if (model := _model_in(result if module is None else module)) is not None:
            gaps = tuple(self.runtime.decisions[decided:][:1])
            self.runtime.observer.log.append(ModelBuilt(model, outermost, assumed, gaps))
            self.outermost += [model] * outermost
            if candidate:
                self.instances.setdefault(candidate, []).append(model)
        return result

    def call_with_defaults(self, function: Any, candidate: Candidate | None = None) -> Any:
        overrides = self.job.options.args if candidate else {}
        args, kwargs, assumed = self.arguments.complete(function, (), {}, overrides, fill=True)
        result = self._build(candidate, function, args, kwargs) if candidate else function(*args, **kwargs)
        if (model := _model_in(result)) is not None:
            self.runtime.observer.log.append(ModelBuilt(model, False, assumed))
        return result


def _model_in(result: Any) -> nn.Module | None:
    parts = result if isinstance(result, tuple | list) else [result]
    return next((unwrap(part) for part in parts if isinstance(part, nn.Module)), None)


def _methods_that_may_run_layers(kind: type) -> list[str]:
    """A trainer's hooks are the script's work, and the calls of the model come inside them."""
    return [
        name
        for name, value in vars(kind).items()
        if inspect.isfunction(value)
        and not inspect.isgeneratorfunction(value)
        and (name == "forward" or not (hasattr(nn.Module, name) or name.startswith(("_", "on_")) or "step" in name))
    ]
