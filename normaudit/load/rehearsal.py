"""Runs a script up to its first backward pass, with nothing learnt, written or fetched, and hands over its models."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from normaudit.findings import AuditError, Fact
from normaudit.load import trainers
from normaudit.load.building import Arguments, as_shown
from normaudit.load.calls import Calls, is_model
from normaudit.load.concurrency import Scheduler
from normaudit.load.construction import Construction
from normaudit.load.flags import Flags
from normaudit.load.hardware import Cluster
from normaudit.load.learning import Evidence
from normaudit.load.libraries import Libraries
from normaudit.load.loaders import Loaders
from normaudit.load.pretrained import Checkpoints
from normaudit.load.processes import follow_children
from normaudit.load.restraint import Optimizer, hold_back_training
from normaudit.load.runtime import Finished, Runtime
from normaudit.load.script import Script, seed_everything
from normaudit.load.stage import Stage
from normaudit.load.subject import Subject, has_forward, write_weights
from normaudit.load.unknown import is_unknown
from normaudit.project.candidates import Candidate
from normaudit.project.constants import batch_constants, constants_near
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.trace import deferred, frames
from normaudit.trace.origins import built_at, defined_at, inits_pinned, is_users_class, origin_of
from normaudit.trace.recorder import unwrap

MAX_WRITTEN_VALUES = 200_000_000


class Audience(Protocol):
    def started(self, candidate: Candidate | None) -> None:
        """What the worker is busy with, should it hang or crash."""

    def built(self, candidate: Candidate, subject: Subject) -> None: ...

    def failed(self, candidate: Candidate, error: AuditError | None) -> None:
        """`error` is None for something that turned out not to be a model."""


class Rehearsal:
    def __init__(self, job: Job, project: Project, audience: Audience, files_read: Collection[str]) -> None:
        self.job, self.project, self.audience, self.files_read = job, project, audience, files_read
        self.pending = [candidate for candidate in job.wanted if candidate.name]
        self.catch_all = [candidate for candidate in job.wanted if not candidate.name]
        self.delivered: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.runtime = Runtime(job.overlay, {(candidate.file, candidate.name) for candidate in self.pending})
        self.stage = Stage()
        self.cluster = Cluster(job.devices)
        self.flags = Flags(job.options.script_args, job.steering)
        self.loaders = Loaders(self.runtime)
        self.calls = Calls(self.runtime, self.loaders, self._running, self._is_wanted, job.hasty)
        arguments = Arguments(lambda: constants_near(project, job.script or project.root, job.steering.configs[:1]))
        self.construction = Construction(job, self.runtime, self.calls, arguments, audience.started)
        self.scheduler = Scheduler(self.runtime)
        self.script = Script(job, project, self.runtime)

    def run(self) -> None:
        self._install()
        with suppress(Finished):
            self.script.run()
            self.scheduler.join_all()
        if self.flags.error:
            raise self.flags.error
        self._deliver(final=True)
        dtype = torch.get_default_dtype()
        for candidate in self.job.wanted:
            if candidate in self.pending and candidate in self.job.build_rest:
                torch.set_default_dtype(dtype)  # the model before may have changed it
                self._build_alone(candidate)

    def batch_size(self) -> Fact:
        """The script's batch size, for the wanted models that it was not seen to build."""
        return self._evidence().batch_size() if self.pending else Fact()

    def _install(self) -> None:
        checkpoints = Checkpoints(self.runtime)
        self.runtime.on_step_end = self._step_ended
        self.optimizers = hold_back_training(self.runtime)
        trainers.install(self.runtime, self.cluster, self.flags)
        libraries = Libraries(self.runtime, checkpoints, self.flags)
        for part in (self.runtime, self.cluster, self.flags, self.loaders, checkpoints, libraries, self.construction):
            part.install()
        self.scheduler.install()
        follow_children(self.scheduler, self.cluster)
        self.stage.install()
        self.calls.install()

    def _step_ended(self) -> None:
        self._deliver(final=False)
        unseen = (model for model in self.construction.outermost if not self._is_delivered(model))
        waiting = self.catch_all and any(is_model(model) and _learns(model) for model in unseen)
        notebook = self.job.script is not None and self.job.script.suffix == ".ipynb"
        if self.delivered and not self.pending and not waiting and not notebook:
            raise Finished

    @contextmanager
    def _running(self, model: nn.Module) -> Iterator[None]:
        """Model code runs strictly, on real weights unless there are too many to write."""
        options, building = self.job.options, self.stage.building
        matrices = sum(p.numel() for p in model.parameters() if deferred.is_deferred(p) and p.ndim == 2)
        self.stage.sketching = matrices > MAX_WRITTEN_VALUES and not (options.full or options.weights)
        self.audience.started(self._candidate_of(model))
        self.stage.set_building(False)
        try:
            with self.runtime.in_model(), torch.autocast("cpu", enabled=False):
                if not self.stage.sketching:
                    write_weights(model)
                yield
        finally:
            self.stage.set_building(building)
            self.audience.started(None)

    def _candidate_of(self, model: nn.Module) -> Candidate | None:
        return next((c for c in self.pending if model in self.construction.instances.get(c, ())), None)

    def _is_wanted(self, module: nn.Module) -> bool:
        if self._candidate_of(module) is not None:
            return True
        if not any(seen.module is module for seen in self.calls.seen):
            return False
        holders = (model for c in self.pending for model in self.construction.instances.get(c, ()))
        is_entry = any(not has_forward(model) and module in model.children() for model in holders)
        return is_entry or self._catcher(module) is not None

    def _catcher(self, module: nn.Module) -> Candidate | None:
        """A script stands for every model that it trains, and any other file for those whose class it defines."""
        home = getattr(sys.modules.get(type(module).__module__), "__file__", None)
        files = (self.job.script, home and Path(home).resolve())
        return next((candidate for candidate in self.catch_all if candidate.file in files), None)

    def _is_delivered(self, model: nn.Module, or_twin: bool = True) -> bool:
        """Whether it is, is part of, or was built like a model that has been handed over."""
        twins = or_twin and any(_form(done) == _form(model) for done in self.delivered)
        return twins or any(model in set(done.modules()) for done in self.delivered)

    def _deliver(self, final: bool) -> None:
        evidence = self._evidence()
        ready: list[tuple[Candidate, nn.Module]] = []
        for candidate in self.pending:
            variable = self.script.scope_of(candidate.file).get(candidate.name)
            found = (
                [unwrap(variable)]
                if isinstance(variable, nn.Module)
                else self.construction.instances.get(candidate, [])
            )
            trained = [model for model in found if any(seen.learns for seen in evidence.calls_of(model))]
            if trained or (found and final):
                ready.append((candidate, max(trained or found, key=_learns)))
        roots = [seen.module for seen in self.calls.seen if seen.learns and self.runtime.steps and _learns(seen.module)]
        if final and not roots and not self.delivered:
            roots = [unwrap(value) for value in self.script.scope.values() if isinstance(value, nn.Module)]
            roots += self.construction.outermost
        ready += [(catcher, model) for model in dict.fromkeys(roots) if (catcher := self._catcher(model))]

        # Largest first, so that a model's blocks are not audited again on their own.
        for candidate, model in sorted(ready, key=lambda pair: -sum(1 for _ in pair[1].modules())):
            if candidate.name:
                self.pending.remove(candidate)
            if candidate.explicit or (is_model(model) and not self._is_delivered(model, or_twin=not candidate.name)):
                self._hand_over(candidate, model, evidence)
            elif candidate.name:
                self.audience.failed(candidate, None)

    def _evidence(self) -> Evidence:
        return Evidence(
            self.calls.seen,
            self.calls.step.trace,
            bool(self.runtime.steps),
            self.loaders.likeliest,
            self.cluster,
            self.optimizers,
            self.runtime.unknown_calls,
            lambda: batch_constants(self.project, map(Path, list(self.files_read)), self.runtime.executed),
        )

    def _name_of(self, model: nn.Module) -> str:
        """A plain Sequential goes by its variable, or by the function that returns it."""
        origin = origin_of(model)
        if not type(model).__module__.startswith("torch.") or origin is None or not origin.direct:
            return type(model).__name__
        site = origin.sites[0]
        line = self.project.outline(Path(site.location.file)).lines[site.location.line - 1]
        assigned = re.match(r"\s*(?:self\.)?(\w+)\s*=", line)
        return assigned[1] if assigned else site.function if site.function.isidentifier() else type(model).__name__

    def _hand_over(self, candidate: Candidate, model: nn.Module, evidence: Evidence) -> None:
        self.delivered.append(model)
        named = replace(candidate, name=candidate.name or self._name_of(model))
        if named in self.job.crashed:
            return
        with self.calls.paused(), self._running(model), inits_pinned(model), torch.enable_grad():
            self.audience.started(named)
            self.runtime.auditing = True
            try:
                self.audience.built(candidate, self._subject(named, model, evidence))
            finally:
                self.runtime.auditing = False

    def _subject(self, candidate: Candidate, model: nn.Module, evidence: Evidence) -> Subject:
        calls = evidence.calls_of(model)
        if calls and calls[0].learns:
            for part, mode in calls[0].modes:
                part.training = mode
        else:
            model.train()
        step = evidence.step_for(model)
        example, called_at = evidence.example_for(model, has_forward(model))
        setup = evidence.setup_for(model, step)
        if not setup.batch_size.value and not step.observed:
            setup = replace(setup, batch_size=self.job.batch_size)
        if example and not example.guessed:
            setup = replace(setup, inputs=Fact(example.describe(), called_at))
        if assumed := self.flags.assumed | self.construction.assumed.get(model, {}):
            setup = replace(setup, stand_ins=Fact({key: as_shown(value) for key, value in assumed.items()}, "assumed"))
        if self.stage.sketching:
            setup = replace(setup, sketched=Fact(True, "too large to write out; --full runs the real weights"))
        own_class = defined_at(type(model)) if is_users_class(type(model)) else None
        errors = {seen.module: seen.error for seen in calls if seen.learns}
        parts, named = set(model.modules()), list(model.named_parameters())
        return Subject(
            model,
            candidate.name,
            (candidate.location if candidate.line > 1 else None) or own_class or built_at(model) or candidate.location,
            example,
            setup,
            step,
            self.job.options,
            passed_over=tuple({str(error): error for error in self.runtime.skipped}.values()),
            doubt=next((error for part, error in self.construction.failed_inits.items() if part in parts), None),
            failed_parts={path: error for path, part in model.named_modules() if (error := errors.get(part))},
            stage=self.stage,
            optimized={path: owned[id(p)] for _, owned in self.optimizers for path, p in named if id(p) in owned},
            definition=own_class,
            files=tuple(dict.fromkeys(self.runtime.executed)),
        )

    def _build_alone(self, candidate: Candidate) -> None:
        seed_everything()
        self.audience.started(candidate)
        error = AuditError("it does not give a torch.nn.Module") if candidate.explicit else None
        try:
            maker = self._maker(candidate)
            if isinstance(maker, nn.Module):
                self.construction.instances[candidate] = [unwrap(maker)]
            else:
                self.construction.call_with_defaults(maker, candidate)
        except self.runtime.errors as raised:
            cause = self.construction.errors.get(candidate) or frames.describe(raised)
            advice = "; --arg name=value sets its arguments" * bool(candidate.needs_arguments or candidate.module)
            error = AuditError(f"it could not be built ({cause.message}){advice}", cause.location)
        else:
            self._deliver(final=True)
        if candidate in self.pending:
            self.pending.remove(candidate)
            self.audience.failed(candidate, error)

    def _maker(self, candidate: Candidate) -> Any:
        if candidate.module:
            return functools.reduce(getattr, candidate.name.split("."), importlib.import_module(candidate.module))
        maker = self.script.scope_of(candidate.file).get(candidate.name)
        if maker is None:
            raise AuditError(f"{candidate.file.name} does not define {candidate.name}")
        if is_unknown(maker):
            raise self.runtime.causes.get(candidate.name) or next(
                reversed(self.runtime.skipped), AuditError("it is missing")
            )
        return maker


def _learns(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _form(model: nn.Module) -> tuple[Any, ...]:
    shapes = [() if nn.parameter.is_lazy(parameter) else parameter.shape for parameter in model.parameters()]
    return type(model), shapes, [(type(part), built_at(part)) for part in list(model.modules())[1:]]
