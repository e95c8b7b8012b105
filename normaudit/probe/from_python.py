"""Makes a subject from the arguments of the Python API."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from normaudit.findings import AuditError, Fact, Setup
from normaudit.inputs import stored
from normaudit.inputs.entries import find_example, has_lazy, materialize_lazy
from normaudit.inputs.signatures import parameters_of
from normaudit.options import Options
from normaudit.probe.given_loss import GivenLoss, read_loss, targets_wanted
from normaudit.probe.subject import Subject
from normaudit.trace.example import Example
from normaudit.trace.exported import EXPORTED, is_exported_program
from normaudit.trace.recorder import record, unwrap
from normaudit.trace.state import copy_of

_LOADER = "the DataLoader"


def live_subject(
    model: Any, inputs: Any, options: Options, loss: Callable[..., Any] | None = None, one_batch: bool = False
) -> Subject:
    """The caller's model is copied only if it would otherwise change. With `one_batch`, a loader gives its first."""
    check_module(model)
    setup = _loader_setup(inputs, model) if isinstance(inputs, DataLoader) else Setup()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        setup = replace(setup, parallel=Fact("DistributedDataParallel", "the model"))
    model = unwrap(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise AuditError("a TorchScript model hides its layers; pass the model as it was before torch.jit")
    if options.weights or has_lazy(model):
        model = copy_of(model)
    wanted = None if loss is None else targets_wanted(loss)
    example = None
    if (data := _as_data(model, inputs, wanted if options.data is None else None)) is not None:
        if options.data is not None:
            raise AuditError("the inputs are already a loader or a batch with targets, so leave out data=")
        data = _Batches(data, model, wanted, 1 if one_batch else None) if isinstance(data, DataLoader) else data
        options = replace(options, data=data, sources={"data": "inputs"})
    elif inputs is not None:
        example = Example.of(inputs)
        if not example.tensors and any(hasattr(arg, "__array__") for arg in example.calls[0].args):
            raise AuditError("the inputs are arrays, not tensors; convert them with torch.as_tensor")
        setup = replace(setup, inputs=Fact(example.describe(), "inputs"))
    subject = Subject(model, type(model).__name__, None, example, setup, options=options).with_options()
    if isinstance(inputs, DataLoader) and not subject.setup.batch_size.value:
        first = Example.of(stored.split_batch(model, next(stored.batches(subject.options.data)))[0].args)
        subject = replace(subject, setup=replace(subject.setup, batch_size=Fact(first.rows, "its first batch")))
    return subject if loss is None else _with_loss(subject, loss)


def check_module(model: Any) -> None:
    if is_exported_program(model):
        raise AuditError(EXPORTED)
    if not isinstance(model, nn.Module):
        raise AuditError(f"expected a torch.nn.Module, not {type(model).__name__}")


def _loader_setup(loader: DataLoader[Any], model: nn.Module) -> Setup:
    batcher: Any = loader.batch_sampler
    sampler: Any = getattr(batcher, "sampler", loader.sampler)
    batch, drop_last, size = getattr(batcher, "batch_size", None), getattr(batcher, "drop_last", None), None
    with suppress(TypeError):  # a stream has no length
        size = len(sampler)
    setup = Setup(
        batch_size=Fact(batch and min(batch, size or batch), _LOADER),
        drop_last=Fact(drop_last, _LOADER),
        dataset_size=Fact(size, _LOADER),
    )
    if isinstance(sampler, DistributedSampler):
        parallel = Fact("DistributedDataParallel", _LOADER)
        return replace(setup, devices=Fact(sampler.num_replicas, _LOADER), parallel=parallel)
    if batch and isinstance(model, nn.DataParallel) and (devices := len(model.device_ids)) > 1:
        share = Fact(math.ceil(batch / devices), _LOADER, f"{batch} over {devices} devices")
        return Setup(share, devices=Fact(devices, "the model"), parallel=Fact("DataParallel", "the model"))
    return setup


def _as_data(model: nn.Module, inputs: Any, targets: int | None) -> Any:
    """A source of batches, or None if the inputs are only the model's arguments. The loss takes `targets` values."""
    if isinstance(inputs, DataLoader | Dataset | Iterator):
        return inputs
    parameters = parameters_of(model)
    required = max(sum(p.default is p.empty for p in parameters), 1)
    if isinstance(inputs, Mapping):
        known = [key in {p.name for p in parameters} for key in inputs]
        is_open = _takes_any(model, inspect.Parameter.VAR_KEYWORD)
        return inputs if (targets and not all(known)) or not (any(known) or is_open) else None
    if not isinstance(inputs, tuple | list) or isinstance(inputs, PackedSequence) or len(inputs) <= required:
        return None
    if targets:
        is_batch = len(inputs) >= required + targets
    elif isinstance(inputs, tuple):
        is_batch = len(inputs) > len(parameters) and not _takes_any(model, inspect.Parameter.VAR_POSITIONAL)
    else:  # a loader gives its batch as a list, and some models take a list of images or feature maps
        in_step = all(isinstance(part, Tensor) and part.shape[:1] == inputs[0].shape[:1] for part in inputs)
        is_batch = in_step and (has_lazy(model) or record(model, Example.of(inputs)).error is not None)
    return _one_batch(model, inputs, targets) if is_batch else None


def _one_batch(model: nn.Module, parts: Any, targets: int | None) -> Any:
    """The loss's targets come last, so `(x, mask, y)` gives `forward(x, mask=None)` its mask."""
    parameters, arguments = parameters_of(model), len(parts) - (targets or 0)
    if targets is not None and 1 < arguments <= len(parameters) and parameters[arguments - 1].default is None:
        names = [*(p.name for p in parameters[:arguments]), *(f"target {index}" for index in range(targets))]
        return dict(zip(names, parts))
    return stored.OneBatch(parts)


@dataclass(frozen=True)
class _Batches:
    loader: DataLoader[Any]
    model: nn.Module
    targets: int | None
    most: int | None

    def __iter__(self) -> Iterator[Any]:
        for batch in itertools.islice(self.loader, self.most):
            yield _one_batch(self.model, batch, self.targets) if type(batch) in (tuple, list) else batch


def _takes_any(model: nn.Module, kind: Any) -> bool:
    try:
        return any(parameter.kind is kind for parameter in inspect.signature(model.forward).parameters.values())
    except ValueError:  # a built-in
        return True


def _with_loss(subject: Subject, function: Callable[..., Any]) -> Subject:
    model, data, wanted = subject.model, subject.options.data, targets_wanted(function)
    example = subject.example
    targets: list[Any] = []
    if data is not None:  # read again, and a loader may shuffle, so the inputs must come with their targets
        call, targets = stored.split(model, stored.first_batch(data))
        example = Example((call,))
    if len(targets) < wanted:
        raise AuditError(
            f"loss= takes {wanted} target{'s' * (wanted > 1)} after the model's output, and the inputs have "
            f"{len(targets) or 'none'}; pass a DataLoader or an (x, y) batch"
        )
    probe = example or find_example(model)
    materialize_lazy(model, probe)
    loss = GivenLoss(function, tuple(targets[:wanted]))
    name, training = read_loss(model, probe, loss)
    return replace(subject, example=example, loss=loss, training=training, setup=replace(subject.setup, loss=name))
