from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.rule import Hit, Rule, short
from normaudit.trace.formulas import divisions
from normaudit.trace.graph import Op
from normaudit.trace.queries import computed_by, is_affine, keeps_values
from normaudit.trace.table import Kind, Trait

_FORMULA = "(x - mean) / sqrt(variance + eps)"


def check(examination: Examination) -> Iterator[Hit]:
    for division in divisions(examination.trace):
        if abs(division.degree) > 1e-6:
            powers = [
                op for op in division.steps if op.name in ("pow", "sqrt", "rsqrt") and op.numel < division.signal.numel
            ]
            yield Hit(
                "error",
                (powers or [division.result])[-1].location,
                [division.result],
                f"this norm divides by the standard deviation to the power {1 - division.degree:g}, so an input "
                f"twice as large gives an output {short(2**division.degree)} times as large, and not the same",
                f"write it as {_FORMULA}",
                {"degree": division.degree},
                [division.result.location],
                onset=division.result,
            )
    for op in examination.trace.of(Kind.ADD):
        if op.name == "sub" and len(op.sources) == 2 and _is_mean_over_spread(computed_by(op.sources[1]), op.source):
            cause = "only the mean is divided by the standard deviation here, so the output keeps the input's scale"
            yield Hit("error", op.location, [op], cause, f"add the brackets: {_FORMULA}", onset=op)


def _is_mean_over_spread(op: Op, signal: Op) -> bool:
    if op.name != "div" or len(op.sources) != 2:
        return False
    mean, spread = (
        computed_by(source, lambda o: keeps_values(o) or is_affine(o) or o.name == "sqrt") for source in op.sources
    )
    of_signal = all(o.has(Trait.STATISTIC) and computed_by(o.source) is computed_by(signal) for o in (mean, spread))
    return of_signal and mean.name == "mean" and spread.name in ("std", "var")


RULE = Rule("norm-formula", check, holds_for_parts=True, precedence=0)
