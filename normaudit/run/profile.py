"""`normaudit profile`, from a target to its profile."""

from __future__ import annotations

from functools import partial

from normaudit.findings import AuditError
from normaudit.probe.profiler import Extras
from normaudit.project.config import Config
from normaudit.results import Profile
from normaudit.run import tasks
from normaudit.run.pool import Limits
from normaudit.run.schedule import Progress, Schedule
from normaudit.run.targets import find_targets


def profile_target(
    text: str, config: Config, limits: Limits, progress: Progress, extras: Extras, eval_mode: bool
) -> Profile:
    targets = find_targets([text], config.excludes)
    for model in targets.unreadable:
        raise AuditError(str(model.reason), model.failed_at)
    task = partial(tasks.profile, extras=extras, eval_mode=eval_mode)
    outcomes = Schedule(targets.candidates, config.options_for, task, limits, progress, all_threads=True).run()
    # A model with settings of its own is run apart from its script, which then reports it a second time.
    for script in {o.job.script for o in outcomes if config.tables(o.candidate)}:
        again = (o for o in outcomes if o.job.script == script and not config.tables(o.candidate))
        if repeat := next((o for o in again if not o.candidate.name), None):
            outcomes.remove(repeat)
    if len(outcomes) != 1:
        found = f"has several models ({', '.join(sorted(o.name for o in outcomes))})" if outcomes else "has no model"
        raise AuditError(f"{text} {found}; name one as file.py:Name")
    if error := outcomes[0].error:
        raise AuditError(f"{outcomes[0].name} could not be profiled: {error.message}", error.location)
    return outcomes[0].result
