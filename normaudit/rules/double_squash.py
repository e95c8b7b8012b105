from collections.abc import Iterator
from dataclasses import replace

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import PassLogits
from normaudit.rules.rule import Hit, Rule, returns_unread
from normaudit.trace.objective import Use
from normaudit.trace.table import Kind, Trait


def check(examination: Examination) -> Iterator[Hit]:
    for op in examination.trace.of(Kind.SOFTMAX, Kind.ACTIVATION):
        again = (use for use in examination.uses(op) if _squashes_again(op.name, use)) if op.has(Trait.GATE) else ()
        for use in list(again)[:1]:
            hit = _hit(Use(op.spec, examination.place(op)), use)
            yield replace(hit, ops=[op], related=[use.location, op.location])
    for first, loss in examination.subject.training.squashes:
        if _squashes_again(first.spec.name, loss):
            yield _hit(first, loss)


def _squashes_again(first: str, use: Use) -> bool:
    """A softmax over sigmoid scores is a common way to weigh a few branches."""
    repeats = use.spec.kind is Kind.LOSS or use.spec.name in (first, f"log_{first}", "log_softmax")
    return Trait.TAKES_LOGITS in use.spec.traits and repeats


def _hit(first: Use, second: Use) -> Hit:
    cause = (
        f"the output of {first.spec.name} goes to {second.spec.name}, which squashes it again: with inputs held "
        "between 0 and 1 no prediction can be confident, and gradients are weak"
    )
    advice = f"remove the {first.spec.name} and pass logits"
    return Hit("error", first.location, [], cause, advice, {"loss": second.spec.name}, [second.location], PassLogits())


RULE = Rule("double-squash", check, needs={Evidence.LOSS: returns_unread(Trait.GATE)}, needs_script=True)
