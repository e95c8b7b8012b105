"""Whether constant weights can ever learn, and how often a narrow ReLU layer starts dead."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normaudit.probe.experiments import capture, gradients
from normaudit.probe.weights import summarize
from normaudit.trace.example import Example
from normaudit.trace.graph import Op
from normaudit.trace.queries import bias_of, fan_in
from normaudit.trace.state import preserved, seeded
from normaudit.trace.table import Kind

_MAX_STEPS = 6
_DRAWS = 400


@dataclass(frozen=True)
class Stuck:
    """A weight after a few training steps."""

    has_gradient: bool
    steps: int


def stuck_weights(model: nn.Module, example: Example, unit_dims: dict[str, int | None]) -> dict[str, Stuck]:
    """Trains briefly, for as long as each step frees another weight. Zero layers can wait for those after them."""
    parameters = dict(model.named_parameters())
    waiting = dict(unit_dims)
    learnt: set[str] = set()
    with preserved(model):
        for step in range(1, _MAX_STEPS + 1):
            grads = gradients(model, example, strict=True)
            before = (len(waiting), len(learnt))
            for name, grad in grads.items():
                if grad.numel() and (largest := torch.linalg.vector_norm(grad, math.inf)):
                    learnt.add(name)
                    step_down = grad / largest  # so that its square cannot underflow
                    step_down *= -0.01 * grad.numel() ** 0.5 / torch.linalg.vector_norm(step_down)
                    parameters[name].data = step_down.add_(parameters[name].data)
            waiting = {
                n: dim
                for n, dim in waiting.items()
                if n in grads and not (n in learnt and _units_differ(parameters[n], dim))
            }
            if not waiting or (step > 1 and before == (len(waiting), len(learnt))):
                break
    return {name: Stuck(name in learnt, step) for name in waiting}


def _units_differ(weight: Tensor, dim: int | None) -> bool:
    if dim is None or weight.shape[dim] == 1:
        return True
    units = weight.detach().movedim(dim, 0).flatten(1).double()
    return float((units - units[:1]).abs().max()) > 1e-4


def dead_chances(model: nn.Module, example: Example, layers: dict[Op, bool]) -> dict[Op, float]:
    """Draws each layer's init afresh, on the input that it now gets. The flag says whether one dead unit is fatal."""
    values = capture(model, example, {layer.source.index for layer in layers})[1]
    chances = {}
    with seeded():
        for layer, any_unit in layers.items():
            assert layer.weight
            if layer.source.index not in values:
                continue
            inputs = _patches(layer, values[layer.source.index].float().cpu())
            before = inputs @ _drawn(layer.weight, (_DRAWS, inputs.shape[1], layer.units), fan_in(layer))
            if bias := bias_of(layer):
                before = before + _drawn(bias, (_DRAWS, 1, layer.units), fan_in(layer))
            dead = before.amax(1) <= 0
            chances[layer] = float((dead.any(1) if any_unit else dead.all(1)).float().mean())
    return chances


def _patches(layer: Op, value: Tensor) -> Tensor:
    """What one output sees, a row for each of up to 256 outputs. A kernel's taps are drawn from any positions."""
    if layer.kind is not Kind.CONV:
        rows = value.reshape(-1, value.shape[-1])
        return rows[torch.randperm(len(rows))[:256]]
    assert layer.weight
    rows = value.movedim(1, -1).reshape(-1, value.shape[1])
    taps = max(round(fan_in(layer) / rows.shape[1]), 1)
    return F.embedding(torch.randint(len(rows), (256, taps)), rows).flatten(1)


def _drawn(parameter: Op, shape: tuple[int, ...], inputs: float) -> Tensor:
    weights = summarize(parameter)
    default = (
        weights.init.scheme == "default" if weights.init else 0 < weights.rms < inputs**-0.5 and parameter.numel < 3
    )
    if default:
        return (torch.rand(shape) * 2 - 1) * inputs**-0.5
    if (
        weights.is_constant
        and not (weights.init and weights.init.random)
        and (parameter.numel > 1 or len(parameter.shape) == 1)
    ):
        return torch.full(shape, weights.mean)
    off_centre = parameter.numel > 8 and abs(weights.mean) > 4 * weights.std / parameter.numel**0.5
    return torch.randn(shape) * weights.std + weights.mean if off_centre else torch.randn(shape) * weights.rms
