from collections import defaultdict
from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.remedies import PassArgument
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.frames import is_users
from normaudit.trace.graph import Op
from normaudit.trace.norms import batch_statistics, pooled_dims, running_mean_of, title, uses_own_statistics
from normaudit.trace.origins import origin_of
from normaudit.trace.queries import consumers, descends
from normaudit.trace.table import Kind, Trait


def check(examination: Examination) -> Iterator[Hit]:
    calls: dict[Op, list[Op]] = defaultdict(list)
    for layer in examination.trace.layers:
        bias = layer.arg("bias")
        if isinstance(bias, Op) and bias.kind is Kind.PARAMETER and bias.value is not None and bias.value.requires_grad:
            calls[bias].append(layer)
    for layers in calls.values():
        norms = [_cancelling_norm(layer, examination) for layer in layers]
        if norms[0] and all(norms) and _is_users_own(layers[0], examination):
            cause = f"the {title(norms[0])} after this layer subtracts its bias again"
            yield Hit(
                "note",
                examination.place(layers[0]),
                layers,
                cause,
                "pass bias=False",
                {},
                [examination.place(norms[0])],
                PassArgument("bias", False),
            )


def _cancelling_norm(layer: Op, examination: Examination) -> Op | None:
    users = consumers(
        layer, lambda op: op.kind in (Kind.RESHAPE, Kind.MOVE) and op.name != "pad" and op.channels is not None
    )

    def cancels(op: Op) -> bool:
        subtracts_mean = op.name in ("batch_norm", "instance_norm", "group_norm") and uses_own_statistics(op)
        return subtracts_mean and op.source.channel_dim == 1 and 1 not in pooled_dims(op)

    means = [
        op for op in users if op.kind is Kind.REDUCE and op.name == "mean" and op in batch_statistics(examination.trace)
    ]
    by_hand = means and all(op.has(Trait.STATISTIC) or (op.name == "sub" and descends(op, means[0])) for op in users)
    if by_hand and not examination.is_returned(layer) and running_mean_of(means[0]) is not None:
        return means[0]
    return users[0] if users and all(map(cancels, users)) and not examination.is_returned(layer) else None


def _is_users_own(layer: Op, examination: Examination) -> bool:
    if origin := origin_of(layer.module):
        return origin.direct and not examination.is_pretrained(layer)
    parent = examination.model.get_submodule(layer.path.rpartition(".")[0])
    return is_users(layer.location.file) if layer.location else type(parent).__module__.startswith("torch.nn")


RULE = Rule("redundant-bias", check, holds_for_parts=True)
