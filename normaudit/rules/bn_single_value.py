from collections.abc import Iterator

from normaudit.findings import Evidence, Severity
from normaudit.probe.examination import Examination
from normaudit.remedies import DropLastBatch, ReplaceNorm
from normaudit.rules.batch_statistics import pools_devices, positions, samples_seen
from normaudit.rules.rule import Hit, Rule, lines_of
from normaudit.trace.norms import batch_statistics

_CRASH = "and torch raises 'Expected more than 1 value per channel'"


def _has_one_value_per_sample(examination: Examination) -> bool:
    return any(positions(op) == 1 for op in batch_statistics(examination.trace))


def check(examination: Examination) -> Iterator[Hit]:
    setup = examination.setup
    batch, size = setup.batch_size.value, setup.dataset_size.value
    training = examination.subject.training
    reaches_model = training.single_remainder or not training.observed
    for op in batch_statistics(examination.trace):
        crash = _CRASH if op.name == "batch_norm" else "and its output ignores its input"
        samples = samples_seen(op, examination)
        if (
            samples is None
            or positions(op) > 1
            or samples > batch
            or (pools_devices(op, examination) and setup.several_devices)
        ):
            continue
        place, related = examination.place(op), lines_of(setup.batch_size, setup.drop_last)
        if samples == 1:
            cause = f"at batch size {batch} this BatchNorm sees one value per channel, {crash}"
            yield Hit(
                "error",
                place,
                [op],
                cause,
                "use GroupNorm or LayerNorm here",
                {"batch_size": batch},
                related,
                ReplaceNorm(),
            )
        elif acting := training.single_at:
            cause = (
                "the script calls the model on one sample in train mode, so this "
                f"BatchNorm sees one value per channel {crash}"
            )
            yield Hit(
                "error",
                place,
                [op],
                cause,
                "call eval() first, or use LayerNorm",
                {"batch_size": 1},
                [acting],
                ReplaceNorm(),
            )
        elif setup.drop_last.value is False and (size is None or (size % batch == 1 and reaches_model)):
            if size:
                cause = (
                    f"{size} samples in batches of {batch} leave a last batch of 1, so this "
                    f"BatchNorm sees one value per channel {crash}"
                )
            else:
                cause = (
                    "this BatchNorm has one value per sample and the loader keeps its last batch; for 1 data set "
                    f"size in {batch} that holds one sample, {crash}"
                )
            severity: Severity = (
                "error" if size else "warning" if batch <= examination.thresholds.small_batch else "note"
            )
            evidence = {"batch_size": batch, "dataset_size": size}
            yield Hit(
                severity,
                place,
                [op],
                cause,
                "pass drop_last=True to the DataLoader",
                evidence,
                related,
                DropLastBatch(),
            )


RULE = Rule(
    "bn-single-value",
    check,
    needs=dict.fromkeys((Evidence.BATCH, Evidence.MODES), _has_one_value_per_sample),
    needs_script=True,
)
