"""The arguments that a model is called with, and how to resize them."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import UserDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from normaudit.options import InputSpec
from normaudit.trace.noise import natural_noise


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):
        return value._replace(data=function(value.data))
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and tensors_in(value):
        record = copy.copy(value)
        for part in dataclasses.fields(value):
            object.__setattr__(record, part.name, map_tensors(function, getattr(value, part.name)))
        return record
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, part.name, None) for part in dataclasses.fields(value)]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, tuple | list) else []


def outputs_in(result: Any) -> list[Tensor]:
    """Policies and density models return distributions; their parameters are the outputs."""
    parts = result if isinstance(result, tuple | list) else [result]
    return tensors_in([vars(p) if isinstance(p, torch.distributions.Distribution) else p for p in parts])


def map_outputs(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    def mapped(part: Any) -> Any:
        if not isinstance(part, torch.distributions.Distribution):
            return map_tensors(function, part)
        distribution = copy.copy(part)
        vars(distribution).update(map_tensors(function, vars(part)))
        shape = next((t.shape for t in tensors_in(vars(distribution))), part.batch_shape)
        vars(distribution)["_batch_shape"] = shape[: len(part.batch_shape)]
        return distribution

    is_plain = type(result) in (tuple, list)
    return type(result)(map(mapped, result)) if is_plain else mapped(result)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    method: str = "__call__"
    path: str = ""  # a model without a forward of its own is run through its parts

    def run(self, model: nn.Module) -> Any:
        return getattr(model.get_submodule(self.path), self.method)(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Example:
    """The calls of one training step. The first tensor holds `batch` samples along `axis`."""

    calls: tuple[Call, ...]
    axis: int = 0
    guessed: bool = False

    @classmethod
    def of(cls, inputs: Any) -> Example:
        if isinstance(inputs, Mapping):
            return cls((Call((), dict(inputs)),))
        several = isinstance(inputs, tuple) and not isinstance(inputs, PackedSequence)
        return cls((Call(inputs if several else (inputs,)),))

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self.calls)

    @property
    def batch(self) -> int:
        return next((t.shape[self.axis] for t in self.tensors if t.ndim > self.axis), 1)

    @property
    def unbatched(self) -> bool:
        """Packed sequences and lists of samples, as detectors take them, have no batch axis to resize."""
        first = next(iter((*self.calls[0].args, *self.calls[0].kwargs.values())), None)
        images = isinstance(first, list | tuple) and all(isinstance(t, Tensor) and t.ndim == 3 for t in first)
        return isinstance(first, PackedSequence) or (images and self.batch in (1, 3))

    @property
    def rows(self) -> int:
        """The samples that it holds, also where they have no axis."""
        if not self.unbatched:
            return self.batch
        first = next(iter((*self.calls[0].args, *self.calls[0].kwargs.values())))
        return int(first.batch_sizes[0]) if isinstance(first, PackedSequence) else len(first)

    def drawn_as(self, samples: int | None) -> Example:
        """With the samples on the second axis, if only that one fits a loader's batch of this size."""
        shape = next((tensor.shape for tensor in self.tensors), ())
        return replace(self, axis=int(len(shape) > 1 and shape[1] == samples and shape[0] % shape[1] != 0))

    def sample_dims(self) -> list[int | None]:
        batch, unbatched = self.batch, self.unbatched
        order = (self.axis, 0, 1)
        return [
            None if unbatched else next((d for d in order if d < t.ndim and t.shape[d] == batch), None)
            for t in self.tensors
        ]

    def map(self, function: Callable[[Tensor, int | None], Tensor]) -> Example:
        """Applies a function to each tensor and its sample axis."""
        dims = iter(self.sample_dims())
        return replace(self, calls=map_tensors(lambda tensor: function(tensor, next(dims)), self.calls))

    def run(self, model: nn.Module) -> Any:
        results = [call.run(model) for call in self.calls]
        return results[0] if len(results) == 1 else results

    def to(self, device: torch.device) -> Example:
        return self.map(lambda tensor, _: tensor.to(device))

    def suited_to(self, model: nn.Module) -> Example:
        """On the model's device. Guessed and half-precision values also take on its precision."""
        like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
        halves = (torch.float16, torch.bfloat16)
        typed = self.map(
            lambda t, _: t.to(like.dtype) if t.dtype in halves or (self.guessed and t.is_floating_point()) else t
        )
        return typed.to(like.device)

    def _is_listed(self, value: Any) -> bool:
        """A list with a dict for each sample, as a detector's targets are."""
        return type(value) is list and len(value) == self.batch and all(isinstance(item, Mapping) for item in value)

    def take(self, rows: Tensor) -> Example:
        def picked(value: Any) -> Any:
            return [value[row] for row in rows.tolist()] if self._is_listed(value) else value

        def pick(call: Call) -> Call:
            kwargs = {name: picked(value) for name, value in call.kwargs.items()}
            return replace(call, args=tuple(map(picked, call.args)), kwargs=kwargs)

        taken = self.map(lambda t, dim: t if dim is None else t.index_select(dim, rows.to(t.device)))
        return replace(taken, calls=tuple(map(pick, taken.calls)))

    def resized(self, batch: int) -> Example:
        """The same kind of data for another batch size. Call it under `seeded`."""
        have = self.batch
        rows = torch.arange(batch)
        # Repeating each row in place keeps lengths sorted, as packing demands.
        rows = rows * have // batch if batch > have else rows
        repeats = torch.cat([torch.tensor([False]), rows[1:] == rows[:-1]])
        return self.take(rows).map(lambda t, dim: _varied(t, dim, repeats))

    def describe(self, made_up: Collection[int] = ()) -> str:
        """One sample's shapes, with ? for the sizes that came from placeholders."""
        first, dims = self.calls[0], dict(zip(map(id, self.tensors), self.sample_dims()))
        arguments = [value[:1] if self._is_listed(value) else value for value in (*first.args, *first.kwargs.values())]
        shapes = (
            InputSpec(tuple(s for d, s in enumerate(t.shape) if d != dims[id(t)]), str(t.dtype).removeprefix("torch."))
            for t in tensors_in(arguments)
        )
        text = ", ".join(map(str, shapes))
        return re.sub(r"(?<![a-w\d])\d+", lambda size: "?" if int(size[0]) in made_up else size[0], text)


