from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import RemoveActivation
from normaudit.rules.rule import Hit, Rule, returns_unread
from normaudit.trace.table import Kind, Trait


def check(examination: Examination) -> Iterator[Hit]:
    for op in examination.trace.of(Kind.SOFTMAX, Kind.ACTIVATION):
        if not op.has(Trait.GATE):
            continue
        for use in examination.uses(op):
            # A softmax over sigmoid scores is a common way to weigh a few branches.
            if Trait.TAKES_LOGITS in use.spec.traits and (
                use.spec.kind is Kind.LOSS or use.spec.name in (op.name, f"log_{op.name}", "log_softmax")
            ):
                yield Hit(
                    "error",
                    examination.place(op),
                    [op],
                    f"the output of {op.name} goes to {use.spec.name}, which squashes it again: with inputs held "
                    "between 0 and 1 no prediction can be confident, and gradients are weak",
                    f"remove the {op.name} and pass logits",
                    {"loss": use.spec.name},
                    [use.location, op.location],
                    RemoveActivation(),
                )
                break


RULE = Rule("double-squash", check, needs={Evidence.LOSS: returns_unread(Trait.GATE)}, needs_script=True)
