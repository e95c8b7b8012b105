"""Guesses a sample's shape from a layer, and better ones from the call that failed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from normaudit.trace.graph import Op, Trace
from normaudit.trace.table import Kind, Trait

BATCH = 2
STEPS = 16
SIDES = {1: (64, 256, 1024, 16000), 2: (96, 128, 224, 256, 64, 32, 28, 512), 3: (32, 64, 16, 96)}
_USUAL_SIDES = (8, 16, 24, 28, 32, 40, 48, 64, 80, 84, 96, 100, 112, 128, 160, 192, 224, 227, 256, 299, 320, 384, 512)


def sample_shape(layer: Any) -> tuple[int, ...] | None:
    """What a layer would take if it came first."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        rank = len(layer.kernel_size)
        side = 1 if layer.transposed and not any(layer.padding) and max(layer.stride) == 1 else SIDES[rank][0]
        return (int(layer.in_channels) or 3, *[8 if layer.transposed and side > 1 else side] * rank)
    if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
        return (layer.num_features, *[8] * (2 if isinstance(layer, nn.BatchNorm2d) else 3))
    if isinstance(layer, nn.Embedding):
        return ()
    is_layer = not layer._modules or isinstance(layer, nn.RNNBase | nn.RNNCellBase)
    sizes = (vars(layer).get(name) for name in ("in_features", "input_size", "num_features"))
    size = next((size for size in sizes if isinstance(size, int)), None) if is_layer else None
    return None if size is None else (int(size) or STEPS,)


def mismatch(trace: Trace) -> tuple[int, int]:
    """The size that arrived at the failing call and the size that it wanted, or (1, 1)."""
    failed = trace.failed_op
    if failed and failed.sources and (shape := failed.source.shape) and all(shape):
        if failed.weight and failed.kind in (Kind.LINEAR, Kind.PRODUCT):
            return shape[-1], failed.weight.shape[-1 if failed.kind is Kind.LINEAR else 0] or 1
        if failed.name == "topk" and isinstance(count := (*failed.args[1:], failed.kwargs.get("k"))[0], int):
            return max(size for size in shape if size < count) if min(shape) < count else 1, count
        if failed.name == "split" and isinstance(widths := failed.arg("sizes"), tuple):
            return shape[failed.arg("dim", 0)], sum(widths)
        if failed.kind is Kind.RESHAPE:
            sizes = failed.args[1] if len(failed.args) == 2 and isinstance(failed.args[1], tuple) else failed.args[1:]
            if -1 in sizes[1:] and sizes[0] != BATCH and all(isinstance(size, int) for size in sizes):
                return math.prod(shape), math.lcm(math.prod(shape), math.prod(sizes)) or 1  # so many frames, say
            wanted = math.prod(size for size in sizes[1:] if isinstance(size, int) and size > 0)
            return max(math.prod(shape) // BATCH, 1), wanted
    latest = [op for op in trace.ops[-6:] if op.from_input] + (failed.sources if failed else [])
    arrived = {size for op in latest for size in op.shape} - {BATCH}
    numbers = numbers_in(str(trace.error or ""))
    have = next((n for n in numbers if n in arrived), None)
    want = next((n for n in numbers if n not in arrived and n > 4), None)
    return (have, want) if have and want else (1, 1)


def numbers_in(message: str) -> list[int]:
    return list(dict.fromkeys(n for n in map(int, re.findall(r"(?<![\d.])\d{1,7}(?![\d.]\d|D\b|d\b)", message)) if n))


def fitted_shapes(
    shape: tuple[int, ...], failed: Op | None, message: str, have: int, want: int
) -> Iterator[tuple[int, ...]]:
    if failed and failed.kind is Kind.CONV and failed.weight and failed.sources:
        kernel, arrived = failed.weight.shape, failed.source.shape
        channels = kernel[0] if failed.has(Trait.TRANSPOSED) else kernel[1] * failed.arg("groups", 1)
        rank = len(kernel) - 2
        if len(arrived) != len(kernel):
            yield (channels, *[SIDES[rank][0]] * rank)
            yield tuple([SIDES[rank][0]] * rank)
        elif arrived[1] != channels and shape:
            yield from (
                tuple(channels if d == dim else s for d, s in enumerate(shape))
                for dim, size in enumerate(shape)
                if size == arrived[1]
            )
            yield (shape[0] + channels - arrived[1], *shape[1:])
            if shape[0] * channels % arrived[1] == 0:
                yield (shape[0] * channels // arrived[1], *shape[1:])
    if not shape:
        yield (want,)
        return
    if have != want:
        if failed and failed.kind is Kind.LINEAR and failed.source.kind is Kind.INPUT and len(shape) > 2:
            yield (want,)  # an image was guessed for a model's second input
        if have in shape:
            yield tuple(want if size == have else size for size in shape)
        for dim in (dim for dim, size in enumerate(shape) if 0 < abs(size - have) <= 2):  # as by a class token
            yield (*shape[:dim], shape[dim] + want - have, *shape[dim + 1 :])
        if math.prod(shape) == have:
            yield (want,)
        if failed and failed.kind is Kind.RESHAPE and want % have == 0:
            yield (shape[0] * want // have, *shape[1:])
        yield from _rescaled(shape, want / have)
        yield (*shape[:-1], shape[-1] + want - have)
    numbers = numbers_in(message)
    for size in set(shape) & set(numbers):
        yield from (tuple(other if s == size else s for s in shape) for other in numbers[:6] if other != size)


def _rescaled(shape: tuple[int, ...], ratio: float) -> Iterator[tuple[int, ...]]:
    """Shapes with `ratio` times the positions: square ones first, then ones that stretch a single axis."""
    rank = len(shape) - 1
    if rank and len(set(shape[1:])) == 1:
        side = shape[1] * ratio ** (1 / rank)
        usual = sorted(_USUAL_SIDES, key=lambda s: abs(math.log(s / side)))[:2]
        step = 1 if ratio > 1 else -1
        yield from (
            (shape[0], *[s] * rank)
            for s in (*usual, round(side), round(shape[1] * ratio), shape[1] + step, shape[1] + 4 * step)
        )
    for dim in (*range(1, len(shape)), 0):
        stretched = round(shape[dim] * ratio)
        yield from (
            (*shape[:dim], size, *shape[dim + 1 :]) for size in (stretched, stretched + (1 if ratio > 1 else -1))
        )
