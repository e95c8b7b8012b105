"""Reads the arithmetic of a norm that is written by hand."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from normaudit.trace.graph import Op, Trace
from normaudit.trace.queries import computed_by, is_affine, keeps_values, upstream
from normaudit.trace.table import Kind, Trait

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "reciprocal": -1.0, "abs": 1.0, "var": 2.0, "neg": 1.0}
_LARGEST_EPS = 0.01


@dataclass(frozen=True)
class Division:
    """`result` is `signal`, centred or not, over a measure of its own spread."""

    result: Op
    signal: Op
    steps: tuple[Op, ...]  # from the signal to the divisor
    degree: float  # of the result in the signal's scale, so 0 for a norm

    @property
    def eps(self) -> float | None:
        return next(filter(None, map(_small_constant, self.steps)), None)


def divisions(trace: Trace) -> Iterator[Division]:
    for op in trace.of(Kind.SCALE):
        if len(op.sources) != 2:
            continue
        whole, small = sorted(op.sources, key=lambda source: -source.numel)
        signal = uncentred(whole)
        degree = _degree(small, signal) if small.numel < whole.numel else None
        if degree is not None and op.name == "div":
            degree = -degree if small is op.args[1] else None
        if degree:
            before = upstream(small, lambda other, first=signal.index: other.index > first)  # type: ignore[misc]
            steps = sorted(
                (o for o in (small, *before) if o.index > signal.index and o.from_input), key=lambda o: o.index
            )
            # A product with the spread is a gate, unless an eps shows that it was meant to divide.
            if any(map(_is_spread, steps)) and (degree < 0 or any(map(_small_constant, steps))):
                yield Division(op, signal, tuple(steps), 1 + degree)


def uncentred(op: Op) -> Op:
    op = computed_by(op, lambda other: keeps_values(other) or (other.name == "mul" and is_affine(other)))
    is_centring = op.name == "sub" and len(op.sources) == 2 and computed_by(op.sources[1]).has(Trait.STATISTIC)
    return computed_by(op.source) if is_centring else op


def _is_spread(op: Op) -> bool:
    if op.name == "mean":
        return computed_by(op.source).name in ("pow", "square", "mul", "abs")
    return op.has(Trait.STATISTIC)


def _small_constant(op: Op) -> float | None:
    numbers = (value for value in (*op.args, *op.kwargs.values()) if type(value) in (int, float))
    return next((n for n in numbers if 0 < n <= _LARGEST_EPS), None) if op.name in ("add", "clamp") else None


def _degree(op: Op, signal: Op, depth: int = 16) -> float | None:
    """The power of the signal's scale that an op's values grow with, if there is one."""
    if op is signal:
        return 1.0
    degrees = [_degree(source, signal, depth - 1) for source in op.sources] if depth and op.index > signal.index else []
    if not degrees or None in degrees or op.weight:
        return None
    first, last = degrees[0] or 0.0, degrees[-1] or 0.0
    if op.name == "pow":
        return first * op.args[1] if len(op.args) > 1 and type(op.args[1]) in (int, float) else None
    if op.name in _POWERS or op.name == "var_mean":
        return first * (1 if op.item else _POWERS.get(op.name, 2))
    if op.name == "mul":
        return first + last if (len(op.inputs) == 1 and op.args[0] is op.args[-1]) or len(degrees) == 2 else first
    if op.name == "div":
        return first - last if len(degrees) == 2 else first if op.args[0] is op.source else -first
    if op.kind is Kind.ADD or op.name == "clamp":
        return first if (len(degrees) == 2 and first == last) or _small_constant(op) else None
    return first if keeps_values(op) or op.has(Trait.STATISTIC) else None
