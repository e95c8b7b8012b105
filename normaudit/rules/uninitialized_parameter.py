from collections.abc import Iterator

from normaudit.findings import Evidence
from normaudit.probe.examination import Examination
from normaudit.remedies import Redraw
from normaudit.rules.rule import Hit, Rule, always
from normaudit.trace.origins import built_at, registered_at
from normaudit.trace.table import Kind


def check(examination: Examination) -> Iterator[Hit]:
    for op in examination.trace.ops:
        if op.kind is Kind.PARAMETER and op.path in examination.unwritten:
            path, _, name = op.path.rpartition(".")
            owner, share = examination.model.get_submodule(path), examination.unwritten[op.path]
            yield Hit(
                "error",
                registered_at(owner, name) or built_at(owner),
                [op],
                f"{op.path if share == 1 else f'{share:.0%} of {op.path}'} is never "
                "written, so it holds whatever was in memory",
                "initialise it with one of torch.nn.init's functions",
                {"parameter": op.path, "share": share},
                repair=Redraw(),
                modules=[path],
            )


RULE = Rule(
    "uninitialized-parameter",
    check,
    needs={Evidence.WEIGHTS: always, Evidence.VALUES: always},
    holds_for_parts=True,
    judges_init=True,
)
