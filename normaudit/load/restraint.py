"""Keeps a script from training, compiling or reseeding, and notes its optimizers."""

from __future__ import annotations

import functools
import random
import sys
import types
from typing import Any

import numpy
import torch

from normaudit.findings import Fact
from normaudit.load.hardware import for_users, returning
from normaudit.load.runtime import Runtime
from normaudit.trace import frames

# An optimizer, and the settings that it gives each parameter, by the parameter's id.
Optimizer = tuple[Fact, dict[int, str]]


def hold_back_training(runtime: Runtime) -> list[Optimizer]:
    """Gives a list that fills as the script builds optimizers."""
    for owner in (torch.Tensor, torch.autograd):
        _skip_backward(owner, runtime)
    for library, name in ((torch, "compile"), (torch.jit, "script"), (torch.jit, "trace")):
        for_users(library, name, lambda target=None, *args, **kwargs: target if target is not None else lambda f: f)
    for library, name in ((torch, "manual_seed"), (torch, "seed"), (random, "seed"), (numpy.random, "seed")):
        for_users(library, name, returning(torch.default_generator))
    return _watch_optimizers(runtime)


def _skip_backward(owner: Any, runtime: Runtime) -> None:
    real = owner.backward

    @functools.wraps(real)
    def backward(*args: Any, **kwargs: Any) -> None:
        if runtime.auditing and not frames.is_users(sys._getframe(1).f_code.co_filename):
            real(*args, **kwargs)
        else:
            runtime.note_backward()

    owner.backward = backward


def _watch_optimizers(runtime: Runtime) -> list[Optimizer]:
    made: list[Optimizer] = []
    kind: Any = torch.optim.Optimizer
    # Their wrappers import torch._dynamo, which takes as long as torch itself.
    for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
        setattr(kind, name, getattr(getattr(kind, name), "__wrapped__", getattr(kind, name)))
    start = kind.__init__

    def construct(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        start(optimizer, *args, **kwargs)
        if runtime.auditing:
            return
        settings = {
            id(parameter): f"lr {group.get('lr')}, decay {group.get('weight_decay')}"
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        made.append((Fact(type(optimizer).__name__, frames.user_location(sys._getframe(1))), settings))
        optimizer.step = types.MethodType(lambda _, closure=None, **rest: closure and closure(), optimizer)

    kind.__init__ = construct
    return made
