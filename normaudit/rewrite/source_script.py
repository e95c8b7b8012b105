"""Edits to the training script around a model: its loader, its loss and its modes."""

from __future__ import annotations

import ast
import itertools

from normaudit.findings import Location
from normaudit.project.outline import Function, last_name
from normaudit.rewrite.changes import CannotEdit, DropLast, SetMode, UndoSquash
from normaudit.rewrite.source_file import SourceFile
from normaudit.rewrite.source_scope import ModelSource
from normaudit.trace.origins import Site

# A probability can underflow to zero, where the logarithm and its gradient are not finite.
_LOG, _LOGIT = "clamp_min(1e-12).log()", "logit(1e-7)"


def drop_last(source: ModelSource, change: DropLast) -> None:
    """A helper that also makes other loaders drops the last batch only for the one that trains."""
    file, call = source.call(Site(change.loader), "DataLoader")
    if "loader" not in last_name(call).lower():
        raise CannotEdit(f"a library makes the loader at {change.loader}")
    made = [one for run in source.runs for one in run.transcript.loaders if one.stack[0].location == change.loader]
    helper = next((node for node in file.ancestors(call) if isinstance(node, Function)), None)
    calls = (node for other in source.user_files() for node in ast.walk(other.tree) if isinstance(node, ast.Call))
    callers = sum(last_name(node) == helper.name for node in calls) if helper and helper.args.args else 1
    shuffle = file.argument(call, "shuffle", 2)
    if all(one.only_trains for one in made) and callers <= len({one.stack[1:2] for one in made}):
        value = "True"
    elif shuffle and not isinstance(shuffle, ast.Constant) and all(one.shuffled == one.only_trains for one in made):
        value = file.code(shuffle)
    elif helper and not helper.args.kwarg and not file.argument(call, "drop_last", 8):
        value = "drop_last"
        _add_parameter(file, helper, "drop_last: bool = False" if file.is_typed else "drop_last=False")
        for site in {one.stack[1] for one in made if one.only_trains and one.stack[1:]}:
            caller, asking = source.call(site, helper.name)
            caller.add_keyword(asking, "drop_last=True")
    else:
        raise CannotEdit(f"{change.loader} also makes loaders that must keep every sample")
    file.put_argument(call, "drop_last", 8, value)


def _add_parameter(file: SourceFile, function: Function, text: str) -> None:
    nodes = [node for node in ast.iter_child_nodes(function.args) if hasattr(node, "lineno")]
    if not nodes:
        raise CannotEdit(f"{function.name} takes no arguments, and makes several loaders")
    file.insert(max(file.span(node)[1] for node in nodes), f", {text}")


def set_mode(source: ModelSource, change: SetMode) -> None:
    """Around the largest block that holds the evaluation and no training."""
    file, call = source.call(change.site, "model", "net")
    is_method = isinstance(call.func, ast.Attribute) and last_name(call) in source.parts[""].methods
    model = file.code(call.func.value if is_method else call.func)  # type: ignore[attr-defined]
    blocks = list(itertools.takewhile(lambda node: not isinstance(node, Function | ast.Module), file.ancestors(call)))
    if change.training:
        scope = file.ancestors(call)[len(blocks)]
        here = (
            n for n in ast.walk(scope) if isinstance(n, ast.stmt) and change.after == Location(str(file.path), n.lineno)
        )
        if (evaluation := next(here, None)) is None:
            raise CannotEdit("the evaluation is not started by the function that trains")
        around = (n for n in file.ancestors(evaluation) if n not in file.ancestors(call) and not isinstance(n, ast.If))
        return file.insert_after([evaluation, *around][-1], f"{model}.train()")  # type: ignore[arg-type]
    trains = {place.line for place in change.steps if place.file == str(file.path)}
    statements = (node for node in blocks if isinstance(node, ast.stmt) and not isinstance(node, ast.If))
    block = [node for node in statements if trains.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1))][-1]
    if change.restores and any(isinstance(node, ast.Return) for node in ast.walk(block)):
        raise CannotEdit("the evaluation returns before train mode could be restored")
    file.insert_before(block, f"{model}.eval()")
    if change.restores:
        file.insert_after(block, f"{model}.train()")


def undo_squash(source: ModelSource, change: UndoSquash) -> None:
    """Gives each loss the logits back, in validation too. The model's output stays as it is."""
    sites = set(change.losses)
    feeding: dict[Site, set[object]] = {}
    for run in source.runs:
        for site, squashes in run.transcript.logit_takers.items():
            feeding.setdefault(site, set()).update(squash and squash.spec.name for squash in squashes)
            if any(squash and squash.site == change.squash for squash in squashes) and _is_loss(source, site, change):
                sites.add(site)
    for site in sorted(sites, key=lambda site: (site.location, site.end or ())):
        if feeding.get(site, set()) - {change.old}:
            if site in change.losses:
                raise CannotEdit(f"{site.location} is also given logits")
            continue
        file, call = source.call(site, change.loss, "criterion")
        argument = file.operand(call) if last_name(call) == change.loss else file.argument(call, "input", 0)
        if argument is None:
            raise CannotEdit(f"the input of the loss at {site.location} is not among its arguments")
        if isinstance(argument, ast.Call) and last_name(argument) == change.old and (inner := file.operand(argument)):
            file.replace(argument, file.bracketed(inner))
        else:
            inverse = _LOG if change.old == "softmax" and change.over_classes else _LOGIT
            file.replace(argument, f"{file.bracketed(argument)}.{inverse}")


def _is_loss(source: ModelSource, site: Site, change: UndoSquash) -> bool:
    """Another loss, and not a second softmax that is only printed."""
    return source.workspace.holds(site.location.file) and last_name(source.call(site, change.loss)[1]) not in (
        "softmax",
        "sigmoid",
    )
