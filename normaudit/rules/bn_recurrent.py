from collections import Counter
from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import ReplaceNorm
from normaudit.rules.batch_statistics import calls_sharing_statistics, statistics_gap
from normaudit.rules.rule import Hit, Rule, has_batch_norm, short
from normaudit.trace.graph import Op
from normaudit.trace.queries import descends, downstream, is_weightless, upstream, weights_of

_ADVICE = "use LayerNorm over the features (GroupNorm for maps), or give each step its own statistics"
_MIN_GAP_OF_TWO = 0.05


def check(examination: Examination) -> Iterator[Hit]:
    groups = calls_sharing_statistics(examination)
    buffer_sets = Counter((calls[0].path, calls[0].location) for calls in groups)
    for calls in groups:
        first = calls[0]
        if buffer_sets[first.path, first.location] > 2:
            continue  # statistics for each step; the last set also serves longer sequences, as published
        if len(calls) > 1 and _is_recurrence(calls):
            gap = statistics_gap(calls, examination)
            if len(calls) == 2 and gap < _MIN_GAP_OF_TWO:
                continue  # a block that is used twice, on inputs that are alike
            cause = (
                f"one set of running statistics serves all {len(calls)} steps of a recurrence, whose own statistics "
                f"differ from it by up to {short(gap)} standard deviations, so eval mode will not match training"
            )
            evidence = {"steps": len(calls), "gap": gap}
            yield Hit(
                "warning", examination.place(first), calls, cause, _ADVICE, evidence, [first.location], ReplaceNorm()
            )
        elif examination.subject.training.fed_back and len(calls) == 1:
            cause = (
                "the training loop feeds the model its own output, and one set of running statistics serves every step"
            )
            yield Hit("warning", examination.place(first), calls, cause, _ADVICE, {}, [first.location], ReplaceNorm())


def _is_recurrence(calls: list[Op]) -> bool:
    """The same weights lead into each call, and the calls feed one another or one running state."""
    earlier, later = calls[-2:]

    def weights_before(op: Op) -> set[str]:
        near = upstream(
            op, lambda other: is_weightless(other) and other.index > op.index - 200 and other.name != op.name
        )
        return {weight.path for layer in near if layer.weight for weight in weights_of(layer)}

    if descends(later, earlier):
        return bool(weights_before(earlier) & weights_before(later)) or (
            len(calls) > 2 and earlier.location == later.location and not weights_before(later)
        )
    if len(calls) < 4:
        return False
    # The input term of each step: it does not come from the previous step, but joins the state that does.
    joins = (next((op for op in downstream(call, is_weightless) if len(op.sources) > 1), None) for call in calls[-2:])
    first, second = joins
    if first is None or second is None or first is second:
        return False
    return any(op.weight and descends(second, op) for op in downstream(first, lambda op: op.index < second.index))


RULE = Rule("bn-recurrent", check, needs={Evidence.MODES: has_batch_norm}, explains=("bn-shared-domains",))
