"""Replaces multiprocessing, whatever its start method, so that a script's children are followed in the worker."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import multiprocessing.dummy
import multiprocessing.pool
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch.multiprocessing

from normaudit.adapters.cluster import Cluster
from normaudit.dryrun.concurrency import Scheduler, Task
from normaudit.trace.patching import returning

_MAX_ALIKE = 8  # children with one target
_MAX_QUEUED = 256  # a producer gives way here, though its queue has no bound


class _Child:
    """What a `Process` asks of the operating system."""

    def __init__(self, scheduler: Scheduler, task: Task) -> None:
        self.scheduler, self.task, self.pid = scheduler, task, os.getpid()

    def wait(self, timeout: float | None = None) -> int | None:
        return 0 if self.scheduler.join(self.task, timeout) else None

    def poll(self) -> int | None:
        return self.wait(0)

    def terminate(self) -> None:
        self.task.is_ready, self.task.deadline, self.task.daemon, self.task.done = lambda: False, None, True, True

    kill = close = terminate


def _queue_class(scheduler: Scheduler) -> type:
    class Queue(queue.Queue[Any]):
        def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
            super().put(item, block, timeout)
            if self.qsize() == _MAX_QUEUED:
                scheduler.wait(self.empty, 3600, patient=False)

        def close(self) -> None:
            pass

        join_thread = cancel_join_thread = close

    return Queue


class _Executor(concurrent.futures.Executor):
    """Runs each call at once."""

    def __init__(
        self, max_workers: Any = None, mp_context: Any = None, initializer: Any = None, initargs: Any = (), **_: Any
    ) -> None:
        if initializer:
            initializer(*initargs)

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:  # noqa: BLE001  (the future raises it again)
            future.set_exception(error)
        return future


def _pool_class(shorten: Callable[[Iterable[Any]], Iterable[Any]]) -> type:
    class Pool(_Executor):
        def __init__(self, processes: Any = None, initializer: Any = None, initargs: Any = (), *_: Any, **__: Any):
            super().__init__(processes, None, initializer, initargs)

        def imap(self, func: Any, iterable: Iterable[Any], chunksize: Any = None) -> Iterator[Any]:
            return map(func, shorten(iterable))

        def map(self, func: Any, iterable: Iterable[Any], chunksize: Any = None) -> list[Any]:  # type: ignore[override]
            return list(self.imap(func, iterable))

        def starmap(self, func: Any, iterable: Iterable[Any], chunksize: Any = None) -> list[Any]:
            return self.map(lambda args: func(*args), iterable)

        def apply(self, func: Any, args: Any = (), kwds: Any = None) -> Any:
            return func(*args, **kwds or {})

        def apply_async(self, func: Any, args: Any = (), kwds: Any = None, callback: Any = None, **_: Any) -> Any:
            future = self.submit(func, *args, **kwds or {})
            if callback and not future.exception():
                callback(future.result())
            return SimpleNamespace(
                get=future.result, wait=future.exception, ready=future.done, successful=lambda: not future.exception()
            )

        def map_async(self, func: Any, iterable: Any, chunksize: Any = None, callback: Any = None, **_: Any) -> Any:
            return self.apply_async(self.map, (func, iterable), callback=callback)

        def starmap_async(self, func: Any, iterable: Any, *args: Any, **kwargs: Any) -> Any:
            return self.map_async(lambda given: func(*given), iterable, *args, **kwargs)

        imap_unordered = imap
        close = join = terminate = _Executor.shutdown

    return Pool


class _Manager(SimpleNamespace):
    def __enter__(self) -> _Manager:
        return self

    def shutdown(self, *error: Any) -> None:
        pass

    __exit__ = shutdown


def follow_children(scheduler: Scheduler, cluster: Cluster) -> None:
    started: Counter[Any] = Counter()

    def start(process: Any) -> None:
        target = getattr(process._target, "__code__", type(process))
        started[target] += 1
        number = started[target]

        def run() -> None:
            if number == 1 or (number <= _MAX_ALIKE and not cluster.initialized):  # one rank shows what all do
                process.run()

        process._popen = _Child(scheduler, scheduler.start(run, process.daemon))

    def spawn(fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> Any:
        cluster.note_devices(nprocs)
        fn(0, *args)
        return SimpleNamespace(join=lambda *args, **kwargs: True)

    multiprocessing.process.BaseProcess.start = start  # type: ignore[method-assign,assignment]
    vars(torch.multiprocessing).update(spawn=spawn, start_processes=spawn)
    pool, shared_queue = _pool_class(scheduler.runtime.loop), _queue_class(scheduler)
    parts: dict[str, Any] = {
        **dict.fromkeys(("Queue", "SimpleQueue", "JoinableQueue"), shared_queue),
        **{
            name: getattr(threading, name)
            for name in "RLock Condition Semaphore BoundedSemaphore Event Barrier".split()
        },
        "Lock": threading.Semaphore,  # which, unlike a lock, lets other tasks run while it waits
        "Pipe": multiprocessing.dummy.Pipe,
        "Pool": pool,
    }
    held = {name: getattr(multiprocessing.dummy, name) for name in ("Namespace", "Value", "Array")}
    parts["Manager"] = lambda: _Manager(dict=dict, list=list, **held, **parts)
    for name, part in parts.items():
        setattr(multiprocessing.context.BaseContext, name, staticmethod(part))
        vars(multiprocessing)[name] = vars(torch.multiprocessing)[name] = part
    vars(multiprocessing)["set_start_method"] = vars(torch.multiprocessing)["set_start_method"] = returning(None)
    vars(multiprocessing.pool)["Pool"] = pool
    vars(concurrent.futures)["ProcessPoolExecutor"] = _Executor
