"""Writes new inits into source."""

from __future__ import annotations

import ast
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from normaudit.project.outline import Function, last_name
from normaudit.rewrite.changes import CannotEdit, Reinitialize
from normaudit.rewrite.plan_init import ZEROS
from normaudit.rewrite.source_file import SourceFile
from normaudit.rewrite.source_scope import ModelSource, common_parent, expression, is_within
from normaudit.trace.origins import Site

_LOADS = ("load_state_dict", "load", "load_file", "from_pretrained", "copy_")
_ADDS = ("append", "extend", "insert", "add_module")
_HARMLESS = ("super", "setattr", "getattr", "hasattr", "print", "type")
_DRAWS = re.compile(r"(normal|uniform|constant|fill|zeros?|ones|orthogonal|sparse|eye)_?$")


def write_inits(source: ModelSource, inits: list[Reinitialize], narrowly: bool) -> list[Reinitialize]:
    """Edits each faulty call, which changes every parameter that it sets. Adds statements for the rest.

    `narrowly` keeps a call that suits most of its layers, and overrides it for the few that it does not.
    """
    by_site: dict[Site | None, list[Reinitialize]] = defaultdict(list)
    for change in inits:
        by_site[change.site].append(change)
    added, written = by_site.pop(None, []), []
    for site, changes in by_site.items():
        file, call = source.call(
            site, "normal", "uniform", "constant", "fill", "zeros", "xavier_uniform", "xavier_normal"
        )
        target = _initialised_by(file, call)
        paths = [
            f"{path}.{name}".lstrip(".")
            for path, part in source.parts.items()
            for name, at in part.inits.items()
            if at == site
        ]
        blameless = set(paths) - {change.path for change in changes}
        # A bias that harms hidden layers is often right for the output, as a prior.
        keeps_call = blameless and (changes[0].code == ZEROS or (narrowly and len(blameless) > 3 * len(changes)))
        if target is None or keeps_call:
            added += changes
            continue
        source.check_unshared(file, call)
        code = Counter(change.code for change in changes).most_common(1)[0][0]
        file.replace(call, file.with_nn(code).format(w=target))
        written += [replace(changes[0], path=path, code=code) for path in paths]
    if rest := [change for change in added if not _write_in_own_class(source, change, added)]:
        paths = [change.path for change in rest]
        source.after_construction(
            lambda file, variable: file.with_nn(_init_statements(source, rest, variable)),
            place=lambda file, start: _place(file, start, paths, narrowly and not _is_set_later(rest)),
        )
    return written + added


def _write_in_own_class(source: ModelSource, change: Reinitialize, planned: list[Reinitialize]) -> bool:
    """A block's own constructor is the place for an init that every one of its instances needs."""
    owner, _, name = change.path.rpartition(".")
    while owner and source.parts[owner].defined_at is None:
        owner, _, outer = owner.rpartition(".")
        name = f"{outer}.{name}"
    found = source.class_of(owner) if owner and not re.search(r"\b\d+\b", name) else None
    if found is None or change.scales:
        return False
    file, _, start = found
    instances = {
        f"{path}.{name}" for path, part in source.parts.items() if part.defined_at == source.parts[owner].defined_at
    }
    set_later = change.site is not None and not start.lineno <= change.site.location.line <= (start.end_lineno or 0)
    if set_later or not instances <= {one.path for one in planned if one.code == change.code}:
        return False
    code = file.with_nn(change.code).format(w=expression(start.args.args[0].arg, name))
    file.insert_after(_place(file, start, [name], not _is_set_later([change])), code)
    return True


def _is_set_later(changes: list[Reinitialize]) -> bool:
    return any(change.site or change.scales for change in changes)


