"""Puts a model and the random generators back as they were."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import nn

_CONTAINERS = frozenset({"_parameters", "_buffers", "_modules"})
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - _CONTAINERS


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    states = [generator.get_state() for generator in generators]
    random.seed(seed)
    numpy.random.seed(seed)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        for generator, state in zip(generators, states):
            generator.set_state(state)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undoes changes to modes, attributes and buffers, and the rebinding of parameters' data.

    Parameters are not copied: the recorder backs one up only if the model writes into it.
    """
    saved: list[tuple[Any, Any]] = []
    data = [(p, p.data) for p in model.parameters() if not nn.parameter.is_lazy(p)]
    spares: dict[int, torch.Tensor] = {}
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        attributes = vars(module)
        saved.append((attributes, attributes.copy()))
        saved += [
            (value, value.copy())
            for name, value in attributes.items()
            if name not in _MODULE_ATTRIBUTES and (name in _CONTAINERS or type(value) in (list, dict))
        ]
        for name, buffer in module._buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                if id(buffer) not in spares:
                    spares[id(buffer)] = buffer.clone()
                module._buffers[name] = spares[id(buffer)]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for parameter, original in data:
            parameter.data = original
