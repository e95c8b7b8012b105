"""Chooses the init that suits each layer."""

from __future__ import annotations

import math
from dataclasses import replace

from normaudit.findings import Finding
from normaudit.probe.examination import Examination
from normaudit.probe.inits import suited_code
from normaudit.rewrite.changes import CannotEdit, Reinitialize
from normaudit.trace.activations import activation_after, sine_after
from normaudit.trace.graph import Op
from normaudit.trace.origins import init_of
from normaudit.trace.queries import bias_of, downstream, fan_in, is_weightless, weights_of
from normaudit.trace.table import Kind

_OVERSIZED_GAIN = 5
ZEROS = "nn.init.zeros_({w})"


def _change(parameter: Op, code: str, finding: Finding, scales: bool = False) -> Reinitialize:
    init = init_of(parameter.value)
    return Reinitialize(
        path=parameter.path, finding=finding, code=code, site=init.site if init and not scales else None, scales=scales
    )


def reinitialize(
    examination: Examination, finding: Finding, ops: list[Op], strength: float, vanishes: bool
) -> list[Reinitialize]:
    if finding.rule == "uninitialized-parameter":
        return [_first_values(examination, parameter, finding) for parameter in ops]
    if finding.evidence.get("value") == 0 and any(other in ops for other in downstream(ops[0], is_weightless)):
        ops = ops[:1]  # a product needs one zero factor
    usual = next(filter(None, map(activation_after, ops)), None)
    changes = []
    for layer in ops:
        weights = weights_of(layer)
        if examination.is_pretrained(layer) or examination.is_trained(layer):
            raise CannotEdit("a new init would wipe out trained weights")
        is_computed = len(weights) > 1 or any(layer.weight and w.numel != layer.weight.numel for w in weights)
        if is_computed and layer.kind is not Kind.RECURRENT:
            raise CannotEdit("the weight is computed from several parameters, as under weight normalization")
        activation = activation_after(layer) or (usual if vanishes else None)
        changes += [_change(weight, suited_code(layer, weight, activation, strength), finding) for weight in weights]
        if sine_after(layer):  # its bounds are numbers that suit this layer alone
            changes[-1] = replace(changes[-1], site=None)
        bias = bias_of(layer)
        if bias and examination.weights(bias).rms > 0.3:
            changes.append(_change(bias, ZEROS, finding))
    return changes


def oversized_layers(examination: Examination) -> list[Op]:
    layers = (
        op for op in examination.trace.layers if op.kind in (Kind.LINEAR, Kind.CONV) and op in examination.on_main_path
    )
    plain = (
        op for op in layers if op.weight and op.weight.kind is Kind.PARAMETER and not examination.is_pretrained(op)
    )
    return [op for op in plain if examination.weights(weights_of(op)[0]).rms * fan_in(op) ** 0.5 > _OVERSIZED_GAIN]


def _first_values(examination: Examination, parameter: Op, finding: Finding) -> Reinitialize:
    layer = next(
        (op for op in examination.trace.layers if parameter in weights_of(op) and len(parameter.shape) > 1), None
    )
    if layer:
        code = suited_code(layer, parameter, activation_after(layer), 1)
    elif (
        any(user.name == "mul" or user.arg("weight") is parameter for user in parameter.users)
        and len(parameter.shape) == 1
    ):
        code = "nn.init.ones_({w})"
    else:
        code = (
            ZEROS
            if len(parameter.shape) < 2 and not any(u.weight is parameter for u in parameter.users)
            else "nn.init.normal_({w}, std=0.02)"
        )
    return Reinitialize(path=parameter.path, finding=finding, code=code)


def zero_biases(finding: Finding, layers: list[Op]) -> list[Reinitialize]:
    return [_change(bias, ZEROS, finding) for layer in layers if (bias := bias_of(layer))]


def scale_branches(examination: Examination, finding: Finding, ends: list[Op]) -> list[Reinitialize]:
    """Each branch then adds about 1 / depth of the stream's mean square, so that all of them together add little."""
    depth = finding.evidence["blocks"]
    added = max(finding.evidence["growth"] ** (1 / depth) - 1, 1.0)
    if not math.isfinite(added) or added > 20:
        raise CannotEdit("the branches are far too large for a scale alone, so their init needs changing too")
    code = f"{{w}}.data.mul_({(depth * added) ** -0.5:.2g})"
    return [_change(weights_of(end)[0], code, finding, scales=True) for end in ends]