def _place(file: SourceFile, start: Function, paths: list[str], at_once: bool) -> ast.stmt:
    """The statement that an init follows: the one that builds the layers, or else the last before any load."""
    names = {path.partition(".")[0] for path in paths}

    def builds(statement: ast.stmt) -> bool:
        assigned = (n for n in ast.walk(statement) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
        called = (
            n.func.value
            for n in ast.walk(statement)
            if isinstance(n, ast.Call) and isinstance(n.func, ast.Attribute) and n.func.attr in _ADDS
        )
        return not names.isdisjoint(map(last_name, (*assigned, *called)))

    built = max((number for number, statement in enumerate(start.body) if builds(statement)), default=None)
    if at_once and built is not None and not _may_load(file, start.body[built], set()):
        return start.body[built]
    later = range(1 if built is None else built + 1, len(start.body))
    load = next((number for number in later if _may_load(file, start.body[number], set())), len(start.body))
    if built is not None and _may_load(file, start.body[built], set()):
        raise CannotEdit(f"{file.path.name}:{start.body[built].lineno} builds the layers and may load their weights")
    return start.body[load - 1]


def _may_load(file: SourceFile, node: ast.AST, seen: set[ast.AST]) -> bool:
    """Itself, through this file's functions, or through another's that is handed the model."""
    for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
        name = last_name(call)
        own = [n for n in ast.walk(file.tree) if isinstance(n, Function) and n.name == name != "__init__"]
        is_handed = name not in _HARMLESS and any(ast.unparse(argument) == "self" for argument in call.args)
        fresh = [function for function in own if function not in seen]
        seen.update(fresh)
        if name in _LOADS or (is_handed and not own) or any(_may_load(file, function, seen) for function in fresh):
            return True
    return False


def _initialised_by(file: SourceFile, call: ast.Call) -> str | None:
    """The parameter in `init.normal_(w)` or `w.data.normal_()`, when that is a statement of its own."""
    if not isinstance(file.parents[call], ast.Expr) or not _DRAWS.search(last_name(call)):
        return None
    target = file.operand(call)
    return file.code(target).removesuffix(".data") if target else None


def _init_statements(source: ModelSource, changes: list[Reinitialize], variable: str) -> str:
    """Loops where they fit, so that the code still holds when the model's depth changes."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for change in changes:
        owner, _, name = change.path.rpartition(".")
        groups[change.code, source.parts[owner].kind if owner in source.parts else "", name].append(owner)
    lines = []
    for (code, kind, name), owners in groups.items():
        parent = common_parent(owners)
        same_kind = {path for path, part in source.parts.items() if part.kind == kind and is_within(path, parent)}
        items = {path for path in source.parts if path and path.rpartition(".")[0] == parent}
        tails = {owner.removeprefix(parent).lstrip(".").partition(".")[2] for owner in owners}
        if len(owners) > 2 and same_kind == set(owners) and source.parts[owners[0]].defined_at is None:
            lines += [
                f"for layer in {expression(variable, parent)}.modules():",
                f"    if isinstance(layer, nn.{kind}):",
            ]
            lines.append("        " + code.format(w=f"layer.{name}"))
        elif (
            len(owners) == len(items) > 2
            and len(tails) == 1
            and all(item.rpartition(".")[2].isdigit() for item in items)
        ):
            lines.append(f"for block in {expression(variable, parent)}:")
            lines.append("    " + code.format(w=expression("block", f"{tails.pop()}.{name}")))
        else:
            lines += _one_by_one(owners, name, code, variable)
    return "\n".join(lines)


def _one_by_one(owners: list[str], name: str, code: str, variable: str) -> Iterator[str]:
    """Evenly spaced layers of one container still get a loop, over a slice of it."""
    for parent, group in itertools.groupby(owners, key=lambda owner: owner.rpartition(".")[0]):
        paths = list(group)
        numbers = [int(tail) for path in paths if (tail := path.rpartition(".")[2]).isdigit()]
        steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
        if len(numbers) == len(paths) > 3 and len(steps) == 1 and min(steps) > 0:
            span = f"{numbers[0]}:{numbers[-1] + 1}:{steps.pop()}"
            yield f"for layer in {expression(variable, parent)}[{span}]:"
            yield "    " + code.format(w=f"layer.{name}")
        else:
            yield from (code.format(w=expression(variable, f"{path}.{name}")) for path in paths)
