"""The devices that a Lightning Trainer or Fabric was asked for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

from normaudit.adapters.cluster import Cluster
from normaudit.dryrun.placeholders import UnstatedCount
from normaudit.trace.unseen import is_placeholder

_PARALLEL_STRATEGIES = ("ddp", "fsdp", "deepspeed")


@dataclass(frozen=True)
class Request:
    is_parallel: bool
    synchronised: bool

    @classmethod
    def read(cls, cluster: Cluster, settings: dict[str, Any]) -> Request:
        count, nodes = _count(settings.get("devices", settings.get("gpus"))), settings.get("num_nodes", 1)
        if type(count) is int and count > 0:
            cluster.note_devices(count * (nodes if type(nodes) is int else 1))
        strategy = f"{settings.get('strategy')} {settings.get('accelerator')}".lower()
        synchronised = settings.get("sync_batchnorm") is True
        open_ended = synchronised or isinstance(count, UnstatedCount) or count == -1
        parallel = open_ended or any(word in strategy for word in _PARALLEL_STRATEGIES)
        return cls(cluster.is_several or (parallel and not cluster.devices.value), synchronised)

    def count(self, cluster: Cluster) -> int:
        return cluster.count if self.is_parallel else 1

    def apply(self, cluster: Cluster, module: nn.Module) -> None:
        if self.synchronised:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        if self.is_parallel:
            cluster.start_process_group()
            cluster.note_wrapped("DistributedDataParallel", module)


def _count(devices: Any) -> Any:
    """Of a number, a list, or text such as "0,1" and "4"."""
    if isinstance(devices, str):
        listed = [part for part in devices.split(",") if part.strip()]
        return len(listed) if "," in devices else int(devices) if devices.lstrip("-").isdigit() else None
    return len(devices) if hasattr(devices, "__len__") and not is_placeholder(devices) else devices
