"""The activations in a graph, as functions that can be integrated and named."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normaudit.nn.gains import init_gain
from normaudit.trace.graph import Op
from normaudit.trace.queries import consumers, is_affine, keeps_values
from normaudit.trace.table import Kind, Trait

_TITLES = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "leaky_relu": "LeakyReLU",
    "prelu": "PReLU",
    "silu": "SiLU",
    "gelu": "GELU",
    "elu": "ELU",
    "selu": "SELU",
    "celu": "CELU",
    "mish": "Mish",
    "hardswish": "Hardswish",
}


def is_maxout(op: Op) -> bool:
    if op.name == "maximum":
        return len(op.sources) == 2
    if op.name not in ("max", "amax") or op.item or not op.from_input or op.source.kind is not Kind.RESHAPE:
        return False
    return op.source.source.weight is not None and 2 <= op.source.numel // max(op.numel, 1) <= 8


def is_gate(op: Op) -> bool:
    """A sigmoid that scales another signal."""
    users = consumers(op, lambda other: keeps_values(other) or is_affine(other))
    return op.has(Trait.GATE) and any(user.name == "mul" and len(user.sources) == 2 for user in users)


def is_swish(op: Op) -> bool:
    before = {op.source, *(op.source.sources if is_affine(op.source) else ())}
    return op.has(Trait.GATE) and any(user.name == "mul" and before.intersection(user.inputs) for user in op.users)


def activation_after(layer: Op) -> Op | None:
    def passes(op: Op) -> bool:
        return not is_maxout(op) and (keeps_values(op) or op.kind in (Kind.ADD, Kind.POOL, Kind.NORM) or is_affine(op))

    found = [op for op in consumers(layer, passes) if op.kind is Kind.ACTIVATION or is_maxout(op)]
    return min(found, key=lambda op: op.index, default=None)


class Sine(NamedTuple):
    op: Op
    frequency: float


def sine_after(layer: Op) -> Sine | None:
    """The `sin(frequency * layer(x))` of a sine network."""
    op, frequency = layer, 1.0
    while len(op.users) == 1 and layer.weight and layer.weight.kind is Kind.PARAMETER:
        op = op.users[0]
        if op.name == "sin":
            return Sine(op, frequency)
        if op.name != "mul" or len(op.inputs) != 1:
            break
        frequency *= next((abs(value) for value in op.args if type(value) in (int, float)), 1)
    return None


def title_of(op: Op) -> str:
    return "Maxout" if is_maxout(op) else "SiLU" if is_swish(op) else _TITLES.get(op.name, op.name)


def negative_slope(op: Op) -> float:
    if op.name == "prelu":
        return float(op.arg("weight").value.detach().mean())
    return float(op.arg("negative_slope", 0.01)) if op.name == "leaky_relu" else 0.0


def function_of(op: Op | None) -> Callable[[Tensor], Tensor]:
    if op is None or op.name == "glu":
        return lambda z: z
    if is_maxout(op):
        pieces = 2 if op.name == "maximum" else op.source.numel // op.numel
        # The quantile function of the largest of several normal draws.
        return lambda z: torch.special.ndtri((torch.special.ndtr(z.double()) ** (1 / pieces)).clamp(1e-15, 1 - 1e-15))
    if op.name in ("leaky_relu", "prelu"):
        return lambda z: F.leaky_relu(z, negative_slope(op))
    if op.has(Trait.RECTIFIER) or is_swish(op):
        return getattr(F, "silu" if is_swish(op) else op.name)
    settings = {name: value for name, value in op.kwargs.items() if name not in ("inplace", "input", "out")}
    return lambda z: getattr(F, op.name)(z.clone(), *op.args[1:], **settings)


def suited_gain(activation: Op | None) -> float:
    """The gain for weights of variance gain² / fan_in that keeps the signal through this activation."""
    return init_gain(function_of(activation))
