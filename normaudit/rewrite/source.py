"""Applies a plan to source files."""

from __future__ import annotations

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from normaudit.project.outline import last_name
from normaudit.rewrite.changes import (
    Change,
    Convert,
    DropLast,
    NormalizeRecurrent,
    Plan,
    Reinitialize,
    SetArgument,
    SwapActivation,
    SwapNorm,
    Unsafe,
)
from normaudit.rewrite.live import ACTIVATIONS
from normaudit.rewrite.plan_init import ZEROS
from normaudit.rewrite.source_file import SourceFile
from normaudit.rewrite.source_norms import STYLES, Style, write_swaps
from normaudit.rewrite.source_scope import ModelSource, common_parent, expression, is_within
from normaudit.trace.origins import Site

_DRAWS = re.compile(r"(normal|uniform|constant|fill|zeros?|ones|orthogonal|sparse|eye)_?$")


def write_plan(source: ModelSource, plan: Plan, style: Style) -> Plan:
    """Makes the edits in the workspace. Gives the plan as written, with what could not be written declined."""
    written = replace(plan, changes=[], declined=list(plan.declined), notes=list(plan.notes))
    swaps = [change for change in plan.changes if isinstance(change, SwapNorm)]
    conversions = [change for change in plan.changes if isinstance(change, Convert)]
    by_finding: dict[int, list[Change]] = defaultdict(list)
    for change in plan.changes:
        if not isinstance(change, SwapNorm | Convert):
            by_finding[id(change.finding or change)].append(change)

    def attempt(changes: list[Change], write: Callable[[], list[Change] | None]) -> None:
        state = source.workspace.state()
        try:
            written.changes += write() or changes
        except Unsafe as reason:
            source.workspace.restore(state)
            for change in changes:
                written.decline(str(reason), change.finding, (change.path,) if change.path else ())

    def convert() -> None:
        write_swaps(source, swaps, style)
        for conversion in conversions:
            source.after_construction(partial(_conversion, conversion), late=style == "afterwards")

    if swaps or conversions:
        attempt([*conversions, *swaps], convert)
    for changes in by_finding.values():
        attempt(changes, partial(_write_repair, source, changes, style))
    if not written.changes:
        written.notes = []
    return written


def _conversion(change: Convert, file: SourceFile, variable: str) -> str:
    arguments = "".join(
        f"    {name}={json.dumps(value, indent=4)},\n".replace("\n", "\n    ").removesuffix("    ")
        for name, value in change.arguments.items()
    )
    return f"{file.imported('normaudit.nn', change.function)}(\n    {variable},\n{arguments})"


def _write_repair(source: ModelSource, changes: list[Change], style: Style) -> list[Change]:
    inits = [change for change in changes if isinstance(change, Reinitialize)]
    others = [change for change in changes if not isinstance(change, Reinitialize)]
    for change in others:
        if isinstance(change, SetArgument):
            _check_whole_line(source, change, others)
            _set_argument(source, change)
        elif isinstance(change, SwapActivation):
            _check_whole_line(source, change, others)
            _swap_activation(source, change)
        elif isinstance(change, NormalizeRecurrent):
            file, call = source.constructor(change.path)
            source.check_unshared(file, call)
            file.replace(call.func, file.imported("normaudit.nn", f"LayerNorm{change.old}"))
        elif isinstance(change, DropLast):
            file, call = source.call(Site(change.loader), "DataLoader")
            if "loader" not in last_name(call).lower():
                raise Unsafe(f"a library makes the loader at {change.loader}")
            _put_argument(file, call, "drop_last", None, "True")
    return [*others, *_write_inits(source, inits, narrowly=style == STYLES[0])]


def _check_whole_line(source: ModelSource, change: SetArgument | SwapActivation, planned: list[Change]) -> None:
    if not change.call and not set(source.built_with(change.path)) <= {one.path for one in planned}:
        raise Unsafe("the same line also builds layers that must stay as they are")


def _put_argument(file: SourceFile, call: ast.Call, name: str, position: int | None, text: str) -> None:
    if given := file.argument(call, name, position):
        file.replace(given, text)
    elif any(keyword.arg is None for keyword in call.keywords) and name != "drop_last":
        raise Unsafe(f"the arguments at {file.path.name}:{call.lineno} are unpacked from a dict")
    else:
        file.add_keyword(call, f"{name}={text}")


