"""Puts the input that a search found in place of a script's absent data, so that its loss can be computed."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from normaudit.dryrun.placeholders import SIZE
from normaudit.trace.unseen import holds_placeholder, is_placeholder


def lend(frame: FrameType, scope: ast.AST, given: dict[str, Any], found: dict[str, Any]) -> None:
    """`frame` led to a model's call with `given`, and the model runs on `found`. `scope` is the frame's code.

    The absent values that an input was computed from take its shape, as an image and its noise do a noisy image's.
    """
    variables = dict(frame.f_locals)
    absent = {id(value): found[name] for name, value in given.items() if name in found and _differs(value, found[name])}
    lent = {name: absent[id(value)] for name, value in variables.items() if id(value) in absent}
    for name, value in list(lent.items()):
        if isinstance(value, Tensor) and value.is_floating_point():
            sources = (one for one in _sources(name, scope, frame.f_lineno) if is_placeholder(variables.get(one)))
            lent = {source: value.clone() for source in sources if holds_placeholder(variables[source])} | lent
    rows = next((len(value) for value in lent.values() if isinstance(value, Tensor) and value.ndim), None)
    if rows and any(_has_made_up_rows(value) for value in given.values()):
        stale = {name: value for name, value in variables.items() if _has_made_up_rows(value)}
        lent = {name: value[torch.arange(rows) % SIZE] for name, value in stale.items()} | lent
    frame.f_locals.update(lent)


def _has_made_up_rows(value: Any) -> bool:
    return type(value) is Tensor and value.shape[:1] == (SIZE,)


def _differs(given: Any, found: Any) -> bool:
    """A tensor of the wrong shape was made with a placeholder's sizes."""
    are_tensors = isinstance(given, Tensor) and isinstance(found, Tensor)
    return given.shape != found.shape if are_tensors else holds_placeholder(given)


def _sources(name: str, scope: ast.AST, line: int) -> Iterator[str]:
    """The variables that went into one before a line, less those that are used as no tensor could be."""
    nodes = list(ast.walk(scope))
    holders = {node.value.id for node in nodes if _opens_a_container(node) and isinstance(node.value, ast.Name)}  # type: ignore[attr-defined]
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and node.lineno < line]
    wanted = {name}
    for assignment in sorted(assignments, key=lambda node: -node.lineno):
        if isinstance(target := assignment.targets[0], ast.Name) and target.id in wanted:
            called = {id(node.func) for node in ast.walk(assignment) if isinstance(node, ast.Call)}
            read = (node for node in ast.walk(assignment.value) if isinstance(node, ast.Name))
            wanted |= {node.id for node in read if id(node) not in called} - holders
    yield from wanted


def _opens_a_container(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and not hasattr(Tensor, node.attr))
