"""Chooses a device, and moves a model to it for the length of a measurement."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from normaudit.findings import AuditError
from normaudit.probe.subject import Subject
from normaudit.trace.state import preserved


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise AuditError(f"unknown device {str(name)!r}; choose from auto, cpu, cuda")
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise AuditError("device cuda was asked for, and torch finds no CUDA GPU here; use --device cpu")
    return (
        torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" and device.index is None else device
    )


def device_of(model: torch.nn.Module) -> torch.device:
    return next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def check_memory(error: BaseException | None) -> None:
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        raise AuditError(
            "the device ran out of memory; lower --batch-size or the --input size, or use --device cpu"
        ) from None


@contextmanager
def on_device(subject: Subject, device: torch.device) -> Iterator[None]:
    model, tensors = subject.model, subject.tensors
    before = tensors.device if tensors else device
    if all(tensor.device == device for tensor in (*model.parameters(), *model.buffers())) and before == device:
        yield
        return
    with preserved(model):
        try:
            if tensors:
                tensors.device = device
            for parameter in model.parameters():
                parameter.data = parameter.data.to(device)
            for module in model.modules():
                for holder in (module._buffers, vars(module)):
                    holder.update(
                        {name: value.to(device) for name, value in holder.items() if isinstance(value, Tensor)}
                    )
                if isinstance(module, torch.nn.RNNBase):
                    module.flatten_parameters()
            yield
        except torch.cuda.OutOfMemoryError as error:
            check_memory(error)
        finally:
            if tensors:
                tensors.device = before
