"""The process in which user code runs. It reports to its parent over a pipe."""

from __future__ import annotations

import gc
import getpass
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from normaudit import guard
from normaudit.dryrun.runtime import Runtime
from normaudit.dryrun.transcribe import transcribe
from normaudit.probe.arithmetic import use_built_in_kernels
from normaudit.probe.subject import Phases, Subject
from normaudit.project.candidates import Candidate
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.run.dry_run import DryRun
from normaudit.run.messages import Compiled, Done, Progress, Settled, Stopped, Transcribed
from normaudit.run.real_worker import run_for_real
from normaudit.run.subjects import Subjects
from normaudit.trace import frames
from normaudit.trial.orders import Order

Task = Callable[[Phases], Any]


def _deliver(pipe: Connection, task: Task, candidate: Candidate, name: str, phases: Phases) -> None:
    @contextmanager
    def with_options(phase: Callable[[], AbstractContextManager[Subject]]) -> Iterator[Subject]:
        with phase() as subject:
            subject.progress = lambda text: pipe.send(Progress(text))
            yield subject.with_options()

    try:
        result = task([partial(with_options, phase) for phase in phases])
    except Runtime.errors as error:
        _show_traceback()
        pipe.send(Settled(candidate, name, error=frames.blame(error)))
    else:
        pipe.send(Settled(candidate, name, result))


def _show_traceback() -> None:
    if os.environ.get("NORMAUDIT_DEBUG"):
        traceback.print_exc()
        sys.stderr.flush()


def work(
    job: Job, project: Project | None, task: Task | Order, pipe: Connection, scratch: str, threads: int, measures: bool
) -> None:
    """`measures` is for `fix` and `profile`, where `auto` is the GPU."""
    _detach()
    frames.stop_walks_here()
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    project = project or Project(job.root)
    assert project.files is not None  # listed now, since that asks git
    named = {candidate.file for candidate in job.wanted if candidate.name and not candidate.module}
    frames.set_project(
        job.root, named if named == {job.script} and job.script and job.script.parent != job.root else ()
    )
    may_use_gpu = job.options.device == "cuda" or (measures and job.options.device == "auto")
    if may_use_gpu:
        use_built_in_kernels()
    tracker = guard.install(scratch, may_use_gpu)
    if isinstance(task, Order):
        run_for_real(task, job, project, pipe.send)
    dry_run = DryRun(job, project, pipe.send, may_use_gpu)
    try:
        dry_run.run()
        pipe.send(
            Compiled({key: code for key, code in dry_run.runtime.compiled.items() if key not in project.compiled})
        )
        if os.environ.get("NORMAUDIT_DEBUG"):
            print(job.script, *dry_run.runtime.errors_seen, sep="\n  skipped ", file=sys.stderr, flush=True)
        if job.transcribe:
            pipe.send(Transcribed(transcribe(dry_run.runtime, dry_run.modules)))
        pipe.send(Subjects(dry_run, tracker.files, partial(_deliver, pipe, task)).deliver_all())
    except BaseException as error:  # noqa: BLE001  (whatever ends the user's code is the parent's to report)
        _show_traceback()
        pipe.send(Stopped(frames.blame(error), error is dry_run.flags.error))
    pipe.send(Done(tracker.finish()))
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
    os.getlogin = getpass.getuser  # which needs no terminal
    parent = multiprocessing.parent_process()

    def watch() -> None:
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
