from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import ReplaceNorm
from normaudit.rules.batch_statistics import pools_devices, samples_seen
from normaudit.rules.rule import Hit, Rule, has_batch_norm, has_batch_statistics, lines_of, plural
from normaudit.trace.norms import batch_statistics, has_learnt_statistics
from normaudit.trace.origins import loaded_at


def check(examination: Examination) -> Iterator[Hit]:
    setup, limits = examination.setup, examination.thresholds
    pooled = (setup.batch_size.value or 0) * (setup.devices.value or 0)
    for op in batch_statistics(examination.trace):
        samples = samples_seen(op, examination)
        if samples is None or samples > limits.small_batch:
            continue
        synchronised = pools_devices(op, examination)
        advice = "use GroupNorm, which does not depend on the batch"
        if examination.may_be_fresh(op.module) and not examination.is_trained(op):
            advice = "freeze the layers that the checkpoint covers, and use GroupNorm or SyncBatchNorm for the rest"
        elif examination.subject.is_trained or has_learnt_statistics(op.module) or loaded_at(op.module):
            advice = "freeze it, so that it keeps the statistics it was trained with"
        elif setup.several_devices and not synchronised:
            advice += ", or pool the devices with SyncBatchNorm"
        yield Hit(
            "error" if samples <= limits.tiny_batch else "warning",
            examination.place(op),
            [op],
            f"BatchNorm takes its statistics from {plural(samples, 'sample')} "
            f"{'in all' if synchronised else 'per device'}, "
            "so they are noisy and differ from those used in eval mode",
            f"{advice} (gradient accumulation does not help)",
            {"batch_size": setup.batch_size.value, "samples": samples},
            lines_of(setup.batch_size),
            ReplaceNorm(pooling_helps=pooled > limits.small_batch),
        )


RULE = Rule(
    "bn-small-batch",
    check,
    needs={Evidence.BATCH: has_batch_statistics, Evidence.MODES: has_batch_norm},
    needs_script=True,
    holds_for_parts=True,
)
