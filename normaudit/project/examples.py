"""The arguments that a project's own README, examples and tests give a class or factory."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from normaudit.project.files import DOCUMENT_SUFFIXES
from normaudit.project.index import Project
from normaudit.project.outline import last_name

Arguments = dict[int | str, Any]  # by position or keyword


def example_arguments(project: Project, name: str) -> Arguments:
    """Of the call that spells out the most of them."""
    return max((found for code in _snippets(project, name) for found in _calls(code, name)), key=len, default={})


def _snippets(project: Project, name: str) -> Iterator[str]:
    for path in (
        path for path in project.files if path.suffix in DOCUMENT_SUFFIXES and f"{name}(" in project.text(path)
    ):
        yield from re.findall(r"(?ms)^```[^\n]*\n(.*?)^```", project.text(path))
    yield from (outline.text for outline in project.readable if f"{name}(" in outline.code)


def _calls(code: str, name: str) -> Iterator[Arguments]:
    try:
        nodes = list(ast.walk(ast.parse(code))) if name in code else []
    except (SyntaxError, ValueError):
        return
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)]
    counts = Counter(last_name(node.targets[0]) for node in assignments)
    variables = {last_name(n.targets[0]): n.value for n in assignments if counts[last_name(n.targets[0])] == 1}
    for call in (node for node in nodes if isinstance(node, ast.Call) and last_name(node) == name):
        found: Arguments = {}
        given: Arguments = dict(enumerate(call.args))
        for key, value in (given | {keyword.arg or "": keyword.value for keyword in call.keywords}).items():
            with suppress(ValueError, TypeError):
                found[key] = ast.literal_eval(variables.get(value.id, value) if isinstance(value, ast.Name) else value)
        yield found
