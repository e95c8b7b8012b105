from collections import Counter
from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import ReplaceNorm
from normaudit.rules.batch_statistics import calls_sharing_statistics, statistics_gap
from normaudit.rules.rule import Hit, Rule, has_batch_norm, short
from normaudit.trace.graph import Op
from normaudit.trace.queries import upstream
from normaudit.trace.table import Kind

_GAP = 0.3
_FEW_SAMPLES = 16


def check(examination: Examination) -> Iterator[Hit]:
    groups = calls_sharing_statistics(examination)
    buffer_sets = Counter((calls[0].path, calls[0].location) for calls in groups)
    for calls in groups:
        if len(calls) < 2 or buffer_sets[calls[0].path, calls[0].location] > 2:
            continue
        gap = statistics_gap(calls, examination)
        if gap > _GAP and not _may_be_chance(calls, examination):
            yield Hit(
                "warning",
                examination.place(calls[0]),
                calls,
                f"one BatchNorm is called on {len(calls)} inputs whose statistics differ from their shared average by "
                f"up to {short(gap)} standard deviations, so in eval mode it fits none of them",
                "give each input its own BatchNorm, or use GroupNorm",
                {"calls": len(calls), "gap": gap},
                [call.location for call in calls],
                ReplaceNorm(),
            )


def _may_be_chance(calls: list[Op], examination: Examination) -> bool:
    """A few augmented views of like inputs differ this much, though whole batches of them would not."""
    inputs = [frozenset(op for op in upstream(call) if op.kind is Kind.INPUT) for call in calls[:4]]
    if len(set(inputs)) == 1 or examination.example.batch >= _FEW_SAMPLES:
        return False
    sizes = [stats.mean_square for group in inputs for op in group if (stats := examination.stats(op))]
    return not sizes or max(sizes) < 9 * min(sizes)


RULE = Rule("bn-shared-domains", check, needs={Evidence.MODES: has_batch_norm})
