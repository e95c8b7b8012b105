from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.rule import Hit, Rule, short
from normaudit.trace.usage import Moments

_WIDER, _NARROWER = 5, 30  # a few neighbours of a series can vary far less than the whole
_SHIFT = 10


def check(examination: Examination) -> Iterator[Hit]:
    usage = examination.subject.usage
    trained = usage.training and usage.training.inputs
    for call in usage.evaluations if trained and usage.training else ():
        assert trained and usage.training
        if (seen := call.inputs) and _differ(trained, seen):
            yield Hit(
                "warning",
                call.loader or call.location,
                examination.trace.layers[:1],
                f"the model is evaluated on inputs of mean {short(seen.mean)} and standard deviation "
                f"{short(seen.std)}, and trained on {short(trained.mean)} and {short(trained.std)}",
                "scale both in the same way, with the training set's statistics",
                {"mean": seen.mean, "std": seen.std, "training_mean": trained.mean, "training_std": trained.std},
                [call.location, usage.training.loader or usage.training.location],
            )


def _differ(trained: Moments, seen: Moments) -> bool:
    """By more than augmentation or drift would explain."""
    if not (trained.std > 0 and seen.std > 0):
        return False
    ratio, shift = seen.std / trained.std, abs(seen.mean - trained.mean)
    if not 1 / _NARROWER < ratio < _WIDER or shift > _SHIFT * max(trained.std, seen.std):
        return True
    raw, other = sorted((trained, seen), key=lambda moments: not _is_image(moments))
    is_standardized = other.low < -0.4 and (shift > 0.3 or other.std > 2.8 * raw.std)
    return _is_image(raw) and is_standardized and other.std > 1.6 * raw.std


def _is_image(moments: Moments) -> bool:
    """As `ToTensor` leaves one."""
    return 0 <= moments.low < 0.25 and 0.75 < moments.high <= 1


RULE = Rule("input-scaling-mismatch", check, needs_script=True)
