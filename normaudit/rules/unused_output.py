import ast
from collections import defaultdict
from collections.abc import Iterator

from normaudit.probe.examination import Examination
from normaudit.project.outline import Function, ancestors, parents_in
from normaudit.remedies import KeepResult
from normaudit.rules.rule import Hit, Rule
from normaudit.trace.activations import title_of
from normaudit.trace.graph import Op
from normaudit.trace.norms import title
from normaudit.trace.origins import call_at
from normaudit.trace.table import Kind, Trait


def check(examination: Examination) -> Iterator[Hit]:
    trace, calls = examination.trace, defaultdict(list)
    for op in trace.of(Kind.NORM, Kind.ACTIVATION):
        calls[op.site].append(op)
    for ops in calls.values():
        op = ops[0]
        if any(one.users or one in trace.kept for one in ops) or (
            op.has(Trait.GATE) and examination.is_returned(op.source)
        ):
            continue
        if statement := _dropping_statement(op):
            is_bare = isinstance(statement, ast.Expr)
            yield Hit(
                "warning",
                op.location,
                ops,
                f"the result of this {title(op) if op.kind is Kind.NORM else title_of(op)} is never used, "
                "so the model runs as if it were not there",
                "assign the result, since the call does not work in place" if is_bare else "pass it on, or remove it",
                repair=KeepResult() if is_bare else None,
            )


def _dropping_statement(op: Op) -> ast.stmt | None:
    """The user's own call of this function or layer, if no other branch or caller could read its result."""
    names = (
        [name for name in op.path.split(".") if not name.isdigit()][-1:] if op.module and not op.module._modules else []
    )
    found = call_at(op.site, op.name, *names)
    if found is None:
        return None
    call, parents = found[0], parents_in(found[1])
    statement = parents[call]
    if isinstance(statement, ast.Expr):
        return statement
    if not (isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name)):
        return None
    scope = next(node for node in ancestors(call, parents) if isinstance(node, Function | ast.Module))
    later = [
        n
        for n in ast.walk(scope)
        if isinstance(n, ast.Name) and n.id == target.id and n.lineno > (call.end_lineno or 0)
    ]
    first = min(
        later, key=lambda name: (_statement_of(name, parents).lineno, isinstance(name.ctx, ast.Store)), default=None
    )
    is_overwritten = first is not None and isinstance(first.ctx, ast.Store)
    if first is None or (is_overwritten and parents[_statement_of(first, parents)] is parents[statement]):
        return statement
    return None


def _statement_of(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.stmt:
    return next(other for other in ancestors(node, parents) if isinstance(other, ast.stmt))


RULE = Rule("unused-output", check, holds_for_parts=True)
