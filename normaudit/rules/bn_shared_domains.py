from collections import Counter
from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.batch_statistics import calls_sharing_statistics, statistics_gap
from normaudit.rules.hit import Hit, short

_GAP = 0.3


def check(examination: Examination) -> Iterator[Hit]:
    groups = calls_sharing_statistics(examination)
    buffer_sets = Counter((calls[0].path, calls[0].location) for calls in groups)
    for calls in groups:
        if len(calls) < 2 or buffer_sets[calls[0].path, calls[0].location] > 2:
            continue
        gap = statistics_gap(calls, examination)
        if gap > _GAP:
            yield Hit(
                "warning",
                examination.place(calls[0]),
                calls,
                f"one BatchNorm is called on {len(calls)} inputs whose statistics differ from their shared average by "
                f"up to {short(gap)} standard deviations, so in eval mode it fits none of them",
                "give each input its own BatchNorm, or use GroupNorm",
                {"calls": len(calls), "gap": gap},
                [call.location for call in calls],
                "replace_norm",
            )
