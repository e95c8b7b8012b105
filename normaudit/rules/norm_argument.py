import linecache
import re
from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.remedies import PassArgument
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.norms import title
from normaudit.trace.origins import origin_of
from normaudit.trace.table import Kind

_LARGEST_EPS = 0.01


def check(examination: Examination) -> Iterator[Hit]:
    for op in examination.trace.of(Kind.NORM):
        eps, place = op.arg("eps"), examination.place(op)
        if (
            not isinstance(eps, int | float)
            or (eps <= _LARGEST_EPS and not isinstance(eps, bool))
            or op.name == "normalize"
        ):
            continue
        origin = origin_of(op.module) if op.module is not None else None
        lines = filter(None, [place, *(site.location for site in (origin.sites if origin else ()))])
        if any(re.search(r"\beps\s*=\s*[\d.]", linecache.getline(line.file, line.line)) for line in lines):
            continue  # named, so meant
        is_momentum = op.name == "batch_norm" and 0 < eps < 1
        meant = f"; if it is a momentum, write momentum={round(min(eps, 1 - eps), 6):g}" if is_momentum else ""
        effect = (
            f"shrinks the output to {(1 + eps) ** -0.5:.0%} at unit variance, and more below it"
            if eps
            else "leaves no guard against division by zero"
        )
        yield Hit(
            "warning",
            place,
            [op],
            f"the value {eps!r} lands in {title(op)}'s eps (normally 1e-5), which {effect}",
            f"remove it or pass it by name{meant}",
            {"eps": float(eps)},
            repair=PassArgument("eps", 1e-5, remove=True),
        )


RULE = Rule("norm-argument", check, holds_for_parts=True)
