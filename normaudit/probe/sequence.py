"""Shows by perturbation that a norm lets the future, or the padding, into a sequence's real positions."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from normaudit.probe.experiments import moved, scrambled
from normaudit.trace.example import Example, outputs_in, tensors_in
from normaudit.trace.graph import Op, Trace
from normaudit.trace.norms import group_moments, handwritten_statistic, pooled_dims, uses_own_statistics
from normaudit.trace.queries import downstream, keeps_values, upstream
from normaudit.trace.recorder import record
from normaudit.trace.state import seeded
from normaudit.trace.table import Kind, Trait

_ENOUGH_STEPS = 8
_MAX_VALUES = 1_000_000
_NOTICEABLE = 1e-3
_ABOVE_ROUNDING = 1e-2  # positions count as unchanged within a tolerance, which a small spread magnifies


@dataclass(frozen=True)
class Leak:
    norm: Op
    change: float  # of the norm's output at the positions that should not move, in standard deviations
    declared: bool = True  # a mask, a one-sided pad or next-token output says that causality is meant


def pooling_norms(trace: Trace) -> list[Op]:
    """The norms whose statistics span more than the features of one position."""
    norms = [op for op in trace.of(Kind.NORM) if uses_own_statistics(op)]
    norms += [op for op in trace.of(Kind.REDUCE) if handwritten_statistic(op)]

    def per_position(op: Op) -> bool:
        features = op.source.channels.dim if op.source.channels else len(op.source.shape) - 1
        return pooled_dims(op) == [features] and (
            bool(op.source.channels)
            or len(op.source.shape) > 3
            or (op.kind is Kind.NORM and op.name != "instance_norm")
        )

    return [op for op in norms if len(op.source.shape) > 1 and not per_position(op)]


def _declares_causality(op: Op) -> bool:
    if op.kind is Kind.ATTENTION and op.arg("is_causal"):
        return True
    if op.name == "pad" and op.from_input:
        sides = op.arg("pad")
        return sum(left > 0 and right == 0 for left, right in zip(sides[::2], sides[1::2])) == 1
    if op.name == "getitem" and op.from_input and op.source.kind is Kind.CONV:
        return op.shape[:-1] == op.source.shape[:-1] and op.shape[-1] < op.source.shape[-1]
    mask = op.value
    if mask is not None and op.kind is not Kind.PARAMETER and mask.ndim >= 2 and mask.shape[-1] == mask.shape[-2] > 2:
        square = mask.detach().reshape(-1, *mask.shape[-2:])[0]
        return bool(
            (square[0, 1:] == square[0, 1]).all() & (square[-1] == square[0, 0]).all() & (square[0, 0] != square[0, 1])
        )
    return op.has(Trait.CAUSAL) and op.from_input


def _predicts_tokens(trace: Trace) -> bool:
    vocabularies = {op.weight.shape[0] for op in trace.of(Kind.EMBEDDING) if op.weight}
    return bool(trace.layers) and trace.layers[-1].units in vocabularies


def future_leaks(model: nn.Module, example: Example, trace: Trace) -> list[Leak]:
    norms = pooling_norms(trace)
    if not norms:
        return []
    declared = any(map(_declares_causality, trace.ops))
    if not declared and not any(not op.arg("bidirectional") for op in trace.of(Kind.RECURRENT)):
        return []
    if example.guessed and min(math.prod(op.source.shape[2:]) for op in norms if op.source.shape) < _ENOUGH_STEPS:
        example = _lengthened(model, example, trace)
    for position, (tensor, sample_dim) in enumerate(list(zip(example.tensors, example.sample_dims()))[:3]):
        for dim in (
            d
            for d in range(tensor.ndim)
            if d != sample_dim and tensor.shape[d] >= 4 and (d != 1 or tensor.ndim < 4 or not declared)
        ):
            if leaks := _leaks_along(model, example, norms, position, dim):
                return [Leak(op, change, declared or _predicts_tokens(trace)) for op, change in leaks.items()]
    return []


def _lengthened(model: nn.Module, example: Example, trace: Trace) -> Example:
    """A search ends at the first input that runs, which a model that frames its input may turn into one step."""
    with seeded():
        longer = example.map(
            lambda t, _: (
                torch.randn(*t.shape[:-1], t.shape[-1] * 64).to(t) if t.is_floating_point() and t.ndim > 1 else t
            )
        )
    again = record(model, longer) if sum(t.numel() for t in longer.tensors) < _MAX_VALUES else trace
    return longer if again is not trace and again.error is None and len(again.ops) == len(trace.ops) else example


def _leaks_along(model: nn.Module, example: Example, norms: list[Op], position: int, dim: int) -> dict[Op, float]:
    """Holds every norm's statistics fixed. If only then the early outputs ignore the late inputs, the norms leak."""
    by_index = {op.index: op for op in norms}
    held: dict[int, tuple[Tensor, ...]] = {}
    length = example.tensors[position].shape[dim]

    def run(start: int, count: int, holding: bool = True) -> tuple[list[Tensor], dict[Op, float]]:
        changes: dict[Op, float] = {}

        def hold(op: Op, output: Tensor, inputs: dict[Op, Tensor]) -> Tensor | None:
            if op.index not in by_index or op.name != by_index[op.index].name:
                return None
            value = inputs[op.source]
            mean, std = group_moments(op, value)
            first, first_mean, first_std, first_output = held.setdefault(
                op.index, (value.clone(), mean, std + 1e-6, output.clone())
            )
            same = ~moved(first, value)
            if 0 < int(same.sum()) < same.numel():
                drift = (value - mean) / (std + 1e-6) - (value - first_mean) / first_std
                changes[by_index[op.index]] = float(drift[same].square().mean().sqrt())
            return (
                first_output.clone() if op.kind is Kind.REDUCE else ((value - first_mean) / first_std).to(output.dtype)
            )

        positions = itertools.cycle(range(len(tensors_in(example.calls[0]))))  # the same argument of each call

        def change(tensor: Tensor, _: int | None) -> Tensor:
            if next(positions) != position or not count or tensor.shape[dim : dim + 1] != (length,):
                return tensor
            return tensor.slice_scatter(scrambled(tensor).narrow(dim, start, count), dim, start, start + count)

        result = record(model, example.map(change), hold if holding else None)
        floats = [
            (op, t)
            for op, t in zip(result.outputs, outputs_in(result.result))
            if t.is_floating_point() and t.numel() > 1
        ]
        return [t for _, t in floats], changes

    def unmoved(outputs: list[Tensor]) -> float:
        sizes = [
            (a.numel(), 1 - float(moved(a, b).float().mean())) for a, b in zip(base, outputs) if a.shape == b.shape
        ]
        return max(sizes, default=(0, 0.0))[1]

    base = run(0, 0)[0]
    half = length // 2
    late, changes = run(length - half, half)
    early_share = unmoved(late)
    if (
        not 0.9 * (length - half) / length <= early_share < 0.95
        or unmoved(run(0, half)[0]) > early_share - 0.5 / length
    ):
        return {}
    base = run(0, 0, holding=False)[0]
    if unmoved(run(length - half, half, holding=False)[0]) > early_share / 2:
        return {}
    return {op: change for op, change in changes.items() if change > _ABOVE_ROUNDING}


