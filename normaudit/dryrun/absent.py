"""What comes of calling a placeholder: a missing package's function, or a method of something that was never made."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from normaudit.dryrun.placeholders import Placeholder, settings_in, with_settings
from normaudit.dryrun.runtime import Runtime
from normaudit.findings import AuditError, Evidence, Gap
from normaudit.observe.events import BatchDrawn, LoaderMade, OptimizerStep
from normaudit.trace import frames
from normaudit.trace.example import tensors_in
from normaudit.trace.unseen import gap_in, placeholders_in

_RUNS_ITS_ARGUMENT = {"cli", "Fire", "run", "CLI", "launch", "parse", "notebook_launcher"}
_HOLDS_A_MODEL = ("optim", "ema", "trainer", "learner", "summary", "engine")  # and does not give it back
_UNSEEN_LOSS = Gap(Evidence.LOSS, "it comes from a library that a scan does not run", None, "compute it with torch")


def call_placeholder(runtime: Runtime, function: Placeholder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, package, first = function._path.rpartition(".")[2], function._package, args[0] if args else None
    runtime.loops.failures += 1
    if runtime.in_model:
        _refuse_in_model(function, args, kwargs)
    else:
        _note_training(runtime, function, name, args)
    if isinstance(first, type | types.FunctionType) and function._loader is None:
        # A command-line library runs its argument. Anything else that is given one is a decorator.
        return runtime.call_with_defaults(first) if package and name in _RUNS_ITS_ARGUMENT else first
    if name in ("trange", "range"):
        return range(*args)
    if name in ("tqdm", "track", "progress_bar") and isinstance(first, Iterable):
        return first
    models = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
    if models and not runtime.in_model:
        runtime.skipped_call(
            function, models, any(isinstance(v, DataLoader | Optimizer) for v in (*args, *kwargs.values()))
        )
    wraps = any(isinstance(arg, nn.Module | DataLoader) for arg in args)
    if package and wraps and not any(word in name.lower() for word in _HOLDS_A_MODEL):
        wrapped = [arg for arg in args if not isinstance(arg, str | float | Tensor) and type(arg) is not int]
        if len(wrapped) > 1 or isinstance(first, nn.Module | DataLoader):
            return first if len(wrapped) < 2 else tuple(wrapped)
    if function._owner is not None and package and kwargs.get("config") is not None:  # a tracker hands its config back
        config = kwargs["config"]
        function._owner["config"] = with_settings(Placeholder("config"), config) if type(config) is dict else config
    settings = first if type(first) is dict else settings_in(first)
    if settings and function._owner is not None and name.startswith(("merge", "update")):
        return with_settings(function._owner, settings)
    result = function._derived(function._path)
    result._gap = result._gap or gap_in([args, kwargs])
    result._loader = result._loader or next((p._loader for p in placeholders_in([args, kwargs]) if p._loader), None)
    if name in ("view", "reshape") and len(args) > 1 and type(first) is int and first > 1 and not runtime.in_model:
        # Absent data that the script cuts into rows itself is as good as a loader.
        result._loader = LoaderMade(first, frames.user_location(sys._getframe(1)))
        runtime.observer.log.append(BatchDrawn(result._loader, None))
    return with_settings(result, {**settings, **kwargs})


def _refuse_in_model(function: Placeholder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A model whose signal passes through a placeholder has not been seen. Loggers that were withheld have no gap."""
    gap, is_data = function._gap, function._loader is not None
    if gap and not is_data and (tensors_in([args, kwargs]) or any(isinstance(arg, nn.Module) for arg in args[:1])):
        what = function._package or "a part that the script could not make"
        raise AuditError(f"the model needs {what} ({gap.cause}); {gap.remedy}")


def _note_training(runtime: Runtime, function: Placeholder, name: str, args: tuple[Any, ...]) -> None:
    """A placeholder may stand for a loss, a scaler or an optimizer."""
    observer = runtime.observer
    if name == "backward":
        losses = tensors_in(args[:1])
        observer.note_backward(losses, None if losses else gap_in(args) or function._gap or _UNSEEN_LOSS)
    elif name == "step" and not args and observer.backwards:
        observer.log.append(OptimizerStep(None, gap=function._gap))
    elif name == "step" and args and hasattr(type(args[0]), "zero_grad"):  # a scaler
        args[0].step()
