"""Large weights whose init is logged instead of run, so that a model of any size can be built.

A deferred tensor is written on first real use. In a sketch it never is: its products are computed with a
circulant matrix drawn from the same init, which passes a signal on with the same statistics.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.trace.state import seeded

MIN_VALUES = 1 << 18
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
    with seeded(log.seed), torch.no_grad():
        for write in log.writes or [lambda tensor: tensor.fill_(float("nan"))]:
            write(values)
    return values


def materialize(tensor: Any) -> None:
    if log := _log_of(tensor):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            del _LOGS[tensor.untyped_storage()]
            whole = _replay(log, torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
            for view, write in log.patches:
                write(whole.as_strided(*view))


def values_of(tensor: Tensor) -> Tensor:
    """A tensor's values; for a deferred one, rows drawn from the same init."""
    log = _log_of(tensor)
    if log is None:
        return tensor.detach()
    if log.sample is None:
        with torch._C.DisableTorchFunction():
            log.sample = _replay(log, torch.empty(4, 1 << max(tensor.shape).bit_length(), dtype=torch.float32))
    return log.sample


def sketch_product(values: Tensor, weight: Tensor, outputs: int) -> Tensor:
    kernel = values_of(weight)[0]
    size = len(kernel)
    mixed = torch.fft.irfft(torch.fft.rfft(values.float(), size) * torch.fft.rfft(kernel), size)
    return mixed[..., :outputs].to(values.dtype).contiguous()


def sketch_rows(ids: Tensor, weight: Tensor) -> Tensor:
    pool = values_of(weight).flatten()
    if int(ids.max()) >= len(weight):
        raise IndexError("index out of range in self")
    return pool[(ids[..., None] * 7919 + torch.arange(weight.shape[1])) % len(pool)].to(weight.dtype)
