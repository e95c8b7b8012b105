"""`normaudit fix`: plans on the model as it is, edits its source in memory, rebuilds it from that, and checks."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from normaudit.findings import AuditError, ModelReport
from normaudit.project.config import Config
from normaudit.project.gate import is_wanted
from normaudit.project.readers import batch_norm_users, probability_reader
from normaudit.project.sharing import models_using
from normaudit.results import Declined, FixResult
from normaudit.rewrite.changes import Convert, Plan, SwapNorm, Unsafe
from normaudit.rewrite.planner import Request
from normaudit.rewrite.source import write_plan
from normaudit.rewrite.source_norms import STYLES, Style
from normaudit.rewrite.source_scope import ModelSource, Workspace
from normaudit.run import tasks
from normaudit.run.pool import Limits
from normaudit.run.scan import failure, is_unused, without_repeats
from normaudit.run.schedule import Outcome, Progress, Schedule
from normaudit.run.targets import find_targets
from normaudit.verify.checks import did_not_run
from normaudit.verify.fixer import Measures, compare, result_of


@dataclass(frozen=True)
class SourceFix:
    results: tuple[FixResult, ...]
    failures: tuple[ModelReport, ...]
    originals: dict[str, bytes]
    edited: dict[str, bytes]  # empty unless every check passed
    checkpoint: bytes | None = None

    @property
    def exit_status(self) -> int:
        """A declined note counts only if nothing was changed."""
        changed = any(result.changes for result in self.results)
        declined = [d for result in self.results for d in result.declined if not (d.minor and changed)]
        return 2 if self.failures else int(bool(declined))


def _reasons(plan: Plan) -> set[str | None]:
    """The rules that a plan is chiefly for. Models with one in common may edit the lines that they share."""
    chief = [change for change in plan.changes if not change.minor] or plan.changes
    return {change.finding.rule if change.finding else None for change in chief}


def _removes_batch_norm(plan: Plan) -> bool:
    return any(isinstance(c, Convert) or (isinstance(c, SwapNorm) and c.to != "frozen") for c in plan.changes)


def _identity(outcome: Outcome) -> object:
    report = outcome.result.before.snapshot.report
    return report.definition or (outcome.name, report.location)


def _withdrawn(result: FixResult) -> FixResult:
    """For a rewrite that passed its own checks, in an edit that failed another model's."""
    reason = (
        [Declined(f"the rewrite ({result.changes[0]}) failed the checks of another model")] if result.changes else []
    )
    return replace(result, changes=(), notes=(), declined=(*result.declined, *reason))


def _home(outcome: Outcome) -> Path:
    defined_at = outcome.result.parts[""].defined_at
    return Path(defined_at.file) if defined_at else outcome.candidate.file


def _makers(outcome: Outcome) -> set[str]:
    """The names whose call gives the model: its own, its class's, and that of the function that builds it."""
    root = outcome.result.parts[""]
    builders = [site.function for site in root.origin.sites[:1]] if root.origin else []
    return {outcome.name, root.kind, *builders} - {"main"}


