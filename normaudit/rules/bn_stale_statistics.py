import math
import statistics
from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.probe.experiments import train_eval_gap
from normaudit.rules.rule import Hit, Rule, has_batch_norm, short
from normaudit.trace.graph import Op
from normaudit.trace.norms import live_batch_norms

_GAP = 0.5
_ENOUGH_SAMPLES = 16


def check(examination: Examination) -> Iterator[Hit]:
    norms = [op for op in live_batch_norms(examination.trace) if op.arg("running_mean") is not None]
    for copy in examination.subject.usage.stale_copies[: bool(norms)]:
        yield Hit(
            "warning",
            copy.weights_written,
            norms,
            "this gives a copy of the model new weights and never its BatchNorm statistics, so in eval mode it "
            "normalizes with those that it started with",
            "copy the buffers too, or call torch.optim.swa_utils.update_bn before using it",
            related=[copy.location],
        )
    subject = examination.subject
    if not (norms and subject.is_trained and subject.options.data is not None):
        return
    gaps = {op: _gap(op, examination) for op in norms}
    if examination.example.batch >= _ENOUGH_SAMPLES and statistics.median(gaps.values()) > _GAP:
        change = train_eval_gap(examination.model, examination.example, settle=False) or 0.0
        if change > _GAP:
            first = next(op for op in norms if gaps[op] > _GAP)
            yield Hit(
                "warning",
                examination.place(first),
                [op for op in norms if gaps[op] > _GAP],
                f"the stored statistics are {short(statistics.median(gaps.values()))} standard deviations from the "
                f"data's, and the output in eval mode differs from that in train mode by {short(change)} of its spread",
                "check that the data is scaled as in training, or recompute them with torch.optim.swa_utils.update_bn",
                {"gap": statistics.median(gaps.values()), "output_change": change},
            )


def _gap(op: Op, examination: Examination) -> float:
    """Between a norm's stored statistics and those of its input, in standard deviations of the latter."""
    stats, mean, variance = examination.stats(op.source), op.arg("running_mean").value, op.arg("running_var").value
    if stats is None or not stats.channel_variance > 0 or len(stats.channel_means) != len(mean):
        return 0.0
    # The probe's own pass has moved them a little, and only towards the data.
    shift = float((stats.channel_means - mean.cpu()).square().mean()) / stats.channel_variance
    return math.sqrt(shift + (math.sqrt(float(variance.mean()) / stats.channel_variance) - 1) ** 2)


RULE = Rule("bn-stale-statistics", check, needs={Evidence.MODES: has_batch_norm})
