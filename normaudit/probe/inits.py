"""The init that suits each layer: the one answer behind advice, experiments and repairs."""

from __future__ import annotations

import math

from normaudit.trace.activations import is_swish, negative_slope, sine_after, suited_gain
from normaudit.trace.graph import Op
from normaudit.trace.queries import fan_in, upstream
from normaudit.trace.table import Kind, Trait


def suited_code(layer: Op, weight: Op, activation: Op | None, strength: float = 1) -> str:
    """One statement about `{w}`."""
    if layer.kind is Kind.EMBEDDING:
        return "nn.init.normal_({w}, std={w}.shape[1] ** -0.5)"
    if layer.kind is Kind.RECURRENT:
        return "nn.init.xavier_uniform_({w})"
    inputs = fan_in(layer)
    if sine := sine_after(layer):  # Sitzmann et al., arXiv 2006.09661
        is_first = not any(op.weight for op in upstream(layer))
        bound = 1 / inputs if is_first else math.sqrt(6 / inputs) / sine.frequency
        return f"nn.init.uniform_({{w}}, {-bound:.3g}, {bound:.3g})"
    squashes = activation is not None and activation.has(Trait.SQUASHES) and not is_swish(activation)
    if squashes:
        return "nn.init.xavier_uniform_({w})" if strength == 1 else "nn.init.xavier_uniform_({w}, gain=5 / 3)"
    gain = suited_gain(activation) * (strength if activation and not activation.has(Trait.RECTIFIER) else 1)
    # torch reads the fan-in off the second axis, which is wrong for `x @ w` and for transposed convolutions.
    if inputs != weight.numel / weight.shape[0] or (layer.spec.kind is Kind.PRODUCT and weight is layer.weight):
        fan = "{w}.shape[0]" if inputs == weight.shape[0] else f"{inputs:g}"
        return f"nn.init.normal_({{w}}, std={gain:.3g} / {fan} ** 0.5)"
    if activation and activation.has(Trait.RECTIFIER):
        return 'nn.init.kaiming_normal_({w}, nonlinearity="relu")'
    if activation and activation.name in ("leaky_relu", "prelu"):
        return f"nn.init.kaiming_normal_({{w}}, a={negative_slope(activation):.3g})"
    if math.isclose(gain, 1, rel_tol=0.01):
        return 'nn.init.kaiming_normal_({w}, nonlinearity="linear")'
    return f"nn.init.normal_({{w}}, std={gain:.3g} / {{w}}[0].numel() ** 0.5)"
