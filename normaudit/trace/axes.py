"""Follows the sample axis and the channel axis through each call, whatever the layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from normaudit.trace.graph import Axis, Op
from normaudit.trace.table import Kind, Trait

_MAKES_CHANNELS = (Kind.LINEAR, Kind.CONV, Kind.EMBEDDING, Kind.RECURRENT)


def reduced_dims(op: Op) -> list[int]:
    """The axes of its input that a reduction, softmax or distance runs over."""
    rank = len(op.inputs[0].shape)
    dims = op.arg("dim", 1 if op.kind is Kind.DISTANCE else None)
    if dims is None and op.kind is Kind.SOFTMAX:
        return [0 if rank in (0, 1, 3) else 1]
    if isinstance(dims, int) and not isinstance(dims, bool):
        dims = [
            dims,
            *(d for d in op.args[2:] if type(d) is int and op.kind is Kind.REDUCE and "p" not in op.spec.signature),
        ]
    if not isinstance(dims, Sequence) or not dims:
        return list(range(rank))
    return sorted({dim % max(rank, 1) for dim in dims})


def product_labels(op: Op) -> tuple[list[Op], list[str], str] | None:
    """A matrix product in einsum's terms: its operands, their axis labels and the result's."""
    if op.name == "einsum":
        return _einsum_labels(op)
    left, right = op.arg("input"), op.arg("other")
    if not (isinstance(left, Op) and isinstance(right, Op)):
        return None
    stack = "ABCDEFGH"
    left_stack, right_stack = (stack[len(stack) - max(len(side.shape) - 2, 0) :] for side in (left, right))
    rows, columns = "i" * (len(left.shape) > 1), "j" * (len(right.shape) > 1)
    right_labels = right_stack + (columns + "k" if op.name == "cdist" else "k" + columns)
    return (
        [left, right],
        [left_stack + rows + "k", right_labels],
        max(left_stack, right_stack, key=len) + rows + columns,
    )


def _einsum_labels(op: Op) -> tuple[list[Op], list[str], str] | None:
    equation, *operands = op.args
    if not isinstance(equation, str) or "->" not in equation:
        return None
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    terms, result = equation.replace(" ", "").split("->")

    def spell(term: str, rank: int) -> str:
        return term.replace("...", "01234567"[8 - (rank - len(term) + 3) :])

    labels = [spell(term, len(operand.shape)) for term, operand in zip(terms.split(","), operands)]
    return operands, labels, spell(result, len(op.shape))


def assign_axes(op: Op, output: Tensor, tensors: dict[Op, Tensor], batch: int) -> None:
    sources = op.sources
    followed = [axis for s in sources if s.samples and (axis := _follow(op, s, s.samples, tensors[s], output))]
    if followed:
        op.samples = followed[0]
        op.pairwise = _pairs_samples(op, followed)
    elif op.name == "_pad_packed_sequence" and op.item == 0:
        dim = 0 if op.arg("batch_first") else 1
        op.samples = Axis(dim, op.shape[dim])
    elif op.kind is Kind.CONV and op.weight and len(op.shape) == len(op.weight.shape) and op.shape[0] > 1:
        op.samples = Axis(0, op.shape[0])
    elif op.kind is Kind.RECURRENT and op.item and len(op.shape) == 3:
        op.samples = Axis(1, op.shape[1])
    elif op.kind is Kind.JOIN and op.shape.count(batch) == 1:  # results of a loop over samples
        op.samples = Axis(op.shape.index(batch), batch)
    if not op.pairwise and op.weight is None and op.kind is not Kind.PRODUCT and len(op.shape) > 1:
        op.pairwise = any(source.pairwise for source in sources)

    if op.kind in _MAKES_CHANNELS and op.shape:
        dim = _new_channel_dim(op)
        op.channels = Axis(dim, op.shape[dim])
        return
    # The oldest input of a merge is the residual stream, whose layout is the one that lasts.
    for source in sorted(sources, key=lambda s: s.index) if len(sources) > 1 else sources:
        axis = source.channels and _follow(op, source, source.channels, tensors[source], output)
        if axis and axis.size == op.shape[axis.dim] and (op.kind is not Kind.RESHAPE or axis.size == source.units):
            op.channels = axis
            return


def _pairs_samples(op: Op, followed: list[Axis]) -> bool:
    if (op.kind is Kind.PRODUCT or op.name == "cdist") and (product := product_labels(op)):
        operands, labels, result = product
        kept = {term[side.samples.dim] for side, term in zip(operands, labels) if side.samples} & set(result)
        return len(kept) > 1
    return (op.kind is Kind.DISTANCE or op.has(Trait.ELEMENTWISE)) and len({axis.dim for axis in followed}) > 1


def _new_channel_dim(op: Op) -> int:
    if op.kind is Kind.CONV and op.weight:
        return len(op.shape) - len(op.weight.shape) + 1
    if op.spec.kind is Kind.PRODUCT and (product := product_labels(op)):
        operands, labels, result = product
        signal = "".join(term for operand, term in zip(operands, labels) if operand.from_input)
        return next((dim for dim in reversed(range(len(result))) if result[dim] not in signal), len(result) - 1)
    return len(op.shape) - 1


def _follow(op: Op, source: Op, axis: Axis, before: Tensor, after: Tensor) -> Axis | None:
    old, new = source.shape, op.shape
    if op.kind is Kind.RESHAPE:
        return axis if old == new else _reshaped(axis, old, new)
    dim = _new_dim(op, source, axis.dim, before, after)
    if dim is None or not 0 <= dim < len(new):
        return None
    if new[dim] == old[axis.dim]:
        return Axis(dim, axis.size, axis.inner)
    if axis.size == old[axis.dim] and new[dim] > 1:
        return Axis(dim, new[dim])
    return Axis(dim, axis.size, axis.inner) if new[dim] and new[dim] % (axis.size * axis.inner) == 0 else None


def _reshaped(axis: Axis, old: tuple[int, ...], new: tuple[int, ...]) -> Axis | None:
    step = axis.inner * math.prod(old[axis.dim + 1 :])
    span = step * axis.size
    for dim, size in enumerate(new):
        stride = math.prod(new[dim + 1 :])
        if size <= 1 or not stride or not span:
            continue
        if step % stride == 0 and (stride * size) % span == 0:
            return Axis(dim, axis.size, step // stride)
        if stride * size == span and stride % step == 0:  # the axis was split: keep its outer part
            return Axis(dim, size)
    return None


def _new_dim(op: Op, source: Op, dim: int, before: Tensor, after: Tensor) -> int | None:
    old, new = source.shape, op.shape
    grown = len(new) - len(old)
    if op.kind is Kind.MOVE and after is not before and _is_view(after, before):
        stride = before.stride(dim)
        return next((d for d, s in enumerate(after.stride()) if s == stride and new[d] > 1), None)
    if (op.spec.kind is Kind.PRODUCT or op.name == "cdist") and (product := product_labels(op)):
        operands, labels, result = product
        if source not in operands:
            return dim + grown
        return result.find(labels[operands.index(source)][dim])
    if op.name == "cosine_similarity":
        gone = op.arg("dim", 1) % (len(new) + 1)
        dim += grown + 1
        return None if dim == gone else dim - (dim > gone)
    if op.kind is Kind.REDUCE and len(op.inputs) == 1:
        gone_dims = reduced_dims(op)
        return None if dim in gone_dims else dim if not grown else dim - sum(d < dim for d in gone_dims)
    if op.name == "stack":
        return dim + (op.arg("dim", 0) % len(new) <= dim)
    if op.kind is Kind.RECURRENT and len(new) == 3:
        return 1 if op.item else dim if source is op.inputs[0] else None
    if op.name == "_pack_padded_sequence":
        return None
    if not grown or op.kind is Kind.EMBEDDING:
        return dim
    options = (dim + grown,) if op.has(Trait.ELEMENTWISE) else (dim, dim + grown)
    return next((d for d in options if 0 <= d < len(new) and new[d] == old[dim]), None)


def _is_view(after: Tensor, before: Tensor) -> bool:
    return after._base is not None and after._base is (before if before._base is None else before._base)
