"""Shows Triton kernels to the recorder, which otherwise sees only the empty tensors that they fill."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack as current_modes

from normaudit.findings import AuditError
from normaudit.trace.graph import Op
from normaudit.trace.table import Kind, Spec

KERNEL = Spec("triton_kernel", Kind.OTHER)
_KINDS = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))


def show_kernels() -> None:
    """Each launch is passed to the `note_kernel` of the torch function modes that have one."""
    for module, name in _KINDS:
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and not hasattr(kind.run, "is_shown"):
            kind.run = _shown(kind.run)


def _shown(launch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(launch)
    def run(*args: Any, **kwargs: Any) -> Any:
        recorders: list[Any] = [mode for mode in current_modes() if hasattr(mode, "note_kernel")]
        if not recorders or kwargs.get("warmup"):
            return launch(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            try:
                result = launch(*args, **kwargs)
            except (RuntimeError, ValueError) as error:
                if any(isinstance(value, Tensor) and value.is_cuda for value in args) or _is_interpreted(args[0]):
                    raise
                raise AuditError("the model needs a GPU for its Triton kernels; scan it with --device cuda") from error
            for recorder in recorders:
                recorder.note_kernel([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])
        return result

    run.is_shown = True  # type: ignore[attr-defined]
    return run


def _is_interpreted(kernel: Any) -> bool:
    return type(kernel).__name__ == _KINDS[1][1]


def is_blank(op: Op) -> bool:
    """Whether a tensor was made for a kernel to write into."""
    while op.kind in (Kind.RESHAPE, Kind.MOVE) and op.inputs:
        op = op.inputs[0]
    return op.kind is Kind.FACTORY and ("empty" in op.name or "zeros" in op.name)
