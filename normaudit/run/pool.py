"""Runs jobs in worker processes, within limits on time and memory."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from normaudit.project.candidates import Candidate
from normaudit.project.index import Project
from normaudit.project.job import Job
from normaudit.run.messages import Busy, Called, Compiled, Crashed, Done, Message, Progress, Settled

_POLL_SECONDS = 0.25
_HEAVY_LIBRARIES = ("torchvision", "timm", "transformers", "lightning", "pytorch_lightning", "diffusers")
_SLOW_TO_IMPORT = ("pandas", "scipy", "sklearn", "cv2", "einops", "torch_geometric")  # for each of many workers


@dataclass(frozen=True)
class Limits:
    seconds: float = 120  # for a script, and for each model that it builds
    gigabytes: float | None = None  # three quarters of the machine's memory
    workers: int | None = None


@dataclass(eq=False)
class Running:
    job: Job
    project: Project
    process: Any
    pipe: Connection
    scratch: str
    busy_with: Candidate | None = None
    calls: int = 0
    since: float = field(default_factory=time.monotonic)  # its last message
    spent: dict[Candidate | None, float] = field(default_factory=lambda: defaultdict(float))  # None is the script


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return (int(asked) if asked.isdigit() else 0) or cores()


def run_jobs(
    jobs: Iterable[tuple[Job, Project]], task: object, limits: Limits, all_threads: bool
) -> Iterator[tuple[Running, Message]]:
    """Yields each worker's messages. The last is `Done` or `Crashed`."""
    from normaudit.run.worker import work

    waiting = deque(jobs)
    method = os.environ.get("NORMAUDIT_START_METHOD") or ("fork" if sys.platform == "linux" else "spawn")
    context: Any = multiprocessing.get_context(method)
    if method == "fork":
        _import_shared_libraries(waiting)
        gc.freeze()
    running: dict[Any, Running] = {}
    try:
        while waiting or running:
            while waiting and len(running) < (1 if all_threads else limits.workers or cores()):
                job, project = waiting.popleft()
                reader, writer = context.Pipe(duplex=False)
                scratch = tempfile.mkdtemp(prefix="normaudit-")
                # One thread each, so that results do not depend on the number of workers.
                arguments = (
                    job,
                    project if method == "fork" else None,
                    task,
                    writer,
                    scratch,
                    _threads() if all_threads else 1,
                    all_threads,
                )
                process = context.Process(target=work, args=arguments)
                process.start()
                writer.close()
                running[reader] = Running(job, project, process, reader, scratch)
            ready = wait(list(running), _POLL_SECONDS)
            for worker in list(running.values()):
                message = _receive(worker) if worker.pipe in ready else _over_limit(worker, limits)
                if isinstance(message, Done | Crashed):
                    _stop(running.pop(worker.pipe))
                if message:
                    yield worker, message
    finally:
        for worker in running.values():
            _stop(worker)


def _import_shared_libraries(jobs: deque[tuple[Job, Project]]) -> None:
    """Forked workers inherit the large libraries, so that each is imported once."""
    uses: set[str] = set()
    for job, project in jobs:
        files = project.closure(job.script) if job.script else ()
        imports = {name for file in files if project.is_readable(file) for name in project.outline(file).imports}
        names = {name.split(".")[0] for name in imports}
        names |= {candidate.module.split(".")[0] for candidate in job.wanted if candidate.module}
        shared = _HEAVY_LIBRARIES + _SLOW_TO_IMPORT * (len(jobs) > cores())
        heavy = {name for name in shared if name in names and not project.resolve(name, project.root / "_")}
        # Some load each part when it is first asked for, which several workers would each do again.
        uses |= heavy | {name for name in imports if name.split(".")[0] in heavy and len(jobs) > cores()}
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in sorted(uses):
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(Exception),
        ):  # the worker that needs it will say why
            pkgutil.resolve_name(name)


def _receive(worker: Running) -> Message:
    try:
        message: Message = worker.pipe.recv()
    except (EOFError, OSError):
        worker.process.join(2)
        code = worker.process.exitcode or 0
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return Crashed(f"its code ended the process ({how})")
    now = time.monotonic()
    worker.spent[worker.busy_with] += now - worker.since
    worker.since = now
    if isinstance(message, Busy):
        worker.busy_with = message.candidate
    elif isinstance(message, Called):
        worker.calls = message.count
    elif isinstance(message, Compiled):
        worker.project.compiled |= message.code
    elif isinstance(message, Progress | Settled):  # the next stage of a profile or fix, or the next model of one name
        worker.spent[worker.busy_with] = 0
    return message


def _over_limit(worker: Running, limits: Limits) -> Crashed | None:
    import psutil

    silence = time.monotonic() - worker.since
    if worker.spent[worker.busy_with] + silence > limits.seconds:
        return Crashed(f"it was still running after {limits.seconds:g} s; --timeout raises the limit")
    allowed = limits.gigabytes or 0.75 * psutil.virtual_memory().total / 1e9
    with contextlib.suppress(psutil.Error):
        if psutil.Process(worker.process.pid).memory_info().rss > allowed * 1e9:
            return Crashed(f"it used more than {allowed:.3g} GB of memory; --max-memory raises the limit")
    return None


def _stop(worker: Running) -> None:
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.process.pid, signal.SIGKILL)
    worker.process.kill()
    worker.process.join()
    worker.pipe.close()
    shutil.rmtree(worker.scratch, ignore_errors=True)
