"""The top-level models of a file: its classes and factories, not their blocks."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from normaudit.findings import AuditError, Location, relative_path
from normaudit.project.index import Project
from normaudit.project.outline import TRAINS, Function, Outline, last_name, statements

_MODEL_BASE = re.compile(r"(?<!Data)Module$|^Sequential$|^LightningModule$|PreTrainedModel$|^ModelMixin$")
_MODEL_LIBRARY = re.compile(
    r"^(torchvision\.models|timm|transformers|diffusers|segmentation_models\w*|monai\.networks)\b"
)
_MODEL_MAKERS = {"Sequential", "create_model"}
_NOT_A_MODEL = re.compile(
    r"Config|Tokenizer|Processor|Weights|Arguments|Trainer|Collator|Scheduler|transform|optim|loss", re.I
)


@dataclass(frozen=True)
class Candidate:
    """A name to audit. An empty one stands for whatever models the file trains or leaves in variables."""

    file: Path
    name: str = ""
    line: int = 1
    explicit: bool = False
    needs_arguments: bool = False
    module: str | None = None  # for `package.module:callable`

    @property
    def location(self) -> Location | None:
        return None if self.module else Location(str(self.file), self.line)

    @property
    def target(self) -> str:
        return ":".join(filter(None, (self.module or relative_path(self.file), self.name)))


class ModelFinder:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._makers: dict[Path, dict[str, ast.ClassDef | Function]] = {}

    def candidates(self, file: Path) -> list[Candidate]:
        outline = self.project.outline(file)
        makers = self.makers(file)
        blocks = {word for name, node in makers.items() for word in outline.words_of(node) - {name} if word in makers}
        return [self.named(file, name) for name in makers if name not in blocks] or [
            self.named(file, name) for name in list(makers)[-1:]
        ]

    def named(self, file: Path, name: str, explicit: bool = False) -> Candidate:
        node = self.project.outline(file).definitions.get(name)
        return Candidate(file, name, node.lineno if node else 1, explicit, node is not None and _needs_arguments(node))

    def is_leftover(self, candidate: Candidate) -> bool:
        """Whether nothing names it, though something names another class of its file: a block that fell out of use."""
        named = {name for name in self.makers(candidate.file) if self._is_named(candidate.file, name)}
        return bool(named) and candidate.name not in named

    def is_for_users_only(self, candidate: Candidate) -> bool:
        """Whether it is a factory that no training script can reach, as those of a `hubconf.py` are."""
        project, file = self.project, candidate.file
        is_factory = isinstance(project.outline(file).definitions.get(candidate.name), Function)
        return is_factory and not any(file in project.closure(script) for script in project.training_scripts)

    def _is_named(self, file: Path, name: str) -> bool:
        project, outline = self.project, self.project.outline(file)
        word = re.compile(rf"\b{name}\b")
        at_home = len(word.findall(outline.code)) > len(word.findall(outline.source_of(outline.definitions[name])))
        others = (o for o in project.readable if name in o.words and name not in o.definitions)
        return at_home or any(file in project.closure(o.path) for o in others) or bool(project.configs_naming(name))

    def has_model_variable(self, file: Path) -> bool:
        outline = self.project.outline(file)
        assigned = (n.value for n in statements(outline.tree.body) if isinstance(n, ast.Assign | ast.AnnAssign))
        return any(value and self._makes_model(value, outline, {}) for value in assigned)

    def blocks_across(self, candidates: list[Candidate], files: list[Path]) -> set[Candidate]:
        """The candidates that a model class in another file builds on."""
        by_name: dict[str, list[Candidate]] = {}
        for candidate in candidates:
            by_name.setdefault(candidate.name, []).append(candidate)
        blocks = set()
        for file in files:
            outline = self.project.outline(file)
            if foreign := outline.words.intersection(by_name).difference(outline.definitions):
                used = {name for node in self.makers(file).values() for name in foreign & outline.words_of(node)}
                blocks |= {c for name in used for c in by_name[name] if c.file in self.project.closure(file)}
        return blocks

    def makers(self, file: Path) -> dict[str, ast.ClassDef | Function]:
        """The file's module classes, and its functions that return a module."""
        if file not in self._makers:
            found = self._makers[file] = {}
            outline = self.project.outline(file)
            pending = dict(outline.definitions)
            while fresh := [name for name, node in pending.items() if self._is_maker(node, outline)]:
                found.update((name, pending.pop(name)) for name in fresh)
            self._makers[file] = dict(sorted(found.items(), key=lambda item: item[1].lineno))
        return self._makers[file]

    def _is_maker(self, node: ast.ClassDef | Function, outline: Outline) -> bool:
        if isinstance(node, ast.ClassDef):
            methods = {part.name for part in node.body if isinstance(part, Function)}
            if "backward" in methods:
                return False
            return any(_MODEL_BASE.search(last_name(b)) or self._is_known(b, outline) for b in node.bases) or bool(
                node.bases and methods & {"forward", "training_step"} and "__init__" in methods
            )
        body = list(statements(node.body))
        returned = [part.value for part in body if isinstance(part, ast.Return) and part.value]
        if not returned:
            return False
        assigned: dict[str, list[ast.expr]] = {}
        for part in body:
            if isinstance(part, ast.Assign) and isinstance(part.targets[0], ast.Name):
                assigned.setdefault(part.targets[0].id, []).append(part.value)
        return any(self._makes_model(v, outline, assigned) for v in returned) and not TRAINS.search(
            outline.source_of(node)
        )

    def _makes_model(self, value: ast.expr, outline: Outline, assigned: dict[str, list[ast.expr]]) -> bool:
        if isinstance(value, ast.Name):
            rest = {name: values for name, values in assigned.items() if name != value.id}
            return any(self._makes_model(option, outline, rest) for option in assigned.get(value.id, ()))
        if not isinstance(value, ast.Call):
            return False
        callee = value.func
        if isinstance(callee, ast.Attribute) and callee.attr in ("to", "cuda", "apply", "train", "eval", "float"):
            return self._makes_model(callee.value, outline, assigned)
        if last_name(callee) in _MODEL_MAKERS or self._is_known(callee, outline):
            return True
        # Builders such as timm's take the class as an argument.
        return (
            bool(value.args)
            and isinstance(self._makers.get(outline.path, {}).get(last_name(value.args[0])), ast.ClassDef)
            and (
                isinstance(value.args[0], ast.Name) and last_name(callee) not in ("isinstance", "issubclass", "partial")
            )
        )

    def _is_known(self, reference: ast.expr, outline: Outline) -> bool:
        """Whether a name refers to a model class or factory of this project or of a model library."""
        name, head = last_name(reference), reference
        while isinstance(head, ast.Attribute):
            head = head.value
        if not isinstance(head, ast.Name):
            return False
        if head is reference and name in outline.definitions:
            return name in self._makers.get(outline.path, {})
        imported = outline.aliases.get(head.id)
        if imported is None:
            return head is reference and "*" in outline.aliases and self._defined_in_imports(name, outline)
        dotted = imported + ast.unparse(reference)[len(head.id) :]
        if _MODEL_LIBRARY.match(dotted) and self.project.resolve(dotted.split(".")[0], outline.path) is None:
            return not _NOT_A_MODEL.search(dotted.split(".", 1)[-1].replace("ransformer", ""))
        return not dotted.startswith(("torch.", "numpy.")) and self._defined_in_imports(dotted.rsplit(".")[-1], outline)

    def _defined_in_imports(self, name: str, outline: Outline) -> bool:
        for file in self.project.definers(name):
            try:
                if file != outline.path and name in self.makers(file) and file in self.project.closure(outline.path):
                    return True
            except AuditError:
                continue
        return False


def _needs_arguments(node: ast.ClassDef | Function) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(
            _needs_arguments(part) for part in node.body if isinstance(part, Function) and part.name == "__init__"
        )
    positional = [arg for arg in (*node.args.posonlyargs, *node.args.args) if arg.arg != "self"]
    return len(positional) > len(node.args.defaults) or None in node.args.kw_defaults
