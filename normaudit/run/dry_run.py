"""Runs a script to its last line under the observer, with nothing learnt, written or fetched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from normaudit.adapters import accelerate, hub_models, hub_trainer, hydra, lightning, mmengine, training, vision
from normaudit.adapters.cluster import Cluster
from normaudit.adapters.context import Context
from normaudit.adapters.processes import follow_children
from normaudit.dryrun import watchdog
from normaudit.dryrun.absent import call_placeholder
from normaudit.dryrun.answers import Answers
from normaudit.dryrun.arguments import Arguments
from normaudit.dryrun.checkpoints import Checkpoints
from normaudit.dryrun.concurrency import Scheduler
from normaudit.dryrun.construction import Construction
from normaudit.dryrun.flags import Flags
from normaudit.dryrun.loaders import Loaders, without_workers
from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.runtime import Finished, Runtime
from normaudit.dryrun.script import Script
from normaudit.dryrun.snapshots import Snapshots
from normaudit.dryrun.tensors import TensorMode
from normaudit.dryrun.writes import Writes
from normaudit.inputs.entries import has_forward, has_lazy
from normaudit.observe import origins
from normaudit.observe.events import ModelCall
from normaudit.observe.observer import Answer, Observer
from normaudit.probe.devices import CPU, choose_device, on_device
from normaudit.project.candidates import Candidate
from normaudit.project.constants import constants_near
from normaudit.project.examples import example_arguments
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.run.messages import Busy, Called, Message
from normaudit.trace import deferred, frames
from normaudit.trace.example import Call
from normaudit.trace.patching import Patches

MAX_WRITTEN_VALUES = 200_000_000


class DryRun:
    def __init__(self, job: Job, project: Project, send: Callable[[Message], None], may_use_gpu: bool) -> None:
        self.job, self.project, self.send, self.may_use_gpu = job, project, send, may_use_gpu
        self.observer = Observer()
        self.runtime = Runtime(self.observer, job.overlay, {(c.file, c.name) for c in job.wanted if c.name})
        self.flags = Flags(job.options.script_args, job.steering)
        arguments = Arguments(
            lambda: constants_near(project, job.script or project.root, job.steering.configs[:1]),
            functools.partial(example_arguments, project),
            self.runtime.decisions,
        )
        self.construction = Construction(job, self.runtime, arguments, lambda candidate: send(Busy(candidate)))
        self.snapshots = Snapshots(self._built)
        self.writes = Writes(lambda: self.observer.backwards > 0 and not self.runtime.in_model)
        self.tensors = TensorMode(self.snapshots, self.writes)
        self.script = Script(job, project, self.runtime)
        self._answers = Answers(
            self.runtime, self.snapshots, self.running, self._is_wanted, self.tensors.made_up_sizes, self._on_gpu
        )
        self.checkpoints = Checkpoints(self.runtime, self.snapshots, job.outdated)
        self._called: set[nn.Module] = set()
        self.runtime.covers = job.transcribe
        self.runtime.compiled |= project.compiled
        self.modules: list[nn.Module] = []  # all that the script builds, if it is transcribed

    def run(self) -> None:
        """The patches that serve only the script are undone at its end. Those that models need stay."""
        lasting, runtime = Patches(), self.runtime
        self._lasting = lasting  # a stack that is dropped closes its contexts
        cluster = Cluster(self.observer, self.job.devices)
        scheduler = Scheduler(runtime)
        runtime.install()
        Placeholder.on_call = functools.partial(call_placeholder, runtime)
        training.install_for_models(lasting)
        without_workers(lasting)
        origins.install(lasting)
        for part in (cluster, self.flags, scheduler, self.tensors):
            part.install(lasting)
        follow_children(scheduler, cluster)
        for adapter in (accelerate, hub_models, hub_trainer, hydra, lightning, mmengine, vision):
            adapter.install(Context(runtime, cluster, self.flags, self.checkpoints, lasting))
        with Patches() as patches, suppress(Finished):
            training.install_for_script(patches, runtime)
            Loaders(runtime).install(patches)
            self.writes.install(patches)
            self.install_construction(patches)
            if self.job.transcribe:
                patches.after(nn.Module, "__init__", self.modules.append)
            self.observer.execute = self._answer
            self.observer.install(patches)
            watchdog.install(patches, runtime, self.job.seconds)
            self.script.run()
            scheduler.join_all()
        if self.flags.error:
            raise self.flags.error

    def install_construction(self, patches: Patches) -> None:
        """What building a model needs, with or without its script."""
        self.checkpoints.install(patches)
        self.construction.install(patches)

    def _answer(self, event: ModelCall, call: Call, run: Callable[[], Any]) -> Answer:
        self._called.add(event.module)
        self.writes.describe(event)
        event.in_training_loop = self.runtime.skips.in_training_loop > 0
        with self.tensors.not_building():
            try:
                answer = self._answers(event, call, run)
            except Exception as error:  # noqa: BLE001  (the script goes on, and must not be blamed for a fault of ours)
                raise frames.blame(error) from None
        if self.observer.calls == self.job.stop_at_call:
            if event.grad_enabled:
                self.observer.note_backward(gap=self.job.crash)
            assert self.job.crash
            raise self.runtime.stop(self.job.crash.cause, self.job.crash.remedy)
        self.send(Called(self.observer.calls))
        return answer

    @contextmanager
    def running(self, model: nn.Module, candidate: Candidate | None = None) -> Iterator[None]:
        """Model code runs strictly, on real weights unless there are too many to write."""
        options = self.job.options
        matrices = sum(p.numel() for p in model.parameters() if deferred.is_deferred(p) and p.ndim == 2)
        self.tensors.sketching = matrices > MAX_WRITTEN_VALUES and not (options.full or options.weights)
        self.send(Busy(candidate or self._candidate_of(model)))
        try:
            with self.tensors.not_building(), self.runtime.model_code(), torch.autocast("cpu", enabled=False):
                for tensor in () if self.tensors.sketching else (*model.parameters(), *model.buffers()):
                    deferred.materialize(tensor)
                yield
        finally:
            self.send(Busy(None))

    @contextmanager
    def _on_gpu(self, model: nn.Module) -> Iterator[torch.device | None]:
        can_move = self.may_use_gpu and not self.tensors.sketching and not has_lazy(model)
        device = choose_device("auto") if can_move else CPU
        with on_device(model, device, self.tensors) if device != CPU else nullcontext():
            yield device if device != CPU else None

    def _built(self) -> list[nn.Module]:
        return [*self.construction.outermost, *(m for models in self.construction.instances.values() for m in models)]

    def _candidate_of(self, model: nn.Module) -> Candidate | None:
        return next((c for c, models in self.construction.instances.items() if model in models), None)

    def _is_wanted(self, module: nn.Module) -> bool:
        if self._candidate_of(module) is not None:
            return True
        holders = (model for models in self.construction.instances.values() for model in models)
        is_entry = any(not has_forward(model) and module in model.children() for model in holders)
        return module in self._called and (is_entry or self.catcher(module) is not None)

    def catcher(self, module: nn.Module) -> Candidate | None:
        """A script stands for every model that it trains, and any other file for those whose class it defines."""
        files = (self.job.script, frames.home_of(type(module)))
        return next((c for c in self.job.wanted if not c.name and c.file in files), None)
