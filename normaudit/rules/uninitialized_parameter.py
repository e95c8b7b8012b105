from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.rules.hit import Hit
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
                action="init",
                modules=[path],
            )
