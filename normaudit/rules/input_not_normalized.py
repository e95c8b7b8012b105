import math
from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.rule import Hit, Rule, short
from normaudit.trace.norms import rescales
from normaudit.trace.queries import consumers, is_weightless, upstream
from normaudit.trace.table import Kind

_LARGEST_RMS = 10
_SMALLEST_STD = 0.01
_LARGEST_OFFSET = 5


def check(examination: Examination) -> Iterator[Hit]:
    subject = examination.subject
    is_given = subject.options.data is not None
    if not is_given and (subject.usage.training is None or examination.example.guessed):
        return
    inputs = [op for op in examination.trace.of(Kind.INPUT) if op.dtype.is_floating_point]
    for layer in dict.fromkeys(
        op for source in inputs for op in consumers(source, is_weightless) if op.kind is not Kind.EMBEDDING
    ):
        stats = examination.stats(layer.source)
        if not stats or any(op.weight or rescales(op) for op in upstream(layer, is_weightless)):
            continue
        if not is_given and examination.is_pretrained(layer):
            continue  # its weights suit whatever scale they were trained on
        std = math.sqrt(stats.variance)
        if (
            math.sqrt(stats.mean_square) > _LARGEST_RMS
            or (is_given and std < _SMALLEST_STD)
            or abs(stats.mean) > _LARGEST_OFFSET * std
        ):
            renormalized = all(map(rescales, consumers(layer)))
            yield Hit(
                "note" if renormalized and consumers(layer) else "warning",
                examination.place(layer),
                [layer],
                f"the data reaches the first layer with mean {short(stats.mean)} and standard deviation {short(std)}, "
                "where its init expects about 0 and 1",
                "standardize it with the training set's statistics",
                {"mean": stats.mean, "std": std},
                [subject.usage.training.loader if subject.usage.training else None],
                onset=layer,
            )


RULE = Rule("input-not-normalized", check, precedence=0)