class SourceFixer:
    def __init__(
        self, texts: Sequence[str], config: Config, limits: Limits, progress: Progress, measures: Measures
    ) -> None:
        self.config, self.limits, self.progress, self.measures = config, limits, progress, measures
        self.targets = find_targets(texts, config.excludes)
        self.planned: list[Outcome] = []

    def run(self, request: Request) -> SourceFix:
        if any(candidate.module for candidate in self.targets.candidates):
            return self._in_memory(request)
        stamps = {
            path: path.stat().st_ctime_ns for project in self.targets.projects.values() for path in project.sources
        }
        request = replace(request, wanted=partial(is_wanted, self.config.select, self.config.ignore))
        outcomes = self._schedule(partial(tasks.plan_fix, request=request, measures=self.measures)).run()
        outcomes = without_repeats(outcomes, self.targets, self.config, lambda planned: planned.before.snapshot.report)
        trained = any(o.result and o.result.before.snapshot.report.setup.batch_size.value for o in outcomes)
        failures = (
            *self.targets.unreadable,
            *(failure(o) for o in outcomes if o.error and not (trained and is_unused(o, outcomes, self.targets))),
        )
        self.planned = sorted((o for o in outcomes if o.result), key=lambda o: (str(o.candidate.file), o.name))
        if not self.planned and not failures:
            raise AuditError("no model was found; name one as file.py:Name")

        first, tried = None, []
        has_minor = any(change.minor for outcome in self.planned for change in outcome.result.plan.changes)
        for with_minor in (True, False)[: 1 + has_minor]:
            for style in STYLES:
                workspace, plans = self._edit(style, with_minor)
                if any(path.stat().st_ctime_ns != stamps.get(path) for path in workspace.files if path in stamps):
                    raise AuditError("a file changed while it was being scanned; run fix again")
                edited = workspace.edited()
                if edited in tried:
                    continue
                tried.append(edited)
                results = self._verify(plans, edited)
                originals = {path: workspace.files[Path(path)].original for path in edited}
                first = first or results
                if all(check.passed for result in results for check in result.checks) and (edited or len(tried) == 1):
                    checkpoint = (
                        next((o.result.checkpoint for o in self.planned if o.result.checkpoint), None)
                        if edited
                        else None
                    )
                    return SourceFix(results, failures, originals, edited, checkpoint)
        return SourceFix(tuple(map(_withdrawn, first or ())), failures, {}, {})

    def _in_memory(self, request: Request) -> SourceFix:
        if not all(candidate.module for candidate in self.targets.candidates):
            raise AuditError("fix takes either files or package.module:callable targets, not both at once")
        outcomes = self._schedule(partial(tasks.fix_in_memory, request=request, measures=self.measures)).run()
        failures = tuple(failure(outcome) for outcome in outcomes if outcome.error)
        return SourceFix(tuple(outcome.result for outcome in outcomes if outcome.result), failures, {}, {})

    def _schedule(self, task: Callable[..., object]) -> Schedule:
        return Schedule(
            self.targets.candidates, self.config.options_for, task, self.limits, self.progress, all_threads=True
        )

    def _edit(self, style: Style, with_minor: bool) -> tuple[Workspace, list[Plan]]:
        workspace = Workspace(tuple(self.targets.projects))
        plans = []
        for outcome in self.planned:
            planned: tasks.Planned = outcome.result
            plan = replace(
                planned.plan,
                declined=list(planned.plan.declined),
                changes=[c for c in planned.plan.changes if with_minor or not c.minor],
            )
            for change in (c for c in planned.plan.changes if c.minor and not with_minor):
                plan.decline("with this edit the model does not pass its checks", change.finding)
            own = {part.kind for part in planned.parts.values()}
            own |= {site.function for part in planned.parts.values() if part.origin for site in part.origin.sites}
            alike = {o.name for o in self.planned if _reasons(o.result.plan) & _reasons(planned.plan)}
            finder, home = self.targets.finder(outcome.job.root), _home(outcome)
            others = partial(models_using, finder, alike, own)
            reader = partial(probability_reader, finder.project, home, _makers(outcome))
            state = workspace.state()
            try:
                written = write_plan(ModelSource(workspace, planned.parts, planned.files, others, reader), plan, style)
                workspace.edited()
                if _removes_batch_norm(written) and (lines := batch_norm_users(finder.project, home, planned.files)):
                    written.notes.append(f"Update this code, which expects BatchNorm: {', '.join(map(str, lines))}.")
            except Unsafe as reason:
                workspace.restore(state)
                written = Plan(declined=plan.declined)
                written.decline(str(reason))
            plans.append(written)
        return workspace, plans

    def _verify(self, plans: list[Plan], edited: dict[str, bytes]) -> tuple[FixResult, ...]:
        """Every model whose source is touched is rebuilt, also one that was meant to stay the same."""
        touched = [outcome for outcome in self.planned if edited.keys() & set(map(str, outcome.result.files))]
        changed = {outcome.name for outcome, plan in zip(self.planned, plans) if plan.changes}
        numbers = {outcome.name: outcome.result.phase for outcome in self.planned}
        schedule = self._schedule(
            partial(tasks.measure_edited, measures=self.measures, changed=changed, numbers=numbers)
        )
        with tempfile.TemporaryDirectory(prefix="normaudit-") as folder:
            jobs = {}
            for number, outcome in enumerate(touched):
                options = outcome.job.options
                if outcome.result.checkpoint:
                    options = replace(options, weights=str(Path(folder, f"{number}.pt")))
                    Path(str(options.weights)).write_bytes(outcome.result.checkpoint)
                jobs[id(outcome.job)] = replace(outcome.job, overlay=edited, options=options)
            schedule.run_jobs(list(jobs.values()))
        results = []
        by_class = {_identity(outcome): plan.changes for outcome, plan in zip(self.planned, plans) if plan.changes}
        for outcome, plan in zip(self.planned, plans):
            before = outcome.result.before
            again = next(
                (o for o in schedule.outcomes if o.name == outcome.name and o.job is jobs.get(id(outcome.job))), None
            )
            if outcome not in touched:
                results.append(result_of(plan, before, None, ()))
            elif again is None or again.error:
                reason = str(again.error) if again else "the edited script no longer builds the model"
                results.append(result_of(plan, before, None, did_not_run(reason)))
            else:
                checks = compare(before, again.result, plan.changes)
                if not plan.changes and not all(check.passed for check in checks):
                    # A class changes for every script and factory that builds it, though only one may need that.
                    plan = replace(plan, changes=by_class.get(_identity(outcome), []))
                    checks = compare(before, again.result, plan.changes)
                results.append(result_of(plan, before, again.result, checks))
        return tuple(results)
