from collections.abc import Iterator
from typing import Any

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import ReplaceNorm
from normaudit.rules.batch_statistics import pools_devices
from normaudit.rules.rule import Hit, Rule, has_batch_norm, lines_of
from normaudit.trace.graph import Op
from normaudit.trace.norms import batch_statistics
from normaudit.trace.objective import Negatives
from normaudit.trace.queries import descends, upstream

_QUEUE_ADVICE = (
    "shuffle the keys across devices or sub-batches, or use GroupNorm (SyncBatchNorm does not help with a queue)"
)


def check(examination: Examination) -> Iterator[Hit]:
    setup, negatives = examination.setup, examination.negatives
    norms = batch_statistics(examination.trace)
    if not norms or not (negatives or setup.contrastive.value):
        return
    evidence: dict[str, Any] = {"devices": setup.devices.value}
    if negatives and negatives.queue:
        overlap = _shared_batch(examination, negatives, norms)
        if overlap is None:
            return
        cause = f"queries and their keys are normalized over the same {overlap} and the queued negatives are not"
        advice, evidence = _QUEUE_ADVICE, {"shared": overlap}
    else:
        unstated = not negatives and not setup.devices.value
        if not (setup.several_devices or unstated) or (negatives and negatives.shuffled):
            return
        norms = [op for op in norms if not pools_devices(op, examination)]
        cause = (
            f"each of {setup.devices.value or 'several'} devices normalizes its own "
            "samples, and positives share a device"
        )
        advice = "convert to SyncBatchNorm, or use GroupNorm or LayerNorm" + (
            "" if setup.devices.value else " (with one device, pass --devices 1)"
        )
    related = [negatives.location if negatives else None, *lines_of(setup.parallel)]
    cause += ", so the loss can pick out positives by their batch statistics"
    for op in norms:
        yield Hit(
            "warning",
            examination.place(op),
            [op],
            cause,
            advice,
            evidence,
            related,
            ReplaceNorm(pooling_helps=not (negatives and negatives.queue)),
        )


def _depends_on_loss(examination: Examination) -> bool:
    """On one device only a queue leaks, and the model would hold that. Maps and boxes are not contrasted."""
    setup = examination.setup
    local = [op for op in batch_statistics(examination.trace) if not pools_devices(op, examination)]
    known = examination.negatives or setup.contrastive.value or setup.loss.value not in (None, "hand-written")
    embeds = any(len(op.shape) == 2 and op.samples for op in examination.trace.outputs)
    return bool(local) and embeds and setup.several_devices and not known


def _shared_batch(examination: Examination, negatives: Negatives, norms: list[Op]) -> str | None:
    """Words for the samples that move both a query and its key, or None if the two are kept apart."""
    queue = negatives.queue
    assert queue
    if negatives.shuffled and examination.setup.parallel.value and examination.setup.devices.value != 1:
        return None
    if queue not in examination.trace.ops:  # the script computes the loss
        passes = examination.subject.training.passes
        # On one device a shuffle helps only if the keys are then normalized in parts.
        keys = [op for op in norms if not op.grad_enabled and op.source.shape[0] == examination.example.batch]
        return "batch" if passes == 2 or (passes == 1 and keys and len(keys) < len(norms)) else None

    def from_keys(op: Op) -> bool:
        return not descends(queue, op)

    key_norms = [op for op in norms if from_keys(op)]
    if not key_norms:
        return None  # a memory bank: no key comes from this batch
    query = queue.source
    same_form = (
        op
        for op in reversed(examination.trace.ops)
        if op.from_input and op.samples and op.samples.size == examination.example.batch
    )
    candidates = [
        op for op in same_form if op.numel == query.numel and descends(op, key_norms[-1]) and query not in upstream(op)
    ]
    key = next((op for op in candidates if any(len(user.sources) > 1 for user in op.users)), None)
    if key is None or not query.samples:
        return None if negatives.shuffled else "batch"
    rows = examination.moved_rows([query, key])
    if len(rows) < 2 or rows[0] != rows[1] or len(rows[0]) < 2:
        return None
    return "batch" if len(rows[0]) == examination.example.batch else "sub-batch"


RULE = Rule(
    "bn-contrastive", check, needs={Evidence.LOSS: _depends_on_loss, Evidence.MODES: has_batch_norm}, needs_script=True
)
