from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import SwitchMode
from normaudit.rules.modes import effects_of, mode_dependent
from normaudit.rules.rule import Hit, Rule, has_batch_norm


def check(examination: Examination) -> Iterator[Hit]:
    for call in examination.subject.usage.in_train_mode:
        ops = [op for op in mode_dependent(examination.trace) if op.module is not None and call.modes.get(op.module)]
        if ops:
            yield Hit(
                "warning",
                call.location,
                ops,
                f"the model is {'evaluated' if call.site else 'traced'} here in train mode, so {effects_of(ops)}",
                "call eval() before this" + ", and train() after it" * call.trains_on,
                related=call.stack,
                repair=SwitchMode(False, call.stack) if call.site and all(call.modes.values()) else None,
            )


RULE = Rule("eval-mode-missing", check, needs={Evidence.MODES: has_batch_norm}, needs_script=True)
