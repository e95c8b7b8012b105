"""The torch function mode under which user code runs in a worker.

It sends tensors meant for an accelerator to the one device in use, notes how weights are initialised, and defers
the writing of large ones.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normaudit.load.unknown import Unknown
from normaudit.trace import deferred, frames
from normaudit.trace.example import tensors_in
from normaudit.trace.origins import ORIGIN_ATTRIBUTE, Init, Origin, init_of, note_init, origin_of, site_of
from normaudit.trace.patching import patched
from normaudit.trace.table import Kind, identify

_RANDOM = frozenset({"normal", "uniform", "rand", "randn", "rand_like", "randn_like", "trunc_normal"})
_READS_NO_VALUES = frozenset(
    "dim size shape dtype device ndim numel nelement is_cuda is_meta is_leaf is_floating_point is_complex is_sparse "
    "is_nested is_contiguous layout grad grad_fn requires_grad element_size data_ptr untyped_storage stride len hash "
    "storage_offset data detach set _base _version _has_compatible_shallow_copy_type t T transpose".split()
)
_COPIES = frozenset({"clone", "to", "float", "half", "bfloat16", "double"})


def origin_here(module: nn.Module, start: FrameType | None) -> Origin:
    outside = itertools.dropwhile(
        lambda f: (
            frames.is_plumbing(f.f_code.co_filename)
            or (f.f_code.co_name == "__init__" and frames.receiver(f) is module)
        ),
        frames.walk(start),
    )
    callers = [frame for frame in outside if not frames.is_plumbing(frame.f_code.co_filename)]
    sites = tuple(site_of(frame) for frame in callers if frames.is_users(frame.f_code.co_filename))
    builder = next(
        (f for f in frames.walk(start) if f.f_code.co_name == "__init__" and frames.receiver(f) is not module), None
    )
    direct = bool(sites) and frames.is_users(callers[0].f_code.co_filename)
    if direct and builder is not None and frames.is_plumbing(builder.f_code.co_filename):
        direct = builder in list(frames.walk(callers[0]))  # one of torch's own layers can build others
    return Origin(sites, direct, frames.location_of(callers[0]) if callers else None)


class Stage(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")
        self.building = False
        self.sketching = False

    def install(self) -> None:
        start = nn.Module.__init__

        def note_origin(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            start(module, *args, **kwargs)
            vars(module)[ORIGIN_ATTRIBUTE] = origin_here(module, sys._getframe(1))

        def note_parameter(module: nn.Module, name: str, parameter: Any) -> None:
            callers = frames.walk(sys._getframe(1))
            caller = next(
                (f for f in callers if not frames.is_plumbing(f.f_code.co_filename) or f.f_code.co_name == "__init__"),
                None,
            )
            if caller and frames.is_users(caller.f_code.co_filename) and (origin := origin_of(module)):
                origin.parameters[name] = site_of(caller)

        nn.modules.module.register_module_parameter_registration_hook(note_parameter)
        truncated = nn.init._no_grad_trunc_normal_

        def trunc_normal(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            with patched(self, "building", False), torch._C.DisableTorchFunction():
                if not deferred.log_write(tensor, "trunc_normal", lambda values: truncated(values, *args, **kwargs)):
                    deferred.materialize(tensor)
                    truncated(tensor, *args, **kwargs)
                note_init(tensor, _init_here("trunc_normal"))
            return tensor

        convert = nn.SyncBatchNorm.convert_sync_batchnorm.__func__  # type: ignore[attr-defined]

        def synchronise(kind: type, module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
            result = convert(kind, module, *args, **kwargs)
            if result is not module and (origin := origin_of(module)):
                vars(result)[ORIGIN_ATTRIBUTE] = replace(origin, converted_at=frames.user_location(sys._getframe(1)))
            return result

        nn.SyncBatchNorm.convert_sync_batchnorm = classmethod(synchronise)  # type: ignore[method-assign,assignment]
        nn.Module.__init__ = note_origin  # type: ignore[method-assign,assignment]
        nn.init._no_grad_trunc_normal_ = trunc_normal
        # Lets nn.init's functions run here, so that the mode sees the plain draws that they end in.
        torch.overrides.has_torch_function_variadic = lambda *tensors: False
        self.set_building(True)
        self.__enter__()

    def set_building(self, building: bool) -> None:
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
            return func(*args, **kwargs)
        if name in ("cuda", "pin_memory"):
            func, args, kwargs, name = Tensor.to, (args[0], self.device if name == "cuda" else args[0].device), {}, "to"
        elif name in ("to", "type", "_parse_to"):
            args = (*args[: name != "_parse_to"], *map(self._placed, args[name != "_parse_to" :]))
        if kwargs.get("device") is not None:
            kwargs["device"] = self._placed(kwargs["device"])
        if isinstance(kwargs.get("dtype"), Unknown):
            del kwargs["dtype"]
        kwargs.pop("pin_memory", None)

        result = self._run(func, name, in_place, args, kwargs)
        if self.building and isinstance(result, Tensor):
            _note(result, name, spec.kind, in_place, args)
        return result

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
        tensors = tensors_in([args, kwargs])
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
            if name in _COPIES and self.device.type == "cpu" and first.is_contiguous() and first._base is None:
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


def _note(result: Tensor, name: str, kind: Kind, in_place: bool, args: tuple[Any, ...]) -> None:
    if (
        type(result) not in (Tensor, nn.Parameter)
        or not result.is_floating_point()
        or result.layout is not torch.strided
    ):
        return
    if kind is Kind.FACTORY or (in_place and name in _RANDOM | {"fill", "zero"}):
        whole = result.numel() * result.element_size() * 2 >= result.untyped_storage().nbytes()
        if whole:
            note_init(result, _init_here(name))
        return
    source = args[1] if name == "copy" else args[0] if args else None
    earlier = init_of(source) if isinstance(source, Tensor) else None
    if name == "copy" or (earlier and kind is Kind.SCALE):
        here = _init_here(name)
        if earlier and not (here.scheme.startswith("orthogonal") and name == "copy"):
            here = earlier if earlier.pretrained or not here.site else replace(earlier, site=here.site)
        note_init(result, here)
    elif earlier and not in_place and init_of(result) is None:
        note_init(result, earlier)


def _init_here(name: str) -> Init:
    """Names the init by the outermost nn.init function at work, and places it if the user called it."""
    scheme, random = name, name in _RANDOM or name == "copy"
    for frame in frames.walk(sys._getframe(1)):
        code = frame.f_code
        if code.co_filename == nn.init.__file__ and not code.co_name.startswith("_"):
            scheme = code.co_name.rstrip("_")
        elif frames.is_users(code.co_filename):
            return Init(scheme, site_of(frame), random)
        elif code.co_name.endswith("reset_parameters"):
            return Init("default", None, random)
        elif not frames.is_plumbing(code.co_filename) and not code.co_name.endswith("_"):
            break
    return Init(scheme, None, random)
