"""The files of one fix, and the places in them where code about a whole model can go."""

from __future__ import annotations

import ast
import keyword
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from normaudit.findings import Location
from normaudit.project.outline import Function
from normaudit.rewrite.changes import Part, Unsafe
from normaudit.rewrite.source_file import SourceFile, names_call
from normaudit.trace.origins import Site


@dataclass
class Workspace:
    roots: tuple[Path, ...]
    files: dict[Path, SourceFile] = field(default_factory=dict)

    def file(self, name: str | Path) -> SourceFile:
        path = Path(name).resolve()
        if not any(map(path.is_relative_to, self.roots)):
            raise Unsafe(f"{path} is outside the project")
        if path not in self.files:
            self.files[path] = SourceFile(path)
        return self.files[path]

    def editable(self, paths: Iterable[Path]) -> list[SourceFile]:
        return [self.file(path) for path in paths if path.suffix == ".py" and any(map(path.is_relative_to, self.roots))]

    def state(self) -> dict[Path, tuple[dict[tuple[int, int], str], list[tuple[int, str]]]]:
        return {path: (dict(file.edits), list(file.insertions)) for path, file in self.files.items()}

    def restore(self, state: Mapping[Path, tuple[dict[tuple[int, int], str], list[tuple[int, str]]]]) -> None:
        for path, file in self.files.items():
            file.edits, file.insertions = state.get(path, ({}, []))

    def edited(self) -> dict[str, bytes]:
        return {str(path): file.result() for path, file in self.files.items() if file.edits or file.insertions}


@dataclass
class ModelSource:
    """One model's source. `others_using` names the other models that a top-level definition of a file serves."""

    workspace: Workspace
    parts: Mapping[str, Part]
    executed: tuple[Path, ...]
    others_using: Callable[[Path, str], list[str]]
    probability_reader: Callable[[], Location | None]

    def call(self, site: Site | None, *names: str) -> tuple[SourceFile, ast.Call]:
        if site is None:
            raise Unsafe("it is built inside a library")
        file = self.workspace.file(site.location.file)
        return file, file.call_at(site, names_call(*names))

    def constructor(self, path: str) -> tuple[SourceFile, ast.Call]:
        part = self.parts[path]
        direct = part.origin is not None and part.origin.direct
        return self.call(
            part.origin.sites[0] if part.origin and direct else None, part.kind, "norm_layer", "norm", "BatchNorm"
        )

    def check_unshared(self, file: SourceFile, node: ast.AST) -> None:
        if others := self.others_using(file.path, file.definition_around(node)):
            raise Unsafe(
                f"{', '.join(others[:3])} also use{'s' * (len(others) == 1)} "
                f"{file.path.name}:{getattr(node, 'lineno', 1)}; fix them together"
            )

    def built_with(self, path: str) -> list[str]:
        """The modules that the same call builds."""
        origin, kind = self.parts[path].origin, self.parts[path].kind
        return [
            p
            for p, part in self.parts.items()
            if part.kind == kind and part.origin and origin and part.origin.sites[:1] == origin.sites[:1]
        ]

    def class_of(self, path: str = "") -> tuple[SourceFile, ast.ClassDef, Function] | None:
        """A module's class and its constructor, if code can be added at the constructor's end."""
        root = self.parts[path]
        if root.defined_at is None:
            return None
        file = self.workspace.file(root.defined_at.file)
        node = next((n for n in ast.walk(file.tree) if isinstance(n, ast.ClassDef) and n.name == root.kind), None)
        start = next((n for n in node.body if isinstance(n, Function) and n.name == "__init__"), None) if node else None
        returns = start and any(
            isinstance(n, ast.Return) and next(a for a in file.ancestors(n) if isinstance(a, Function)) is start
            for n in ast.walk(start)
        )
        if node is None or start is None or returns or self.others_using(file.path, node.name):
            return None
        return file, node, start

    def after_construction(self, write: Callable[[SourceFile, str], str], late: bool = False) -> None:
        """Adds the statements that `write` gives for the model's variable. `late` prefers the call to the class."""
        origin = self.parts[""].origin
        found = self.class_of()
        if found and not (late and origin and origin.sites):
            file, _, start = found
            file.insert_after(start.body[-1], write(file, start.args.args[0].arg))
            return
        if origin is None or not origin.sites:
            raise Unsafe("no line of the project builds this model alone; call normaudit.fix(model) where you build it")
        file, call = self.call(origin.sites[0], self.parts[""].kind)
        self.check_unshared(file, call)
        statement = file.statement_of(call)
        value = getattr(statement, "value", None)
        while isinstance(value, ast.Call) and value is not call and isinstance(value.func, ast.Attribute):
            value = value.func.value  # .to(device) and its like
        if (
            value is call
            and isinstance(statement, ast.Assign)
            and isinstance(statement.targets[0], ast.Name | ast.Attribute)
        ):
            file.insert_after(statement, write(file, file.code(statement.targets[0])))
        elif value is call and isinstance(statement, ast.Return):
            start_at = file.span(statement)[0]
            file.splice((start_at, start_at + len("return")), "model =")
            file.insert_after(statement, write(file, "model"))
            file.insertions = [entry for entry in file.insertions if entry[1].strip() != "return model"]
            file.insert_after(statement, "return model")
        else:
            raise Unsafe(f"the model at {origin.sites[0].location} is not assigned to a variable")


def expression(variable: str, path: str) -> str:
    """`self.blocks[0].conv` for `blocks.0.conv`."""
    for name in filter(None, path.split(".")):
        is_name = name.isidentifier() and not keyword.iskeyword(name)
        variable = (
            f"{variable}[{name}]"
            if name.isdigit()
            else f"{variable}.{name}"
            if is_name
            else f"getattr({variable}, {name!r})"
        )
    return variable


def common_parent(paths: list[str]) -> str:
    shared = []
    for names in zip(*(path.split(".")[:-1] for path in paths)):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)


def is_within(path: str, parent: str) -> bool:
    return f"{path}.".startswith(f"{parent}.".lstrip("."))
