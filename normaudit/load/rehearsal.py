"""Runs a script up to its first backward pass, with nothing learnt, written or fetched, and hands over its models."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import random
import re
import sys
import time
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy
import torch
from torch import nn

from normaudit.findings import AuditError, Fact, Location
from normaudit.load import trainers
from normaudit.load.building import Arguments
from normaudit.load.calls import Calls, is_model, methods_to_intercept
from normaudit.load.flags import Flags
from normaudit.load.hardware import Cluster, for_users, returning
from normaudit.load.learning import Evidence
from normaudit.load.libraries import Libraries
from normaudit.load.loaders import Loaders
from normaudit.load.pretrained import Checkpoints
from normaudit.load.runtime import Finished, Runtime
from normaudit.load.stage import Stage
from normaudit.load.subject import Subject, has_forward, write_weights
from normaudit.load.unknown import Unknown, is_unknown
from normaudit.project.candidates import Candidate
from normaudit.project.constants import Constant, constants_in
from normaudit.project.files import CONFIG_SUFFIXES
from normaudit.project.index import Project, nearness
from normaudit.project.job import Job
from normaudit.trace import deferred, frames
from normaudit.trace.origins import built_at, defined_at, is_users_class, origin_of
from normaudit.trace.recorder import unwrap

MAX_WRITTEN_VALUES = 200_000_000
_MAX_BACKWARDS = 50


class Audience(Protocol):
    def started(self, candidate: Candidate | None) -> None:
        """What the worker is busy with, should it hang or crash."""

    def built(self, candidate: Candidate, subject: Subject) -> None: ...

    def failed(self, candidate: Candidate, error: AuditError | None) -> None:
        """`error` is None for something that turned out not to be a model."""


@dataclass
class Built:
    model: nn.Module
    assumed: dict[str, Any] = field(default_factory=dict)


class Rehearsal:
    def __init__(self, job: Job, project: Project, audience: Audience, files_read: Mapping[str, None]) -> None:
        self.job, self.project, self.audience, self.files_read = job, project, audience, files_read
        self.pending = [candidate for candidate in job.wanted if candidate.name]
        self.catch_all = [candidate for candidate in job.wanted if not candidate.name]
        watched: dict[Path, set[str]] = {}
        for candidate in self.pending:
            watched.setdefault(candidate.file, set()).add(candidate.name)
        self.runtime = Runtime(job.overlay, watched)
        self.stage = Stage()
        self.cluster = Cluster(job.devices)
        self.flags = Flags(job.options.script_args, job.steering)
        self.loaders = Loaders(
            lambda: (
                not self.runtime.cuts
                and not any(
                    "import" not in s.message.lower() and "No module" not in s.message for s in self.runtime.skipped
                )
            )
        )
        self.calls = Calls(self.runtime, self.loaders, self._running, self._is_wanted)
        self.arguments = Arguments(self._nearby_constants)
        self.auditing = False
        self.built: dict[Candidate, list[Built]] = {}
        self.errors: dict[Candidate, AuditError] = {}
        self.assumed: dict[nn.Module, dict[str, Any]] = {}
        self.doubts: dict[nn.Module, AuditError] = {}
        self.optimizers: list[tuple[Fact, dict[int, str]]] = []
        self.delivered: list[nn.Module] = []
        self.scope: dict[str, Any] = {}

    def run(self) -> None:
        self._install()
        try:
            self._run_script()
            self._deliver(final=True)
            self._build_rest()
        except Finished:
            self._deliver(final=True)
        if self.flags.error:
            raise self.flags.error

    def batch_size(self) -> Fact:
        """The script's batch size, for the wanted models that it was not seen to build."""
        return self._evidence().batch_size() if self.pending else Fact()

    # Running the script

    def _run_script(self) -> None:
        script = self.job.script
        files = [candidate.file for candidate in self.job.wanted if not candidate.module]
        roots = self.project.import_roots([*([script] if script else []), *files])
        sys.path[:0] = [str(folder) for folder in dict.fromkeys([*([script.parent] if script else []), *roots])]
        sys.path += map(str, self.project.package_folders(files))
        sys.argv = [str(script or ""), *self.job.options.script_args]
        os.chdir(self.job.folder)
        _seed()
        if script is None:
            return
        module = types.ModuleType("__main__" if self.job.as_main else script.stem)
        module.__file__ = str(script)
        top = next((root for root in roots if script.is_relative_to(root) and root != script.parent), None)
        if top and any(name.startswith(".") for name in self.project.outline(script).imports):
            module.__package__ = ".".join(script.parent.relative_to(top).parts)
        elif any(name.startswith(".") for name in self.project.outline(script).imports):
            sys.path.append(str(script.parent.parent))
            module.__package__ = script.parent.name
        sys.modules[module.__name__] = module
        self.scope = vars(module)
        if script.suffix == ".ipynb":
            self.scope.update(get_ipython=Unknown("ipython"), display=returning(None))
        exec(self.runtime.compile(script), self.scope)
        outline = self.project.outline(script)
        if self.job.as_main and not self.runtime.steps and outline.trains and not outline.is_script:
            self._call_entry_point()

    def _call_entry_point(self) -> None:
        """A file whose training is started from elsewhere, as by a console script."""
        for name in ("main", "train", "run", "fit"):
            function = self.scope.get(name)
            if inspect.isfunction(function) and function.__code__.co_argcount == len(function.__defaults__ or ()):
                with suppress(*self.runtime.errors):
                    function()
                return

    def _install(self) -> None:
        runtime, checkpoints = self.runtime, Checkpoints(lambda: not self.auditing, self.runtime.is_expected)
        runtime.on_backward, runtime.on_step_end = self._backward, self._step_ended
        runtime.watch, runtime.call_with_defaults = self._watch_factory, self._call_with_defaults
        for part in (runtime, self.cluster, self.flags, self.loaders, checkpoints):
            part.install()
        trainers.install(runtime, self.cluster, self.flags)
        Libraries(runtime, checkpoints, self.flags, lambda: not self.auditing).install()
        self._hold_back_training()
        self._watch_classes()
        self.stage.install()
        self.calls.install()

    def _hold_back_training(self) -> None:
        def unless_auditing(owner: Any, name: str, fake: Callable[..., Any]) -> None:
            real = getattr(owner, name)
            setattr(
                owner,
                name,
                functools.wraps(real)(
                    lambda *a, **k: (real if self.auditing and not self._in_user_call() else fake)(*a, **k)
                ),
            )

        unless_auditing(torch.Tensor, "backward", lambda *args, **kwargs: self._backward())
        unless_auditing(torch.autograd, "backward", lambda *args, **kwargs: self._backward())
        optimizer: Any = torch.optim.Optimizer
        # These import torch._dynamo, which takes as long as torch itself.
        for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
            setattr(optimizer, name, getattr(getattr(optimizer, name), "__wrapped__", getattr(optimizer, name)))
        start = optimizer.__init__

        def note_optimizer(instance: Any, parameters: Any, defaults: Any) -> None:
            start(instance, parameters, defaults)
            if not self.auditing:
                owned = {
                    id(p): f"lr {g.get('lr')}, decay {g.get('weight_decay')}"
                    for g in instance.param_groups
                    for p in g["params"]
                }
                self.optimizers.append((Fact(type(instance).__name__, frames.user_location(sys._getframe(1))), owned))
                instance.step = types.MethodType(lambda _, closure=None, **kwargs: closure and closure(), instance)

        optimizer.__init__ = note_optimizer
        for owner, name in ((torch, "compile"), (torch.jit, "script"), (torch.jit, "trace")):
            for_users(owner, name, lambda target=None, *args, **kwargs: target if target is not None else lambda f: f)
        for owner, name in ((torch, "manual_seed"), (torch, "seed"), (random, "seed"), (numpy.random, "seed")):
            for_users(owner, name, returning(torch.default_generator))
        sleep = time.sleep
        for_users(time, "sleep", lambda seconds: sleep(seconds if self.runtime.model_depth else 0))

    def _in_user_call(self) -> bool:
        return frames.is_users(sys._getframe(2).f_code.co_filename)

    def _backward(self) -> None:
        if not self.auditing:
            self.runtime.steps += 1
            if self.runtime.steps > _MAX_BACKWARDS:  # a library's loop, which cannot be left in any other way
                raise Finished

    def _step_ended(self) -> None:
        self._deliver(final=False)
        unseen = [b.model for found in self.built.values() for b in found] + list(self.assumed)
        waiting = self.catch_all and any(is_model(m) and not self._is_delivered(m) and _learns(m) for m in unseen)
        notebook = self.job.script is not None and self.job.script.suffix == ".ipynb"
        if self.delivered and not self.pending and not waiting and not notebook:
            raise Finished

    # Watching models being built

    def _watch_classes(self) -> None:
        apply = nn.Module.apply

        def strict_apply(module: nn.Module, function: Callable[[nn.Module], None]) -> nn.Module:
            try:
                with self.runtime.in_model():
                    return apply(module, function)
            except Exception as error:
                self.doubts[module] = frames.describe(error)
                raise

        def watch(kind: type, **kwargs: Any) -> None:
            super(nn.Module, kind).__init_subclass__(**kwargs)  # type: ignore[misc]
            definer = next(
                (f for f in frames.walk(sys._getframe(1)) if f.f_code.co_name not in ("__new__", "__init_subclass__")),
                None,
            )
            if definer is None or not frames.is_users(definer.f_code.co_filename):
                return
            candidate = self._candidate_for(definer.f_code.co_filename, kind.__name__)
            if candidate or "__init__" in vars(kind):
                kind.__init__ = self._watch_constructor(kind, candidate)  # type: ignore[misc]
            for name in methods_to_intercept(kind):
                setattr(kind, name, self.calls.intercepting(vars(kind)[name], name))

        nn.Module.apply = strict_apply  # type: ignore[method-assign,assignment]
        nn.Module.__init_subclass__ = classmethod(watch)  # type: ignore[assignment,method-assign]

    def _candidate_for(self, file: str, name: str) -> Candidate | None:
        return next((c for c in self.pending if c.name == name and str(c.file) == file and not c.module), None)

    def _watch_constructor(self, kind: Any, candidate: Candidate | None) -> Callable[..., None]:
        construct = kind.__init__

        @functools.wraps(construct)
        def __init__(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            own = candidate if type(module) is kind else None
            if any(crashed.name == kind.__name__ for crashed in self.job.crashed):
                raise AuditError(f"{kind.__name__} hangs or crashes")
            if own is None and self.runtime.model_depth:
                return construct(module, *args, **kwargs)
            self._build(own, construct, (module, *args), kwargs, module)

        return __init__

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
        if self.auditing:
            return function(*args, **kwargs)
        outermost = not self.runtime.model_depth
        try:
            overrides = self.job.options.args if candidate else {}
            args, kwargs, assumed = self.arguments.complete(function, args, kwargs, overrides, fill=False)
            if candidate:
                self.audience.started(candidate)
            with self.runtime.in_model(), self.calls.paused():
                result = function(*args, **kwargs)
        except self.runtime.errors as error:
            if candidate:
                self.errors.setdefault(candidate, frames.describe(error))
            raise
        finally:
            if candidate and outermost:
                self.audience.started(None)
        parts = result if isinstance(result, tuple | list) else [result if module is None else module]
        model = next((unwrap(part) for part in parts if isinstance(part, nn.Module)), None)
        if model is not None and outermost:
            self.assumed[model] = assumed
        if model is not None and candidate:
            self.built.setdefault(candidate, []).append(Built(model, assumed))
        return result

    def _call_with_defaults(self, function: Any) -> Any:
        args, kwargs, assumed = self.arguments.complete(function, (), {}, {}, fill=True)
        result = function(*args, **kwargs)
        if isinstance(result, nn.Module):
            self.assumed[unwrap(result)] = assumed
        return result

    @contextmanager
    def _running(self, model: nn.Module) -> Iterator[None]:
        """Model code runs strictly, on real weights unless there are too many to write."""
        matrices = sum(p.numel() for p in model.parameters() if deferred.is_deferred(p) and p.ndim == 2)
        self.stage.sketching = matrices > MAX_WRITTEN_VALUES and not (self.job.options.full or self.job.options.weights)
        building = self.stage.building
        self.audience.started(
            next((c for c, found in self.built.items() if any(b.model is model for b in found)), None)
        )
        self.stage.set_building(False)
        try:
            with self.runtime.in_model(), torch.autocast("cpu", enabled=False):
                if not self.stage.sketching:
                    write_weights(model)
                yield
        finally:
            self.stage.set_building(building)
            self.audience.started(None)

    # Handing models over

    def _is_wanted(self, module: nn.Module) -> bool:
        named = any(b.model is module for candidate in self.pending for b in self.built.get(candidate, ()))
        return named or (
            self._catcher(module) is not None
            and not self.runtime.model_depth > 1
            and module in {s.module for s in self.calls.seen}
        )

    def _catcher(self, module: nn.Module) -> Candidate | None:
        """A script stands for every model that it trains, and any other file for those whose class it defines."""
        home = getattr(sys.modules.get(type(module).__module__), "__file__", None)
        return next(
            (c for c in self.catch_all if c.file == self.job.script or (home and c.file == Path(home).resolve())), None
        )

    def _is_delivered(self, model: nn.Module, or_twin: bool = True) -> bool:
        """Whether it is, is part of, or has the same form as a model that has been handed over."""
        return any(
            model in set(done.modules()) or (or_twin and _signature(done) == _signature(model))
            for done in self.delivered
        )

    def _deliver(self, final: bool) -> None:
        if self.flags.error:
            return
        evidence = self._evidence()
        ready: list[tuple[Candidate, nn.Module]] = []
        for candidate in self.pending:
            found = [built.model for built in self.built.get(candidate, ())] or self._variables(
                candidate.name, candidate.file
            )
            trained = [model for model in found if any(seen.learns for seen in evidence.calls_of(model))]
            ready += [
                (candidate, model)
                for model in sorted(trained or (found if final else []), key=lambda m: not _learns(m))[:1]
            ]
        roots = [seen.module for seen in self.calls.seen if seen.learns and self.runtime.steps and _learns(seen.module)]
        if final and not roots and not self.delivered:
            roots = [unwrap(value) for value in self.scope.values() if isinstance(value, nn.Module)] + list(
                self.assumed
            )
        ready += [(catcher, model) for model in dict.fromkeys(roots) if (catcher := self._catcher(model))]

        # Largest first, so that a model's blocks are not audited again on their own.
        for candidate, model in sorted(ready, key=lambda pair: -sum(1 for _ in pair[1].modules())):
            if candidate.name:
                self.pending.remove(candidate)
            if candidate.explicit or (is_model(model) and not self._is_delivered(model, or_twin=not candidate.name)):
                self._hand_over(candidate, model, candidate.name or self._name_of(model), evidence)
            elif candidate.name:
                self.audience.failed(candidate, None)

    def _variables(self, name: str, file: Path) -> list[nn.Module]:
        value = self._scope_of(file).get(name)
        return [unwrap(value)] if isinstance(value, nn.Module) else []

    def _scope_of(self, file: Path) -> dict[str, Any]:
        if file == self.job.script:
            return self.scope
        loaded = (vars(m) for m in list(sys.modules.values()) if type(m) is types.ModuleType)
        return next((scope for scope in loaded if scope.get("__file__") == str(file)), {})

    def _name_of(self, model: nn.Module) -> str:
        place = built_at(model)
        if not type(model).__module__.startswith("torch.") or place is None or not frames.is_users(place.file):
            return type(model).__name__
        origin = origin_of(model)
        assigned = re.match(r"\s*(?:self\.)?(\w+)\s*=", self.project.outline(Path(place.file)).lines[place.line - 1])
        function = origin.sites[0].function if origin else ""
        return (
            function if function.isidentifier() and not assigned else assigned[1] if assigned else type(model).__name__
        )

    def _evidence(self) -> Evidence:
        return Evidence(
            self.calls.seen,
            self.calls.step.trace,
            bool(self.runtime.steps),
            self.loaders.likeliest,
            self.cluster,
            self.optimizers,
            self.runtime.unknown_calls,
            self._constants_in_use,
        )

    def _constants_in_use(self) -> list[Constant]:
        configs = [
            Path(file)
            for file in self.files_read
            if file.endswith(CONFIG_SUFFIXES) and Path(file).is_relative_to(self.project.root)
        ]
        files = [*filter(Path.is_file, configs), *self.runtime.executed]
        return constants_in(
            self.project, [file for file in dict.fromkeys(files) if _MENTIONS_BATCH.search(self._text(file))]
        )

    def _text(self, file: Path) -> str:
        return self.project.text(file) if file.suffix in CONFIG_SUFFIXES else self.project.outline(file).text

    def _nearby_constants(self) -> list[Constant]:
        home = self.job.script or self.project.root
        users = [
            outline.path
            for outline in self.project.readable
            if home in self.project.closure(outline.path) and outline.is_script
        ]
        return constants_in(
            self.project,
            [*self.job.steering.configs[:1], *sorted(users, key=lambda p: nearness(p, home), reverse=True)[:4]],
        )

    def _hand_over(self, candidate: Candidate, model: nn.Module, name: str, evidence: Evidence) -> None:
        self.delivered.append(model)
        if replace(candidate, name=name) in self.job.crashed:
            return
        with self.calls.paused(), self._running(model), torch.enable_grad():
            self.audience.started(candidate if candidate.name else replace(candidate, name=name))
            self.auditing, self.loaders.watching = True, False
            try:
                self.audience.built(candidate, self._subject(candidate, model, name, evidence))
            finally:
                self.auditing, self.loaders.watching = False, True
                self.stage.device = torch.device("cpu")

    def _subject(self, candidate: Candidate, model: nn.Module, name: str, evidence: Evidence) -> Subject:
        calls = evidence.calls_of(model)
        if calls and calls[0].learns:
            for part, mode in calls[0].modes:
                part.training = mode
        else:
            model.train()
        step = evidence.step_for(model)
        example, called_at = evidence.example_for(model, has_forward(model))
        assumed = {**self.flags.assumed, **self.assumed.get(model, {})}
        for built in self.built.get(candidate, ()):
            assumed |= built.assumed if built.model is model else {}
        setup = evidence.setup_for(model, step)
        setup = replace(
            setup,
            batch_size=setup.batch_size if setup.batch_size.value or step.observed else self.job.batch_size,
            inputs=Fact(example.describe(), called_at) if example and not example.guessed else Fact(),
            stand_ins=Fact({key: _shown(value) for key, value in assumed.items()}, "assumed") if assumed else Fact(),
            sketched=Fact(True, "too large to write out; --full runs the real weights")
            if self.stage.sketching
            else Fact(),
        )
        location = (candidate.location if candidate.name and candidate.line > 1 else None) or self._location_of(
            model, candidate
        )
        doubt = next((error for part, error in self.doubts.items() if part in set(model.modules())), None)
        notes = tuple(dict.fromkeys(map(str, self.runtime.skipped)))
        optimized = {
            path: owned[id(p)] for _, owned in self.optimizers for path, p in model.named_parameters() if id(p) in owned
        }
        files = tuple(dict.fromkeys(self.runtime.executed))
        return Subject(
            model, name, location, example, setup, step, self.job.options, notes, doubt, self.stage, optimized, files
        )

    @staticmethod
    def _location_of(model: nn.Module, candidate: Candidate) -> Location | None:
        return (
            (defined_at(type(model)) if is_users_class(type(model)) else None) or built_at(model) or candidate.location
        )

    def _build_rest(self) -> None:
        """Builds the candidates that the script did not."""
        for candidate in list(self.pending):
            if candidate not in self.pending or candidate not in self.job.build_rest:
                continue
            _seed()
            self.audience.started(candidate)
            try:
                maker = self._maker(candidate)
                if isinstance(maker, nn.Module):
                    self.built[candidate] = [Built(unwrap(maker))]
                else:
                    args, kwargs, assumed = self.arguments.complete(maker, (), {}, self.job.options.args, fill=True)
                    self.built.pop(candidate, None)
                    self._build(candidate, maker, args, kwargs)
                    for built in self.built.get(candidate, ()):
                        built.assumed = assumed | built.assumed
            except self.runtime.errors as error:
                self.pending.remove(candidate)
                cause = self.errors.get(candidate) or frames.describe(error)
                advice = (
                    "; --arg name=value sets its arguments" if candidate.needs_arguments or candidate.module else ""
                )
                self.audience.failed(
                    candidate, AuditError(f"it could not be built ({cause.message}){advice}", cause.location)
                )
                continue
            self._deliver(final=True)
            if candidate in self.pending:
                self.pending.remove(candidate)
                self.audience.failed(
                    candidate, AuditError("it does not give a torch.nn.Module") if candidate.explicit else None
                )

    def _maker(self, candidate: Candidate) -> Any:
        if candidate.module:
            return functools.reduce(getattr, candidate.name.split("."), importlib.import_module(candidate.module))
        maker = self._scope_of(candidate.file).get(candidate.name)
        if is_unknown(maker) or maker is None:
            known = self.runtime.causes.get(candidate.name) or next(
                iter(self.runtime.skipped[-1:] if is_unknown(maker) else ()), None
            )
            raise known or AuditError(f"{candidate.file.name} does not define {candidate.name}")
        return maker


_MENTIONS_BATCH = re.compile(r"batch|\bbsz?\b|_per_", re.IGNORECASE)


def _seed() -> None:
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


def _learns(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _signature(model: nn.Module) -> tuple[Any, ...]:
    return (
        type(model),
        [() if nn.parameter.is_lazy(p) else p.shape for p in model.parameters()],
        [type(m) for m in model.modules()],
    )


def _shown(value: Any) -> Any:
    if isinstance(value, Unknown):
        return value._text or int(value)
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return value if type(value) in (int, float, str, bool) else getattr(value, "__name__", f"{type(value).__name__}()")
