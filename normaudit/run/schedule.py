"""Tries each wanted model's training scripts in turn, then builds it on its own, and runs a task on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from normaudit.findings import AuditError, Fact
from normaudit.options import Options
from normaudit.project.candidates import Candidate
from normaudit.project.dependencies import Dependencies
from normaudit.project.index import Project
from normaudit.project.job import Job, plan_job
from normaudit.run.pool import Limits, Running, run_jobs

Progress = Callable[[int, int, str], None]


class Attempt(NamedTuple):
    script: Path | None
    steer: bool = False
    build_rest: bool = False
    as_main: bool = True
    hasty: bool = False


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    name: str
    job: Job
    result: Any = None
    error: AuditError | None = None


def attempts_for(candidate: Candidate, project: Project) -> list[Attempt]:
    if candidate.module:
        return [Attempt(None, build_rest=True)]
    scripts = project.scripts_for(candidate.file, candidate.name) if candidate.name else []
    steerable = scripts and (project.configs_naming(candidate.name) or project.has_flags(scripts[0]))
    steered = [Attempt(scripts[0], steer=True)] if steerable else []
    attempts = [Attempt(script) for script in scripts[:1]] + steered + [Attempt(script) for script in scripts[1:]]
    if attempts == [Attempt(candidate.file)]:
        attempts = []
    return [*attempts, Attempt(candidate.file, build_rest=True)]


class Schedule:
    def __init__(
        self,
        candidates: Mapping[Candidate, Project],
        options_for: Callable[[Candidate], Options],
        task: Callable[..., Any],
        limits: Limits,
        progress: Progress = lambda done, total, text: None,
        all_threads: bool = False,
    ) -> None:
        self.projects, self.options_for, self.task = candidates, options_for, task
        self.limits, self.progress, self.all_threads = limits, progress, all_threads
        self.outcomes: list[Outcome] = []
        self.dependencies = Dependencies()
        self.waiting = {candidate: attempts_for(candidate, project) for candidate, project in candidates.items()}
        self.crashed: set[Candidate] = set()
        self.batch_sizes: dict[Candidate, Fact] = {}
        self.setbacks: dict[Path | None, AuditError] = {}  # the first statement of each script that failed

    def run(self) -> list[Outcome]:
        while jobs := self._next_jobs():
            self.run_jobs(jobs)
        return self.outcomes

    def run_jobs(self, jobs: list[Job]) -> None:
        for worker, (kind, *content) in run_jobs(
            ((job, self.projects[job.wanted[0]]) for job in jobs), self.task, self.limits, self.all_threads
        ):
            getattr(self, f"_on_{kind}")(worker, *content)

    def _next_jobs(self) -> list[Job]:
        groups: dict[Any, list[Candidate]] = defaultdict(list)
        named_files = {candidate.file for candidate in self.waiting if candidate.name}
        audited_files = {outcome.candidate.file for outcome in self.outcomes}
        for candidate, attempts in list(self.waiting.items()):
            project, attempt = self.projects[candidate], attempts[0]
            if not candidate.name and not project.is_training_script(candidate.file):
                if candidate.file in audited_files:
                    del self.waiting[candidate]
                    continue
                if candidate.file in named_files:
                    continue  # it travels with the file's named models
            options = self.options_for(candidate)
            hint = self.batch_sizes.get(candidate, Fact()) if attempt.build_rest else Fact()
            groups[
                project.root, attempt._replace(build_rest=False), attempt.steer and candidate, repr(options), hint
            ].append(candidate)
        jobs = []
        for (*_, hint), wanted in groups.items():
            project, attempt = self.projects[wanted[0]], self.waiting[wanted[0]][0]
            last_tries = frozenset(c for c in wanted if self.waiting[c][0].build_rest)
            files = {candidate.file for candidate in wanted}
            extra = [
                c
                for c in self.waiting
                if not c.name and c.file in files and c not in wanted and not project.is_training_script(c.file)
            ]
            job = plan_job(project, attempt.script, (*wanted, *extra), self.options_for(wanted[0]), attempt.steer)
            jobs.append(
                replace(
                    job,
                    build_rest=last_tries,
                    as_main=attempt.as_main,
                    hasty=attempt.hasty,
                    crashed=frozenset(self.crashed),
                    batch_size=hint,
                )
            )
        return jobs

    def _settle(self, worker: Running, candidate: Candidate, name: str, result: Any, error: AuditError | None) -> None:
        if result is not None or error is not None:
            self.outcomes.append(Outcome(candidate, name, worker.job, result, error))
        if candidate.name:
            self.waiting.pop(candidate, None)
        self._on_progress(worker, name)

    def _on_built(self, worker: Running, candidate: Candidate, name: str, result: Any) -> None:
        self._settle(worker, candidate, name, result, None)

    def _on_failed(self, worker: Running, candidate: Candidate, name: str, error: AuditError | None) -> None:
        self._settle(worker, candidate, name, None, error)

    def _on_started(self, worker: Running, candidate: Candidate | None) -> None:
        if candidate:
            self._on_progress(worker, candidate.name)

    def _on_progress(self, worker: Running, text: str) -> None:
        self.progress(len(self.projects) - len(self.waiting), len(self.projects), text)

    def _on_batch_size(self, worker: Running, batch_size: Fact) -> None:
        job = worker.job
        for candidate in job.wanted if batch_size.value and job.script else ():
            project = self.projects[candidate]
            if candidate.file in project.closure(job.script or job.root) or project.configs_naming(candidate.name):
                self.batch_sizes.setdefault(candidate, batch_size)

    def _on_setback(self, worker: Running, error: AuditError) -> None:
        self.setbacks[worker.job.script] = error

    def _on_stopped(self, worker: Running, error: AuditError, is_usage: bool) -> None:
        if is_usage:
            raise error
        self._give_up(worker, error)

    def _give_up(self, worker: Running, error: AuditError) -> None:
        """The file itself cannot be run, so nothing more can be tried for what it defines."""
        job = worker.job
        mine = [c for c in job.wanted if c in self.waiting and (c in job.build_rest or c.file == job.script)]
        for candidate in [c for c in mine if c.name] or mine:
            self._settle(worker, candidate, candidate.name or candidate.file.name, None, error)

    def _on_done(self, worker: Running, dependencies: Dependencies) -> None:
        self.dependencies.add(dependencies)
        self._advance(worker.job)

    def _advance(self, job: Job) -> None:
        for candidate in job.wanted:
            if candidate in self.waiting and (candidate.name or candidate.file == job.script):
                self.waiting[candidate] = self.waiting[candidate][1:]
                if not self.waiting[candidate]:
                    del self.waiting[candidate]

    def _on_crashed(self, worker: Running, reason: str) -> None:
        """Only the model at work is blamed. The others get the same attempt again without it."""
        self.dependencies.repeatable = False
        job, culprit = worker.job, worker.busy_with
        if culprit and culprit not in self.crashed:
            self.crashed.add(culprit)
            self._settle(worker, culprit, culprit.name, None, AuditError(reason, culprit.location))
        elif job.can_retry_hastily:
            for candidate in set(job.wanted) & set(self.waiting):
                if self.waiting[candidate][0].script == job.script:
                    self.waiting[candidate][0] = self.waiting[candidate][0]._replace(hasty=True)
        elif job.build_rest and job.as_main and any(c.name and c in self.waiting for c in job.build_rest):
            for candidate in job.build_rest & set(self.waiting):
                self.waiting[candidate] = [Attempt(job.script, build_rest=True, as_main=False)]
        else:
            self._give_up(worker, AuditError(reason))
            self._advance(job)
