import math
from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.probe.weights import set_at
from normaudit.remedies import ScaleBranches
from normaudit.rules.init_advice import smaller_branches
from normaudit.rules.rule import Hit, Rule, always, short

_MIN_BLOCKS = 3


def check(examination: Examination) -> Iterator[Hit]:
    for stream in examination.streams:
        growth, count = stream.growth, len(stream.blocks)
        if (
            len(stream.steps) < _MIN_BLOCKS
            or min(growth, math.prod(stream.steps)) <= examination.thresholds.residual_growth
        ):
            continue
        yield Hit(
            "error" if growth > 1e4 else "warning",
            set_at(stream.ends[0]),
            stream.ends,
            f"each of {count} unnormalized residual blocks multiplies the stream's mean square by about "
            f"{short(growth ** (1 / len(stream.steps)))}, {short(growth)} in all",
            smaller_branches(count),
            {"growth": growth, "blocks": count},
            [stream.blocks[0].output.location],
            ScaleBranches(),
            onset=stream.blocks[0].output,
        )


RULE = Rule(
    "residual-explosion",
    check,
    needs={Evidence.WEIGHTS: always, Evidence.VALUES: always},
    judges_init=True,
    precedence=3,
)
