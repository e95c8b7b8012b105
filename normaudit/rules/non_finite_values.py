import math
from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.graph import Op
from normaudit.trace.origins import built_at, init_of
from normaudit.trace.queries import upstream


def check(examination: Examination) -> Iterator[Hit]:
    for name in examination.spoiled[:1]:
        path = name.rpartition(".")[0]
        owner = dict(examination.model.named_modules()).get(path)
        inits = map(init_of, owner.parameters(recurse=False) if owner else ())
        load = next(
            (init.loaded_by or init.site for init in inits if init and (init.pretrained or init.loaded_by)), None
        )
        more = len(examination.spoiled) - 1
        yield Hit(
            "error",
            load.location if load else built_at(owner),
            [],
            f"{name} holds NaN or infinite values" + f", and so do {more} more" * bool(more),
            "use a checkpoint from before training diverged",
            {"tensor": name},
            modules=[path],
            onset=examination.trace.ops[0],
        )
    if examination.subject.is_trained and examination.subject.input_is_given and not examination.spoiled:
        for output in [op for op in examination.trace.outputs if _is_spoiled(op, examination)][:1]:
            first = min(
                (op for op in (output, *upstream(output)) if _is_spoiled(op, examination)), key=lambda op: op.index
            )
            cause = f"with these weights the output is not finite, and {first.name} is the first to give such values"
            advice = "bound its input, or use a checkpoint from before it grew"
            yield Hit("error", examination.place(first), [first], cause, advice, onset=first)


def _is_spoiled(op: Op, examination: Examination) -> bool:
    """Masks and logarithms give minus infinity on purpose."""
    stats = examination.stats(op) if op.from_input else None
    return stats is not None and (math.isnan(stats.mean) or stats.mean == math.inf)


RULE = Rule("non-finite-values", check, holds_for_parts=True, precedence=0)
