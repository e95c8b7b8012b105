"""An init is blamed only if a suited one cures the symptom. Otherwise the finding goes to what rescales the signal."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from normaudit.probe.examination import Examination
from normaudit.probe.inits import suited_code
from normaudit.probe.statistics import Meter
from normaudit.rules.rule import Hit, short
from normaudit.trace.activations import activation_after
from normaudit.trace.graph import Op
from normaudit.trace.queries import bias_of, upstream, weights_of
from normaudit.trace.recorder import record
from normaudit.trace.state import preserved, seeded
from normaudit.trace.table import Kind

_NOTABLE = 4  # factor in the signal's variance


@contextmanager
def _redrawn(examination: Examination, layers: list[Op]) -> Iterator[Examination]:
    with preserved(examination.model):
        with seeded(), torch.no_grad():
            for layer in layers:
                for weight in (w for w in weights_of(layer) if w.value is not None and len(w.shape) > 1):
                    assert weight.value is not None
                    weight.value.data = torch.empty_like(weight.value)
                    eval(
                        suited_code(layer, weight, activation_after(layer)).format(w="w"), {"nn": nn, "w": weight.value}
                    )
                if (bias := bias_of(layer)) and bias.value is not None:
                    bias.value.data = torch.zeros_like(bias.value)
        meter = Meter()
        trace = record(examination.model, examination.example, meter)
        yield Examination(examination.subject, examination.example, trace, meter.finish())


def with_true_cause(
    examination: Examination, hit: Hit, end: Op, symptom: str, is_cured: Callable[[Examination, Op], bool]
) -> Hit:
    """`is_cured` is given a run with suited inits up to `end`, and that op in it."""
    before = [op for op in (*upstream(end), end) if op.from_input]
    gains = {op: gain for op in before if op.kind is Kind.SCALE and (gain := _gain(op))}
    if not gains or examination.setup.sketched.value:
        return hit
    fresh = [op for op in before if op.weight and not examination.is_settled(op) and len(weights_of(op)) == 1]
    with _redrawn(examination, fresh) as again:
        if len(again.trace.ops) <= end.index or is_cured(again, again.trace.ops[end.index]):
            return hit
    totals = {op.location: sum(math.log(g) for o, g in gains.items() if o.location == op.location) for op in gains}
    sign = -1 if hit.evidence.get("signal_ratio", 1) < 1 else 1
    culprit = max(gains, key=lambda op: sign * totals[op.location])
    if sign * totals[culprit.location] < math.log(_NOTABLE):
        return hit
    return replace(
        hit,
        location=culprit.location,
        cause=f"this line multiplies the signal by {short(math.sqrt(gains[culprit]))}, so {symptom}, whatever the init",
        advice="check the factor",
        related=[end.location],
        repair=None,
    )


def _gain(op: Op) -> float | None:
    """Of a product with a plain number, in variance."""
    factors = [value for value in op.args if type(value) in (int, float) and value]
    if len(op.inputs) != 1 or not factors:
        return None
    return float(factors[0]) ** (2 if op.name == "mul" else -2)
