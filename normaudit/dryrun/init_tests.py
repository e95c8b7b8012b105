"""Follows the code that picks layers by their class to draw their weights, to find where it picks none."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict

from torch import nn

from normaudit.dryrun.instrument import RUNTIME
from normaudit.findings import Location
from normaudit.project.outline import Function, last_name

_DRAWS = ("normal", "uniform", "orthogonal")  # the endings of torch's random inits
_MAX_NOTED = 200


class InitTests:
    def __init__(self) -> None:
        self._tested: dict[Location, list[nn.Module]] = defaultdict(list)
        self._matched: set[Location] = set()

    def note(self, line: int, matched: bool) -> None:
        frame = sys._getframe(1)
        place = Location(frame.f_code.co_filename, line)
        if matched:
            self._matched.add(place)
        elif place not in self._matched and len(self._tested[place]) < _MAX_NOTED:
            self._tested[place] += [value for value in frame.f_locals.values() if isinstance(value, nn.Module)]

    def idle_for(self, model: nn.Module) -> tuple[Location, ...]:
        parts = set(model.modules())
        return tuple(p for p, tested in self._tested.items() if p not in self._matched and not parts.isdisjoint(tested))


def note_init_tests(tree: ast.Module) -> ast.Module:
    """In each function or loop, the tests that lead to a random init count as one, under the line of the first."""
    for node in ast.walk(tree):
        if not isinstance(node, Function | ast.For):
            continue
        branches = [branch for part in node.body for branch in _branches(part) if _draws(branch.body)]
        if branches and all(_names_a_layer(branch.test) for branch in branches):
            first = next(part for part in node.body if branches[0] in _branches(part))
            for branch in branches:
                branch.body.insert(0, _note(first, branch.body[0], True))
            node.body.insert(node.body.index(first), _note(first, first, False))
    return tree


def _branches(node: ast.stmt) -> list[ast.If]:
    if not isinstance(node, ast.If):
        return []
    return [node, *(branch for part in node.orelse for branch in _branches(part))]


def _draws(body: list[ast.stmt]) -> bool:
    calls = (part for node in body for part in ast.walk(node) if isinstance(part, ast.Call))
    return any(last_name(call).rstrip("_").endswith(_DRAWS) for call in calls)


def _names_a_layer(test: ast.expr) -> bool:
    """One of torch's own, as a class or as text. A project's own layers are often optional."""
    texts = (part.value for part in ast.walk(test) if isinstance(part, ast.Constant) and isinstance(part.value, str))
    is_named = any(
        text and any(text.lower() in name.lower() for name in vars(nn) if name[0].isupper()) for text in texts
    )
    return is_named or any(isinstance(vars(nn).get(last_name(part)), type) for part in ast.walk(test))


def _note(test: ast.stmt, at: ast.stmt, matched: bool) -> ast.stmt:
    statement = ast.parse(f"{RUNTIME}.init_tests.note({test.lineno}, {matched})").body[0]
    for part in ast.walk(statement):
        ast.copy_location(part, at)
    return statement
