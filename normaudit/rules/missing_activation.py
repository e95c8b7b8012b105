import math
from collections.abc import Iterator

from torch import nn

from normaudit.probe.examination import Examination
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.graph import Op
from normaudit.trace.origins import origin_of
from normaudit.trace.queries import downstream, upstream
from normaudit.trace.table import Kind

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def check(examination: Examination) -> Iterator[Hit]:
    links = {op: link for op in examination.trace.layers if _is_plain(op) and (link := _next_layer(op, examination))}
    followers = {layer for layer, _ in links.values()}
    for first in (op for op in links if op not in followers):
        chain = [first]
        between: list[Op] = []
        while chain[-1] in links:
            between += links[chain[-1]][1]
            chain.append(links[chain[-1]][0])
        if _is_meant_to_be_deep(chain, between, examination):
            # Wide kernels in a row also make one larger filter cheaply, which may be all that is wanted of them.
            is_filter = first.weight is not None and math.prod(first.weight.shape[2:]) > 1
            yield Hit(
                "note" if is_filter and not examination.subject.training.observed else "warning",
                examination.place(first),
                chain,
                f"no activation lies between these {len(chain)} layers, so together they compute one linear map",
                "put an activation after each but the last, or use one layer",
                {"layers": len(chain)},
                [examination.place(layer) for layer in chain],
            )


def _is_plain(op: Op) -> bool:
    origin = origin_of(op.module)
    is_own = origin is None or origin.direct
    learns = op.weight is not None and op.weight.value is not None and op.weight.value.requires_grad
    return type(op.module) in _LAYERS and op.arg("groups", 1) == 1 and is_own and learns and op.stray is None


def _next_layer(layer: Op, examination: Examination) -> tuple[Op, list[Op]] | None:
    """The one layer of the same kind and parent that takes this one's output, and what lies between them."""
    op = layer
    between: list[Op] = []
    while len(op.users) == 1 and op not in examination.trace.outputs:
        op = op.users[0]
        if op.weight:
            is_sibling = _holder(op, examination) == _holder(layer, examination) and op.module is not layer.module
            mixes_same_axis = op.source.channel_dim == layer.channel_dim and op.source.shape == layer.shape
            return (op, between) if _is_plain(op) and op.kind is layer.kind and is_sibling and mixes_same_axis else None
        if op.kind not in (Kind.RESHAPE, Kind.DROPOUT) and op.name != "batch_norm":
            break
        between.append(op)
    return None


def _holder(layer: Op, examination: Examination) -> str:
    """The nearest module around a layer that is more than a list of layers."""
    path = layer.path.rpartition(".")[0]
    while path and type(examination.model.get_submodule(path)) in (nn.Sequential, nn.ModuleList):
        path = path.rpartition(".")[0]
    return path


def _is_meant_to_be_deep(chain: list[Op], between: list[Op], examination: Examination) -> bool:
    """A low-rank pair, a bottleneck, a factored kernel and a projection are all linear on purpose."""
    inner, ends = (
        min(layer.units for layer in chain[:-1]),
        (chain[0].source.shape[chain[0].channel_dim], chain[-1].units),
    )
    kernels = {layer.weight.shape[2:] for layer in chain if layer.weight}
    if inner < min(ends) or len(kernels) > 1:
        return False
    is_first = not any(op.weight for op in upstream(chain[0]))
    is_last = not any(op.weight for op in downstream(chain[-1]))
    has_norm = any(op.kind is Kind.NORM for op in between)
    if (is_first and is_last) or (len(chain) > 2 and not (has_norm and chain[0].kind is Kind.CONV)):
        return True
    if chain[0].kind is Kind.CONV or has_norm or examination.is_pretrained(chain[0]):
        return False
    in_one_list = chain[0].path.rpartition(".")[0] == chain[1].path.rpartition(".")[0]
    widens = inner > max(ends)
    if isinstance(examination.model.get_submodule(chain[0].path.rpartition(".")[0]), nn.Sequential):
        is_a_block = not is_first or any(op.kind is Kind.DROPOUT for op in between)
    else:
        is_a_block = not is_first and (widens or is_last)
    return in_one_list and is_a_block and not _is_projection(chain[0])


def _is_projection(layer: Op) -> bool:
    """It follows attention, a recurrent layer or a table, whose output it only maps to another width."""
    before = layer.source
    while before.kind in (Kind.RESHAPE, Kind.MOVE, Kind.DROPOUT) and before.sources:
        before = before.source
    return before.kind in (Kind.ATTENTION, Kind.PRODUCT, Kind.EMBEDDING)


RULE = Rule("missing-activation", check)
