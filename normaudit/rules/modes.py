"""What the rules about modes share: the calls that train mode changes, and words for what it does to them."""

from __future__ import annotations

from torch import nn

from normaudit.trace.graph import Op, Trace
from normaudit.trace.table import Kind


def mode_dependent(trace: Trace) -> list[Op]:
    """In whichever mode they ran."""
    ops = trace.of(Kind.NORM, Kind.DROPOUT, Kind.RECURRENT)
    return [op for op in ops if op.stray is None and (_has_statistics(op) or _drops(op))]


def _has_statistics(op: Op) -> bool:
    return op.name == "batch_norm" and op.arg("running_mean") is not None


def _drops(op: Op) -> bool:
    if isinstance(op.module, nn.RNNBase):
        return op.module.dropout > 0 and op.module.num_layers > 1
    return op.kind is Kind.DROPOUT and op.arg("p", 0.5) > 0


def effects_of(ops: list[Op], training: bool = True) -> str:
    norm = (
        "uses each batch's statistics and adds them to its stored ones" if training else "stops updating its statistics"
    )
    effects = [f"BatchNorm {norm}"] * any(map(_has_statistics, ops))
    effects += [f"dropout is {'on' if training else 'off'}"] * any(map(_drops, ops))
    return ", and ".join(effects)
