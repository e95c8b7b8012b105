"""Keeps torch from training, compiling or reseeding."""

from __future__ import annotations

import functools
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.fx
from torch import nn

from normaudit.dryrun.answers import connected
from normaudit.dryrun.runtime import Runtime
from normaudit.observe.events import Exported
from normaudit.trace import frames
from normaudit.trace.patching import Patches, returning
from normaudit.trace.unseen import is_placeholder

_MAX_BACKWARDS = 2_000
_TORCHSCRIPT = ("script", "script_method", "trace", "trace_module", "interface")


def install_for_models(patches: Patches) -> None:
    """What a model's own code may also do while it is audited."""
    for owner in (torch.Tensor, torch.autograd):
        patches.for_users(owner, "backward", returning(None))
    for name in _TORCHSCRIPT:
        if not hasattr(torch.jit, name):  # torch has dropped it, and the model means the same without
            patches.set(torch.jit, name, _uncompiled)
    for library, name in ((torch, "compile"), (torch.jit, "script"), (torch.jit, "trace")):
        patches.for_users(library, name, _uncompiled)
    for library, name in ((torch, "manual_seed"), (torch, "seed"), (random, "seed"), (numpy.random, "seed")):
        patches.for_users(library, name, returning(torch.default_generator))
    # Their wrappers import torch._dynamo, which takes as long as torch itself.
    for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
        function = getattr(torch.optim.Optimizer, name)
        patches.set(torch.optim.Optimizer, name, getattr(function, "__wrapped__", function))


def _uncompiled(*args: Any, **kwargs: Any) -> Any:
    targets = (*args[:1], *(kwargs[name] for name in ("model", "obj", "func") if name in kwargs))
    return targets[0] if targets and targets[0] is not None else lambda function: function


def install_for_script(patches: Patches, runtime: Runtime) -> None:
    def backward(*args: Any, **kwargs: Any) -> None:
        if runtime.observer.backwards > _MAX_BACKWARDS:  # a library's loop, which cannot be left in any other way
            raise runtime.stop("a library's training loop could not be shortened", "give the script fewer steps")

    def disarm(optimizer: Any) -> None:
        def step(_: Any, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
            with torch.enable_grad():
                return closure() if callable(closure) else None

        patches.set(optimizer, "step", types.MethodType(step, optimizer))

    def without_absent_weights(register: Callable[..., None]) -> Callable[..., None]:
        def register_buffer(loss: nn.Module, name: str, tensor: Any, *args: Any, **kwargs: Any) -> None:
            register(loss, name, None if is_placeholder(tensor) else tensor, *args, **kwargs)

        return register_buffer

    def note_export(is_traced: bool, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model := _uncompiled(*args, **kwargs), nn.Module):
            modes = {part: part.training for part in model.modules()}
            runtime.observer.log.append(Exported(model, frames.user_stack(sys._getframe(1)), modes, is_traced))
        return model

    def export(model: Any, *args: Any, real: Callable[..., Any] = torch.export.export, **kwargs: Any) -> Any:
        note_export(True, model)
        return as_model_code(real)(model, *args, **kwargs)

    def as_model_code(real: Callable[..., Any]) -> Callable[..., Any]:
        def trace(*args: Any, **kwargs: Any) -> Any:
            with runtime.model_code():  # its calls of the model have no values
                return real(*args, **kwargs)

        return trace

    patches.wrap(torch.fx.Tracer, "trace", as_model_code)
    patches.for_users(torch.export, "export", export)
    for name in ("script", "trace"):
        patches.for_users(torch.jit, name, functools.partial(note_export, name == "trace"))
    for owner in (torch.Tensor, torch.autograd):
        patches.wrap(owner, "backward", lambda real: backward)
    patches.after(torch.optim.Optimizer, "__init__", disarm)
    patches.wrap(nn.modules.loss._Loss, "register_buffer", without_absent_weights)
    runtime.observer.recorder.recover = lambda inputs: connected(torch.zeros(()), inputs)
