"""`normaudit scan`, from targets to a report."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from normaudit.catalogue import RULES, STALE_SETTING
from normaudit.findings import AuditError, Evidence, Location, ModelReport, Report
from normaudit.project.config import Config
from normaudit.project.tables import unmatched_tables
from normaudit.run.cache import Cache
from normaudit.run.pool import Limits
from normaudit.run.schedule import Outcome, Progress, Schedule
from normaudit.run.targets import Targets, find_targets, split_target


def scan_targets(
    texts: Sequence[str], config: Config, limits: Limits, progress: Progress, use_cache: bool, plots: bool = False
) -> tuple[Report, list[Path]]:
    """Every finding, before any is selected or suppressed, and the files that were scanned."""
    cache = Cache([(text, os.path.realpath(split_target(text)[0])) for text in texts], config.cache_key, plots)
    if use_cache and (cached := cache.load()):
        return cached
    targets = find_targets(texts, config.excludes)
    from normaudit.run import tasks  # imports torch

    schedule = Schedule(targets.candidates, config.options_for, partial(tasks.scan, plots=plots), limits, progress)
    report = assemble(without_repeats(schedule.run(), targets, config), targets, schedule.failures)
    if config.models:
        named = {candidate.name for candidate in targets.candidates}
        report = replace(report, notices=tuple(unmatched_tables(config, targets.projects.values(), named)))
    result = report, sorted({candidate.file for candidate in targets.candidates if not candidate.module})
    if use_cache:
        schedule.dependencies.files |= {str(file) for file in result[1]} | config.stored_files
        cache.store(result, list(targets.projects), schedule.dependencies)
    return result


def failure(outcome: Outcome) -> ModelReport:
    assert outcome.error
    return ModelReport(
        outcome.name,
        outcome.candidate.location,
        "failed",
        outcome.error.message,
        failed_at=outcome.error.location,
        skipped_rules=RULES,
    )


def is_unused(outcome: Outcome, outcomes: list[Outcome], targets: Targets) -> bool:
    """Whether no script built it, and either its required arguments were guesses or nothing uses it at all."""
    candidate = outcome.candidate
    if candidate.explicit or not candidate.name or candidate not in outcome.job.build_rest:
        return False
    if outcome.result and any(
        gap.evidence in (Evidence.STEP, Evidence.STRUCTURE) for gap in getattr(outcome.result, "gaps", ())
    ):
        return False  # a script was about to build it
    project = targets.candidates[candidate]
    idle = set(project.scripts_for(candidate.file, candidate.name)) - {o.job.script for o in outcomes if o.result}
    if any(project.mentions(script, candidate.file, candidate.name) for script in idle):
        return False  # that script broke down before it built anything
    finder = targets.finder(candidate.file)
    return candidate.needs_arguments or finder.is_leftover(candidate) or finder.is_for_users_only(candidate)


def without_repeats(
    outcomes: list[Outcome],
    targets: Targets,
    config: Config,
    report_of: Callable[[Any], ModelReport] = lambda result: result,
) -> list[Outcome]:
    """Drops the copies that demo and export scripts build, and a model's second run without its own settings."""

    def is_incidental(outcome: Outcome, report: ModelReport) -> bool:
        file, setup = outcome.candidate.file, report.setup
        elsewhere = report.definition is not None and report.definition.file != str(file)
        in_passing = not outcome.candidate.name and file not in targets.named_files
        return elsewhere and in_passing and not (setup.optimizer.value or setup.loss.value)

    reports = [(outcome, report_of(outcome.result)) for outcome in outcomes if outcome.result]
    covered = {report.definition for o, report in reports if not is_incidental(o, report)}
    repeats = {id(o) for o, report in reports if is_incidental(o, report) and report.definition in covered}
    plain = [(o, report) for o, report in reports if not config.tables(o.candidate)]
    for outcome, report in (pair for pair in reports if config.tables(pair[0].candidate)):
        if config.pins(outcome.candidate):
            repeats |= {id(o) for o, other in plain if (other.name, other.location) == (report.name, report.location)}
        again = (o for o, other in plain if o.job.script == outcome.job.script and _is_same_run(report, other))
        repeats |= set(map(id, itertools.islice(again, 1)))
    return [outcome for outcome in outcomes if id(outcome) not in repeats]


def _is_same_run(one: ModelReport, other: ModelReport) -> bool:
    def traits(report: ModelReport) -> tuple[object, ...]:
        found = [(f.rule, f.location, f.modules) for f in report.findings if f.rule != STALE_SETTING]
        return report.definition or report.location, report.setup.samples_per_pass, found

    return traits(one) == traits(other)


def assemble(outcomes: list[Outcome], targets: Targets, failures: Mapping[Path | None, AuditError]) -> Report:
    trained = {targets.candidates.get(o.candidate) for o in outcomes if o.result and o.result.setup.batch_size.value}
    models: dict[object, ModelReport] = {}
    unused = []
    for outcome in sorted(outcomes, key=lambda o: (not o.candidate.name, str(o.job.script), o.name)):
        candidate, model = outcome.candidate, outcome.result or failure(outcome)
        model = replace(model, target=candidate.target if candidate.name else None)
        if (
            model.status != "audited"
            and not model.setup.optimizer.value
            and targets.candidates.get(candidate) in trained
            and is_unused(outcome, outcomes, targets)
        ):
            unused.append(replace(model, findings=()))
        else:
            found = tuple((finding.rule, finding.location, finding.severity) for finding in model.findings)
            models.setdefault((model.name, model.location, model.status, model.setup.batch_size.value, found), model)
    answered = {outcome.candidate.file for outcome in outcomes}
    empty = [_no_model(file, failures.get(file)) for file in dict.fromkeys(targets.named_files) if file not in answered]
    listed = [*models.values(), *targets.unreadable]
    if not listed and not empty:
        raise AuditError("no model was found; name one as file.py:Name")
    if not listed or len(targets.named_files) == 1:
        listed += empty
    else:
        unused += empty

    def order(model: ModelReport) -> tuple[object, ...]:
        return model.location or Location("", 0), model.name

    return Report(tuple(sorted(listed, key=order)), tuple(sorted(unused, key=order)))


def _no_model(file: Path, first_failure: AuditError | None) -> ModelReport:
    reason = "no model was found in this file; name a class, factory or variable as file.py:Name"
    reason += f". It may have stopped short at this line ({first_failure.message})" if first_failure else ""
    failed_at = first_failure.location if first_failure else None
    return ModelReport(file.name, Location(str(file), 1), "failed", reason, failed_at=failed_at, skipped_rules=RULES)
