"""The process in which user code runs. It reports to its parent over a pipe."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from normaudit import guard
from normaudit.findings import AuditError
from normaudit.load.rehearsal import Rehearsal
from normaudit.load.runtime import Runtime
from normaudit.load.subject import Subject
from normaudit.project.candidates import Candidate
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.trace import frames

Task = Callable[[Subject], Any]


class _Reporter:
    def __init__(self, pipe: Connection, task: Task) -> None:
        self.pipe, self.task = pipe, task

    def started(self, candidate: Candidate | None) -> None:
        self.pipe.send(("started", candidate))

    def built(self, candidate: Candidate, subject: Subject) -> None:
        subject.progress = lambda text: self.pipe.send(("progress", text))
        try:
            result = self.task(subject.with_options())
        except Runtime.errors as error:
            if os.environ.get("NORMAUDIT_DEBUG"):
                traceback.print_exc()
            self.pipe.send(("failed", candidate, subject.name, frames.describe(error)))
        else:
            self.pipe.send(("built", candidate, subject.name, result))

    def failed(self, candidate: Candidate, error: AuditError | None) -> None:
        self.pipe.send(("failed", candidate, candidate.name, error))


def work(job: Job, project: Project | None, task: Task, pipe: Connection, scratch: str, threads: int) -> None:
    _detach()
    frames.stop_walks_here()
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    tracker = guard.install(scratch)
    rehearsal = Rehearsal(job, project or Project(job.root), _Reporter(pipe, task), tracker.files)
    try:
        rehearsal.run()
        pipe.send(("batch_size", rehearsal.batch_size()))
        if skipped := rehearsal.runtime.skipped:
            pipe.send(("setback", min(skipped, key=lambda error: "No module named" in error.message)))
        if os.environ.get("NORMAUDIT_DEBUG"):
            print(job.script, *rehearsal.runtime.skipped, sep="\n  passed over ", file=sys.stderr, flush=True)
    except BaseException as error:
        if os.environ.get("NORMAUDIT_DEBUG"):
            traceback.print_exc()
        pipe.send(("stopped", frames.describe(error), error is rehearsal.flags.error))
    pipe.send(("done", tracker.finish()))
    os._exit(0)


def _detach() -> None:
    """No terminal to read or flood, and no life after the parent's."""
    if hasattr(os, "setsid"):
        os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1) if os.environ.get("NORMAUDIT_DEBUG") else (0, 1, 2):
        os.dup2(nothing, descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(n, "w", encoding="utf-8", errors="replace", closefd=False) for n in (1, 2))  # noqa: SIM115
    parent = multiprocessing.parent_process()

    def watch() -> None:
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
