from collections.abc import Iterator

from normaudit.findings import Severity
from normaudit.probe.examination import Examination
from normaudit.remedies import ReplaceNorm
from normaudit.rules.rule import Hit, Rule, short
from normaudit.trace.norms import title

_ADVICE = "normalize each position on its own, with LayerNorm over the channels"


def check(examination: Examination) -> Iterator[Hit]:
    for leak in examination.future_leaks:
        op = leak.norm
        # Sequence-wise BatchNorm around an RNN is a published design, and it is causal again in eval mode.
        severity: Severity = "warning" if leak.declared or op.name != "batch_norm" else "note"
        cause = (
            f"the model is causal but for {title(op)}, which pools over time: changing only the later steps moves "
            f"the earlier ones by {short(leak.change)} standard deviations"
        )
        yield Hit(
            severity,
            examination.place(op),
            [op],
            cause,
            _ADVICE,
            {"future_change": leak.change},
            [op.location],
            ReplaceNorm(per_position=True),
        )
    for leak in examination.padding_leaks:
        op = leak.norm
        cause = (
            f"{title(op)} counts padding in its statistics: doubling the padded length moves the real positions by "
            f"{short(leak.change)} standard deviations"
        )
        advice = f"{_ADVICE}, or leave the padding out of the statistics"
        yield Hit(
            "warning",
            examination.place(op),
            [op],
            cause,
            advice,
            {"padding_change": leak.change},
            [op.location],
            ReplaceNorm(per_position=True),
        )


RULE = Rule("norm-sequence-leak", check)
