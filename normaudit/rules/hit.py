"""What a rule yields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from normaudit.findings import Fact, Location, Severity
from normaudit.trace.graph import Op


@dataclass(frozen=True)
class Hit:
    """Hits of one rule on one line become one finding, with the words of the first and most severe.

    `onset` is where a fault starts to spoil the signal. Only the earliest such fault on a path is reported.
    """

    severity: Severity
    location: Location | None
    ops: Sequence[Op]
    cause: str
    advice: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    related: Iterable[Location | None] = ()
    action: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    onset: Op | None = None
    modules: Sequence[str] | None = None


def lines_of(*facts: Fact) -> list[Location]:
    return [fact.source for fact in facts if isinstance(fact.source, Location)]


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def short(number: float) -> str:
    """Two digits at most, and one for a power of ten: 0.25, 340, 2e-7."""
    if number == 0 or 0.001 <= abs(number) < 10_000:
        return f"{float(f'{number:.2g}'):g}"
    return f"{number:.0e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
