from collections.abc import Iterator

from torch import nn

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import PassArgument, Repair, ReplaceNorm
from normaudit.rules.rule import Hit, Rule, has_batch_norm, lines_of, short
from normaudit.trace.graph import Op
from normaudit.trace.norms import batch_statistics, live_batch_norms
from normaudit.trace.queries import feeding_layers, weights_of

_OTHER_CONVENTION = 0.8


def check(examination: Examination) -> Iterator[Hit]:
    norms = live_batch_norms(examination.trace)
    yield from _batch_statistics_in_eval(examination, batch_statistics(examination.trace))
    trainable = [p for p in examination.model.parameters() if p.requires_grad]
    for op in norms:
        momentum = (
            getattr(op.module, "momentum", None)
            if isinstance(op.module, nn.modules.batchnorm._BatchNorm)
            else op.arg("momentum", 0.1)
        )
        if op.arg("running_mean") is None:
            continue
        place = examination.place(op)
        if isinstance(momentum, int | float) and momentum >= _OTHER_CONVENTION:
            right = round(1 - momentum, 6) or 0.1
            cause = (
                f"momentum={momentum:g} gives the latest batch {momentum:.0%} of the running statistics, "
                "since torch's convention is the reverse of Keras's"
            )
            yield Hit(
                "warning",
                place,
                [op],
                cause,
                f"use momentum={right:g}",
                {"momentum": float(momentum)},
                (),
                PassArgument("momentum", right),
            )
        elif momentum == 0:
            cause = (
                "with momentum=0 the running statistics never change, while training "
                "still normalizes with each batch's own"
            )
            yield Hit(
                "warning",
                place,
                [op],
                cause,
                "use momentum=0.1, or put the layer in eval mode to freeze it",
                {"momentum": 0.0},
                (),
                PassArgument("momentum", 0.1),
            )
        elif trainable and _is_frozen(op) and not _has_trained_twin(op, examination):
            cause = (
                "this BatchNorm's parameters are frozen, but in train mode it still uses batch "
                "statistics and overwrites its stored ones"
            )
            advice = "put it back in eval mode in an override of train()"
            yield Hit(
                "warning",
                place,
                [op],
                cause,
                advice,
                {},
                lines_of(examination.setup.pretrained),
                ReplaceNorm(freeze=True),
            )


def _batch_statistics_in_eval(examination: Examination, norms: list[Op]) -> Iterator[Hit]:
    plain = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    overrides_train = any(type(m).train is not nn.Module.train for m in examination.model.modules())
    if not norms or (
        not overrides_train and all(type(op.module) in plain and op.arg("running_mean") is not None for op in norms)
    ):
        return
    live = {(op.path, op.location) for op in batch_statistics(examination.require_eval_mode())}
    for op in (op for op in norms if (op.path, op.location) in live):
        change = examination.eval_dependence
        measured = (
            f": changing one sample moves the others' outputs by {short(change)} of their spread" if change else ""
        )
        advice, repair = _way_to_stored_statistics(op)
        cause = (
            "BatchNorm uses batch statistics in eval mode too, so a prediction "
            f"depends on the rest of its batch{measured}"
        )
        yield Hit(
            "warning",
            examination.place(op),
            [op],
            cause,
            advice,
            {"dependence": change},
            [op.location],
            repair,
        )


def _way_to_stored_statistics(op: Op) -> tuple[str, Repair | None]:
    layer, plain = op.stray or op.module, nn.modules.batchnorm._BatchNorm
    is_layer = isinstance(layer, plain)
    if op.name != "batch_norm" or (op.arg("running_mean") is None and not is_layer):
        return (
            "keep running statistics for eval mode, or use GroupNorm",
            ReplaceNorm() if op.name != "batch_norm" else None,
        )
    if op.arg("running_mean") is None:
        return "keep running statistics (track_running_stats=True), or use GroupNorm", PassArgument(
            "track_running_stats", True
        )
    if isinstance(layer, plain) and type(layer).forward is plain.forward:
        return "let eval() reach this layer", None
    return "pass training=self.training", PassArgument("training", "self.training")


def _is_frozen(op: Op) -> bool:
    """Its own scale and the layer before it are frozen. A fixed scale alone is a design choice."""
    own = [p for p in (op.arg("weight"), op.arg("bias")) if p is not None]
    before = [weight for layer in feeding_layers(op) for weight in weights_of(layer)]
    frozen = [all(p.value is not None and not p.value.requires_grad for p in group) for group in (own, before)]
    return bool(own) and frozen[0] and (frozen[1] or len(own) == 2)


def _has_trained_twin(op: Op, examination: Examination) -> bool:
    """A momentum encoder is frozen for the optimizer, yet meant to follow the batch."""
    frozen = next((weight.value for layer in feeding_layers(op) for weight in weights_of(layer)), None)
    if frozen is None or not op.path:
        return False
    name = next(path for path, p in examination.model.named_parameters() if p is frozen)
    for path, twin in examination.model.named_parameters():
        if twin.requires_grad and twin.shape == frozen.shape:
            differing = [(a, b) for a, b in zip(path.split(".")[::-1], name.split(".")[::-1]) if a != b]
            if bool((twin == frozen).all()) or (
                not op.grad_enabled and len(differing) == 1 and not any(c.isdigit() for c in differing[0][0])
            ):
                return True
    return False


RULE = Rule(
    "norm-train-eval-gap",
    check,
    needs={Evidence.MODES: has_batch_norm},
    holds_for_parts=True,
    explains=("bn-shared-domains",),
)
