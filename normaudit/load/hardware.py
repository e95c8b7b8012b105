"""Shows the user's code the GPUs and process group that it expects, and notes how it uses them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor, nn

from normaudit.findings import Fact, Location
from normaudit.load.runtime import UNSTATED_WORLD_SIZE
from normaudit.load.unknown import Several, is_unknown
from normaudit.trace import frames


@dataclass(frozen=True)
class Wrapping:
    kind: str  # "DistributedDataParallel" splits nothing; "DataParallel" splits each batch
    module: nn.Module
    location: Location | None
    devices: int | None


def for_users(owner: Any, name: str, fake: Callable[..., Any]) -> None:
    """Replaces a function for the user's code only. Libraries still see the real machine."""
    real = getattr(owner, name, fake)

    @functools.wraps(real, updated=())
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (fake if frames.is_users(sys._getframe(1).f_code.co_filename) else real)(*args, **kwargs)

    setattr(owner, name, choose)


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class Cluster:
    def __init__(self, devices: Fact) -> None:
        self.devices = devices
        self.wrappings: list[Wrapping] = []
        self.initialized = False

    @property
    def count(self) -> int:
        return self.devices.value or Several()

    def note_devices(self, count: Any) -> None:
        if not self.devices.value and type(count) is int and count > 0:
            self.devices = Fact(count, frames.user_location(sys._getframe(1)))

    def install(self) -> None:
        size = str(self.devices.value or UNSTATED_WORLD_SIZE)
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        self._install_cuda()
        self._install_collectives()
        self._install_wrappers()

    def _install_cuda(self) -> None:
        cuda: Any = torch.cuda
        for_users(cuda, "device_count", lambda: self.count)
        answers = {
            "is_available": True,
            "is_bf16_supported": True,
            "current_device": 0,
            "get_device_capability": (7, 0),
        }
        for name, answer in answers.items():
            for_users(cuda, name, returning(answer))
        for name in ("set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all"):
            for_users(cuda, name, returning(None))
        for name in (
            "FloatTensor",
            "LongTensor",
            "ByteTensor",
            "BoolTensor",
            "IntTensor",
            "DoubleTensor",
            "HalfTensor",
        ):
            setattr(cuda, name, getattr(torch, name))
        for name in (
            "set_default_device",
            "set_default_tensor_type",
            "set_num_threads",
            "use_deterministic_algorithms",
        ):
            for_users(torch, name, returning(None))
        scaler: Any = torch.amp.GradScaler
        start = scaler.__init__
        scaler.__init__ = lambda self, *args, **kwargs: start(self, "cpu", enabled=False)

    def _install_collectives(self) -> None:
        def start(
            backend: Any = None, init_method: Any = None, timeout: Any = None, world_size: Any = -1, **_: Any
        ) -> None:
            self.initialized = True
            if not is_unknown(world_size) and world_size > 1:
                self.note_devices(world_size)

        def all_gather(outputs: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
            self.initialized = True
            for output in outputs:
                output.copy_(tensor.detach())

        def into_tensor(output: Tensor, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
            output.copy_(torch.cat([tensor.detach()] * self.count).view(output.shape))

        fakes: dict[str, Callable[..., Any]] = {
            "init_process_group": start,
            "is_initialized": lambda: self.initialized,
            "get_world_size": lambda *args, **kwargs: self.count,
            "get_rank": returning(0),
            "get_backend": returning("nccl"),
            "all_gather": all_gather,
            "all_gather_into_tensor": into_tensor,
        }
        quiet = (
            "barrier broadcast all_reduce reduce destroy_process_group new_group "
            "broadcast_object_list all_gather_object"
        )
        for name, fake in (fakes | dict.fromkeys(quiet.split(), returning(None))).items():
            for_users(dist, name, fake)
        for_users(differentiable, "all_gather", lambda tensor, *args, **kwargs: (tensor,) * self.count)
        for_users(differentiable, "all_reduce", lambda tensor, *args, **kwargs: tensor)
        sampler: Any = torch.utils.data.DistributedSampler
        build = sampler.__init__
        sampler.__init__ = lambda self, dataset, num_replicas=None, rank=None, *args, **kwargs: build(
            self, dataset, 1, 0, *args, **kwargs
        )

    def _install_wrappers(self) -> None:
        def wrap(kind: str) -> Callable[..., None]:
            def start(wrapper: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
                nn.Module.__init__(wrapper)
                wrapper.module, wrapper.device_ids = module, []
                listed = isinstance(device_ids, list | tuple) and device_ids and not any(map(is_unknown, device_ids))
                count = len(device_ids) if listed and kind == "DataParallel" else None
                self.wrappings.append(Wrapping(kind, module, frames.user_location(sys._getframe(1)), count))

            return start

        kinds: list[Any] = [nn.DataParallel, nn.parallel.DistributedDataParallel]
        for kind in kinds:
            kind.__init__ = wrap(kind.__name__)
            kind.forward = lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)
            kind.train, kind.no_sync = nn.Module.train, lambda wrapper: contextlib.nullcontext()
            kind.__getstate__, kind.__setstate__ = lambda wrapper: vars(wrapper).copy(), nn.Module.__setstate__
        for_users(nn.parallel, "data_parallel", lambda module, inputs, *args, **kwargs: module(inputs))
