"""Large weights whose init is logged instead of run, so that a model of any size can be built.

A deferred tensor is written on first real use. In a sketch it never is: its products are computed with a
low-rank random matrix of the same mean and spread, which passes a signal on with the same statistics.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

MIN_VALUES = 1 << 18
_SAMPLE_VALUES = 4096
_RANK = 32
_OVERWRITES = frozenset({"normal", "uniform", "fill", "zero", "trunc_normal"})
_ADJUSTS = frozenset({"mul", "div", "add", "sub", "clamp", "erfinv"})


@dataclass
class _Log:
    seed: int
    writes: list[Callable[[Tensor], Any]] = field(default_factory=list)
    patches: list[tuple[tuple[Any, ...], Callable[[Tensor], Any]]] = field(default_factory=list)
    sample: Tensor | None = None


_LOGS: weakref.WeakKeyDictionary[Any, _Log] = weakref.WeakKeyDictionary()


def any_deferred() -> bool:
    return bool(_LOGS)


def _log_of(tensor: Any) -> _Log | None:
    if not _LOGS or type(tensor) not in (Tensor, nn.Parameter):
        return None
    with torch._C.DisableTorchFunction():
        return _LOGS.get(tensor.untyped_storage()) if tensor.layout is torch.strided else None


def is_deferred(tensor: Any) -> bool:
    return _log_of(tensor) is not None


def defer(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    source = _log_of(like)
    log = _Log(source.seed, source.writes[:], source.patches[:]) if source else _Log(int(torch.randint(1 << 31, ())))
    _LOGS[tensor.untyped_storage()] = log
    return tensor


def log_write(tensor: Tensor, name: str, write: Callable[[Tensor], Any]) -> bool:
    """Logs an elementwise write. False if this one has to be run for real."""
    log = _log_of(tensor)
    if log is None or name not in _OVERWRITES | _ADJUSTS:
        return False
    share = tensor.numel() * tensor.element_size() / tensor.untyped_storage().nbytes()
    if share < 0.01:  # a padding row, say
        log.patches.append(((tensor.shape, tensor.stride(), tensor.storage_offset()), write))
        return True
    if share < 1 or (log.patches and name not in _OVERWRITES):
        return False
    if name in _OVERWRITES:
        log.writes, log.patches = [], []
    log.writes.append(write)
    log.sample = None
    return True


def _replay(log: _Log, values: Tensor) -> Tensor:
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(log.seed)
    with torch.no_grad():
        for write in log.writes or [lambda tensor: tensor.fill_(float("nan"))]:
            write(values)
    torch.default_generator.set_state(state)
    return values


def materialize(tensor: Any) -> None:
    if log := _log_of(tensor):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            del _LOGS[tensor.untyped_storage()]
            whole = _replay(log, torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
            for view, write in log.patches:
                write(whole.as_strided(*view))


def values_of(tensor: Tensor) -> Tensor:
    """A tensor's values; for a deferred one, a sample drawn from the same init."""
    log = _log_of(tensor)
    if log is None:
        return tensor.detach()
    if log.sample is None:
        with torch._C.DisableTorchFunction():
            log.sample = _replay(log, torch.empty(_SAMPLE_VALUES, dtype=torch.float32))
    return log.sample


@cache
def _noise() -> Tensor:
    return torch.randn(1 << 21, generator=torch.Generator().manual_seed(0))


def _factor(rows: int, seed: int) -> Tensor:
    noise, count = _noise(), rows * _RANK
    noise = noise.repeat(count // len(noise) + 2) if count > len(noise) // 2 else noise
    return noise.narrow(0, seed % (len(noise) - count), count).view(rows, _RANK)


def sketch_product(values: Tensor, weight: Tensor, outputs: int) -> Tensor:
    log, inputs = _log_of(weight), values.float()
    assert log
    std, mean = map(float, torch.std_mean(values_of(weight)))
    result = inputs @ _factor(inputs.shape[-1], log.seed) * (std / _RANK**0.5) @ _factor(outputs, log.seed // 7).T
    if abs(mean) > 4 * std / _SAMPLE_VALUES**0.5:
        result = result + mean * inputs.sum(-1, keepdim=True)
    return result.to(values.dtype)


def sketch_rows(ids: Tensor, weight: Tensor) -> Tensor:
    pool = values_of(weight).flatten()
    if int(ids.max()) >= len(weight):
        raise IndexError("index out of range in self")
    return pool[(ids[..., None] * 7919 + torch.arange(weight.shape[1])) % len(pool)].to(weight.dtype)
