from collections.abc import Iterator

import torch

from normaudit.probe.examination import Examination
from normaudit.probe.experiments import capture
from normaudit.remedies import PassArgument
from normaudit.rules.rule import Hit, Rule, short
from normaudit.trace.axes import reduced_dims
from normaudit.trace.formulas import divisions
from normaudit.trace.graph import Op
from normaudit.trace.norms import pooled_dims
from normaudit.trace.queries import computed_by, keeps_values
from normaudit.trace.table import Kind, Trait

_SMALLEST, _LARGEST = 6e-8, 65504  # of float16
_HEADROOM = 4  # activations grow in training
_ADVICE = "take the statistics in float32, and cast the result back"


def check(examination: Examination) -> Iterator[Hit]:
    call = examination.subject.usage.in_half
    if call is None:
        return
    # Each norm's input, the op that reduces it, its eps, and whether it squares the values in their own type.
    norms = [
        (op.source, op, op.arg("eps", 1e-12), False) for op in examination.trace.of(Kind.NORM) if op.name == "normalize"
    ]
    for division in divisions(examination.trace):
        statistic = [op for op in division.steps if op.has(Trait.STATISTIC)][-1]
        norms.append((statistic.source, statistic, division.eps or 0.0, statistic.name != "std"))
    norms = [norm for norm in norms if _is_half(norm[1], call.half == "autocast")]
    values = capture(examination.model, examination.example, {norm[0].index for norm in norms})[1] if norms else {}
    for source, op, eps, squares in (norm for norm in norms if norm[0].index in values):
        value = values[source.index].abs()
        largest = float(value.max()) ** (1 if op.name == "mean" else 2)
        smallest = float(value.amax(pooled_dims(op) if op.kind is Kind.NORM else reduced_dims(op)).min())
        if squares and largest * _HEADROOM**2 > _LARGEST:
            cause = f"in float16 a square overflows above 256, and this norm's input reaches {short(largest**0.5)}"
            yield Hit("warning", op.location, [op], cause, _ADVICE, {"largest": largest**0.5}, [call.location])
        elif eps < _SMALLEST:
            is_met = smallest < (_SMALLEST if op.name == "mean" else _SMALLEST**0.5)
            cause = f"this norm's eps of {eps:g} is zero in float16, so an input of zeros gives NaN"
            repair = PassArgument("eps", 1e-4) if op.kind is Kind.NORM else None
            yield Hit(
                "warning" if is_met else "note",
                op.location,
                [op],
                cause + ", and the data holds some" * is_met,
                _ADVICE + ", or pass eps=1e-4" * bool(repair),
                {"eps": float(eps)},
                [call.location],
                repair,
            )


def _is_half(op: Op, under_autocast: bool) -> bool:
    """The probe runs in float32, so the casts are read from the graph. Autocast halves only layers' outputs."""
    while op.sources and (op.kind in (Kind.NORM, Kind.REDUCE) or keeps_values(op) or op.has(Trait.ELEMENTWISE)):
        named = (value for value in (*op.args, *op.kwargs.values()) if isinstance(value, torch.dtype))
        if op.name in ("float", "double") or any(dtype.itemsize > 2 for dtype in named):
            return False
        if op.name == "add" and len(op.sources) > 1:
            break
        op = max(op.sources, key=lambda source: source.numel)
    return not under_autocast or computed_by(op, lambda other: other.kind is Kind.ACTIVATION).weight is not None


RULE = Rule("norm-low-precision", check, needs_script=True)
