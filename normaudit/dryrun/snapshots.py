"""Keeps models as they were when a phase trained them, though later lines freeze, replace or overwrite their layers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.observe.events import ModelCall
from normaudit.trace.origins import Init, init_of, inits_pinned
from normaudit.trace.state import has_plain_state

_CONTAINERS = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False)
class _Weight:
    data: Tensor
    requires_grad: bool
    init: Init | None


class Snapshot:
    """Holds references. Values are copied only if something is about to overwrite them."""

    def __init__(self, models: Iterable[nn.Module], recurse: bool = True) -> None:
        modules = dict.fromkeys(
            module
            for model in models
            for module in (model.modules() if recurse else [model])
            if has_plain_state(module)
        )
        self._attributes = {m: vars(m) | {name: vars(m)[name].copy() for name in _CONTAINERS} for m in modules}
        parameters = (p for m in modules for p in m._parameters.values() if p is not None)
        self.weights = {
            p: _Weight(p.data, p.requires_grad, init_of(p)) for p in parameters if not nn.parameter.is_lazy(p)
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = Snapshot(self._attributes, recurse=False)
        self._apply()
        try:
            with inits_pinned({parameter: weight.init for parameter, weight in self.weights.items()}):
                yield
        finally:
            now._apply()

    def _apply(self) -> None:
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes | {name: attributes[name].copy() for name in _CONTAINERS})
        for parameter, weight in self.weights.items():
            parameter.data = weight.data
            if parameter.is_leaf:
                parameter.requires_grad = weight.requires_grad


class Snapshots:
    """`others` gives the models that may hold the one that is called."""

    def __init__(self, others: Callable[[], list[nn.Module]]) -> None:
        self._others = others
        self._taken: dict[object, Snapshot] = {}
        self._sharing: weakref.WeakKeyDictionary[Any, list[_Weight | Tensor]] = weakref.WeakKeyDictionary()

    def take(self, call: ModelCall) -> Snapshot:
        key = call.module, call.stack, call.rows, tuple(call.modes.items()), call.trainable, call.inits
        if key not in self._taken:
            holders = [model for model in self._others() if call.module in set(model.modules())]
            self._taken[key] = Snapshot([call.module, *holders])
            for weight in self._taken[key].weights.values():
                self._share(weight)
        return self._taken[key]

    def frozen_copy(self, tensor: Tensor) -> Tensor:
        """A tensor that keeps these values, at no cost unless they are overwritten."""
        alias = tensor.detach()
        self._share(alias)
        return alias

    def _share(self, holder: _Weight | Tensor) -> None:
        if holder.data.layout is torch.strided:
            self._sharing.setdefault(holder.data.untyped_storage(), []).append(holder)

    def before_write(self, tensor: Tensor, clone: Callable[[Tensor], Tensor]) -> None:
        if self._sharing and type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
            copies: dict[object, Tensor] = {}
            for weight in self._sharing.pop(tensor.untyped_storage(), ()):
                view = weight.data.shape, weight.data.storage_offset()
                weight.data = copies[view] = copies[view] if view in copies else clone(weight.data)
