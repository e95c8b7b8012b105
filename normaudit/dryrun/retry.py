"""Saves a call from the failure of one of its arguments, so that absent data costs only the data."""

from __future__ import annotations

import ast
import copy
import inspect
from types import FrameType
from typing import Any

from normaudit.dryrun.instrument import RUNTIME, follow_placeholders
from normaudit.dryrun.placeholders import placeholder_for
from normaudit.findings import Gap
from normaudit.trace import frames


def call_with_placeholders(call: ast.Call, frame: FrameType, gap: Gap) -> Any:
    """Raises if no argument fails, or if the function is one in which a placeholder could not be followed."""
    scope = {**frame.f_globals, **frame.f_locals}

    def run(node: ast.expr) -> Any:
        tree = ast.fix_missing_locations(follow_placeholders(ast.Expression(copy.deepcopy(node))))
        return eval(compile(tree, frame.f_code.co_filename, "eval"), scope)

    def named(value: Any, node: ast.expr) -> ast.expr:
        scope[name := f"{RUNTIME}{len(scope)}"] = value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def retried(node: ast.expr) -> Any:
        if not isinstance(node, ast.Call) or not _can_be_followed(function := run(node.func)):
            raise LookupError
        failed: list[ast.expr] = []

        def settled(argument: ast.expr, name: str) -> ast.expr:
            for attempt in () if isinstance(argument, ast.Starred) else (run, retried):
                try:
                    return named(attempt(argument), argument)
                except Exception:  # noqa: BLE001  (the user's code can raise anything)
                    failed.append(argument)
            return named(placeholder_for(name, gap=gap), argument) if argument in failed else argument

        again = copy.copy(node)
        again.func, again.args = named(function, node.func), [settled(arg, "argument") for arg in node.args]
        again.keywords = [ast.keyword(k.arg, settled(k.value, k.arg or "arguments")) for k in node.keywords]
        if not failed:
            raise LookupError
        return run(again)

    return retried(call)


def _can_be_followed(function: Any) -> bool:
    """The user's own functions, and the classes of any library."""
    if isinstance(function, type):
        return function.__module__ != "builtins"
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isroutine(function) else None
    return code is not None and frames.is_users(code.co_filename)
