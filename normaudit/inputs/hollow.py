"""Runs a model for its shapes alone, so that a wrong guess at a large model's input costs little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normaudit.trace.example import map_tensors, tensors_in
from normaudit.trace.recorder import QUERIES
from normaudit.trace.table import Kind, identify

_LARGE = 1 << 17
_CHEAP = (Kind.FACTORY, Kind.RESHAPE, Kind.MOVE, Kind.DROPOUT, Kind.EMBEDDING)


class Hollow(TorchFunctionMode):
    """Arithmetic on large tensors gives a result of the right shape, with values that mean nothing."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        spec, in_place = identify(func)
        is_cheap = spec.kind in _CHEAP or spec.name in QUERIES or spec.name in ("data", "detach", "set")
        tensors = [] if is_cheap else tensors_in([args, kwargs])
        if all(tensor.numel() < _LARGE for tensor in tensors) or not all(map(_is_plain, tensors)):
            return func(*args, **kwargs)
        try:
            result = func(*map_tensors(_shape_of, args), **map_tensors(_shape_of, kwargs))
        except Exception:  # noqa: BLE001  (the real call gives the message that a search learns from)
            return func(*args, **kwargs)
        outputs = tensors_in(result)
        if not outputs or not all(output.is_meta and output.is_floating_point() for output in outputs):
            return func(*args, **kwargs)  # indices and tests steer what follows
        return tensors[0] if in_place or kwargs.get("inplace") else map_tensors(_filled, result)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.requires_grad


def _shape_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _filled(like: Tensor) -> Tensor:
    if like.numel() < _LARGE:
        return torch.rand(like.shape).to(like.dtype)
    untouched = numpy.zeros(like.numel() * like.element_size(), numpy.uint8)  # takes no memory until it is written
    return torch.from_numpy(untouched).view(like.dtype).view(like.shape)
