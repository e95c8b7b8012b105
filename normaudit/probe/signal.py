"""Follows the variance across samples from the input to the output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from normaudit.probe.statistics import Stats
from normaudit.trace.activations import is_maxout
from normaudit.trace.graph import Op, Trace
from normaudit.trace.norms import rescales
from normaudit.trace.queries import computed_by, is_affine, producers
from normaudit.trace.table import Kind, Trait

# Averaging noise shrinks its variance far more than it would shrink that of real data, so these do not count.
_AVERAGES = (Kind.POOL, Kind.REDUCE, Kind.ATTENTION, Kind.PRODUCT, Kind.SOFTMAX, Kind.LOSS, Kind.DISTANCE)


@dataclass(frozen=True)
class Level:
    """The signal at an op, in a run of weight layers with no norm between them."""

    signal: float
    parent: Op | None = None
    reference: float | None = None  # the signal after the run's first layer
    first_gain: float = 1.0

    @property
    def ratio(self) -> float:
        return self.signal / self.reference if self.reference else 1.0


@dataclass(frozen=True)
class Run:
    layers: tuple[Op, ...]
    ends_in_norm: Op | None


def levels(trace: Trace, stats: dict[Op, Stats], restarts: Callable[[Op], bool]) -> dict[Op, Level]:
    found: dict[Op, Level] = {}
    for op in trace.ops:
        if not op.from_input:
            continue
        parent = _carrier(op, found)
        before = found[parent] if parent else Level(1.0)
        measured = stats[op].signal if op in stats else math.nan
        overflowed = op in stats and stats[op].nonfinite and op.weight
        signal = math.inf if overflowed else before.signal if math.isnan(measured) else measured
        if (
            parent is None
            or rescales(op)
            or op.kind is Kind.RECURRENT
            or op.name == "sin"
            or (op.weight and restarts(op))
        ):
            found[op] = Level(signal, parent)
        elif op.weight and before.reference is None:
            gain = signal / before.signal if before.signal and op.kind is not Kind.EMBEDDING else 1.0
            found[op] = Level(signal, parent, signal or None, gain)
        else:
            averaged = _averages(op) and before.reference and before.signal
            reference = (before.reference or 0) * signal / before.signal if averaged else before.reference
            if reference and op.kind is Kind.CONV and op.weight:
                reference *= _share_of_real_taps(op)
            found[op] = Level(signal, parent, reference, before.first_gain)
    return found


def _averages(op: Op) -> bool:
    """Dividing a sum or a dot product by a constant is part of the averaging."""
    if op.kind is Kind.SCALE and is_affine(op):
        op = computed_by(op.source)
        return op.kind in (Kind.REDUCE, Kind.PRODUCT) and not is_maxout(op)
    return op.kind in _AVERAGES and not is_maxout(op)


def _share_of_real_taps(conv: Op) -> float:
    """Padding takes a part of the signal that depends on the probe's size, not on the init."""
    assert conv.weight
    kernel = conv.weight.shape[2:]
    settings = [conv.arg(name, default) for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))]
    if conv.has(Trait.TRANSPOSED) or settings[1] == "valid":
        return 1.0
    share = 1.0
    for axis, taps in enumerate(kernel, -len(kernel)):
        stride, padding, dilation = (
            value[axis % len(value)] if isinstance(value, tuple) else value for value in settings
        )
        padding = dilation * (taps - 1) // 2 if padding == "same" else padding
        size, outputs = conv.source.shape[axis], conv.shape[axis]
        if padding and outputs < 256:
            real = sum(
                0 <= at * stride - padding + tap * dilation < size for at in range(outputs) for tap in range(taps)
            )
            share *= max(real, 1) / (outputs * taps)
    return share


def _carrier(op: Op, found: dict[Op, Level]) -> Op | None:
    """The input that brings most of the signal."""
    sources = [source for source in op.sources if source in found]
    if len(sources) < 2:
        return sources[0] if sources else None
    sources = [source for source in sources if source.dtype.is_floating_point] or sources
    if op.kind is Kind.ATTENTION and op.arg("value") in sources:
        return op.arg("value")
    if op.kind in (Kind.SCALE, Kind.PRODUCT):
        gates = {
            s
            for s in sources
            if any(
                p.has(Trait.GATE)
                for p in (s, *producers(s)[:1])
                if p is s or s.kind in (Kind.RESHAPE, Kind.MOVE, Kind.DROPOUT)
            )
        }
        return max(sources, key=lambda s: (s not in gates, s.numel, found[s].signal))
    return max(sources, key=lambda source: found[source].signal)


def main_path(trace: Trace, found: dict[Op, Level]) -> list[list[Op]]:
    """For each output, the ops that carry most of its signal, in order. Shared beginnings are listed for each."""
    paths = []
    for output in [op for op in trace.outputs if op in found and op.dtype.is_floating_point][:16]:
        path: list[Op] = [output]
        while (parent := found[path[-1]].parent) is not None:
            path.append(parent)
        paths.append(path[::-1])
    return paths


def runs(paths: list[list[Op]], found: dict[Op, Level]) -> list[Run]:
    result: dict[tuple[Op, ...], Run] = {}
    for path in paths:
        layers: list[Op] = []
        for op in path:
            if found[op].reference is None and layers:
                result.setdefault(tuple(layers), Run(tuple(layers), op if rescales(op) else None))
                layers = []
            elif op.weight and found[op].reference is not None:
                layers.append(op)
        if layers:
            result.setdefault(tuple(layers), Run(tuple(layers), None))
    return list(result.values())
