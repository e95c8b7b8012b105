"""Runs the rules on a model, and reports each root cause once."""

from __future__ import annotations

import importlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from normaudit.catalogue import RULES, STALE_SETTING, UNKNOWN_BATCH_SIZE
from normaudit.findings import SEVERITIES, AuditError, Fact, Finding, Location, ModelReport, Remedy
from normaudit.load.subject import Subject
from normaudit.probe.examination import Examination
from normaudit.probe.examine import examine, first_undefined
from normaudit.rules.hit import Hit
from normaudit.trace.graph import Op
from normaudit.trace.norms import live_batch_norms
from normaudit.trace.queries import descends

_CHECKS = {rule: importlib.import_module(f"normaudit.rules.{rule.replace('-', '_')}").check for rule in RULES}
# These hold for a model's parts run alone on guessed inputs.
_STRUCTURAL = ("bn-small-batch", "norm-argument", "norm-train-eval-gap", "redundant-bias", "uninitialized-parameter")
_ABOUT_INIT = (
    "saturated-activation",
    "init-mismatch",
    "init-symmetry",
    "residual-explosion",
    "uninitialized-parameter",
)
# Where two faults start at the same place, the earlier in this list is the cause.
_CAUSE_ORDER = (
    "input-not-normalized",
    "norm-degenerate",
    "init-symmetry",
    "residual-explosion",
    "saturated-activation",
)
# A finding of the first rule explains one of the others on the same layer.
_EXPLAINS = {"norm-train-eval-gap": ("bn-shared-domains",), "bn-recurrent": ("bn-shared-domains",)}


def audit(subject: Subject) -> ModelReport:
    try:
        with examine(subject) as examination:
            return judge(examination)
    except AuditError as error:
        return ModelReport(
            subject.name,
            subject.location,
            "failed",
            error.message,
            subject.setup,
            (),
            error.location,
            RULES,
            passed_over=subject.passed_over,
            definition=subject.definition,
        )


def judge(examination: Examination) -> ModelReport:
    subject = examination.subject
    obstacle, skipped = _unchecked(examination)
    rules = [rule for rule in RULES if rule not in skipped and not (examination.is_trained and rule in _ABOUT_INIT)]
    hits = _root_causes([(rule, hit) for rule in rules for hit in _CHECKS[rule](examination)])
    findings = _merged(hits, examination)

    norms = live_batch_norms(examination.trace)
    if norms and subject.setup.batch_size.value is None:
        cause = "the model has BatchNorm and its batch size is unknown, so bn-small-batch was not checked"
        advice = "pass --batch-size, the samples per device in one forward pass"
        findings.append(Finding(UNKNOWN_BATCH_SIZE, "note", cause, advice, subject.location, model=subject.name))
    if not obstacle and not any(f.reaches("warning") for f in findings) and (first := _spoiled_output(examination)):
        obstacle, skipped = _gives_nan(first, examination), [*_ABOUT_INIT, "dead-relu"]

    never_ran = _never_ran(examination)
    if not obstacle and (path := next((path for path in never_ran if path in subject.failed_parts), None)):
        error = subject.failed_parts[path]
        obstacle, skipped = AuditError(f"{path} could not be run ({error.message})", error.location), list(RULES)

    setup = subject.setup
    if examination.negatives and not setup.contrastive.value:
        setup = replace(setup, contrastive=Fact(True, examination.negatives.location))
    missed = ", ".join(skipped) if len(skipped) < len(RULES) else "that part"
    reason = f"{obstacle.message}. Not checked: {missed}" if obstacle else None
    if subject.doubt and not examination.obstacle:
        reason = f"its init function failed: {reason}"
    return ModelReport(
        subject.name,
        subject.location,
        "partial" if obstacle else "audited",
        reason,
        setup,
        (*findings, *_outdated_settings(subject)),
        obstacle.location if obstacle else None,
        tuple(skipped),
        never_ran,
        subject.passed_over,
        subject.definition,
    )


