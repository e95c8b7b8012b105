"""Tells a script that resumes its own run from one that loads pretrained weights."""

from __future__ import annotations

import ast
import re
from fnmatch import fnmatch
from pathlib import Path

from normaudit.findings import Location
from normaudit.project.outline import Function, Outline, ancestors, is_main_guard, last_name, parents_in

_WRITES_SECOND_ARGUMENT = ("save", "replace", "rename", "move", "copy", "copyfile")


def resumes_training(load: Location, file: str) -> bool:
    """Whether the line that reads `file` is optional, and the script saves that file or restores an optimizer."""
    tree = Outline(Path(load.file)).tree
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    here = (call for call in calls if call.lineno <= load.line <= (call.end_lineno or 0))
    read = next((call for call in here if last_name(call) == "load" and call.args), None)
    if read is None:
        return False
    holders = list(ancestors(read, parents_in(tree)))
    if not _is_optional(holders):
        return False
    saved = [call.args[1] for call in calls if last_name(call) in _WRITES_SECOND_ARGUMENT and len(call.args) > 1]
    patterns = [pattern for path in saved if (pattern := _name_pattern(path, tree))]
    if any(fnmatch(Path(file).name, pattern) for pattern in patterns):
        return True
    # A setting such as `args.checkpoint` is the same file each time. A variable or parameter need not be.
    if not isinstance(read.args[0], ast.Name) and ast.unparse(read.args[0]) in map(ast.unparse, saved):
        return True
    blocks = [getattr(node, part, None) for node in holders for part in ("body", "orelse")]
    block = next(b for b in blocks if isinstance(b, list) and any(node in holders for node in b))
    siblings = (ast.unparse(node) for node in block if isinstance(node, ast.Expr))
    return any(re.search(r"opt\w*\.load_state_dict\(", text, re.IGNORECASE) for text in siblings)


def _is_optional(holders: list[ast.AST]) -> bool:
    """A helper function may be called under a condition, or return early."""
    in_helper = any(isinstance(node, Function) and re.search("load|resum|restor", node.name) for node in holders)
    return in_helper or any(isinstance(node, ast.If | ast.Try) and not is_main_guard(node) for node in holders)


def _name_pattern(path: ast.expr, tree: ast.Module) -> str | None:
    """The file name that an expression gives, with * for what varies. None if that says too little."""
    pattern = re.sub(r"\{[^}]*\}|%[\d.]*[sdf]", "*", _text(path, tree)).rpartition("/")[2]
    return pattern if re.search(r"[^\W_]{2}", Path(pattern).stem) else None


def _text(node: ast.expr, tree: ast.Module) -> str:
    if isinstance(node, ast.Constant):
        return str(node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(_text(part, tree) for part in node.values)
    if isinstance(node, ast.BinOp):
        left, right = _text(node.left, tree), _text(node.right, tree)
        return left if isinstance(node.op, ast.Mod) else left + "/" * isinstance(node.op, ast.Div) + right
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "format":
        return _text(node.func.value, tree)
    if isinstance(node, ast.Call) and last_name(node) in ("join", "Path") and node.args:
        return _text(node.args[-1], tree)
    if isinstance(node, ast.Name):
        assigned = (n for n in ast.walk(tree) if isinstance(n, ast.Assign) and (n.end_lineno or 0) < node.lineno)
        values = [pair[1] for n in assigned for pair in _pairs(n) if last_name(pair[0]) == node.id]
        return _text(max(values, key=lambda value: value.lineno), tree) if values else "*"
    return "*"


def _pairs(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = node.targets[0], node.value
    unpacks = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
    return list(zip(target.elts, value.elts)) if unpacks else [(target, value)]  # type: ignore[attr-defined]
