from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import PassArgument
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.axes import product_labels, reduced_dims
from normaudit.trace.graph import Op
from normaudit.trace.norms import pooled_dims, title
from normaudit.trace.queries import consumers, downstream, is_affine, keeps_values, producers
from normaudit.trace.table import Kind, Trait


def check(examination: Examination) -> Iterator[Hit]:
    for op in examination.trace.of(Kind.SOFTMAX, Kind.NORM):
        if len(op.shape) < 2:
            continue
        if op.kind is Kind.SOFTMAX or op.name == "normalize":
            if fault := _softmax_fault(op, examination):
                cause, fitting = fault
                choices = " or ".join(f"dim={dim}" for dim in fitting)
                guess = f"{choices} would each fit" if fitting[1:] else None
                yield Hit(
                    "error",
                    examination.place(op),
                    [op],
                    cause,
                    f"use the axis that should sum to 1: {choices}" if guess else f"use {choices}",
                    {"dim": pooled_dims(op)[0]},
                    [op.location],
                    PassArgument("dim", fitting[0], guess=guess),
                )
        elif problem := _norm_fault(op):
            advice = "move the features to the axis that it expects, or use a norm made for this layout"
            yield Hit(
                "warning", examination.place(op), [op], problem, advice, {"shape": list(op.shape[1:])}, [op.location]
            )


def _depends_on_loss(examination: Examination) -> bool:
    """A softmax at the end that runs over something other than its channels is right or wrong by the loss."""
    ends = (op for op in examination.trace.of(Kind.SOFTMAX) if examination.is_returned(op) and op.source.channels)
    return any(op.source.channel_dim not in pooled_dims(op) and not examination.uses(op) for op in ends)


def _softmax_fault(op: Op, examination: Examination) -> tuple[str, list[int]] | None:
    """What is wrong, and the axes that would fit, the likeliest first."""
    dims, source = pooled_dims(op), op.source
    dim, rank = dims[0], len(op.shape)
    features = -1 if source.channel_dim == rank - 1 else source.channel_dim
    if len(dims) > 1 or source.pairwise:
        return None
    if source.samples and source.samples.dim == dim and source.samples.size > 1 and _is_batch(op, dim):
        # Pooling over a bag or a graph also weighs along this axis, and then sums it away.
        kept = [other for other in (op, *downstream(op, lambda o: o.samples is not None)) if other.samples]
        if any(
            other in examination.trace.outputs or any(user.kind is Kind.LOSS for user in other.users) for other in kept
        ):
            return (
                f"{title(op)} runs over the batch (dim={dim}), so each sample's result depends on the others",
                _fitting_axes(op, examination, features),
            )
    if op.kind is not Kind.SOFTMAX:
        return None
    scores = producers(op, lambda other: keeps_values(other) or is_affine(other) or other.name == "masked_fill")
    is_attention = any(score.kind is Kind.PRODUCT for score in scores)
    longer = [d for d in range(rank) if op.shape[d] > 1 and not (source.samples and d == source.samples.dim)]
    if op.shape[dim] == 1 and longer and not is_attention:
        return f"{op.name} runs over an axis of size 1 (dim={dim}), so it always gives the same value", _fitting_axes(
            op, examination, longer[-1]
        )
    to_class_loss = any(
        Trait.TAKES_PROBABILITIES in use.spec.traits and use.spec.name != "kl_div" for use in examination.uses(op)
    )
    if to_class_loss and source.channels and source.channels.dim != dim and source.channels.size > 1:
        return f"{op.name} runs over dim={dim}, not over the {source.channels.size} classes of its loss", [features]
    for user in op.users + [u for d in op.users if d.kind is Kind.DROPOUT for u in d.users] if is_attention else ():
        if user.kind is Kind.PRODUCT and (product := product_labels(user)):
            operands, labels, result = product
            weights = next(term for operand, term in zip(operands, labels) if operand is op or op in operand.inputs)
            summed = [position for position, label in enumerate(weights) if label not in result]
            if summed and dim not in summed and weights[dim] not in "".join(t for t in labels if t is not weights):
                return (
                    f"{op.name} runs over the queries (dim={dim}), so the weights of each query do not sum to 1",
                    [summed[-1] - rank],
                )
    return None


def _is_batch(op: Op, dim: int) -> bool:
    """Alone, or flattened with a longer axis on the way into a softmax."""
    return op.samples is not None and (op.samples.size == op.shape[dim] or op.kind is Kind.SOFTMAX)


def _fitting_axes(op: Op, examination: Examination, likeliest: int) -> list[int]:
    """The axis of the classes for a loss, or the one that a product sums these weights over, or else any long one."""
    rank = len(op.shape)
    free = [d for d in range(rank) if op.shape[d] > 1 and not (op.samples and d == op.samples.dim)]
    if op.channels and any(use.spec.kind is Kind.LOSS for use in examination.uses(op)):
        free = [d for d in free if d == op.channels.dim]
    for user in op.users:
        if user.spec.kind is Kind.PRODUCT and (product := product_labels(user)) and op in product[0]:
            operands, labels, result = product
            free = [d for d in free if labels[operands.index(op)][d] not in result] or free
        for total in (other for other in user.users if user.name == "mul" and other.name == "sum"):
            free = [d for d in reduced_dims(total) if d in free and len(user.shape) == rank] or free
    return sorted((-1 if d == rank - 1 else d for d in free), key=lambda d: d % rank != likeliest % rank) or [likeliest]


def _norm_fault(op: Op) -> str | None:
    source = op.source
    samples = source.samples
    if samples and samples.size == op.shape[samples.dim] > 1:
        if op.name in ("layer_norm", "rms_norm") and samples.dim in pooled_dims(op):
            return f"{title(op)} includes the batch axis, so each sample's result depends on the others"
        if op.name not in ("layer_norm", "rms_norm") and samples.dim == 1:
            return f"{title(op)} takes the batch axis for its channels"
    channels = _feature_dim(op)
    if channels is None or op.shape[channels] == 1:
        return None
    if op.name in ("layer_norm", "rms_norm"):
        if len(pooled_dims(op)) == 1 and channels not in pooled_dims(op):
            return f"{title(op)} normalizes the last axis, and the {op.shape[channels]} features are on axis {channels}"
    elif channels != 1 and len(op.shape) == 3 and not (op.name == "group_norm" and op.arg("num_groups") == 1):
        return (
            f"{title(op)} takes axis 1 for its channels, and the {op.shape[channels]} features are on axis {channels}"
        )
    return None


def _feature_dim(op: Op) -> int | None:
    """Where the layers around a norm have their features, unless the code rearranges the axes on purpose."""

    def stays(other: Op) -> bool:
        return other.weight is None and other.kind not in (Kind.MOVE, Kind.JOIN, Kind.NORM) and other.shape == op.shape

    before = [other for other in producers(op, stays) if other.weight and other.shape == op.shape]
    after = [
        other
        for other in consumers(op, lambda o: stays(o) and o.kind is not Kind.ADD)
        if other.weight and len(other.shape) == len(op.shape)
    ]
    rearranged = any(other.kind is Kind.MOVE for other in producers(op, stays))
    dims = {other.channel_dim for other in before + after}
    return dims.pop() if len(dims) == 1 and (before or not rearranged) else None


RULE = Rule("norm-wrong-axis", check, needs={Evidence.LOSS: _depends_on_loss})
