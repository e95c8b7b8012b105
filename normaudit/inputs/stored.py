"""Reads `--weights` and `--data`."""

from __future__ import annotations

import importlib
import itertools
import os
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate

from normaudit.findings import AuditError
from normaudit.inputs import tensor_files
from normaudit.inputs.signatures import as_call, parameters_of
from normaudit.trace import frames
from normaudit.trace.example import Call, Example, map_tensors, tensors_in

_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "net", "module", "weights")
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_PROBE_SAMPLES = 128


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  (a damaged file or a data source can raise anything)
        cause = frames.describe(error)
        raise AuditError(f"cannot read {what}: {cause.message}", cause.location) from None


def _state_dicts(contents: Any, path: str = "") -> Iterator[tuple[str, dict[str, Tensor]]]:
    """The state dict under a usual key, or else every dict of tensors, each with its key."""
    if not isinstance(contents, Mapping):
        return
    if usual := next((key for key in _NESTED_UNDER if isinstance(contents.get(key), Mapping)), None):
        yield from _state_dicts(contents[usual], path)
        return
    if tensors := {key: value for key, value in contents.items() if isinstance(key, str) and isinstance(value, Tensor)}:
        yield path, tensors
    for key, value in contents.items():
        yield from _state_dicts(value, f"{path}.{key}".lstrip(".")) if isinstance(key, str) else ()


def load_weights(model: nn.Module, file: str) -> None:
    with _reading(f"the weights in {file}"):
        contents = tensor_files.read(file)
    found = dict(_state_dicts(contents))
    if not found:
        parts = contents.values() if isinstance(contents, Mapping) else [contents]
        whole = next((part for part in parts if isinstance(part, tensor_files.Opaque) and part.is_module), None)
        why = f", but a pickled {whole.name}, whose code is not run; save `model.state_dict()`" if whole else ""
        raise AuditError(f"{file} holds no state dict{why}")
    fits = {key: _fitted(model, saved) for key, saved in found.items()}
    fitting = [key for key, (_, problems) in fits.items() if not problems]
    if len(fitting) > 1 and "" not in fitting:
        raise AuditError(f"{file} holds several state dicts that fit the model ({', '.join(fitting)}); save one alone")
    state, problems = fits[fitting[0]] if fitting else max(fits.values(), key=lambda fit: len(fit[0]))
    if problems:
        raise AuditError(f"the weights in {file} do not fit the model: {'; '.join(problems)}")
    model.load_state_dict(state, strict=False)


def _fitted(model: nn.Module, stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The stored tensors under the model's own names, and the ways in which they do not fit it."""

    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in ("module", "_orig_mod"))

    saved = {bare(key): value for key, value in stored.items()}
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
    return state, [f"{len(keys)} {what} ({', '.join(keys[:3])})" for what, keys in problems.items() if keys]


def _is_mask(value: Tensor) -> bool:
    """Older checkpoints store counters and causal masks that models now compute."""
    return not value.is_floating_point() or (value.ndim == 4 and torch.equal(value, torch.ones_like(value).tril()))


