"""Reads a loss from a graph: whether it has negatives, and what it does to the model's outputs."""

from __future__ import annotations

from dataclasses import dataclass, field

from normaudit.findings import Location
from normaudit.trace.graph import Op, Trace
from normaudit.trace.origins import Site
from normaudit.trace.queries import downstream, keeps_values, upstream
from normaudit.trace.table import Kind, Spec, Trait


@dataclass(frozen=True)
class Negatives:
    """A comparison of each sample with many others, inside a softmax or its like."""

    location: Location | None
    queue: Op | None  # the product with stored embeddings, when that is where the negatives come from
    shuffled: bool


@dataclass(frozen=True)
class Use:
    """A function that the training script applies to one of the model's outputs."""

    spec: Spec
    location: Location | None
    channels_on_axis_1: bool | None = None
    site: Site | None = None


@dataclass(frozen=True)
class Training:
    """What the training step does outside the model."""

    uses: dict[int, list[Use]] = field(default_factory=dict)
    negatives: Negatives | None = None
    passes: int = 1  # calls of this model, or of its momentum twin, before one backward pass
    fed_back: bool = False  # the script passes the model's output to it again
    observed: bool = False
    single_at: Location | None = None  # a call on one sample in train mode, as when an agent acts
    single_remainder: bool = False  # a last batch of one sample reaches the model
    squashes: tuple[tuple[Use, Use], ...] = ()  # each softmax or sigmoid of the step's own, with the loss that takes it


def find_negatives(trace: Trace, outputs_are_logits: bool = False) -> Negatives | None:
    shuffled = any(op.has(Trait.SHUFFLES) and any(user.from_input for user in downstream(op)) for op in trace.ops)
    found = None
    for op in trace.ops:
        if not op.from_input or op.weight:
            continue
        compares = _compares_samples(op)
        if not compares and not _compares_with_queue(op):
            continue
        scores = [op, *downstream(op, lambda o: o.weight is None and o.kind not in (Kind.PRODUCT, Kind.ATTENTION))]
        returned = any(score in trace.outputs for score in scores)
        mixes_values = any(score.kind is Kind.PRODUCT for score in scores[1:] if not _compares_samples(score))
        contrasted = any(score.has(Trait.CONTRASTS) for score in scores)
        if (contrasted and not mixes_values) or (returned and (outputs_are_logits or _is_unit_length(op))):
            if not compares:
                return Negatives(op.location, op, shuffled)
            found = found or Negatives(op.location, None, shuffled)
    return found


def _compares_samples(op: Op) -> bool:
    return bool(op.pairwise) and not any(source.pairwise for source in op.sources)


def _compares_with_queue(op: Op) -> bool:
    if op.kind not in (Kind.PRODUCT, Kind.DISTANCE) or len(op.shape) != 2 or len(op.inputs) != 2 or not op.samples:
        return False
    stored = [side for side in op.inputs if not side.from_input and len(side.shape) >= 2]
    return bool(stored) and (_is_unit_length(op) or any(user.kind is Kind.JOIN for user in op.users))


def _is_unit_length(product: Op) -> bool:
    near = upstream(product, lambda op: keeps_values(op) or op.kind in (Kind.SCALE, Kind.JOIN))
    return product.kind is Kind.DISTANCE or any(op.name in ("normalize", "norm", "linalg_vector_norm") for op in near)