def _varied(tensor: Tensor, dim: int | None, repeats: Tensor) -> Tensor:
    """Makes repeated and constant rows differ, since signal is measured across samples. Masks stay masks."""
    if dim is None or tensor.dtype == torch.bool or not tensor.numel() or tensor.is_complex():
        return tensor
    rows = tensor.movedim(dim, 0).clone()
    low, high = (float(bound) for bound in torch.aminmax(rows))
    flat = rows.reshape(len(rows), -1)
    if not rows.is_floating_point():
        if rows.ndim < 2 or high <= 1:
            return tensor
        shuffled = flat[flat != 0][torch.randint(int((flat != 0).sum()), flat.shape)]
        fresh = torch.where(flat == 0, flat, shuffled)  # zero is usually padding
    elif low == high or not (abs(low) < float("inf") and abs(high) < float("inf")):
        looks_like_mask = rows.ndim == 2 and (high == 1 or low != high)
        return tensor if looks_like_mask else natural_noise(tensor.shape).to(tensor)
    elif bool(((flat == 0) | (flat == 1)).all()):
        return tensor
    elif rows.ndim > 3:
        fresh = (natural_noise(rows.shape).to(rows) * rows.std() + rows.mean()).clamp(low, high).view(flat.shape)
    else:
        fresh = flat.flatten()[torch.randint(flat.numel(), flat.shape)]
        fresh = torch.where(flat == 0, flat, fresh) if rows.ndim == 3 else fresh  # padding again
    mixed = torch.where(repeats.to(flat.device)[:, None], fresh, flat)
    return mixed.view(rows.shape).movedim(0, dim).contiguous()
