"""The files of one fix, and the places in them where code about a whole model can go."""

from __future__ import annotations

import ast
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from normaudit.findings import AuditError, Location
from normaudit.infer.transcript import Form, Transcript
from normaudit.project.outline import Function
from normaudit.rewrite.changes import CannotEdit, Part, SwapNorm
from normaudit.rewrite.source_file import SourceFile, names_call
from normaudit.trace.origins import Origin, Site


@dataclass
class Workspace:
    roots: tuple[Path, ...]
    files: dict[Path, SourceFile] = field(default_factory=dict)

    def file(self, name: str | Path) -> SourceFile:
        path = Path(name).resolve()
        if not self.holds(path):
            raise CannotEdit(f"{path} is outside the project")
        if path not in self.files:
            self.files[path] = SourceFile(path)
        return self.files[path]

    def holds(self, name: str | Path) -> bool:
        return any(map(Path(name).resolve().is_relative_to, self.roots))

    def editable(self, paths: Iterable[Path]) -> list[SourceFile]:
        """A file that does not parse cannot run, and so cannot break."""
        found = []
        for path in filter(self.holds, paths):
            with suppress(AuditError):
                found.append(self.file(path))
        return found

    def state(self) -> dict[Path, tuple[dict[tuple[int, int], str], list[tuple[int, str]]]]:
        return {path: (dict(file.edits), list(file.insertions)) for path, file in self.files.items()}

    def restore(self, state: Mapping[Path, tuple[dict[tuple[int, int], str], list[tuple[int, str]]]]) -> None:
        for path, file in self.files.items():
            file.edits, file.insertions = state.get(path, ({}, []))

    def edited(self) -> dict[str, bytes]:
        return {str(path): file.result() for path, file in self.files.items() if file.edits or file.insertions}


class ScriptRun(NamedTuple):
    transcript: Transcript
    is_planned: bool  # the fix was planned on this run


@dataclass
class ModelSource:
    """One model's source, and the dry runs of the scripts that use it.

    `others_using` names the other models that a top-level definition of a file serves.
    """

    workspace: Workspace
    parts: Mapping[str, Part]
    executed: tuple[Path, ...]
    others_using: Callable[[Path, str], list[str]]
    users: Sequence[Path]  # the files that use the model, and what they import
    runs: Sequence[ScriptRun]

    @property
    def form(self) -> Form:
        return tuple((path, part.kind) for path, part in self.parts.items())

    def as_built(self, path: str) -> str:
        """Without the wrappers that the script puts around parts of the model later."""
        names = path.split(".")
        owners = (self.parts[".".join(names[:length])].kind for length in range(len(names)))
        return ".".join(name for name, owner in zip(names, owners) if not owner.endswith("DataParallel"))

    def user_files(self) -> list[SourceFile]:
        return self.workspace.editable(dict.fromkeys([*self.executed, *self.users]))

    def has_run(self, file: SourceFile, node: ast.AST) -> bool:
        place = Location(str(file.path), file.statement_of(node).lineno)
        return any(place in run.transcript.ran and place not in run.transcript.failures for run in self.runs)

    def load_statement(self, change: SwapNorm) -> tuple[SourceFile, ast.stmt, str] | None:
        """The script's `model.load_state_dict(...)` that gives a norm its statistics, and the model's variable."""
        loads = (run.transcript.loads for run in self.runs if run.is_planned)
        for load in (load for found in loads for load in found.values() if load.kind == self.form[0][1]):
            if not change.loaded_while_built and self.workspace.holds(load.site.location.file):
                file, call = self.call(load.site, "load_state_dict")
                if isinstance(call.func, ast.Attribute) and call.func.attr == "load_state_dict":
                    return file, file.statement_of(call), file.code(call.func.value)
        return None

    def call(self, site: Site | None, *names: str) -> tuple[SourceFile, ast.Call]:
        if site is None:
            raise CannotEdit("it is built inside a library")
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
            raise CannotEdit(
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

    def after_construction(
        self,
        write: Callable[[SourceFile, str], str],
        late: bool = False,
        with_twins: bool = False,
        place: Callable[[SourceFile, Function], ast.stmt] | None = None,
    ) -> None:
        """Adds the statements that `write` gives for the model's variable. `late` prefers the call to the class.

        `place` picks the statement of the constructor that they follow. `with_twins` also adds them for each instance
        that takes this one's state.
        """
        origin = self.parts[""].origin
        found = self.class_of()
        if found and not (late and origin and origin.sites):
            file, _, start = found
            file.insert_after(place(file, start) if place else start.body[-1], write(file, start.args.args[0].arg))
            return
        for one in {one and one.sites[:1]: one for one in (origin, *(self._twins() if with_twins else ()))}.values():
            self._after_call(one, write)

    def _twins(self) -> list[Origin | None]:
        origin = self.parts[""].origin
        alike = [(one, run) for run in self.runs for one in run.transcript.instances if one.form == self.form]
        sizes = {one.sizes for one, _ in alike if one.origin and origin and one.origin.sites == origin.sites}
        return [one.origin for one, run in alike if one.sizes in sizes and one.shares_weights(run.is_planned)]

    def _after_call(self, origin: Origin | None, write: Callable[[SourceFile, str], str]) -> None:
        if origin is None or not origin.sites:
            raise CannotEdit(
                "no line of the project builds this model alone; call normaudit.fix(model) where you build it"
            )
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
            raise CannotEdit(f"the model at {origin.sites[0].location} is not assigned to a variable")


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
