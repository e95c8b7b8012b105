"""Finds the code, outside the step that was rehearsed, that a fix would change the meaning of."""

from __future__ import annotations

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from normaudit.findings import AuditError, Location
from normaudit.project.index import Project
from normaudit.project.outline import Function, Outline, ancestors, last_name, parents_in

ORDER_ONLY = frozenset("argmax argmin argsort".split())
VALUES_AND_ORDER = frozenset("max min topk sort".split())
_UNAFFECTED = ORDER_ONLY | {"size", "shape", "dim", "ndim", "dtype", "device", "len"}
_SAME_VALUES = frozenset(
    "detach cpu cuda to data clone float numpy contiguous squeeze view reshape flatten permute transpose".split()
)
_MODEL_LIKE = re.compile(r"model|net|module|classifier|policy|actor|critic|discriminator", re.IGNORECASE)
_LOSS_LIKE = re.compile(r"loss|crit(?!ic)|entropy", re.IGNORECASE)
_TAKES_PROBABILITIES = re.compile(
    r"\b(BCELoss|binary_cross_entropy|NLLLoss|nll_loss|MSELoss|mse_loss|L1Loss|l1_loss)\b"
)
_EXPORTS = frozenset("save dump export trace script log_model".split())
_GETS_ANY_MODEL = re.compile(r"(torch|jit|pickle|joblib)\.load\(|import_module|__import__|instantiate|%run")
_NEEDS_BATCH_NORM = re.compile(r"isinstance\(.*BatchNorm|fuse_(conv|linear)_bn|fuse_modules|\.running_(mean|var)\b")


def probability_reader(project: Project, home: Path, makers: Collection[str]) -> Location | None:
    """The first line that may depend on the output's values, and not just on their order or through the loss.

    `makers` names the classes and functions that give the model, which is built in `home`. Doubt counts as a reader.
    """
    users = set(project.importers(home))
    unrelated = (o.path for o in project.readable if not any(map(project.is_training_script, project.closure(o.path))))
    users |= {path for path in unrelated if _GETS_ANY_MODEL.search(_raw_text(path))}
    for path in sorted(set().union(*map(project.closure, users))):
        try:
            line = min(_Flow(project, project.outline(path), makers).readers(), default=None)
        except AuditError:
            continue
        if line:
            return Location(str(path), line)
    return None


def batch_norm_users(project: Project, home: Path, executed: Collection[Path]) -> list[Location]:
    """The lines that look for BatchNorm, in the files that use the model and that training does not run."""
    return [
        Location(str(path), number)
        for path in sorted(set(project.importers(home)) - set(executed))
        for number, line in enumerate(project.outline(path).lines, 1)
        if _NEEDS_BATCH_NORM.search(line.partition("#")[0])
    ]


def _raw_text(path: Path) -> str:
    """With a notebook's magics, which its outline leaves out."""
    return path.read_text("utf-8", "replace")


class _Flow:
    def __init__(self, project: Project, outline: Outline, makers: Collection[str]) -> None:
        self.project, self.outline, self.makers = project, outline, makers
        self.parents = parents_in(outline.tree)
        self.followed: set[tuple[ast.AST, str]] = set()
        self.made_by: dict[str, set[str]] = defaultdict(set)  # the calls in the values that each variable is given
        for node in self.parents:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    calls = (part for part in ast.walk(node.value) if isinstance(part, ast.Call))
                    self.made_by[last_name(target)].update(map(last_name, calls))

    def readers(self) -> Iterator[int]:
        for call in (node for node in self.parents if isinstance(node, ast.Call) and node.args + node.keywords):
            callee = (
                call.func.value if isinstance(call.func, ast.Attribute) and call.func.attr == "forward" else call.func
            )
            if any(
                isinstance(node, ast.ClassDef) and node.name in self.makers for node in ancestors(call, self.parents)
            ):
                yield from self._follow(call) if last_name(callee) == "self" else ()
            elif self._may_be_the_model(callee):
                yield from self._follow(call)
            elif last_name(callee) in _EXPORTS and call.args and self._is_whole_model(call.args[0]):
                yield call.lineno  # whatever loads it is out of sight

    def _is_whole_model(self, node: ast.expr) -> bool:
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in ("eval", "cpu", "to")
        ):
            return self._is_whole_model(node.func.value)
        name = last_name(node) if isinstance(node, ast.Name | ast.Attribute) else ""
        made_by = self.made_by.get(name, set())
        return "state_dict" not in made_by and bool(_MODEL_LIKE.search(name) or not made_by.isdisjoint(self.makers))

    def _may_be_the_model(self, callee: ast.expr) -> bool:
        """Any variable that is called may be, unless it was given something else."""
        name = last_name(callee)
        made_by = self.made_by.get(name, set())
        if not made_by.isdisjoint(self.makers) or (isinstance(callee, ast.Call) and name in self.makers):
            return True
        is_other = any(maker[:1].isupper() and "Parallel" not in maker for maker in made_by)
        is_defined = self.project.definers(name) or f"def {name}(" in self.outline.code or hasattr(builtins, name)
        imported = self.outline.aliases.get(ast.unparse(callee).split(".")[0])
        from_library = imported and not self.project.resolve(imported.rpartition(".")[0] or imported, self.outline.path)
        if is_other or is_defined or from_library or _LOSS_LIKE.search(name):
            return False
        return isinstance(callee, ast.Name) or name in self.made_by or bool(_MODEL_LIKE.search(name))

    def _takes_logits(self, name: str) -> bool:
        losses = [kind for kind in self.made_by.get(name) or [name] if _LOSS_LIKE.search(kind)]
        is_torchs = name in self.made_by or "entropy" in name
        return bool(losses) and not _TAKES_PROBABILITIES.search(" ".join(losses) if is_torchs else self.outline.code)

    def _follow(self, value: ast.expr) -> Iterator[int]:
        parent = self.parents[value]
        if isinstance(parent, ast.Assign) and len(parent.targets) == 1 and isinstance(parent.targets[0], ast.Name):
            scope = next(node for node in ancestors(value, self.parents) if isinstance(node, Function | ast.Module))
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
        elif position or not self._takes_logits(name):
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
