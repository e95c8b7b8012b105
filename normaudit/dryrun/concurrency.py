"""Runs a script's threads and child processes in turn inside the worker, and ends waits for what cannot come.

Each is a task with a thread of its own. Only one runs at a time, and it gives way only where it would wait, so a run
is repeatable.
"""

from __future__ import annotations

import _thread
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from normaudit.dryrun.runtime import Finished, Runtime
from normaudit.trace import frames
from normaudit.trace.patching import Patches

_IDLE_SECONDS = 3.0  # for a library's threads to show a sign of life
_POLL_SECONDS = 0.002
_sleep = time.sleep


class Stalled(RuntimeError):
    """A wait that nothing is left to end."""


def _held_lock() -> Any:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Task:
    daemon: bool = False
    turn: Any = field(default_factory=_held_lock)
    is_ready: Callable[[], bool] = lambda: True
    deadline: float | None = None
    joins: bool = False  # it waits for another task, which should give up first
    done: bool = False


class Scheduler:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._main = Task()
        self._tasks, self._running = [self._main], self._main
        self._by_thread = {threading.get_ident(): self._main}
        self._known_threads = set(threading.enumerate())
        self._skipped = self._idle = 0.0  # seconds
        self._finished = False

    def install(self, patches: Patches) -> None:
        thread: Any = threading.Thread
        condition: Any = threading.Condition
        start, join, is_alive, wait = thread.start, thread.join, thread.is_alive, condition.wait
        self._start_thread = start

        def start_as_task(one: Any) -> None:
            if self._current and frames.is_users(sys._getframe(1).f_code.co_filename) and not self.runtime.in_model:
                one._normaudit_task = self.start(one.run, one.daemon)
            else:
                start(one)

        def join_task(one: Any, timeout: float | None = None) -> None:
            if task := vars(one).get("_normaudit_task"):
                self.join(task, timeout)
            elif not self._current or self.wait(lambda: not is_alive(one), timeout):
                join(one, timeout)

        def task_is_alive(one: Any) -> bool:
            task = vars(one).get("_normaudit_task")
            return not self.join(task, 0) if task else is_alive(one)

        def wait_in_turn(one: Any, timeout: float | None = None) -> bool:
            """Events, queues, semaphores, barriers and futures all wait here."""
            starting = sys._getframe(1).f_back
            if not self._current or (starting and starting.f_code is start.__code__):
                return wait(one, timeout)
            one._waiters.append(waiter := _held_lock())
            state = one._release_save()
            try:
                return self.wait(lambda: not waiter.locked(), timeout)
            finally:
                one._acquire_restore(state)
                with suppress(ValueError):
                    one._waiters.remove(waiter)

        thread.start, thread.join, thread.is_alive, condition.wait = (
            start_as_task,
            join_task,
            task_is_alive,
            wait_in_turn,
        )
        self.runtime.can_interrupt = lambda: self._running is self._main
        patches.for_users(time, "sleep", self.sleep)
        vars(queue)["time"] = vars(threading)["_time"] = self._now

    def _now(self) -> float:
        """The clock jumps over timed waits in which nothing could happen."""
        return time.monotonic() + self._skipped

    @property
    def _current(self) -> Task | None:
        return self._by_thread.get(threading.get_ident())

    def start(self, function: Callable[[], Any], daemon: bool) -> Task:
        task, modes = Task(daemon), torch.overrides._get_current_function_mode_stack()

        def run() -> None:
            task.turn.acquire()
            self._by_thread[threading.get_ident()] = task
            try:
                with ExitStack() as stack:
                    for mode in modes:  # these belong to a thread
                        stack.enter_context(mode)
                    function()
            except Finished:
                self._finished = True
            except self.runtime.errors as error:
                self.runtime.note_failure(error)
            task.done = True
            following = self._main if self._finished else self._next(task)
            del self._by_thread[threading.get_ident()]
            self._tasks.remove(task)
            self._hand_to(following)

        self._known_threads.add(thread := threading.Thread(target=run, daemon=True))
        self._tasks.append(task)
        self._start_thread(thread)
        return task

    def join(self, task: Task, timeout: float | None = None) -> bool:
        return self.wait(lambda: task.done, timeout, joins=True)

    def join_all(self) -> None:
        """What the interpreter does when a script ends."""
        while task := next((task for task in self._tasks[1:] if not task.daemon), None):
            self.join(task)

    def sleep(self, seconds: float) -> None:
        if self._current and not self.runtime.in_model:
            self.wait(lambda: False, seconds, patient=False)
        else:
            _sleep(seconds)

    def wait(
        self, is_ready: Callable[[], bool], timeout: float | None, joins: bool = False, patient: bool = True
    ) -> bool:
        """Lets the other tasks run. False if the time ran out."""
        task = self._current
        if task is None or is_ready():
            return is_ready()
        task.is_ready, task.joins = is_ready, joins
        task.deadline = None if timeout is None else self._now() + timeout
        if (following := self._next(task, patient)) is not task:
            self._hand_to(following)
            task.turn.acquire()
        if self._finished:
            raise Finished
        if not is_ready() and timeout is None:
            raise Stalled("this waits for something that cannot come during a scan")
        return is_ready()

    def _hand_to(self, task: Task) -> None:
        self._running = task
        task.turn.release()

    def _next(self, after: Task, patient: bool = True) -> Task:
        """The next task that can go on, or else the one that should stop waiting."""
        place = self._tasks.index(after) + 1
        tasks = [task for task in self._tasks[place:] + self._tasks[:place] if not task.done]
        tasks = [after] if self.runtime.in_model else tasks
        timed = min((task for task in tasks if task.deadline is not None), key=lambda t: t.deadline or 0, default=None)
        while not (ready := next((task for task in tasks if task.is_ready()), None)):
            overdue = timed and self._now() >= (timed.deadline or 0)
            if overdue or not (patient and self._libraries_are_busy()):
                self._skipped += max((timed.deadline or 0) - self._now(), 0) if timed else 0
                return self._least_hopeful(tasks, timed)
        return ready

    def _least_hopeful(self, tasks: list[Task], timed: Task | None) -> Task:
        # A heartbeat would wake for ever, so an hour of skipped time ends the patience of those with no time limit.
        endless = [task for task in self._tasks if task in tasks and task.deadline is None and not task.joins]
        return timed if timed and not (endless and self._skipped > 3600) else (endless or tasks)[0]

    def _libraries_are_busy(self) -> bool:
        """Waits a moment on the threads that libraries started. False once they have long used no processor time."""
        if set(threading.enumerate()) <= self._known_threads:
            return False
        before = time.process_time() - time.thread_time()
        _sleep(_POLL_SECONDS)
        worked = time.process_time() - time.thread_time() - before > _POLL_SECONDS / 20
        self._idle = 0.0 if worked else self._idle + _POLL_SECONDS
        return self._idle < _IDLE_SECONDS
