from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.probe.experiments import scrambled
from normaudit.remedies import ReplaceNorm
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.example import outputs_in
from normaudit.trace.graph import Op
from normaudit.trace.norms import group_size, rescales, title
from normaudit.trace.queries import computed_by, is_weightless, producers, upstream
from normaudit.trace.recorder import record
from normaudit.trace.table import Kind

_ROUNDING = 1e-10  # of a variance, relative to that before it
_FADED = 1e-6


def check(examination: Examination) -> Iterator[Hit]:
    hits = [*_single_values(examination)]
    yield from hits or _ignored_input(examination)


def _single_values(examination: Examination) -> Iterator[Hit]:
    for op in examination.trace.of(Kind.NORM, Kind.SOFTMAX):
        if op.name == "batch_norm" or not op.shape or group_size(op) > 1:
            continue
        if op.kind is Kind.SOFTMAX:
            if not op.source.weight or op.numel > examination.example.batch:
                continue  # attention to one key is harmless, and a longer axis is norm-wrong-axis
            advice = "use a sigmoid for a single output"
        else:
            advice = (
                "use fewer groups, so that each has several channels"
                if op.name == "group_norm"
                else "remove it, or normalize over more values"
            )
        cause = f"each group of this {title(op)} holds one value, so its output is the same for every input"
        repair = ReplaceNorm() if op.name == "group_norm" else None
        place = examination.place(op)
        yield Hit("error", place, [op], cause, advice, {"values_per_group": 1}, [op.location], repair, onset=op)


def _ignored_input(examination: Examination) -> Iterator[Hit]:
    """An earlier finding on the path, such as a dead layer, takes this one's place."""
    outputs = [op for op in examination.trace.outputs if op.dtype.is_floating_point]
    if not outputs or examination.obstacle or not all(_is_constant(op, examination) for op in outputs):
        return
    before = [op for output in outputs for op in (*upstream(output), output)]
    if any(op.kind is Kind.PARAMETER and len(op.shape) > 1 and examination.weights(op).is_zero for op in before):
        return  # a zero layer learns, or else is init-symmetry's
    losing = [op for op in before if op.from_input and _loses_signal(op, examination)]
    if not losing and any(op.from_input for op in outputs):
        return  # it fades, which is init-mismatch's
    op = min(losing, key=lambda op: op.index, default=outputs[0])
    if any(p.kind is Kind.PARAMETER for p in op.inputs if op.kind is not Kind.NORM) or not _is_unmoved(examination):
        return  # a gate that starts at zero
    norm = next((o for o in producers(op, lambda o: is_weightless(o) and not rescales(o)) if rescales(o)), None)
    if norm and op.kind in (Kind.REDUCE, Kind.POOL):
        cause = (
            f"this {title(norm)} removes the mean that {op.name} then takes, so the output is the same for every input"
        )
        advice = "normalize over the channels, or after the pooling"
        yield Hit("error", examination.place(norm), [norm], cause, advice, related=[op.location], onset=op)
    else:
        where = f"is lost at this {op.name}" if losing else "does not reach the output"
        cause, advice = (
            f"the input {where}, so the output is the same for every sample",
            "check what this computes from",
        )
        yield Hit("error", examination.place(op), [op], cause, advice, onset=outputs[0], is_symptom=True)


def _is_constant(op: Op, examination: Examination) -> bool:
    stats = examination.stats(op)
    return not op.from_input or (stats is not None and stats.signal <= _ROUNDING * max(stats.mean_square, 1))


def _loses_signal(op: Op, examination: Examination) -> bool:
    own, before = examination.measured.get(op), [examination.stats(computed_by(source)) for source in op.sources]
    return own is not None and any(
        stats and stats.signal > _FADED and own.signal <= _ROUNDING * stats.signal for stats in before
    )


def _is_unmoved(examination: Examination) -> bool:
    """The trace cannot follow values through NumPy, and the samples of a batch may be alike."""
    other = examination.example.map(lambda tensor, _: scrambled(tensor))
    if all(a.equal(b) for a, b in zip(other.tensors, examination.example.tensors)):
        return False
    changed = record(examination.model, other)
    pairs = zip(outputs_in(examination.trace.result), outputs_in(changed.result))
    return changed.error is None and all(a.shape == b.shape and a.allclose(b, 1e-4, 1e-5) for a, b in pairs)


RULE = Rule("norm-degenerate", check, precedence=1)
