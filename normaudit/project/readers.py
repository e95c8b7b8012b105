"""Finds code that reads a model's output as probabilities, so that a fix does not turn them into logits unnoticed."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from normaudit.findings import AuditError, Location
from normaudit.project.index import Project
from normaudit.project.outline import Function, Outline, last_name

ORDER_ONLY = frozenset("argmax argmin argsort".split())
VALUES_AND_ORDER = frozenset("max min topk sort".split())
_UNAFFECTED = ORDER_ONLY | {"size", "shape", "dim", "ndim", "dtype", "device", "len"}
_SAME_VALUES = frozenset(
    "detach cpu cuda to data clone float numpy contiguous squeeze view reshape flatten permute transpose".split()
)
_MODEL_LIKE = re.compile(r"model|net|module|classifier|policy|actor|critic|discriminator", re.IGNORECASE)
_LOSS_LIKE = re.compile(r"loss|criterion|entropy", re.IGNORECASE)
_TAKES_PROBABILITIES = re.compile(
    r"\b(BCELoss|binary_cross_entropy|NLLLoss|nll_loss|MSELoss|mse_loss|L1Loss|l1_loss)\b"
)


def probability_reader(project: Project, home: Path, makers: Collection[str]) -> Location | None:
    """The first line that may depend on the output's values, and not just on their order or through the loss.

    `makers` names the classes and functions that give the model, which is built in `home`. Doubt counts as a reader.
    """
    importers = [outline.path for outline in project.readable if home in project.closure(outline.path)]
    for path in sorted({home}.union(*map(project.closure, importers))):
        try:
            line = min(_Flow(project, project.outline(path), makers).readers(), default=None)
        except AuditError:
            continue
        if line:
            return Location(str(path), line)
    return None


class _Flow:
    def __init__(self, project: Project, outline: Outline, makers: Collection[str]) -> None:
        self.project, self.outline, self.makers = project, outline, makers
        self.parents = {child: node for node in ast.walk(outline.tree) for child in ast.iter_child_nodes(node)}
        self.followed: set[tuple[ast.AST, str]] = set()

    def readers(self) -> Iterator[int]:
        holders, others = self._variables()
        for call in (node for node in self.parents if isinstance(node, ast.Call)):
            callee = (
                call.func.value if isinstance(call.func, ast.Attribute) and call.func.attr == "forward" else call.func
            )
            name = last_name(callee)
            in_model = any(isinstance(node, ast.ClassDef) and node.name in self.makers for node in self._around(call))
            if in_model:
                calls_model = name == "self"
            else:
                calls_model = name in holders or (name not in others and self._sounds_like_a_model(name, callee))
            if calls_model and call.args + call.keywords:
                yield from self._follow(call)

    def _sounds_like_a_model(self, name: str, callee: ast.expr) -> bool:
        """A variable or attribute, as against a class or function with such a name."""
        head = ast.unparse(callee).split(".")[0]
        is_defined = self.project.definers(name) or head in self.outline.aliases or f"def {name}(" in self.outline.code
        return bool(_MODEL_LIKE.search(name)) and not is_defined and not _LOSS_LIKE.search(name)

    def _variables(self) -> tuple[set[str], set[str]]:
        """The names that are given this model, and those that are given another of the project's classes."""
        holders, others = set(), set()
        for node in self.parents:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                names = {last_name(target) for target in getattr(node, "targets", None) or [node.target]}  # type: ignore[union-attr]
                called = {last_name(part) for part in ast.walk(node.value) if isinstance(part, ast.Call)}
                if not called.isdisjoint(self.makers):
                    holders |= names
                elif any(name[:1].isupper() and self.project.definers(name) for name in called):
                    others |= names
        return holders, others

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def _follow(self, value: ast.expr) -> Iterator[int]:
        parent = self.parents[value]
        if isinstance(parent, ast.Assign) and len(parent.targets) == 1 and isinstance(parent.targets[0], ast.Name):
            scope = next(node for node in self._around(value) if isinstance(node, Function | ast.Module))
            yield from self._follow_name(scope, parent.targets[0].id)
        elif isinstance(parent, ast.Subscript) and parent.value is value:
            yield from self._follow(parent)
        elif isinstance(parent, ast.Attribute):
            call = self.parents[parent]
            yield from self._apply(parent.attr, call if isinstance(call, ast.Call) and call.func is parent else parent)
        elif isinstance(parent, ast.Call) and value in parent.args:
            yield from self._pass(parent, parent.args.index(value))
        elif not isinstance(parent, ast.Expr):
            yield value.lineno

    def _follow_name(self, scope: ast.AST, name: str) -> Iterator[int]:
        if (scope, name) not in self.followed:
            self.followed.add((scope, name))
            for node in ast.walk(scope):
                if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                    yield from self._follow(node)

    def _pass(self, call: ast.Call, position: int) -> Iterator[int]:
        name = last_name(call)
        helper = self.outline.definitions.get(name)
        if isinstance(helper, Function) and position < len(helper.args.args):
            yield from self._follow_name(helper, helper.args.args[position].arg)
        elif position or not _LOSS_LIKE.search(name) or _TAKES_PROBABILITIES.search(self.outline.code):
            yield from self._apply(name, call)

    def _apply(self, name: str, result: ast.expr) -> Iterator[int]:
        if name in _SAME_VALUES:
            yield from self._follow(result)
        elif name not in _UNAFFECTED and not (name in VALUES_AND_ORDER and self._keeps_only_indices(result)):
            yield result.lineno

    def _keeps_only_indices(self, pair: ast.expr) -> bool:
        parent = self.parents[pair]
        if isinstance(parent, ast.Assign):
            return ast.unparse(parent.targets[0]).lstrip("(").startswith("_,")
        return isinstance(parent, ast.expr) and ast.unparse(parent).endswith(("[1]", ".indices"))
