"""Keeps a script within its time: the rest is skipped if it is slow and cannot train, or once the limit is near."""

from __future__ import annotations

import signal
import time
from types import FrameType

from normaudit.dryrun.runtime import Runtime
from normaudit.trace import frames
from normaudit.trace.patching import Patches

_TICK_SECONDS = 0.25
_SLOW_SECONDS = 2.0
_SHARE_OF_LIMIT = 0.7  # the parent stops the whole worker at the limit itself


def install(patches: Patches, runtime: Runtime, seconds: float) -> None:
    if not hasattr(signal, "setitimer"):
        return
    observer, code = runtime.observer, runtime.skips.code
    spent = 0.0
    last = progressed = time.monotonic()
    progress = observer.calls, observer.backwards

    def tick(number: int, frame: FrameType | None) -> None:
        nonlocal spent, last, progressed, progress
        now, caller = time.monotonic(), frames.user_frame(frame)
        spent, last = spent + (0 if runtime.in_model else now - last), now
        if runtime.in_model or progress != (observer.calls, observer.backwards):
            progressed, progress = now, (observer.calls, observer.backwards)
        if runtime.in_model or caller is None or not runtime.can_interrupt():
            return
        if spent > seconds * _SHARE_OF_LIMIT:
            raise runtime.stop(
                f"the script was still running after {spent:.0f} s", "raise --timeout", not observer.backwards
            )
        if observer.backwards and now - progressed > _SLOW_SECONDS:
            callers = [one for one in frames.walk(caller) if frames.is_users(one.f_code.co_filename)]
            statement = code.statement_at(caller)
            if not any(map(code.may_train_after, callers)) and not (statement and statement.may_train):
                raise runtime.stop("the rest of the script is slow and does not train", "")

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    patches.callback(signal.setitimer, signal.ITIMER_REAL, 0)
