from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.remedies import DropoutAfterNorm
from normaudit.rules.rule import Hit, Rule, short
from normaudit.trace.graph import Op
from normaudit.trace.norms import batch_statistics, running_mean_of
from normaudit.trace.queries import is_weightless, upstream
from normaudit.trace.table import Kind

_SHIFT = 1.25


def check(examination: Examination) -> Iterator[Hit]:
    if not any(examination.trace.of(Kind.DROPOUT)):
        return
    norms = [op for op in batch_statistics(examination.trace) if running_mean_of(op) is not None]
    dropouts = {op: found for op in norms if (found := _dropout_before(op))}
    for op, shift in examination.dropout_shift(list(dropouts)).items() if dropouts else ():
        dropout, direct = dropouts[op]
        if shift > (1.05 if direct else _SHIFT):
            yield Hit(
                "note",
                examination.place(op),
                [op],
                f"with dropout (p={dropout.arg('p', 0.5):g}) before it, BatchNorm records {short(shift)} "
                "times the variance that it will meet in eval mode",
                "move the dropout after the last BatchNorm",
                {"variance_ratio": shift},
                [examination.place(dropout)],
                DropoutAfterNorm(),
            )


def _dropout_before(norm: Op) -> tuple[Op, bool] | None:
    """An active dropout at most one weight layer earlier, and whether there is none in between."""

    def nearest(op: Op) -> list[Op]:
        return list(upstream(op, lambda other: is_weightless(other) and other.kind is not Kind.NORM))

    near = nearest(norm)
    for direct, ops in ((True, near), (False, [op for layer in near if layer.weight for op in nearest(layer)])):
        for op in ops:
            if op.kind is Kind.DROPOUT and op.arg("training", True) and op.arg("p", 0.5) > 0 and "alpha" not in op.name:
                return op, direct
    return None


RULE = Rule("dropout-before-bn", check)
