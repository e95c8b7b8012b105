"""Shrinks an example to a size that is quick to run and still shows the model as it is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from normaudit.trace.example import Example
from normaudit.trace.graph import Trace
from normaudit.trace.queries import cost, descends, downstream
from normaudit.trace.state import seeded
from normaudit.trace.table import Kind

_BUDGET = 2e9
_MAX_BATCH = 128
_CHEAP_BATCH = 64

Run = Callable[[Example], Trace]


def time_first(trace: Trace) -> bool:
    """Whether the axis taken for samples is the one that a recurrent or attention layer runs along."""
    for op in trace.ops:
        if op.kind is Kind.RECURRENT and op.from_input and len(op.inputs[0].shape) == 3 and len(op.args) == 9:
            samples = op.inputs[0].samples
            return (
                samples is not None
                and samples.dim == int(bool(op.arg("batch_first")))
                and op.inputs[0].shape[1 - samples.dim] > 1
            )
        if isinstance(op.module, nn.MultiheadAttention) and op.weight and len(op.source.shape) == 3:
            samples = op.source.samples
            return samples is not None and samples.dim == 0 and samples.size == op.source.shape[0]
    steps = [
        op
        for op in trace.of(Kind.MOVE)
        if len(op.shape) == 2
        and not op.samples
        and len(op.source.shape) == 3
        and op.source.samples
        and op.source.samples.dim == 0
    ]
    if len(steps) < 2:
        return False
    # A loop written by hand: what it computes from the second slice also depends on the first.
    later = itertools.islice((op for op in downstream(steps[1]) if op.kind in (Kind.ACTIVATION, Kind.RECURRENT)), 4)
    return any(op.shape[0] == steps[0].shape[0] and len(op.shape) == 2 and descends(op, steps[0]) for op in later)


def collapses(trace: Trace) -> bool:
    """Whether a map shrinks to one position before a norm, which may be due only to the size that was tried."""
    single = set()
    for op in trace.ops:
        if not op.from_input or len(op.shape) < 3 or math.prod(op.shape[2:]) > 1 or not op.sources:
            continue
        strided = op.kind is Kind.CONV or (op.kind is Kind.POOL and "adaptive" not in op.name)
        if (strided and math.prod(op.source.shape[2:]) > 1) or op.source in single:
            if op.kind is Kind.NORM:
                return True
            single.add(op)
    return False


def keeps_resolution(model: nn.Module) -> bool:
    """A net that never shrinks its maps shows as much on a small image, at a tenth of the cost."""
    layers = (m for m in model.modules() if not getattr(m, "transposed", False))
    strides = [m.stride for m in layers if isinstance(getattr(m, "stride", None), int | tuple)]
    return len(strides) > 8 and all(stride in (1, (1, 1)) for stride in strides)


def _cropped(example: Example, scale: int, side: int) -> Example | None:
    first = next(iter(example.tensors), None)
    if first is None or example.unbatched:
        return None
    if first.ndim >= 4:
        limit = (side, 128)[scale] if first.ndim == 4 else (32, 64)[scale]
        long = {size: limit for size in first.shape[2:] if size > limit}
    elif not first.is_floating_point() and first.ndim == 2:
        long = {size: 64 for size in [first.shape[1 - example.axis]] if size > 64 and not scale}
    elif first.ndim == 3 and min(first.shape[1 - example.axis], first.shape[2]) > 128:
        long = {first.shape[(2, 1 - example.axis)[scale]]: 32}  # a spectrogram, with time on one axis or the other
    else:
        long = {size: 4096 * 4**scale for size in first.shape[-1:] if size > 4096 * 4**scale and first.ndim == 3}

    def crop(tensor: Tensor, sample_dim: int | None) -> Tensor:
        if tensor.ndim == 1 and not tensor.is_floating_point() and tensor.numel() and int(tensor.max()) in long:
            return (tensor * long[int(tensor.max())] // tensor.max()).clamp(min=1)
        for dim in range(2 if tensor.ndim >= 4 else 0, tensor.ndim):
            if dim != sample_dim and tensor.shape[dim] in long:
                tensor = tensor.narrow(dim, 0, long[tensor.shape[dim]])
        return tensor.contiguous()

    return example.map(crop) if long else None


def _sample_values(example: Example) -> int:
    return sum(tensor.numel() for tensor in example.tensors) // max(example.batch, 1)


def _sizes(model: nn.Module, example: Example, smallest: bool) -> Iterator[tuple[Example, bool]]:
    """Examples to try in turn, each with whether it was cropped."""
    weights = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    fixed = example.unbatched or not example.tensors
    few = example if fixed or example.guessed else example.take(torch.arange(min(example.batch, _MAX_BATCH)))

    def batched(one: Example) -> Example:
        values = _sample_values(one)
        # Each token meets every weight, while most of a convolutional net sees only a few positions.
        cheap = values * weights < (1e9 if one.tensors[0].is_floating_point() else 1e8) or (
            values < 2048 and weights < 1e7 and one.tensors[0].ndim == 2 and one.tensors[0].is_floating_point()
        )
        batch = 2 if smallest or values > 100_000 or weights > 1e8 else _CHEAP_BATCH if cheap else 4
        with seeded():
            return one if one.guessed and one.batch == batch else one.resized(batch)

    if not fixed:
        if not example.guessed:
            yield from (
                (batched(cropped), True)
                for scale in (0, 1)
                if (cropped := _cropped(few, scale, 32 if keeps_resolution(model) else 96))
            )
        yield batched(few), False
        with seeded():
            yield example.resized(max(example.batch, 2)), False
    yield example, False


def _may_hold_samples_second(example: Example, run: Run) -> bool:
    """A model may run along the first axis by mistake. Then its second cannot be resized, as a batch can."""
    return run(replace(example, axis=1).take(torch.arange(2))).error is None


def fit(model: nn.Module, example: Example, run: Run, smallest: bool = False) -> tuple[Example, Trace]:
    """Runs the smallest faithful form of an example, then a larger batch where that is cheap.

    The trace returned is that of the last call of `run`, and holds the first error if nothing ran.
    """
    failed = None
    for candidate, cropped in _sizes(model, example, smallest):
        trace = run(candidate)
        if example.axis == 0 and time_first(trace) and any(t.ndim > 1 and t.shape[1] > 1 for t in example.tensors[:1]):
            if trace.error or _may_hold_samples_second(candidate, run):
                flipped = fit(model, replace(example, axis=1), run, smallest)
                if flipped[1].error is None and not time_first(flipped[1]):
                    return flipped
            trace = run(candidate)
        if trace.error is not None:
            failed = failed if failed and not failed[2] else (candidate, trace, cropped)
        elif smallest or not (cropped and collapses(trace)):
            break
    else:
        assert failed is not None
        return failed[0], failed[1]
    affordable = min(_BUDGET * candidate.batch / max(cost(trace), 1), _MAX_BATCH)
    if smallest or example.unbatched or affordable < 4 * candidate.batch or len(trace.ops) > 5000:
        return candidate, trace
    with seeded():
        source = example.take(torch.arange(min(example.batch, _MAX_BATCH))) if not cropped else candidate
        larger = source.resized(1 << int(math.log2(affordable)))
    larger_trace = run(larger)
    return (larger, larger_trace) if larger_trace.error is None else (candidate, run(candidate))
