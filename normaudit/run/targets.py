"""Turns what the user typed into the models to look for."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from normaudit.catalogue import unknown_name
from normaudit.findings import AuditError, Location, ModelReport, relative_path
from normaudit.project.candidates import Candidate, ModelFinder
from normaudit.project.files import SOURCE_SUFFIXES, find_root
from normaudit.project.index import Project

_MAY_DEFINE_MODELS = re.compile(r"\b(torch|nn|timm|transformers|lightning|forward)\b")


@dataclass
class Targets:
    candidates: dict[Candidate, Project] = field(default_factory=dict)
    unreadable: list[ModelReport] = field(default_factory=list)
    named_files: list[Path] = field(default_factory=list)  # each must give a model
    projects: dict[Path, Project] = field(default_factory=dict)
    _finders: dict[Path, ModelFinder] = field(default_factory=dict)

    def finder(self, path: Path) -> ModelFinder:
        root = find_root(path)
        if root not in self.projects:
            self.projects[root] = Project(root)
            self._finders[root] = ModelFinder(self.projects[root])
        return self._finders[root]


def split_target(text: str) -> tuple[str, str]:
    """A path or module, and the name after its colon."""
    where, _, name = text.rpartition(":")
    return (where, name) if where and re.fullmatch(r"[\w.]+", name) and not Path(text).exists() else (text, "")


def find_targets(texts: Iterable[str], excluded: Callable[[Path], bool] = lambda path: False) -> Targets:
    targets = Targets()
    for text in texts:
        where, name = split_target(text)
        path = Path(where).resolve()
        is_module = (
            name and not path.is_file() and re.fullmatch(r"[\w.]+", where) and not where.endswith(SOURCE_SUFFIXES)
        )
        if is_module:
            _add_module(targets, where, name)
        elif path.is_dir():
            _add_folder(targets, path, excluded)
        elif not path.exists():
            raise AuditError(f"{where} does not exist")
        elif path.suffix not in SOURCE_SUFFIXES:
            advice = (
                "; pass a checkpoint with --weights" if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors") else ""
            )
            advice += "; an ExportedProgram is not supported, so name the model's source" * (path.suffix == ".pt2")
            raise AuditError(f"{where} is not a Python file or a notebook{advice}")
        else:
            _add_file(targets, path, name)
    return targets


def _add_module(targets: Targets, module: str, name: str) -> None:
    finder = targets.finder(Path.cwd())
    local = finder.project.resolve(module, Path.cwd() / "_") if not _is_installed(module) else None
    if local and name in finder.project.outline(local).definitions:
        _add_file(targets, local, name)
    else:
        targets.candidates[Candidate(Path.cwd(), name, explicit=True, module=module)] = finder.project


def _is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module.split(".")[0])
    return spec is not None and "-packages" in str(spec.origin)


def _add_file(targets: Targets, path: Path, name: str) -> None:
    finder = targets.finder(path)
    outline = finder.project.outline(path)
    try:
        found = finder.candidates(path)
    except AuditError as error:
        targets.unreadable.append(_unreadable(path, error))
        return
    if name and name not in outline.words:
        raise AuditError(
            f"{relative_path(path)}: "
            f"{unknown_name('model', name, list(finder.makers(path)) or ['a class, factory or variable'])}"
        )
    for candidate in [finder.named(path, name, explicit=True)] if name else [*found, Candidate(path)]:
        targets.candidates[candidate] = finder.project
    targets.named_files.append(path)


def _add_folder(targets: Targets, folder: Path, excluded: Callable[[Path], bool]) -> None:
    finder = targets.finder(folder)
    project = finder.project
    inside = [path for path in project.sources if path.is_relative_to(folder)]
    if not inside and folder != project.root:  # git ignores it, but the user asked for it
        project = targets.projects[folder] = Project(folder)
        finder, inside = ModelFinder(project), project.sources
    found: list[Candidate] = []
    for path in dict.fromkeys(p.resolve() for p in inside if not project.is_test_file(p, folder) and not excluded(p)):
        try:
            outline = project.outline(path)
            may_define = _MAY_DEFINE_MODELS.search(outline.text) and not project.uses_another_framework(path)
            if may_define or project.is_training_script(path):
                found += finder.candidates(path)
                trains = project.is_training_script(path) and not project.only_evaluates(path)
                if trains or finder.has_model_variable(path):
                    found.append(Candidate(path))
        except AuditError as error:
            targets.unreadable.append(_unreadable(path, error))
    files = list(dict.fromkeys(candidate.file for candidate in found if candidate.name))
    blocks = finder.blocks_across(found, files)
    targets.candidates.update((candidate, project) for candidate in found if candidate not in blocks)


def _unreadable(path: Path, error: AuditError) -> ModelReport:
    return ModelReport(path.name, Location(str(path), 1), "failed", error.message, failed_at=error.location)
