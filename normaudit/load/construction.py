"""Watches the user's model classes and factories being called."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from normaudit.findings import AuditError
from normaudit.load.building import Arguments
from normaudit.load.calls import Calls, methods_to_intercept
from normaudit.load.runtime import Runtime
from normaudit.load.unknown import MissingLayer, Unknown
from normaudit.project.candidates import Candidate
from normaudit.project.job import Job
from normaudit.trace import frames
from normaudit.trace.recorder import unwrap


class Construction:
    """`announce` is told which wanted model is being built, so that a hang or crash can be laid at its door."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        calls: Calls,
        arguments: Arguments,
        announce: Callable[[Candidate | None], None],
    ) -> None:
        self.job, self.runtime, self.calls, self.arguments, self.announce = job, runtime, calls, arguments, announce
        self.instances: dict[Candidate, list[nn.Module]] = {}
        self.outermost: list[nn.Module] = []  # those that were not built as part of another
        self.assumed: dict[nn.Module, dict[str, Any]] = {}
        self.errors: dict[Candidate, AuditError] = {}
        self.failed_inits: dict[nn.Module, AuditError] = {}

    def install(self) -> None:
        apply, add = nn.Module.apply, nn.Module.add_module

        def add_module(parent: nn.Module, name: str, module: Any) -> None:
            is_missing = isinstance(module, Unknown) and module._package in self.runtime.causes
            add(parent, name, MissingLayer(module) if is_missing else module)

        def strict_apply(module: nn.Module, function: Callable[[nn.Module], None]) -> nn.Module:
            try:
                with self.runtime.in_model():
                    return apply(module, function)
            except Exception as error:
                self.failed_inits[module] = frames.describe(error)
                raise

        def watch_class(kind: Any, **kwargs: Any) -> None:
            super(nn.Module, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
            callers = (frame.f_code for frame in frames.walk(sys._getframe(1)))
            file = next(code.co_filename for code in callers if code.co_name not in ("__new__", "__init_subclass__"))
            if frames.is_users(file):
                self._watch_class(kind, file)

        nn.Module.add_module = add_module  # type: ignore[method-assign,assignment]
        nn.Module.apply = strict_apply  # type: ignore[method-assign,assignment]
        nn.Module.__init_subclass__ = classmethod(watch_class)  # type: ignore[assignment,method-assign]
        self.runtime.watch, self.runtime.call_with_defaults = self._watch_factory, self.call_with_defaults

    def _candidate_for(self, file: str, name: str) -> Candidate | None:
        return next((c for c in self.job.wanted if (c.name, str(c.file), c.module) == (name, file, None)), None)

    def _watch_class(self, kind: Any, file: str) -> None:
        candidate, construct = self._candidate_for(file, kind.__name__), kind.__init__
        crashes = any((c.name, str(c.file)) == (kind.__name__, file) for c in self.job.crashed)

        @functools.wraps(construct)
        def __init__(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            own = candidate if type(module) is kind else None
            if crashes:
                raise AuditError(f"{kind.__name__} hangs or crashes")
            if own is None and self.runtime.model_depth:
                return construct(module, *args, **kwargs)
            self._build(own, construct, (module, *args), kwargs, module)

        if candidate or "__init__" in vars(kind):
            kind.__init__ = __init__
        for name in methods_to_intercept(kind):
            setattr(kind, name, self.calls.intercepting(vars(kind)[name], name))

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
        if self.runtime.auditing:
            return function(*args, **kwargs)
        outermost = not self.runtime.model_depth
        try:
            overrides = self.job.options.args if candidate else {}
            args, kwargs, assumed = self.arguments.complete(function, args, kwargs, overrides, fill=False)
            if candidate:
                self.announce(candidate)
            with self.runtime.in_model(), self.calls.paused():
                result = function(*args, **kwargs)
        except self.runtime.errors as error:
            if candidate:
                self.errors.setdefault(candidate, frames.describe(error))
            raise
        finally:
            if candidate and outermost:
                self.announce(None)
        if (model := self._note(result if module is None else module, assumed)) is not None:
            self.outermost += [model] * outermost
            if candidate:
                self.instances.setdefault(candidate, []).append(model)
        return result

    def _note(self, result: Any, assumed: dict[str, Any]) -> nn.Module | None:
        parts = result if isinstance(result, tuple | list) else [result]
        model = next((unwrap(part) for part in parts if isinstance(part, nn.Module)), None)
        if model is not None:
            self.assumed[model] = self.assumed.get(model, {}) | assumed
        return model

    def call_with_defaults(self, function: Any, candidate: Candidate | None = None) -> Any:
        overrides = self.job.options.args if candidate else {}
        args, kwargs, assumed = self.arguments.complete(function, (), {}, overrides, fill=True)
        result = self._build(candidate, function, args, kwargs) if candidate else function(*args, **kwargs)
        self._note(result, assumed)
        return result
