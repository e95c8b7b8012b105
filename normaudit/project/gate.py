"""Decides which findings count: rule selection and suppression comments."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from normaudit.catalogue import NOTICES, RULES, STALE_SUPPRESSION, UNKNOWN_BATCH_SIZE, unknown_name
from normaudit.findings import AuditError, Finding, Location, ModelReport, Report, Severity
from normaudit.project.files import parse, read_source

_CAUSED_BY_THE_SETUP = ("bn-small-batch", "bn-single-value", "bn-contrastive")
_COMMENT = re.compile(r"#\s*normaudit\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?")


@dataclass(frozen=True)
class Suppression:
    rule: str
    comment: Location
    lines: range

    def covers(self, finding: Finding) -> bool:
        place = finding.location
        return (
            place is not None
            and (self.rule, self.comment.file) == (finding.rule, place.file)
            and place.line in self.lines
        )


def is_selected(select: Collection[str], ignore: Collection[str], rule: str) -> bool:
    # The notice stands in for the rule that it could not check.
    names = {rule, "bn-small-batch"} if rule == UNKNOWN_BATCH_SIZE else {rule}
    return (not select or not names.isdisjoint(select)) and names.isdisjoint(ignore)


def selected(
    report: Report, select: Collection[str], ignore: Collection[str], severity: Mapping[str, Severity]
) -> Report:
    def graded(findings: Iterable[Finding]) -> tuple[Finding, ...]:
        kept = (finding for finding in findings if is_selected(select, ignore, finding.rule))
        return tuple(replace(finding, severity=severity.get(finding.rule, finding.severity)) for finding in kept)

    def narrowed(model: ModelReport) -> ModelReport:
        gaps = [replace(g, rules=tuple(r for r in g.rules if is_selected(select, ignore, r))) for g in model.gaps]
        return replace(model.with_gaps(gaps) if gaps else model, findings=graded(model.findings))

    models = tuple(map(narrowed, report.models))
    return replace(report, models=models, notices=graded(report.notices))


def by_cause(report: Report) -> Report:
    """Joins what one setting causes on many lines. Comments and baselines go by line, so this comes after them."""

    def joined(findings: tuple[Finding, ...]) -> Iterator[Finding]:
        groups: dict[object, list[Finding]] = defaultdict(list)
        for finding in findings:
            is_shared = finding.rule in _CAUSED_BY_THE_SETUP
            groups[(finding.rule, finding.severity, finding.message) if is_shared else id(finding)].append(finding)
        for first, *rest in (sorted(group, key=lambda f: f.location or Location("", 0)) for group in groups.values()):
            places = (place for other in rest for place in (other.location, *other.related) if place)
            also_at = tuple(other.location for other in rest if other.location)
            modules = dict.fromkeys(path for one in (first, *rest) for path in one.modules)
            related = dict.fromkeys(place for place in (*first.related, *places) if place != first.location)
            yield replace(first, modules=tuple(modules), related=tuple(related), also_at=also_at)

    return replace(report, models=tuple(replace(m, findings=tuple(joined(m.findings))) for m in report.models))


def suppressions_in(path: Path) -> list[Suppression]:
    try:
        text = read_source(path)
        if not _COMMENT.search(text):
            return []
        spans = [_own_lines(node) for node in ast.walk(parse(path, text)) if isinstance(node, ast.stmt)]
    except AuditError:
        return []
    found = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT and (match := _COMMENT.search(token.string)):
            line = token.start[0]
            around = min((span for span in spans if line in span), key=len, default=None)
            lines = around or min(
                (span for span in spans if span.start > line), key=lambda span: span.start, default=range(0)
            )
            found += [
                Suppression(rule, Location(str(path), line), lines)
                for rule in (match[1] or "").replace(",", " ").split() or [""]
            ]
    return found


def _own_lines(node: ast.stmt) -> range:
    """All of a simple statement, or the header of a compound one."""
    body = getattr(node, "body", None)
    if body:
        headers = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt | ast.ExceptHandler))
        ends = [getattr(part, "end_lineno", 0) for child in headers for part in ast.walk(child)]
        return range(node.lineno, max(node.lineno, *ends, 0) + 1)
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def is_wanted(select: Collection[str], ignore: Collection[str], finding: Finding) -> bool:
    comments = suppressions_in(Path(finding.location.file)) if finding.location else []
    return is_selected(select, ignore, finding.rule) and not any(comment.covers(finding) for comment in comments)


def with_suppressions(report: Report, scanned: Iterable[Path]) -> Report:
    files = {*scanned, *(Path(finding.location.file) for finding in report.findings if finding.location)}
    comments = [suppression for file in sorted(files) for suppression in suppressions_in(file)]
    used: set[Suppression] = set()

    def dropped(finding: Finding) -> bool:
        matching = [comment for comment in comments if comment.covers(finding)]
        used.update(matching)
        return bool(matching)

    report, count = report.without(dropped)
    stale = []
    for comment in (comment for comment in comments if comment not in used):
        if comment.rule not in (*RULES, *NOTICES):
            cause = unknown_name("rule", comment.rule, RULES) if comment.rule else "this comment names no rule"
            stale.append(Finding(STALE_SUPPRESSION, "note", cause, "write # normaudit: ignore[rule]", comment.comment))
        elif not report.incomplete:
            stale.append(
                Finding(
                    STALE_SUPPRESSION,
                    "note",
                    f"{comment.rule} no longer fires here",
                    "remove the comment",
                    comment.comment,
                )
            )
    return replace(report, suppressed=count, notices=(*report.notices, *stale))
