"""The torch function mode under which user code runs in a worker.

It sends tensors meant for an accelerator to the one device in use, notes how weights are initialised, and defers
the writing of large ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.snapshots import Snapshots
from normaudit.dryrun.writes import Writes
from normaudit.observe.origins import note_write
from normaudit.trace import deferred
from normaudit.trace.example import tensors_in
from normaudit.trace.patching import Patches, patched
from normaudit.trace.table import Kind, identify
from normaudit.trace.unseen import placeholders_in

_READS_NO_VALUES = frozenset(
    "dim size shape dtype device ndim numel nelement is_cpu is_cuda is_meta is_leaf is_floating_point is_complex "
    "is_sparse is_nested is_contiguous layout grad grad_fn requires_grad element_size data_ptr untyped_storage stride "
    "len hash storage_offset data detach set _base _version _has_compatible_shallow_copy_type t T transpose".split()
)
_CPU = torch.device("cpu")
_COPIES = frozenset({"clone", "to", "float", "half", "bfloat16", "double"})


class TensorMode(TorchFunctionMode):
    def __init__(self, snapshots: Snapshots, writes: Writes) -> None:
        super().__init__()
        self.snapshots, self.writes = snapshots, writes
        self.made_up_sizes: set[int] = set()  # the placeholders that tensors got as sizes
        self.device = _CPU
        self.building = False
        self.sketching = False

    def install(self, patches: Patches) -> None:
        truncated = nn.init._no_grad_trunc_normal_

        def trunc_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self.snapshots.before_write(tensor, Tensor.clone)
            with patched(self, "building", False), torch._C.DisableTorchFunction():
                if not deferred.log_write(tensor, "trunc_normal", lambda values: truncated(values, *args, **kwargs)):
                    deferred.materialize(tensor)
                    truncated(tensor, *args, **kwargs)
                note_write(tensor, "trunc_normal", Kind.OTHER, True, (tensor, *args), kwargs)
            return tensor

        patches.set(nn.init, "_no_grad_trunc_normal_", trunc_normal)
        # Lets nn.init's functions run here, so that the mode sees the plain draws that they end in.
        patches.set(torch.overrides, "has_torch_function_variadic", lambda *tensors: False)
        self._set_building(True)
        patches.enter_context(self)

    @contextmanager
    def not_building(self) -> Iterator[None]:
        before = self.building
        self._set_building(False)
        try:
            yield
        finally:
            self._set_building(before)

    def _set_building(self, building: bool) -> None:
        """Deterministic mode fills new memory with NaN, which shows the parameters that are never written."""
        self.building = building
        torch._C._set_deterministic_algorithms(building, warn_only=True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        spec, in_place = identify(func)
        name = spec.name
        if name in _READS_NO_VALUES:
            if name == "set" and self.building:  # `p.data = new`
                self.writes.note(args[-1])
            return func(*args, **kwargs)
        if name in ("cuda", "pin_memory"):
            func, args, kwargs, name = Tensor.to, (args[0], self.device if name == "cuda" else args[0].device), {}, "to"
        elif name in ("to", "type", "_parse_to"):
            args = (*args[: name != "_parse_to"], *map(self._placed, args[name != "_parse_to" :]))
        if kwargs.get("device") is not None:
            kwargs["device"] = self._placed(kwargs["device"])
        if isinstance(kwargs.get("dtype"), Placeholder):
            del kwargs["dtype"]
        kwargs.pop("pin_memory", None)

        if self.building:
            self._before(spec.kind, in_place, args, kwargs)
        result = self._run(func, name, in_place, args, kwargs)
        if self.building and isinstance(result, Tensor):
            note_write(result, name, spec.kind, in_place, args, kwargs)
        return result

    def _before(self, kind: Kind, in_place: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if in_place:
            for tensor in tensors_in(args[:1]):
                self.writes.note(tensor)
                self.snapshots.before_write(tensor, lambda data: self._run(Tensor.clone, "clone", False, (data,), {}))
        elif kind in (Kind.FACTORY, Kind.RESHAPE, Kind.MOVE):
            bounds = [part for arg in args if isinstance(arg, slice) for part in (arg.start, arg.stop)]
            found = placeholders_in([args, kwargs, bounds])
            self.made_up_sizes.update(int(size) for size in found if isinstance(size, int) and size._gap)

    def _placed(self, device: Any) -> Any:
        if isinstance(device, str) and device.startswith("torch."):
            return device.replace(".cuda", "") if self.device.type == "cpu" else device
        named = isinstance(device, str | torch.device) and not str(device).startswith(("cpu", "meta"))
        return self.device if named or (isinstance(device, int) and not isinstance(device, bool)) else device

    def _run(
        self, func: Callable[..., Any], name: str, in_place: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name == "empty" and self.building and _count(args) >= deferred.MIN_VALUES:
            with _untouched_memory():
                fresh = func(*args, **kwargs)
            return deferred.defer(fresh) if fresh.is_floating_point() and fresh.is_cpu else fresh
        if not deferred.any_deferred():
            return func(*args, **kwargs)
        tensors = tensors_in(args[:1] if name == "deepcopy" else [args, kwargs])  # and not all that was copied before
        waiting = [tensor for tensor in tensors if deferred.is_deferred(tensor)]
        if not waiting:
            return func(*args, **kwargs)
        first = args[0] if args else None
        if (
            self.building
            and len(waiting) == len(tensors) == 2
            and first is waiting[0]
            and first.shape == waiting[1].shape
        ):
            averages = in_place and name in ("add", "lerp") and first.numel() > 1_000_000
            # A moving average starts as a copy.
            if (name == "copy" or averages) and first._base is waiting[1]._base is None:
                return deferred.defer(first, like=waiting[1])
        if len(tensors) == 1 and first is waiting[0]:
            rest = args[1:]
            if in_place and deferred.log_write(first, name, lambda values: func(values, *rest, **kwargs)):
                return first
            if name == "getitem" and isinstance(rest[0], int):
                return func(*args)
            if name in _COPIES and self.device == _CPU and first.is_contiguous() and first._base is None:
                probe = first.new_empty(0)
                converted = func(probe, *rest, **kwargs)
                if converted is probe:
                    return first
                if converted.is_floating_point() and converted.is_cpu:
                    with _untouched_memory():
                        return deferred.defer(converted.new_empty(first.shape), like=first)
        if self.sketching and (sketched := _sketch(name, args, kwargs, waiting[0])) is not None:
            return sketched
        for tensor in waiting:
            deferred.materialize(tensor)
        return func(*args, **kwargs)


@contextmanager
def _untouched_memory() -> Iterator[None]:
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(True)


def _count(args: tuple[Any, ...]) -> int:
    shape = args[0] if args and isinstance(args[0], tuple | list) else args
    return math.prod(int(size) for size in shape)


def _sketch(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], weight: Tensor) -> Tensor | None:
    if weight.ndim != 2 or len(args) < 2 or weight is not args[2 if name == "addmm" else 1]:
        return None
    if name == "embedding":
        return deferred.sketch_rows(args[0], weight)
    if name == "linear" and args[0].shape[-1] == weight.shape[1]:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        product = deferred.sketch_product(args[0], weight, len(weight))
        return product if bias is None else product.add_(bias)
    if name in ("matmul", "addmm") and (values := args[name == "addmm"]).shape[-1] == len(weight):
        return deferred.sketch_product(values, weight, weight.shape[1]) + (args[0] if name == "addmm" else 0)
    return None
