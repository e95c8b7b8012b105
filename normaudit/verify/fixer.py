"""Finds a plan that passes its checks on a copy of a live model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from torch import nn

from normaudit.findings import AuditError, Evidence
from normaudit.options import TrialOptions
from normaudit.probe.devices import device_of, on_chosen_device
from normaudit.probe.examination import Examination
from normaudit.probe.examine import examine_anywhere
from normaudit.probe.gaps import before_rules
from normaudit.probe.subject import Subject
from normaudit.results import Check, Comparison, Declined, FixResult, Trial
from normaudit.rewrite import live
from normaudit.rewrite.changes import (
    AssignResult,
    CannotEdit,
    Change,
    DropLast,
    Plan,
    Reinitialize,
    SetArgument,
    SetMode,
    SwapActivation,
    UndoSquash,
)
from normaudit.rewrite.planner import EFFORTS, Planner, Request
from normaudit.rules.engine import judge
from normaudit.trace.example import Example
from normaudit.trace.state import copy_of
from normaudit.verify.checks import did_not_run, run_checks
from normaudit.verify.snapshot import Snapshot, measured, take_snapshot
from normaudit.verify.trial import compare_alone, missing_weights, run_trial, trial_check

_ROUNDS = 3  # repairing a root cause can uncover the next one


@dataclass(frozen=True)
class Measures:
    timing: bool = True
    trial: bool = False
    trial_options: TrialOptions = field(default_factory=TrialOptions)


CHECKS_ONLY = Measures(timing=False)


@dataclass(frozen=True)
class Version:
    snapshot: Snapshot
    trial: Trial | None
    is_trained: bool = False  # by a script that was seen to


@contextmanager
def examined(subject: Subject) -> Iterator[Examination]:
    """A model that cannot be run whole cannot be checked, so it is not rewritten."""
    if subject.setup.sketched.value:
        raise AuditError("the model is too large to rewrite and check without --full")
    with examine_anywhere(subject, histograms=True) as examination:
        if examination.spoiled:
            raise AuditError(f"{examination.spoiled[0]} holds NaN or infinite values; use an earlier checkpoint")
        if gap := next((g for g in before_rules(examination) if g.evidence is Evidence.WEIGHTS), None):
            raise AuditError(gap.message, gap.location)
        yield examination


def snapshot_of(examination: Examination) -> Snapshot:
    examination.subject.progress(f"{examination.subject.name}: checking")
    return take_snapshot(examination)


def measure(examination: Examination, snapshot: Snapshot, measures: Measures) -> Version:
    """Adds the slow measurements, which only a model that changes needs."""
    subject, example = examination.subject, examination.example
    subject.progress(f"{subject.name}: measuring")
    snapshot = measured(examination, snapshot, measures.timing)
    if not measures.trial:
        return Version(snapshot, None, subject.training.observed)
    trial, _ = on_chosen_device(
        subject,
        subject.options.device,
        lambda device: run_trial(subject, example.to(device), examination.trace, measures.trial_options),
    )
    return Version(snapshot, trial, subject.training.observed)


def compare(before: Version, after: Version, changes: list[Change]) -> tuple[Check, ...]:
    return run_checks(before.snapshot, after.snapshot, changes)


def with_trial(result: FixResult, comparison: Comparison, trials: tuple[Trial, Trial] | None) -> FixResult:
    """A fix that trains worse has failed a check. An inconclusive trial neither passes nor fails one."""
    checks = [trial_check(*trials)] if trials and comparison.source != "script" else []
    if comparison.verdict != "inconclusive":
        checks.append(
            Check("trains no worse", comparison.verdict == "better", f"the trial's verdict is {comparison.verdict}")
        )
    result = replace(result, checks=(*result.checks, *checks), trials=trials, comparison=comparison)
    if comparison.source is None:
        return replace(result, verified=False)
    failed = next((check for check in checks if not check.passed), None)
    if failed is None or not result.changes:
        return result
    reason = f"the rewrite ({'; '.join(result.changes[:2])}) failed the check '{failed.name}': {failed.detail}"
    return replace(result, verified=False, changes=(), notes=(), declined=(*result.declined, Declined(reason)))


def result_of(plan: Plan, before: Version, after: Version | None, checks: tuple[Check, ...]) -> FixResult:
    failed = [check for check in checks if not check.passed]
    declined = list(plan.declined)
    if failed:
        attempted = f"the rewrite ({'; '.join(plan.summary()[:2])})" if plan.changes else "an edit for another model"
        declined.append(Declined(f"{attempted} failed the check '{failed[0].name}': {failed[0].detail}"))
    return FixResult(
        before.snapshot.profile.name,
        not failed and bool(plan.changes or not declined),
        before.snapshot.profile,
        (after or before).snapshot.profile,
        () if failed else plan.summary(),
        checks,
        tuple(declined),
        () if failed else (*plan.notes_on_checkpoints(), *plan.notes),
    )


def rewritten(model: nn.Module, plan: Plan, example: Example, keep_going: bool) -> nn.Module:
    """A copy with the plan applied. A forward that cannot be rewritten is declined, or with `keep_going` skipped."""
    try:
        return live.apply(copy_of(model), plan.changes, example)
    except CannotEdit as reason:
        calls = [c for c in plan.changes if isinstance(c, SetArgument | SwapActivation) and c.call]
        if not keep_going:
            for change in calls:
                plan.decline(str(reason), change.finding)
            plan.changes = [c for c in plan.changes if not any(c.finding is call.finding for call in calls)]
        return live.apply(copy_of(model), [c for c in plan.changes if c not in calls], example)


def make_plan(examination: Examination, before: Snapshot, request: Request, original: nn.Module) -> Plan:
    """For `auto`, the mildest effort after which the repaired findings stay away."""
    if request.to != "auto":
        return Planner(examination, request).conversion()
    has_data = examination.subject.input_is_given and not request.for_source
    plans = []
    for effort in EFFORTS if has_data else EFFORTS[:-1]:
        plan = Planner(examination, request, effort).repairs(before.report.findings)
        plans.append(plan)
        if not any(isinstance(change, Reinitialize | SwapActivation) for change in plan.changes) or _settle(
            plan, examination, request, effort, original
        ):
            return plan
    return plans[0]


def _settle(plan: Plan, examination: Examination, request: Request, effort: str, original: nn.Module) -> bool:
    """Extends a plan with the repairs for what it uncovers. True if no finding about the signal is left."""
    for _ in range(_ROUNDS):
        model = rewritten(original, plan, examination.example, keep_going=request.for_source)
        attempt = replace(examination.subject, model=model, example=examination.example)
        with examined(attempt) as again:
            left = [
                f for f in judge(again).findings if f.remedy and f.reaches("warning") and not _is_handled(f.rule, plan)
            ]
            more = [
                c
                for c in Planner(again, request, effort).repairs(left).changes
                if not any(_overlaps(c, old) for old in plan.changes)
            ]
        if not more:
            return not left
        plan.changes += more
    return False


def _is_handled(rule: str, plan: Plan) -> bool:
    """Findings that were declined, or whose repair a live copy does not show."""
    unseen = (
        c
        for c in plan.changes
        if isinstance(c, DropLast | UndoSquash | SetMode | AssignResult) or getattr(c, "call", None)
    )
    return rule in {declined.rule for declined in plan.declined} | {c.finding.rule for c in unseen if c.finding}


def _overlaps(change: Change, other: Change) -> bool:
    return (type(change), change.path, getattr(change, "scales", False)) == (
        type(other),
        other.path,
        getattr(other, "scales", False),
    )


def fix_live(subject: Subject, request: Request, measures: Measures) -> FixResult:
    original = copy_of(subject.model)
    with examined(subject) as examination:
        snapshot = snapshot_of(examination)
        plan = make_plan(examination, snapshot, request, original)
        for change in [change for change in plan.changes if change.risk and not request.unsafe]:
            plan.changes.remove(change)
            plan.hold_back([change], str(change.risk))
        obstacle = missing_weights(subject) if measures.trial else None
        if measures.trial and measures.trial_options.metric:
            obstacle = "no script trains this model, so none prints a metric"
        measures = replace(measures, trial=False) if obstacle or not plan.changes else measures
        before = measure(examination, snapshot, measures)
        example = examination.example
    home = example.to(device_of(original))
    model = rewritten(original, plan, home, keep_going=False) if plan.changes else original
    if not plan.changes:
        return replace(result_of(plan, before, None, ()), model=original)
    try:
        with examined(replace(examination.subject, model=model, example=example)) as again:
            after = measure(again, snapshot_of(again), measures)
    except AuditError as error:
        return replace(result_of(plan, before, None, did_not_run(error.message)), model=original)
    result = result_of(plan, before, after, compare(before, after, plan.changes))
    if before.trial and after.trial:
        result = with_trial(result, compare_alone(before.trial, after.trial), (before.trial, after.trial))
    elif obstacle:
        result = with_trial(result, Comparison(reason=obstacle), None)
    return replace(result, model=model if result.verified else original)
