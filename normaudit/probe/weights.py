"""What a parameter's first values are, and what made them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from normaudit.findings import Location
from normaudit.trace import deferred
from normaudit.trace.graph import Op
from normaudit.trace.origins import Init, built_at, init_of
from normaudit.trace.queries import fan_in, weights_of
from normaudit.trace.table import Kind

_SCHEMES = {"default": "the default", "xavier": "Xavier", "kaiming": "He", "orthogonal": "orthogonal"}


@dataclass(frozen=True)
class Weights:
    mean: float
    std: float
    is_constant: bool
    init: Init | None

    @property
    def is_zero(self) -> bool:
        return self.is_constant and self.mean == 0

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)


def summarize(parameter: Op) -> Weights:
    assert parameter.value is not None
    values = deferred.values_of(parameter.value).flatten()
    sample = values[:: max(len(values) // 4096, 1) | 1].double()
    std, mean = map(float, torch.std_mean(sample, correction=0)) if len(sample) else (0.0, 0.0)
    constant = bool((sample == sample[:1]).all()) and bool((values == values[:1]).all())
    return Weights(mean, std, constant, init_of(parameter.value))


def init_name(layer: Op, weights: Weights) -> str:
    """The scheme by name, from the call that made it or else from its spread."""
    if weights.is_constant:
        return f"a constant init of {weights.mean:.2g}"
    if weights.init:
        scheme = weights.init.scheme.split("_")[0]
    else:
        inputs = fan_in(layer) if layer.kind is not Kind.RECURRENT else layer.units
        outputs = layer.units * math.prod(layer.weight.shape[2:] if layer.weight else ())
        spreads = {
            "default": (3 * inputs) ** -0.5,
            "kaiming": (2 / inputs) ** 0.5,
            "xavier": (2 / (inputs + outputs)) ** 0.5,
        }
        scheme = next((name for name, std in spreads.items() if abs(weights.std / std - 1) < 0.05), "")
    chance = 3 / math.sqrt(layer.weight.numel) if layer.weight else 0  # a few draws have a mean by chance
    centre = f"mean {weights.mean:.2g} and " if abs(weights.mean) > max(0.2, chance) * weights.std else ""
    return f"{_SCHEMES[scheme]} init" if scheme in _SCHEMES else f"an init of {centre}std {weights.std:.2g}"


def set_at(layer: Op, parameter: Op | None = None) -> Location | None:
    """The line that initialised a layer's weight, or else the one that built the layer."""
    parameter = parameter or next(iter(weights_of(layer)), None)
    init = init_of(parameter.value) if parameter else None
    return init.site.location if init and init.site else built_at(layer.module) or layer.location
