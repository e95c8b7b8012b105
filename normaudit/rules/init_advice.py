"""Words for the init that a layer has, and for the one that would suit it."""

from __future__ import annotations

from normaudit.probe.examination import Examination
from normaudit.probe.weights import init_name
from normaudit.trace.activations import activation_after, negative_slope, suited_gain
from normaudit.trace.graph import Op
from normaudit.trace.queries import weights_of
from normaudit.trace.table import Kind, Trait


def used_init(layer: Op, examination: Examination) -> str:
    return init_name(layer, examination.weights(weights_of(layer)[0]))


def suited_init(layer: Op) -> str:
    activation = activation_after(layer)
    if layer.kind is Kind.EMBEDDING:
        return f"use normal_(weight, std={layer.units}**-0.5)"
    if layer.kind is Kind.RECURRENT or activation is None:
        return "use xavier_uniform_"
    if activation.has(Trait.RECTIFIER):
        return 'use kaiming_normal_(weight, nonlinearity="relu")'
    if activation.name in ("leaky_relu", "prelu"):
        return f"use kaiming_normal_(weight, a={negative_slope(activation):.2g})"
    if activation.name in ("tanh", "sigmoid") and activation.has(Trait.SQUASHES):
        return "use xavier_uniform_"
    return f"use normal_(weight, std={suited_gain(activation):.3g} / fan_in**0.5)"


def smaller_branches(blocks: int) -> str:
    return f"start each branch's last layer at zero, scale the branches by 1/sqrt({blocks}), or normalize them"
