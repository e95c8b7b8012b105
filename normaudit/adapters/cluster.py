"""Shows the user's code the GPUs and process group that it expects, and notes how it uses them."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import Tensor, nn

from normaudit.dryrun.placeholders import Placeholder, UnstatedCount
from normaudit.dryrun.runtime import UNSTATED_WORLD_SIZE
from normaudit.findings import Fact
from normaudit.observe.events import DevicesStated, ProcessGroupStarted, Wrapped
from normaudit.observe.observer import Observer
from normaudit.project.importing import when_imported
from normaudit.trace import frames
from normaudit.trace.patching import Patches, returning
from normaudit.trace.unseen import is_placeholder


class Cluster:
    def __init__(self, observer: Observer, devices: Fact) -> None:
        self.log, self.devices = observer.log, devices
        self.initialized = False
        self.log += [DevicesStated(devices)] * bool(devices.value)

    def start_process_group(self) -> None:
        self.log += [ProcessGroupStarted()] * (not self.initialized)
        self.initialized = True

    def note_wrapped(
        self, kind: str, module: nn.Module, devices: int | None = None, splits: bool = False, fills: bool = False
    ) -> None:
        if isinstance(module, nn.Module):
            self.log.append(Wrapped(kind, module, frames.user_location(sys._getframe(1)), devices, splits, fills))

    @property
    def count(self) -> int:
        return self.devices.value or UnstatedCount()

    @property
    def is_several(self) -> bool:
        return (self.devices.value or 1) > 1

    def note_devices(self, count: Any) -> None:
        if not self.devices.value and type(count) is int and count > 0:
            self.devices = Fact(count, frames.user_location(sys._getframe(1)))
            self.log.append(DevicesStated(self.devices))

    def install(self, patches: Patches) -> None:
        size = str(self.devices.value or UNSTATED_WORLD_SIZE)
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        self._install_cuda(patches)
        self._install_collectives(patches)
        self._install_wrappers(patches)

    def _install_cuda(self, patches: Patches) -> None:
        cuda: Any = torch.cuda
        patches.for_users(cuda, "device_count", lambda: self.count)
        if accelerator := getattr(torch, "accelerator", None):
            patches.for_users(accelerator, "device_count", lambda: self.count)
            patches.for_users(accelerator, "is_available", returning(True))
            patches.for_users(accelerator, "current_accelerator", returning(torch.device("cuda")))
        answers: dict[str, Any] = {
            "is_available": True,
            "is_bf16_supported": True,
            "current_device": 0,
            "get_device_capability": (7, 0),
        }
        answers |= {"get_device_name": "GPU", "get_device_properties": Placeholder("device"), "max_memory_allocated": 0}
        for name, answer in answers.items():
            patches.for_users(cuda, name, returning(answer))
        for name in "set_device synchronize empty_cache manual_seed manual_seed_all reset_peak_memory_stats".split():
            patches.for_users(cuda, name, returning(None))
        for name, answer in {"record": None, "synchronize": None, "elapsed_time": 1.0}.items():
            patches.for_users(cuda.Event, name, returning(answer))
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
            patches.for_users(torch, name, returning(None))
        scaler: Any = torch.amp.GradScaler
        start = scaler.__init__
        scaler.__init__ = lambda self, *args, **kwargs: start(self, "cpu", enabled=False)

    def _install_collectives(self, patches: Patches) -> None:
        def start(
            backend: Any = None, init_method: Any = None, timeout: Any = None, world_size: Any = -1, **_: Any
        ) -> None:
            self.start_process_group()
            if not is_placeholder(world_size) and world_size > 1:
                self.note_devices(world_size)

        def all_gather(tensor_list: list[Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
            self.start_process_group()
            for output in tensor_list:
                output.copy_(tensor.detach())

        def into_tensor(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> None:
            output_tensor.copy_(torch.cat([input_tensor.detach()] * self.count).view(output_tensor.shape))

        def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, *args: Any, **kwargs: Any) -> None:
            if op == dist.ReduceOp.SUM and isinstance(tensor, Tensor) and self.is_several:
                tensor.data.mul_(self.count)  # as if every rank held the same

        fakes: dict[str, Callable[..., Any]] = {
            "init_process_group": start,
            "is_initialized": lambda: self.initialized,
            "get_world_size": lambda *args, **kwargs: self.count,
            "get_rank": returning(0),
            "get_node_local_rank": returning(0),
            "get_backend": returning("nccl"),
            "all_gather": all_gather,
            "all_reduce": all_reduce,
            "all_gather_into_tensor": into_tensor,
        }
        quiet = "barrier broadcast reduce destroy_process_group new_group broadcast_object_list all_gather_object"
        fakes |= dict.fromkeys(quiet.split(), returning(None))
        for name, fake in ((name, fake) for name, fake in fakes.items() if hasattr(dist, name)):
            patches.wrap(dist, name, functools.partial(self._for_believers, fake))
        patches.for_users(differentiable, "all_gather", lambda tensor, *args, **kwargs: (tensor,) * self.count)
        patches.for_users(differentiable, "all_reduce", lambda tensor, *args, **kwargs: tensor)
        sampler: Any = torch.utils.data.DistributedSampler
        build = sampler.__init__
        sampler.__init__ = lambda self, dataset, num_replicas=None, rank=None, *args, **kwargs: build(
            self, dataset, 1, 0, *args, **kwargs
        )

    def _for_believers(self, fake: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
        """A library that is told by the script that there is a group gets it too. One that asks is told of none."""

        def choose(*args: Any, **kwargs: Any) -> Any:
            is_told = self.initialized and real.__name__ != "is_initialized"
            return (fake if is_told or frames.is_users(sys._getframe(1).f_code.co_filename) else real)(*args, **kwargs)

        return choose

    def _install_wrappers(self, patches: Patches) -> None:
        def wrap(kind: str) -> Callable[..., None]:
            def start(wrapper: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
                nn.Module.__init__(wrapper)
                wrapper.module, wrapper.device_ids = module, []
                listed = (
                    isinstance(device_ids, list | tuple) and device_ids and not any(map(is_placeholder, device_ids))
                )
                count = len(device_ids) if listed and kind == "DataParallel" else None
                self.note_wrapped(kind, module, count, splits=kind == "DataParallel")

            return start

        kinds: list[Any] = [nn.DataParallel, nn.parallel.DistributedDataParallel]
        for kind in kinds:
            kind.__init__ = wrap(kind.__name__)
            kind.forward = lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)
            kind.train, kind.no_sync = nn.Module.train, lambda wrapper: contextlib.nullcontext()
            kind.__getstate__, kind.__setstate__ = lambda wrapper: vars(wrapper).copy(), nn.Module.__setstate__

        def data_parallel(
            module: nn.Module, inputs: Any, device_ids: Any = None, *_: Any, module_kwargs: Any = None, **__: Any
        ) -> Any:
            self.note_wrapped("DataParallel", module, len(device_ids) if isinstance(device_ids, list) else None, True)
            return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **module_kwargs or {})

        patches.for_users(nn.parallel, "data_parallel", data_parallel)
        when_imported("torch.distributed.fsdp", functools.partial(self._install_sharding, patches))
        when_imported("torch.distributed.device_mesh", functools.partial(self._install_meshes, patches))

    def _install_sharding(self, patches: Patches, fsdp: Any) -> None:
        def shard(module: Any, *args: Any, **kwargs: Any) -> Any:
            for part in module if isinstance(module, list) else [module]:
                self.note_wrapped("FullyShardedDataParallel", part)
            return module

        patches.for_users(fsdp, "fully_shard", shard)
        patches.set(fsdp.FullyShardedDataParallel, "__new__", lambda kind, *args, **kwargs: shard(*args, **kwargs))

    def _install_meshes(self, patches: Patches, module: Any) -> None:
        def init_device_mesh(device_type: str, mesh_shape: tuple[int, ...], **_: Any) -> Placeholder:
            self.start_process_group()
            self.note_devices(math.prod(mesh_shape) if math.prod(mesh_shape) > 1 else None)
            return Placeholder("mesh")

        patches.for_users(module, "init_device_mesh", init_device_mesh)
