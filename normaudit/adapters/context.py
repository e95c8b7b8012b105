"""What every adapter works with, and the one training step that stands in for a trainer that cannot be run."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from normaudit.adapters.cluster import Cluster
from normaudit.dryrun.checkpoints import Checkpoints
from normaudit.dryrun.flags import Flags
from normaudit.dryrun.runtime import Runtime
from normaudit.dryrun.skips import gap_for
from normaudit.findings import Evidence, Gap
from normaudit.observe.events import OptimizerStep, Skipped, TrainerMocked
from normaudit.trace import frames
from normaudit.trace.example import tensors_in
from normaudit.trace.patching import Patches
from normaudit.trace.unseen import gap_in


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    cluster: Cluster
    flags: Flags
    checkpoints: Checkpoints
    patches: Patches

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception:
            if not self.runtime.forgive():
                raise
            return self.runtime.placeholder("result")

    def run_step(self, loader: Any, step: Callable[[Any], Any]) -> None:
        observer = self.runtime.observer
        batch, backwards = self.attempt(lambda: next(iter(loader))), observer.backwards
        result = self.attempt(step, batch)
        losses = tensors_in(result.get("loss") if isinstance(result, Mapping) else result)[:1]
        if observer.backwards == backwards:  # unless the step made its own
            observer.note_backward(losses, None if losses else gap_in(result) or self.runtime.last_gap)
        observer.log.append(OptimizerStep(None))

    def note_mocked(self, why: str | Exception, model: nn.Module, has_hooks: bool) -> None:
        """`why` is the package that is absent, or the error that the real trainer gave."""
        place = frames.user_location(sys._getframe(1))
        gap = Gap(Evidence.TRAINER, f"{why} is not installed", place, f"install {why}")
        if isinstance(why, Exception):
            gap = self.runtime.absent_file or self.runtime.last_gap or gap_for(why)
        self.runtime.observer.log.append(TrainerMocked(replace(gap, evidence=Evidence.TRAINER)))
        if has_hooks:  # which may freeze layers
            self.runtime.observer.log.append(
                Skipped(gap, switches=frozenset(map(id, model.parameters())), failed=False)
            )

    def with_fallback(self, train: Callable[[], Any], fallback: Callable[[Exception], Any]) -> Any:
        """Absent data often stops a real trainer before its first step."""
        backwards = self.runtime.observer.backwards
        try:
            return train()
        except Exception as error:  # noqa: BLE001  (a library's own errors have no common class)
            self.runtime.errors_seen.append(frames.describe(error))
            if self.runtime.observer.backwards == backwards:
                fallback(error)
            return self.runtime.placeholder("result")


def is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def for_users_property(patches: Patches, kind: type, name: str, answer: Callable[[Any], Any]) -> None:
    """The library goes on seeing one device."""
    real = getattr(kind, name).fget

    def get(instance: Any) -> Any:
        return answer(instance) if frames.is_users(sys._getframe(1).f_code.co_filename) else real(instance)

    patches.set(kind, name, property(get))
