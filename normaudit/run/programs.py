"""Finds the scripts that a fix can affect, and dry-runs them with and without its edits."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from normaudit.findings import AuditError
from normaudit.infer.transcript import Transcript
from normaudit.options import Options
from normaudit.project.index import Project
from normaudit.project.job import plan_job
from normaudit.project.outline import is_main_guard
from normaudit.run.messages import Transcribed
from normaudit.run.pool import Limits, run_jobs
from normaudit.run.schedule import Progress


class Programs:
    def __init__(self, project: Project, limits: Limits, progress: Progress) -> None:
        self.project, self.limits, self.progress = project, limits, progress
        self._runs: dict[object, Transcript | None] = {}

    def users_of(self, files: Collection[Path], saved: Iterable[str]) -> list[Path]:
        """The files that import any of these, or that name one of the checkpoints."""
        names = {Path(file).name for file in saved}
        loaders = (o.path for o in self.project.readable if any(name in o.code for name in names))
        importers = (path for file in files for path in self.project.importers(file))
        return sorted({*importers, *loaders})

    def transcripts(
        self, users: Collection[Path], outdated: frozenset[str], edited: Mapping[str, bytes]
    ) -> dict[Path, Transcript | None]:
        """Of the scripts among some files. One that hangs or crashes has none."""
        keys = {}
        for script in filter(self._is_script, users):
            before = self._runs.get((script, outdated, ()))
            ran = {str(file) for file in before.files} if before else set()
            keys[script] = script, outdated, tuple(item for item in edited.items() if item[0] in ran)
        fresh = [script for script, key in keys.items() if key not in self._runs]
        self._runs |= dict.fromkeys(keys[script] for script in fresh)
        settings: dict[str, Any] = {"overlay": edited, "outdated": outdated, "seconds": self.limits.seconds}
        jobs = (
            replace(plan_job(self.project, script, (), Options(), False), transcribe=True, **settings)
            for script in fresh
        )
        for worker, message in run_jobs(((job, self.project) for job in jobs), len, self.limits, all_threads=False):
            assert worker.job.script
            self.progress(fresh.index(worker.job.script), len(fresh), worker.job.script.name)
            if isinstance(message, Transcribed):
                self._runs[keys[worker.job.script]] = message.transcript
        return {script: self._runs[key] for script, key in keys.items()}

    def _is_script(self, path: Path) -> bool:
        """It has a main block, or it does some work and nothing imports it."""
        try:
            body = self.project.outline(path).tree.body
        except AuditError:
            return False
        if self.project.is_test_file(path):
            return False
        blocks = (node for node in body if isinstance(node, ast.Expr | ast.Assign | ast.For | ast.While | ast.With))
        works = any(isinstance(part, ast.Call) for node in blocks for part in ast.walk(node))
        return any(map(is_main_guard, body)) or (works and self.project.importers(path) == [path])
