from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import SwitchMode
from normaudit.rules.modes import effects_of, mode_dependent
from normaudit.rules.rule import Hit, Rule, has_batch_norm
from normaudit.trace.queries import upstream
from normaudit.trace.table import Kind


def check(examination: Examination) -> Iterator[Hit]:
    lost = examination.subject.usage.lost_mode
    if lost is None:
        return
    # Layers that nothing trains before are a frozen backbone, which is best left in eval mode.
    ops = [
        op
        for op in mode_dependent(examination.trace)
        if any(p.kind is Kind.PARAMETER and p.value is not None and p.value.requires_grad for p in upstream(op))
    ]
    if ops and lost.switch:
        training = lost.training.stack
        parting = next((own for own, other in zip(lost.evaluation, training) if own != other), lost.switch[-1])
        yield Hit(
            "warning",
            parting,
            ops,
            f"this evaluation leaves the model in eval mode, and training goes on in it, so {effects_of(ops, False)}",
            "call train() after it",
            related=[lost.switch[-1], lost.training.location],
            repair=SwitchMode(True, training),
        )


RULE = Rule("train-mode-not-restored", check, needs={Evidence.MODES: has_batch_norm}, needs_script=True)
