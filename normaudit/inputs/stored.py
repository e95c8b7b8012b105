"""Reads `--weights` and `--data`."""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from normaudit.findings import AuditError
from normaudit.inputs.search import as_call, parameters_of
from normaudit.trace import frames
from normaudit.trace.example import Call, Example, map_tensors, tensors_in

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "net", "module", "weights")
_PROBE_SAMPLES = 128


def read_weights(file: str | os.PathLike[str]) -> dict[str, Tensor]:
    try:
        if os.fspath(file).endswith(".safetensors"):
            from safetensors.torch import load_file

            contents: Any = load_file(file)
        else:
            if hasattr(torch.serialization, "add_safe_globals"):
                torch.serialization.add_safe_globals([argparse.Namespace])
            contents = torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # noqa: BLE001  (a damaged file or a data source can raise anything)
        reason = (
            "it holds objects other than tensors; save `model.state_dict()` alone"
            if "weights_only" in str(error)
            else error
        )
        raise AuditError(f"cannot read the weights in {file}: {reason}") from None
    while isinstance(contents, Mapping) and (
        key := next((k for k in _NESTED_UNDER if isinstance(contents.get(k), Mapping)), None)
    ):
        contents = contents[key]
    if not isinstance(contents, Mapping) or not any(isinstance(value, Tensor) for value in contents.values()):
        raise AuditError(f"{file} holds no state dict")
    return {str(key): value for key, value in contents.items() if isinstance(value, Tensor)}


def load_weights(model: nn.Module, file: str) -> None:
    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in ("module", "_orig_mod"))

    saved = {bare(key): value for key, value in read_weights(file).items()}
    own = model.state_dict(keep_vars=True)
    needed = {bare(key): key for key in own if not key.endswith("num_batches_tracked")}
    first = next(iter(needed), "")
    prefixes = [key[: -len(first)] for key in saved if key == first or key.endswith(f".{first}")] or [""]
    prefix = min(prefixes, key=lambda p: (-sum(p + key in saved for key in needed), len(p)))
    state = {key: saved[prefix + bare(key)] for key in own if prefix + bare(key) in saved}

    tied = {id(own[key]) for key in state}
    names = {prefix + bare(key) for key in own}
    computed = {prefix + bare(name) for name, _ in model.named_buffers()}
    problems = {
        "missing": [key for key in needed.values() if id(own[key]) not in tied],
        "unexpected": [
            key
            for key, value in saved.items()
            if key.startswith(prefix) and key not in names | computed and not _is_mask(value)
        ],
        "of another shape": [
            k for k, v in state.items() if not nn.parameter.is_lazy(own[k]) and v.shape != own[k].shape
        ],
    }
    listed = [f"{len(keys)} {what} ({', '.join(keys[:3])})" for what, keys in problems.items() if keys]
    if listed:
        raise AuditError(f"the weights in {file} do not fit the model: {'; '.join(listed)}")
    model.load_state_dict(state, strict=False)


def _is_mask(value: Tensor) -> bool:
    """Older checkpoints store counters and causal masks that models now compute."""
    return not value.is_floating_point() or (value.ndim == 4 and torch.equal(value, torch.ones_like(value).tril()))


def _open(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    text = os.fspath(source)
    if text.endswith((".pt", ".pth")):
        return torch.load(text, "cpu", weights_only=True)
    if text.endswith((".npy", ".npz")):
        arrays = numpy.load(text)
        return arrays if isinstance(arrays, numpy.ndarray) else dict(arrays)
    where, _, name = text.rpartition(":")
    if not where:
        raise AuditError("give a .pt, .npy or .npz file, or a callable as file.py:name")
    scope = (
        runpy.run_path(str(Path(where).resolve())) if where.endswith(".py") else vars(importlib.import_module(where))
    )
    if name not in scope:
        raise AuditError(f"{where} has no {name}")
    return scope[name]


def _as_tensors(batch: Any) -> Any:
    if isinstance(batch, numpy.ndarray):
        return torch.as_tensor(numpy.ascontiguousarray(batch))
    if isinstance(batch, Mapping):
        return {key: _as_tensors(value) for key, value in batch.items()}
    return [_as_tensors(part) for part in batch] if isinstance(batch, list | tuple) else batch


def batches(source: Any) -> Iterator[Any]:
    """The batches of a data source. Arrays held whole count as one batch."""
    try:
        data = _open(source)
        data = data() if callable(data) else data
        if isinstance(data, torch.utils.data.Dataset):
            data = torch.utils.data.DataLoader(data, _PROBE_SAMPLES)
        arrays = isinstance(data, tuple | list) and all(isinstance(part, Tensor | numpy.ndarray) for part in data)
        alike = arrays and isinstance(data, list) and len({part.shape[1:] for part in data}) == 1
        whole = isinstance(data, Tensor | numpy.ndarray | Mapping) or (arrays and not alike)
        yield from map(_as_tensors, [data] if whole else data)
    except Exception as error:  # noqa: BLE001  (a damaged file or a data source can raise anything)
        cause = frames.describe(error)
        raise AuditError(f"cannot read the data: {cause.message}", cause.location) from None


def gathered(source: Any, samples: int) -> Any:
    """Up to `samples` samples as one batch, or just the first batch if batches differ in shape."""
    parts: list[Any] = []
    for batch in batches(source):
        if not tensors_in(batch) or not all(t.ndim and len(t) for t in tensors_in(batch)[:1]):
            raise AuditError("the data must give tensors or arrays with a batch axis")
        if parts and [t.shape[1:] for t in tensors_in(batch)] != [t.shape[1:] for t in tensors_in(parts[0])]:
            break
        parts.append(batch)
        if sum(len(tensors_in(part)[0]) for part in parts) >= samples:
            break
    if not parts:
        raise AuditError("the data gives no batch")
    columns = iter(zip(*map(tensors_in, parts)))
    return map_tensors(lambda t: torch.cat(column)[:samples] if (column := next(columns))[0].ndim else t, parts[0])


def first_batch(source: Any) -> Any:
    return gathered(source, _PROBE_SAMPLES)


def split_batch(model: nn.Module, batch: Any, method: str = "__call__") -> tuple[Call, Tensor | None]:
    """A batch as the model's arguments, and the target that is left over."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    batch = map_tensors(
        lambda t: t.to(dtype) if t.is_floating_point() or (t.dtype == torch.uint8 and t.ndim > 1) else t, batch
    )
    parameters = parameters_of(model, method)
    required = max(sum(p.default is p.empty for p in parameters), 1)
    if isinstance(batch, Mapping):
        named = {p.name: batch[p.name] for p in parameters if p.name in batch}
        if len(named) >= required:
            return as_call(parameters, named, method), next(
                iter(tensors_in([v for k, v in batch.items() if k not in named])), None
            )
        if parameters and parameters[0].name in ("batch", "sample", "data_dict", "inputs_dict"):
            return Call((batch,), {}, method), None
        batch = sorted(tensors_in(batch), key=lambda tensor: -tensor.numel()) if required == 1 else tensors_in(batch)
    parts = batch if isinstance(batch, list) else [batch]
    return Call(tuple(parts[:required]), {}, method), next(
        iter(tensors_in(list(itertools.islice(parts, required, None)))), None
    )


def example_from(model: nn.Module, batch: Any, seen: Example | None) -> Example:
    example = Example((split_batch(model, batch, seen.calls[0].method if seen else "__call__")[0],))
    if not all(bool(t.isfinite().all()) for t in example.tensors[:1]):
        raise AuditError("the data holds NaN or infinite values")
    return example
