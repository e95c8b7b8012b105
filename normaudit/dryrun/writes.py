"""Which weights and statistics a script writes itself once training has begun, as for a moving average."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.findings import Location
from normaudit.observe.events import ModelCall
from normaudit.trace import frames
from normaudit.trace.patching import Patches


class Writes:
    def __init__(self, has_begun: Callable[[], bool]) -> None:
        self._has_begun = has_begun
        self._places: weakref.WeakKeyDictionary[Any, Location | None] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        hook = nn.modules.module.register_module_buffer_registration_hook(lambda module, name, new: self.note(new))
        patches.callback(hook.remove)

    def note(self, tensor: Any) -> None:
        if self._has_begun() and _has_storage(tensor) and tensor.untyped_storage() not in self._places:
            self._places[tensor.untyped_storage()] = frames.user_location(sys._getframe(1))

    def describe(self, call: ModelCall) -> None:
        norms = [m for m in call.modes if isinstance(m, nn.modules.batchnorm._BatchNorm) and not call.modes[m]]
        if norms and self._places:
            weights = (p.untyped_storage() for p in call.module.parameters() if _has_storage(p))
            means = (norm.running_mean for norm in norms if _has_storage(norm.running_mean))
            call.weights_written = next(filter(None, map(self._places.get, weights)), None)
            call.statistics_written = any(mean is not None and mean.untyped_storage() in self._places for mean in means)


def _has_storage(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