def _outdated_settings(subject: Subject) -> Iterator[Finding]:
    for name, (value, source) in subject.outdated.items():
        pin = f"{name.replace('_', '-')} = {getattr(subject.options, name)}"
        yield Finding(
            STALE_SETTING,
            "warning",
            f"{subject.options.source(name)} pins {pin}, but the script now gives {value}, which was used",
            "update the setting, or remove check-script from its table to override the script",
            source if isinstance(source, Location) else subject.location,
            model=subject.name,
        )


def _unchecked(examination: Examination) -> tuple[AuditError | None, list[str]]:
    """Why some rules cannot be run, and which."""
    if examination.obstacle:
        return examination.obstacle, [rule for rule in RULES if rule not in _STRUCTURAL]
    undefined = first_undefined(examination.trace, examination.measured)
    doubt = examination.subject.doubt
    if undefined and undefined not in examination.unjudged:
        doubt = doubt or _gives_nan(undefined, examination)
    return doubt, [rule for rule in RULES if doubt and rule in (*_ABOUT_INIT, "dead-relu")]


def _spoiled_output(examination: Examination) -> Op | None:
    """NaN compares as healthy everywhere, so it must not pass for a clean result."""

    def spoiled(op: Op) -> bool:
        stats = examination.stats(op)
        return stats is not None and math.isnan(stats.mean) and op not in examination.unjudged

    return next(filter(spoiled, examination.trace.ops)) if any(map(spoiled, examination.trace.outputs)) else None


def _gives_nan(op: Op, examination: Examination) -> AuditError:
    advice = "if the probe's input is to blame, give real batches with --data"
    return AuditError(f"the values are NaN, first at {op.name}; {advice}", examination.place(op))


def _root_causes(hits: list[tuple[str, Hit]]) -> list[tuple[str, Hit]]:
    def rank(entry: tuple[str, Hit]) -> tuple[int, int]:
        rule, hit = entry
        return hit.onset.index if hit.onset else -1, (*_CAUSE_ORDER, rule).index(rule)

    kept: list[tuple[str, Hit]] = []
    causes: list[tuple[str, Hit]] = []
    explained = {(other, op) for rule, hit in hits for other in _EXPLAINS.get(rule, ()) for op in hit.ops}
    for rule, hit in sorted(hits, key=rank):
        if any((rule, op) in explained for op in hit.ops):
            continue
        same_line = any((rule, hit.location) == (earlier_rule, earlier.location) for earlier_rule, earlier in causes)
        if hit.onset and not same_line:
            if any(earlier.onset and descends(hit.onset, earlier.onset) for _, earlier in causes):
                continue
            causes.append((rule, hit))
        kept.append((rule, hit))
    return kept


def _merged(hits: list[tuple[str, Hit]], examination: Examination) -> list[Finding]:
    groups: dict[Any, list[Hit]] = defaultdict(list)
    for rule, hit in hits:
        groups[rule, hit.location, hit.action].append(hit)
    findings = []
    for (rule, location, _), group in groups.items():
        lead = max(group, key=lambda hit: SEVERITIES.index(hit.severity))
        ops = list(dict.fromkeys(op for hit in group for op in hit.ops))
        named = (
            path for hit in group for path in (hit.modules if hit.modules is not None else [op.path for op in hit.ops])
        )
        related = {place for hit in group for place in hit.related if place and place != location}
        evidence = {
            key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in lead.evidence.items()
        }
        remedy = Remedy(lead.action, tuple(op.index for op in ops), lead.details) if lead.action else None
        findings.append(
            Finding(
                rule,
                lead.severity,
                lead.cause,
                lead.advice,
                location or examination.subject.location,
                tuple(dict.fromkeys(named)),
                tuple(sorted(related)),
                evidence,
                remedy,
                examination.subject.name,
            )
        )
    return findings


def _never_ran(examination: Examination) -> tuple[str, ...]:
    """The largest submodules none of whose parameters were used, as on a branch that was not taken."""
    used = {id(op.value) for op in examination.trace.ops if op.value is not None}
    idle: list[str] = []
    for path, module in examination.model.named_modules():
        parameters = list(module.parameters())
        if parameters and not any(id(p) in used for p in parameters) and not (idle and path.startswith(idle[-1] + ".")):
            idle.append(path)
    return tuple(idle)