def _marks_padding(op: Op, tensor: Tensor, sizes: set[int]) -> int | None:
    """The padded length, if this input is a vector of lengths, a mask, or tokens with a padding id."""
    users = list(downstream(op, lambda other: not other.dtype.is_floating_point or keeps_values(other)))
    embedded = [user for user in users if user.kind is Kind.EMBEDDING]
    if (
        tensor.ndim == 1
        and not tensor.is_floating_point()
        and not embedded
        and not any(u.kind is Kind.LOSS for u in users)
    ):
        longest = int(tensor.max())
        return (
            min((size for size in sizes if longest <= size <= 2 * longest), default=None)
            if int(tensor.min()) > 0
            else None
        )
    if 2 <= tensor.ndim <= 3 and math.prod(tensor.shape[1:]) == max(tensor.shape[1:]) > 2:
        rows = tensor.reshape(len(tensor), -1).float()
        steps = rows.diff(dim=1)
        is_mask = (
            bool(((rows == 0) | (rows == 1)).all() and ((steps <= 0).all() or (steps >= 0).all())) and not embedded
        )
        compared = bool(embedded) and any(user.name in ("eq", "ne", "gt") for user in users)
        return rows.shape[1] if is_mask or compared else None
    return None


def _ragged_length(tensor: Tensor, trace: Trace) -> int | None:
    """The padded length of sequences that end in runs of zeros, for a model that answers at each position."""
    for dim in range(1, tensor.ndim) if tensor.ndim in (2, 3) else ():
        real = (tensor != 0).movedim(dim, 1).reshape(len(tensor), tensor.shape[dim], -1).any(2).int()
        is_ragged = bool((real.diff(dim=1) <= 0).all() and real[:, 0].all()) and len(real.sum(1).unique()) > 2
        if is_ragged and any(tensor.shape[dim] in op.shape[1:] for op in trace.outputs):
            return tensor.shape[dim]
    return None