def _is_method(file: SourceFile, call: ast.Call) -> bool:
    """`x.relu()`, as against `F.relu(x)`."""
    if not isinstance(call.func, ast.Attribute):
        return False
    head = call.func.value
    while isinstance(head, ast.Attribute):
        head = head.value
    modules = {
        alias.asname or alias.name.split(".")[0]
        for n in ast.walk(file.tree)
        if isinstance(n, ast.Import | ast.ImportFrom)
        for alias in n.names
    }
    return not (isinstance(head, ast.Name) and head.id in modules)


def _set_argument(source: ModelSource, change: SetArgument) -> None:
    file, call = source.call(change.call.site, change.call.name) if change.call else source.constructor(change.path)
    source.check_unshared(file, call)
    position = change.position - 1 if change.call and change.position and _is_method(file, call) else change.position
    given = file.argument(call, change.name, position)
    text = change.value if isinstance(change.value, str) else repr(change.value)
    if change.remove and given is not None and call.args[-1:] == [given] and len(call.args) > 1:
        file.splice((file.span(call.args[-2])[1], file.span(given)[1]), "")
    elif given is not None and change.old is not None and (constant := _constant_behind(file, given, change.old)):
        file.replace(constant, text)
    else:
        _put_argument(file, call, change.name, position, text)


def _constant_behind(file: SourceFile, given: ast.expr, value: object) -> ast.Constant | None:
    """The one place in the file that gives this value to this name, so that the setting is not left stale."""
    name = (
        given.slice.value
        if isinstance(given, ast.Subscript) and isinstance(given.slice, ast.Constant)
        else last_name(given)
    )
    literals = (
        n for n in ast.walk(file.tree) if isinstance(n, ast.Constant) and n.value == value and isinstance(value, float)
    )
    found = [
        n
        for n in literals
        if name and re.search(rf"{re.escape(str(name))}\W*(\w+\W*)?$", file.text[: file.span(n)[0]][-80:])
    ]
    return found[0] if len(found) == 1 else None


def _swap_activation(source: ModelSource, change: SwapActivation) -> None:
    if change.gives_logits and (reader := source.probability_reader()):
        raise Unsafe(f"{reader} may read the model's output as probabilities")
    name, arguments = ACTIVATIONS[change.to]
    if not change.call:
        file, call = source.constructor(change.path)
        source.check_unshared(file, call)
        file.replace(call, file.with_nn(f"nn.{name}({', '.join(map(str, arguments))})"))
        return
    file, call = source.call(change.call.site, change.call.name)
    source.check_unshared(file, call)
    if last_name(call).rstrip("_") != change.call.name or isinstance(file.parents[call], ast.Expr):
        raise Unsafe(f"the {change.old} at {file.path.name}:{call.lineno} is not a plain call")
    is_layer = change.call.owner != change.path
    operand = (
        call.func.value
        if isinstance(call.func, ast.Attribute) and not is_layer and _is_method(file, call)
        else next(iter(call.args), None)
    )
    if operand is None:
        raise Unsafe(f"the {change.old} at {file.path.name}:{call.lineno} is not a plain call")
    text = file.code(operand)
    if change.to:
        functional = "F" if re.search(r"functional as F\b", file.text) else file.with_nn("nn.functional")
        text = f"{functional}.{change.to}({', '.join([text, *map(str, arguments)])})"
    elif not isinstance(operand, ast.Name | ast.Call | ast.Attribute | ast.Subscript) and not isinstance(
        file.parents[call], ast.stmt
    ):
        text = f"({text})"
    file.replace(call, text)


def _write_inits(source: ModelSource, inits: list[Reinitialize], narrowly: bool) -> list[Reinitialize]:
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
        source.after_construction(lambda file, variable: file.with_nn(_init_statements(source, rest, variable)))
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
    file.insert_after(start.body[-1], file.with_nn(change.code).format(w=expression(start.args.args[0].arg, name)))
    return True


def _initialised_by(file: SourceFile, call: ast.Call) -> str | None:
    """The parameter in `init.normal_(w)` or `w.data.normal_()`, when that is a statement of its own."""
    if not isinstance(file.parents[call], ast.Expr) or not _DRAWS.search(last_name(call)):
        return None
    target = (
        call.func.value
        if isinstance(call.func, ast.Attribute) and _is_method(file, call)
        else next(iter(call.args), None)
    )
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
            lines += [code.format(w=expression(variable, f"{owner}.{name}")) for owner in owners]
    return "\n".join(lines)
