from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.batch_statistics import samples_seen
from normaudit.rules.hit import Hit, lines_of, plural
from normaudit.trace.norms import is_synchronised, live_batch_norms
from normaudit.trace.origins import loaded_at


def check(examination: Examination) -> Iterator[Hit]:
    setup, limits = examination.setup, examination.thresholds
    for op in live_batch_norms(examination.trace):
        samples = samples_seen(op, examination)
        if samples is None or samples > limits.small_batch:
            continue
        synchronised = is_synchronised(op.module)
        advice = "use GroupNorm, which does not depend on the batch"
        if examination.may_be_fresh(op.module) and not examination.is_trained:
            advice = "freeze the layers that the checkpoint covers, and use GroupNorm or SyncBatchNorm for the rest"
        elif examination.is_trained or loaded_at(op.module):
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
            "replace_norm",
        )