def padding_leaks(model: nn.Module, example: Example, trace: Trace) -> list[Leak]:
    """Appends padding, keeping the lengths, and compares the statistics that each norm takes."""
    norms = pooling_norms(trace)
    inputs = [op for op in trace.ops if op.kind is Kind.INPUT]
    sizes = {size for op in inputs for dim, size in enumerate(op.shape) if not op.samples or dim != op.samples.dim}
    marks = {
        op: length
        for op, t in zip(inputs, example.tensors)
        if norms and t.numel() and (length := _marks_padding(op, t, sizes) or _ragged_length(t, trace))
    }
    if not marks:
        return []
    length = next(iter(marks.values()))
    main = max(inputs, key=lambda op: op.numel)
    wanted = {(op.path, op.location, op.name): op for op in reversed(norms) if main in upstream(op)}

    def moments(one: Example) -> dict[Op, tuple[Tensor, Tensor, int]] | None:
        seen: dict[Op, tuple[Tensor, Tensor, int]] = {}

        def note(op: Op, output: Tensor, values: dict[Op, Tensor]) -> None:
            if (key := (op.path, op.location, op.name)) in wanted and wanted[key] not in seen:
                seen[wanted[key]] = (*group_moments(op, values[op.source]), op.source.numel)

        return None if record(model, one, note).error else seen

    before = moments(example) or {}
    for choose in (0, -1):
        ops = iter(inputs)

        def pad(tensor: Tensor, sample_dim: int | None, choose: int = choose, ops: object = ops) -> Tensor:
            op = next(ops)  # type: ignore[call-overload]
            dims = [dim for dim, size in enumerate(tensor.shape) if size == length and dim != sample_dim]
            if not dims:
                return tensor
            first = tensor.flatten()[0]
            is_mask = op in marks and bool(((tensor == 0) | (tensor == 1)).all())
            return torch.cat([tensor, torch.full_like(tensor, not bool(first) if is_mask else 0)], dims[choose])

        if after := moments(example.map(pad)):
            leaks = []
            for op, (mean, std, size) in before.items():
                if op in after and after[op][2] > size and after[op][0].shape == mean.shape:
                    drift = ((after[op][0] - mean).square() + (after[op][1] - std).square()) / (std.square() + 1e-12)
                    leaks.append(Leak(op, float(drift.median().sqrt())))
            return [leak for leak in leaks if leak.change > _NOTICEABLE]
    return []
