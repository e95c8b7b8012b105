"""Named values written in source and configuration: flags' defaults, fields, keys and constants."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from normaudit.findings import AuditError, Location
from normaudit.project.files import CONFIG_SUFFIXES
from normaudit.project.index import Project, nearness
from normaudit.project.outline import TRAINS, Function, Outline, is_main_guard, last_name

_SETTINGS_SUFFIXES = (*CONFIG_SUFFIXES, ".conf", ".cfg", ".ini", ".gin")
_BATCH = re.compile(
    r"(^|_)(batch(_?size|_?sz)?|(mini|micro)_?batch(_?size)?|bs|bsz|(ims|images|samples)_per_\w+)($|_per_|_train)"
)
_NOT_TRAINING_BATCH = re.compile(
    r"val|test|eval|infer|pred|dev_|log|(^|_)n_batch|num_batch|max_|sample_|total|global|effective|use_"
)
_MAY_NAME_BATCH = re.compile(r"batch|\bbsz?\b|_per_", re.IGNORECASE)
_PER_DEVICE = re.compile(r"micro|mini|per_(gpu|device)|train")
_CONFIG_ENTRY = re.compile(
    r"""(?:^|[{,])[\s-]*["']?([\w.-]+)["']?\s*[:=]\s*(?:&\w+ )?["']?(-?\d+(?:\.\d+)?)["']?\s*(?=$|[,}])"""
)


@dataclass(frozen=True)
class Constant:
    name: str
    value: Any
    location: Location
    is_setting: bool = True  # and not a helper's own variable or default


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-")).lower().replace("-", "_").rpartition(".")[2]


def is_batch_name(name: str) -> bool:
    name = snake_case(name)
    return bool(_BATCH.search(name)) and not _NOT_TRAINING_BATCH.search(name)


def constants_in(project: Project, files: Iterable[Path]) -> list[Constant]:
    found: list[Constant] = []
    for file in files:
        if file.suffix in (".py", ".ipynb"):
            try:
                outline = project.outline(file)
                found += _in_code(outline.tree, outline)
            except AuditError:
                continue
        else:
            for number, line in enumerate(project.text(file).splitlines(), 1):
                for match in _CONFIG_ENTRY.finditer(line.partition("#")[0]):
                    value = float(match[2]) if "." in match[2] else int(match[2])
                    found.append(Constant(snake_case(match[1]), value, Location(str(file), number)))
    return found


def constants_near(project: Project, file: Path, configs: Iterable[Path]) -> list[Constant]:
    """Those of the nearest scripts that use a file, to stand in for arguments that nothing was seen to pass."""
    scripts = [
        o.path for o in project.readable if file in project.closure(o.path) and project.is_training_script(o.path)
    ]
    return constants_in(project, [*configs, *sorted(scripts, key=lambda path: nearness(path, file), reverse=True)[:4]])


def batch_constants(
    project: Project, opened: Iterable[Path], executed: Iterable[Path], script: Path | None
) -> list[Constant]:
    """The values in the files of one run that may be a training batch size, the most specific names first."""
    configs = [p for p in opened if p.suffix in _SETTINGS_SUFFIXES and p.is_relative_to(project.root) and p.is_file()]
    readable = filter(project.is_readable, dict.fromkeys(executed))  # a script may import a temporary copy
    sources = (path for path in readable if _MAY_NAME_BATCH.search(project.outline(path).text))
    constants = constants_in(project, [*configs, *sources])
    named = [c for c in constants if type(c.value) is int and c.value > 0 and is_batch_name(c.name)]
    named = [replace(c, is_setting=c.is_setting or c.location.file == str(script)) for c in named]
    return sorted(named, key=lambda constant: not _PER_DEVICE.search(constant.name))


def _in_code(node: ast.AST, outline: Outline, in_function: bool = False) -> Iterator[Constant]:
    for name, value in _bindings(node):
        if isinstance(value, ast.Constant) and value.value is not None:
            yield Constant(
                snake_case(name),
                value.value,
                Location(str(outline.path), getattr(node, "lineno", 1) if _is_flag(node) else value.lineno),
                not in_function or _is_flag(node),
            )
    for child in ast.iter_child_nodes(node):
        if not _is_decoy(child, outline):
            yield from _in_code(child, outline, in_function or isinstance(node, Function))


def _is_decoy(node: ast.AST, outline: Outline) -> bool:
    """Smoke tests and validation code have batch sizes too."""
    if isinstance(node, Function):
        return bool(
            re.search(r"test|val(?!ue)|infer|predict|demo|smoke|sample|generate|summary|bench|export", node.name)
        )
    if isinstance(node, ast.Assign):
        return bool(
            re.search(r"(^|_)(val|valid|validation|test|eval)(_|loader|set|$)", last_name(node.targets[0]).lower())
        )
    return (
        isinstance(node, ast.If)
        and is_main_guard(node)
        and not (TRAINS.search(outline.code) or "add_argument" in outline.words)
    )


def _is_flag(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node) in ("add_argument", "option")


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(map(last_name, target.elts), node.value.elts)
            elif isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
                yield str(target.slice.value), node.value
            else:
                yield last_name(target), node.value
    elif isinstance(node, ast.AnnAssign):
        keywords = node.value.keywords if isinstance(node.value, ast.Call) else []
        yield last_name(node.target), next((k.value for k in keywords if k.arg == "default"), node.value)
    elif isinstance(node, ast.Dict):
        yield from (
            (k.value, v)
            for k, v in zip(node.keys, node.values)
            if isinstance(k, ast.Constant) and isinstance(k.value, str)
        )
    elif isinstance(node, ast.arguments):
        yield from zip((arg.arg for arg in reversed(node.args)), reversed(node.defaults))
        yield from zip((arg.arg for arg in node.kwonlyargs), node.kw_defaults)
    elif isinstance(node, ast.Call) and _is_flag(node):
        flags = [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
        yield max(flags, key=len, default=""), next((k.value for k in node.keywords if k.arg == "default"), None)
    elif isinstance(node, ast.Call):
        yield from ((keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)
