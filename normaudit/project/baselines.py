"""The findings and gaps that a project has accepted, and the file that lists them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from normaudit.findings import AuditError, Finding, Gap, Location, Report, relative_path

SCHEMA = 1
GAP = "not-audited"  # an entry for a gap has this before the rule that the gap decides


class Entry(NamedTuple):
    fingerprint: str
    rule: str
    model: str
    file: str | None


def read(path: Path) -> list[Entry]:
    try:
        document = json.loads(path.read_bytes())
        if (schema := document["schema"]) != SCHEMA:
            advice = "upgrade normaudit to read it" if isinstance(schema, int) else f"it should be the number {SCHEMA}"
            raise AuditError(f"{path} is a baseline of schema {schema!r}; {advice}")
        return [
            Entry(entry["fingerprint"], entry.get("rule", ""), entry.get("model", ""), entry.get("file"))
            for entry in document["findings"]
        ]
    except FileNotFoundError:
        raise AuditError(f"the baseline {path} does not exist; create it with --update-baseline") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AuditError(f"{path} is not a normaudit baseline ({type(error).__name__}: {error})") from None


def to_text(entries: Sequence[Entry]) -> str:
    ordered = sorted(entries, key=lambda entry: list(map(str, reversed(entry))))
    return json.dumps({"schema": SCHEMA, "findings": [entry._asdict() for entry in ordered]}, indent=2) + "\n"


def _path(location: Location | None, root: Path) -> str | None:
    return relative_path(location.file, root) if location else None


def updated(
    old: Sequence[Entry], report: Report, root: Path, scope: Sequence[Path], is_selected: Callable[[str], bool]
) -> list[Entry]:
    """Today's findings, and the old entries that this scan had no chance to find again."""
    unfinished = {model.name for model in report.incomplete}
    audited = {model.name for model in report.models} - unfinished
    scanned = {Path(m.location.file) for m in report.models if m.location}
    fresh = [Entry(f.fingerprint(root), f.rule, f.model, _path(f.location, root)) for f in report.findings]
    fresh += [
        Entry(
            gap.fingerprint(model.name, root), f"{GAP}:{rule}", model.name, _path(gap.location or model.location, root)
        )
        for model in report.models
        for gap in model.gaps
        for rule in gap.rules
    ]
    scanned |= {root / entry.file for entry in fresh if entry.file}

    def was_looked_for(entry: Entry) -> bool:
        file = root / (entry.file or "")
        if not file.exists():
            return True
        in_scope = any(map(file.is_relative_to, scope)) and not unfinished
        if entry.rule.startswith(GAP):
            looked_at = any(model.name == entry.model and model.status != "failed" for model in report.models)
            return is_selected(entry.rule.partition(":")[2]) and (looked_at or in_scope)
        return is_selected(entry.rule) and (in_scope or (entry.model in audited and file in scanned))

    return fresh + [entry for entry in old if entry not in fresh and not was_looked_for(entry)]


def applied(entries: Sequence[Entry], report: Report, root: Path) -> Report:
    known = Counter(entry.fingerprint for entry in entries)

    def dropped(finding: Finding) -> bool:
        known[finding.fingerprint(root)] -= 1
        return known[finding.fingerprint(root)] >= 0

    report, count = report.without(dropped)
    decided = {(entry.fingerprint, entry.rule) for entry in entries}

    def marked(gap: Gap, model: str) -> Gap:
        fingerprint = gap.fingerprint(model, root)
        return replace(gap, accepted=bool(gap.rules) and all((fingerprint, f"{GAP}:{r}") in decided for r in gap.rules))

    models = tuple(replace(m, gaps=tuple(marked(gap, m.name) for gap in m.gaps)) for m in report.models)
    return replace(report, models=models, baselined=count)