def _open(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    text = os.fspath(source)
    if text.endswith((".pt", ".pth", ".npy", ".npz")) or (os.path.isfile(text) and not text.endswith(".py")):
        return tensor_files.read(text)
    where, _, name = text.rpartition(":")
    if not where:
        raise AuditError("give a .pt, .npy or .npz file, or a callable as file.py:name")
    scope = (
        runpy.run_path(str(Path(where).resolve())) if where.endswith(".py") else vars(importlib.import_module(where))
    )
    if name not in scope:
        raise AuditError(f"{where} has no {name}")
    return scope[name]


def opened(source: Any) -> Any:
    """What a file holds or a callable returns."""
    with _reading(f"the data in {source}" if isinstance(source, str | os.PathLike) else "the data"):
        data = _open(source)
        return data() if callable(data) else data


class OneBatch(tuple[Any, ...]):
    """The parts of a single batch, where they could be taken for a sequence of batches."""


def _as_tensors(batch: Any) -> Any:
    if isinstance(batch, tensor_files.Opaque):
        raise AuditError(f"it holds a pickled {batch.name}, whose code is not run; save tensors, or give file.py:name")
    if isinstance(batch, numpy.ndarray | numpy.number) and batch.dtype.kind in "biufc":
        return torch.as_tensor(numpy.array(batch, batch.dtype.newbyteorder("="), order="C"))
    if isinstance(batch, Mapping):
        return {key: _as_tensors(value) for key, value in batch.items()}
    is_sequence = isinstance(batch, list | tuple) and not isinstance(batch, nn.utils.rnn.PackedSequence)
    return [_as_tensors(part) for part in batch] if is_sequence else batch


def _is_labels(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and all(isinstance(item, int | float | numpy.number) for item in part)


def is_whole(data: Any) -> bool:
    """Whether the data is arrays that each hold every sample, and not a sequence of samples or batches."""
    if isinstance(data, Tensor | numpy.ndarray | Mapping | OneBatch | tensor_files.Opaque):
        return True
    if not isinstance(data, tuple | list) or not data:
        return False
    if not all(isinstance(part, Tensor | numpy.ndarray) or _is_labels(part) for part in data):
        return False
    shapes = [numpy.shape(part) if isinstance(part, list) else part.shape for part in data]
    return isinstance(data, tuple) or len({shape[1:] for shape in shapes}) > 1


def batches_in(data: Any, as_samples: bool = False) -> Iterator[Any]:
    """Arrays held whole count as one batch."""
    if isinstance(data, Dataset):
        data = DataLoader(data, _PROBE_SAMPLES)
    if is_whole(data):
        parts = data if isinstance(data, tuple | list) else ()
        yield _as_tensors([numpy.array(part) if _is_labels(part) else part for part in parts] or data)
    elif as_samples:
        samples = map(_as_tensors, data)
        while chunk := list(itertools.islice(samples, _PROBE_SAMPLES)):
            if len({tuple(tensor.shape for tensor in tensors_in(sample)) for sample in chunk}) > 1:
                raise AuditError("its samples differ in shape; give a loader that pads or resizes them")
            yield _as_tensors(default_collate(chunk))
    else:
        yield from map(_as_tensors, data)


def batches(source: Any) -> Iterator[Any]:
    data = opened(source)
    with _reading("the data"):
        yield from batches_in(data)


def gathered(source: Any, samples: int) -> Any:
    """Up to `samples` samples as one batch, or just the first batch if batches cannot be joined."""
    parts: list[Any] = []
    for batch in batches(source):
        if not tensors_in(batch) or not all(t.ndim and len(t) for t in tensors_in(batch)[:1]):
            raise AuditError("the data must give tensors or arrays with a batch axis")
        if parts and [t.shape[1:] for t in tensors_in(batch)] != [t.shape[1:] for t in tensors_in(parts[0])]:
            break
        if _is_ragged(batch):
            return batch
        parts.append(batch)
        if sum(len(tensors_in(part)[0]) for part in parts) >= samples:
            break
    if not parts:
        raise AuditError("the data gives no batch")
    columns = iter(zip(*map(tensors_in, parts)))
    return map_tensors(lambda t: torch.cat(column)[:samples] if (column := next(columns))[0].ndim else t, parts[0])


def _is_ragged(batch: Any) -> bool:
    """Packed sequences, a detector's list of images and time-first sequences cannot be joined along the first axis."""
    first, *others = tensors_in(batch)
    time_first = any(other.shape[:1] == first.shape[1:2] != first.shape[:1] for other in others if other.ndim)
    if isinstance(batch, list):
        return time_first or Example.of(batch[0]).unbatched
    return Example.of(batch).unbatched


def first_batch(source: Any) -> Any:
    return gathered(source, _PROBE_SAMPLES)


def split_batch(model: nn.Module, batch: Any, method: str = "__call__") -> tuple[Call, Tensor | None]:
    """A batch as the model's arguments, and its first target."""
    call, rest = split(model, batch, method)
    return call, next(iter(tensors_in(rest)), None)


def split(model: nn.Module, batch: Any, method: str = "__call__") -> tuple[Call, list[Any]]:
    """A batch as the model's arguments, and the parts that may be targets."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    batch = map_tensors(
        lambda t: t.to(dtype) if t.is_floating_point() or (t.dtype == torch.uint8 and t.ndim > 1) else t, batch
    )
    parameters = parameters_of(model, method)
    required = max(sum(p.default is p.empty for p in parameters), 1)
    if isinstance(batch, Mapping):
        named = {p.name: batch[p.name] for p in parameters if p.name in batch}
        if len(named) >= required:
            left = [key for key in batch if key in _TARGET_KEYS]
            left += [key for key in batch if key not in (*named, *left)]
            return as_call(parameters, named, method), [batch[key] for key in left if tensors_in(batch[key])]
        if parameters and parameters[0].name in ("batch", "sample", "data_dict", "inputs_dict"):
            return Call((batch,), {}, method), []
        labels = tensors_in([batch.get(key) for key in _TARGET_KEYS])
        others = tensors_in([value for key, value in batch.items() if key not in _TARGET_KEYS])
        others = sorted(others, key=lambda tensor: -tensor.numel()) if required == 1 else others
        batch = [*others[:required], *labels, *others[required:]]
    parts = batch if isinstance(batch, list) else [batch]
    # A detector takes its targets itself, as a dict for each image.
    annotated = len(parameters) > required and any(_is_annotations(part) for part in parts[required : required + 1])
    return Call(tuple(parts[: required + annotated]), {}, method), parts[required + annotated :]


def _is_annotations(part: Any) -> bool:
    return isinstance(part, list) and bool(tensors_in(part)) and all(isinstance(item, Mapping) for item in part)


def example_from(model: nn.Module, batch: Any, seen: Example | None) -> Example:
    example = Example((split_batch(model, batch, seen.calls[0].method if seen else "__call__")[0],))
    if not all(bool(t.isfinite().all()) for t in example.tensors[:1]):
        raise AuditError("the data holds NaN or infinite values")
    return example
