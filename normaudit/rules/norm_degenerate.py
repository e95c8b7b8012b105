from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.remedies import ReplaceNorm
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.norms import group_size, title
from normaudit.trace.table import Kind


def check(examination: Examination) -> Iterator[Hit]:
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
        yield Hit(
            "error",
            examination.place(op),
            [op],
            cause,
            advice,
            {"values_per_group": 1},
            [op.location],
            repair,
            onset=op,
        )


RULE = Rule("norm-degenerate", check, precedence=1)
