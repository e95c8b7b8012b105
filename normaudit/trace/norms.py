"""What a normalization call averages over, for torch's layers and for hand-written ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from normaudit.trace.axes import reduced_dims
from normaudit.trace.graph import Op, Trace
from normaudit.trace.queries import downstream, is_affine, keeps_values, upstream
from normaudit.trace.table import Kind, Trait

_TITLES = {
    "batch_norm": "BatchNorm",
    "instance_norm": "InstanceNorm",
    "group_norm": "GroupNorm",
    "layer_norm": "LayerNorm",
    "rms_norm": "RMSNorm",
    "normalize": "F.normalize",
}


def title(op: Op) -> str:
    return _TITLES.get(op.name, op.name if op.kind is Kind.SOFTMAX else "a hand-written norm")


def uses_own_statistics(op: Op) -> bool:
    """False for a norm that applies stored statistics, and so is only a scale and shift."""
    if op.name == "batch_norm":
        return bool(op.arg("training", False))
    return op.name != "instance_norm" or bool(op.arg("use_input_stats", True))


def live_batch_norms(trace: Trace) -> list[Op]:
    return [op for op in trace.of(Kind.NORM) if op.name == "batch_norm" and uses_own_statistics(op)]


def is_synchronised(module: nn.Module | None) -> bool:
    """Apex and vendored versions share no base class with torch's, only the name."""
    return any("sync" in kind.__name__.lower() and "norm" in kind.__name__.lower() for kind in type(module).__mro__)


def has_learnt_statistics(module: nn.Module) -> bool:
    """Older checkpoints have statistics but no counter."""
    if not isinstance(module, nn.modules.batchnorm._NormBase) or module.running_mean is None:
        return False
    count = int(module.num_batches_tracked or 0)
    return count >= 10 or (count == 0 and bool(module.running_mean.any()))


def pooled_dims(op: Op) -> list[int]:
    """The axes of its input that share statistics. GroupNorm's channel axis counts if a group has several."""
    shape = op.source.shape
    rank = len(shape)
    if op.name == "batch_norm":
        return [dim for dim in range(rank) if dim != 1]
    if op.name == "instance_norm":
        return list(range(2, rank))
    if op.name == "group_norm":
        return list(range(1 if op.arg("num_groups") < shape[1] else 2, rank))
    if op.name in ("layer_norm", "rms_norm"):
        normalized = op.arg("normalized_shape")
        return list(range(rank - (len(normalized) if isinstance(normalized, tuple) else 1), rank))
    if op.name == "normalize" and op.arg("dim") is None:
        return [1]
    return reduced_dims(op)


def group_size(op: Op) -> int:
    size = math.prod(op.source.shape[dim] for dim in pooled_dims(op))
    return size // op.arg("num_groups") if op.name == "group_norm" and 1 in pooled_dims(op) else size


def group_moments(op: Op, value: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation that a norm takes from `value`, shaped to broadcast over it."""
    value = value.double()
    if op.name == "group_norm":
        groups = op.arg("num_groups")
        std, mean = torch.std_mean(value.reshape(len(value), groups, -1), 2, correction=0)
        shape = (len(value), -1, *[1] * (value.ndim - 2))
        return tuple(t.repeat_interleave(value.shape[1] // groups, 1).view(shape) for t in (mean, std))  # type: ignore[return-value]
    std, mean = torch.std_mean(value, pooled_dims(op), correction=0, keepdim=True)
    return mean, std


def handwritten_statistic(op: Op) -> bool:
    """A mean or variance that is subtracted from, or divides, the tensor that it was taken from."""
    if not (op.has(Trait.STATISTIC) and op.from_input):
        return False

    def pointwise(other: Op) -> bool:
        return (keeps_values(other) or other.has(Trait.ELEMENTWISE)) and other.weight is None

    def derived(other: Op) -> bool:
        return pointwise(other) and (len(other.sources) == 1 or other.numel <= op.numel)

    def near(start: Op) -> set[Op]:
        return (
            {start, *upstream(start, lambda other: pointwise(other) and op.index - other.index < 8)}
            if pointwise(start)
            else {start}
        )

    return any(
        user.name in ("sub", "div", "mul")
        and user.numel == op.source.numel > op.numel
        and near(user.source) & near(op.source)
        for user in downstream(op, derived)
        if len(user.sources) == 2
    )


def rescales(op: Op) -> bool:
    """Whether an op's output has a scale of its own, whatever the scale of its input."""
    if op.kind is Kind.NORM:
        return uses_own_statistics(op)
    if op.kind is not Kind.SCALE or len(op.sources) != 2:
        return False
    divisor = min(op.sources, key=lambda source: source.numel)

    def arithmetic(other: Op) -> bool:
        return other.numel < op.numel and (keeps_values(other) or is_affine(other) or other.has(Trait.ELEMENTWISE))

    chain = [divisor, *upstream(divisor, arithmetic)] if arithmetic(divisor) else [divisor]
    inverted = op.name == "div" or any(other.name in ("rsqrt", "reciprocal", "pow") for other in chain)
    return inverted and divisor.numel < op.numel and any(other.kind is Kind.REDUCE for other in chain)
