"""A project as a whole: which file imports which, and which scripts train a given file's models."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from os.path import commonpath
from pathlib import Path

from normaudit.findings import AuditError
from normaudit.project import launches
from normaudit.project.files import (
    CONFIG_SUFFIXES,
    DOCUMENT_SUFFIXES,
    MAX_SOURCE_BYTES,
    SHELL_SUFFIXES,
    SOURCE_SUFFIXES,
    list_files,
)
from normaudit.project.outline import Function, Outline

_NOT_TRAINING = re.compile(
    r"test|eval|infer|predict|demo|bench|export|sample|generate|valid|convert|visual|plot|setup|linear|lincls|probe"
)
_EVALUATES = re.compile(r"(^|[_-])(test|val|eval\w*|infer\w*|predict|demo|export)($|[_-])")
_OTHER_FRAMEWORKS = ("keras", "tensorflow", "jax", "flax", "mxnet", "paddle", "chainer")
_USES_TORCH = re.compile("torch|lightning|timm|transformers|fastai")
_MAX_SCRIPTS = 3
ANY_MODEL = "*"


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._outlines: dict[Path, Outline] = {}
        self._imported: dict[Path, set[Path]] = {}
        self._closures: dict[Path, set[Path]] = {}
        self._texts: dict[Path, str] = {}
        self.compiled: dict[object, bytes] = {}  # by dry runs, for the next ones

    @cached_property
    def files(self) -> list[Path]:
        return list_files(self.root)

    @cached_property
    def sources(self) -> list[Path]:
        return [path for path in self.files if path.suffix in SOURCE_SUFFIXES]

    @cached_property
    def readable(self) -> list[Outline]:
        """A file that cannot be read is reported when it is a target or is imported, not here."""
        return [self.outline(path) for path in self.sources if self.is_readable(path)]

    def is_readable(self, path: Path) -> bool:
        try:
            return self.outline(path).text is not None
        except AuditError:
            return False

    def is_test_file(self, path: Path, top: Path | None = None) -> bool:
        """Experiments are often called `mnist_test.py` too, so the name alone does not decide."""
        top = top or self.root
        folders = path.relative_to(top).parts[:-1] if path.is_relative_to(top) else ()
        named = path.stem.startswith("test_") or path.stem.endswith("_test")
        holds_tests = (
            named and self.is_readable(path) and re.search(r"def test_|pytest|unittest", self.outline(path).code)
        )
        return bool(holds_tests) or "tests" in folders or path.name in ("conftest.py", "setup.py")

    def outline(self, path: Path) -> Outline:
        if path not in self._outlines:
            self._outlines[path] = Outline(path)
        return self._outlines[path]

    def text(self, path: Path) -> str:
        """A configuration or launch file, for searching only."""
        if path not in self._texts:
            small = path.stat().st_size < MAX_SOURCE_BYTES // 20
            self._texts[path] = path.read_text("utf-8-sig", "replace") if small else ""
        return self._texts[path]

    @cached_property
    def _by_module_name(self) -> dict[str, list[Path]]:
        """Each file under every tail of its dotted name, since scripts add all sorts of folders to the path."""
        names = defaultdict(list)
        for path in self.sources:
            parts = (self.root.name, *path.relative_to(self.root).with_suffix("").parts)
            parts = parts[:-1] if path.stem == "__init__" else parts
            for start in range(len(parts)):
                names[".".join(parts[start:])].append(path)
        return names

    def definers(self, name: str) -> list[Path]:
        """The files with a top-level class or function of this name."""
        return self._definers.get(name, [])

    @cached_property
    def _definers(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for outline in self.readable:
            for name in outline.defined_names:
                files[name].append(outline.path)
        return files

    def resolve(self, name: str, importer: Path) -> Path | None:
        level = len(name) - len(name.lstrip("."))
        if level:
            if level > len(importer.parents):
                return None
            base = importer.parents[level - 1].joinpath(*filter(None, name.split(".")))
            return next((p for p in (base.parent / f"{base.name}.py", base / "__init__.py") if p.is_file()), None)
        options = [path for path in self._by_module_name.get(name, ()) if path != importer and path.suffix == ".py"]
        return max(options, key=lambda path: (nearness(path, importer), path.stem != "__init__"), default=None)

    def imported_by(self, path: Path) -> set[Path]:
        if path not in self._imported:
            names = self.outline(path).imports if self.is_readable(path) else []
            packages = {name.rsplit(".", cut)[0] for name in names if name[0] != "." for cut in (1, 2, 3)}
            self._imported[path] = {found for name in {*names, *packages} if (found := self.resolve(name, path))}
        return self._imported[path]

    def closure(self, path: Path) -> set[Path]:
        if path not in self._closures:
            reached, stack = {path}, [path]
            while stack:
                fresh = self.imported_by(stack.pop()) - reached
                reached |= fresh
                stack += fresh
            self._closures[path] = reached
        return self._closures[path]

    def importers(self, file: Path) -> list[Path]:
        """The file itself, and those that import it, directly or not."""
        return [outline.path for outline in self.readable if file in self.closure(outline.path)]

    def is_training_script(self, path: Path) -> bool:
        try:
            outline = self.outline(path)
            reached = filter(self.is_readable, self.closure(path)) if "train" in path.stem else ()
            is_named_so = re.fullmatch(r"(pre)?train", path.stem) and "torch" in outline.aliases
            by_config = bool(is_named_so) or any(self.outline(other).loads_by_name for other in reached)
            trains = outline.is_script and (by_config or any(self.outline(p).trains for p in self._driven_by(path)))
            return trains and not self._is_for_another_framework(path)
        except AuditError:
            return False

    def uses_another_framework(self, path: Path) -> bool:
        """Its own imports name one, and not torch."""
        return _is_other_framework(self.outline(path).imports)

    def _is_for_another_framework(self, script: Path) -> bool:
        outlines = [self.outline(path) for path in self.closure(script) if self.is_readable(path)]
        return _is_other_framework(name for outline in outlines for name in outline.imports)

    def only_evaluates(self, script: Path) -> bool:
        """It imports the training code, but its name and its own code say that it does not run it."""
        stem = script.stem.lower()
        return "train" not in stem and bool(_EVALUATES.search(stem)) and not self.outline(script).trains

    def _driven_by(self, script: Path) -> list[Path]:
        """A script can hand its training to a module. A model file that only imports one does not train."""
        outline = self.outline(script)
        hands_over = re.search(r"train|fit|main|run|learn|solver|engine", outline.code.replace("__main__", ""), re.I)
        delegates = hands_over and ("def forward" not in outline.code or "train" in script.stem)
        return list(filter(self.is_readable, self.closure(script))) if delegates else [script]

    @cached_property
    def training_scripts(self) -> list[Path]:
        paths = (outline.path for outline in self.readable if not self.is_test_file(outline.path))
        return [path for path in paths if self.is_training_script(path)]

    def configs_naming(self, name: str) -> list[Path]:
        """Those that hold the name, or else those that are called after it."""
        pattern = re.compile(rf"\b{re.escape(name)}\b")
        configs = [
            p for p in self.files if p.suffix in CONFIG_SUFFIXES and not re.search("pyproject|normaudit", p.name)
        ]
        naming = [path for path in configs if name in self.text(path) and pattern.search(self.text(path))]
        fragments = {path.name for path in naming if self.is_fragment(path)}
        including = (path for path in configs if any(fragment in self.text(path) for fragment in fragments))
        naming += [path for path in including if path not in naming and pattern.search(self._with_includes(path))]
        return (
            naming
            or self._python_configs_naming(name)
            or [path for path in configs if path.stem.lower() == name.lower()]
        )

    @cached_property
    def python_configs(self) -> list[Outline]:
        """Files that only assign values and inherit from others, as mmengine's do."""
        return [outline for outline in self.readable if re.search(r"(?m)^_base_ =|^model = dict\(", outline.text)]

    @cached_property
    def _whole_python_configs(self) -> list[Outline]:
        """Those that a run can start from: they inherit, or they also say how to train."""
        listed = (outline for outline in self.python_configs if "_base_" not in outline.path.parts)
        return [outline for outline in listed if re.search(r"(?m)_base_|^optim\w* = dict\(", outline.text)]

    def _python_configs_naming(self, name: str) -> list[Path]:
        naming = {
            outline.path.name
            for outline in self.python_configs
            if f"'{name}'" in outline.text or f'"{name}"' in outline.text
        }
        whole = self._whole_python_configs
        return [o.path for o in whole if o.path.name in naming or naming & set(re.findall(r"[\w.-]+\.py", o.text))]

    @cached_property
    def training_configs(self) -> list[Path]:
        data = (p for p in self.files if p.suffix in (".yaml", ".yml", ".json"))
        in_folder = (p for p in data if re.search("conf|cfg|option", str(p.relative_to(self.root))))
        whole = (outline.path for outline in self._whole_python_configs)
        return [*(path for path in in_folder if "batch" in self._with_includes(path)), *whole]

    def _with_includes(self, config: Path) -> str:
        named = (config.parent / name for name in re.findall(r"[\w./-]+\.ya?ml\b", self.text(config)))
        return "\n".join(map(self.text, [config, *filter(os.path.isfile, named)]))

    def is_fragment(self, config: Path) -> bool:
        """Whether another config includes it, and it includes none."""
        return config.name in self._included_names and not re.search(r"\.ya?ml\b", self.text(config))

    @cached_property
    def _included_names(self) -> set[str]:
        configs = (path for path in self.files if path.suffix in (".yaml", ".yml"))
        return {name for p in configs for name in re.findall(r"[\w.-]+\.ya?ml\b", self.text(p)) if name != p.name}

    def prominence(self, path: Path) -> float:
        """0 for a file that the docs never name, and otherwise more the earlier they do."""
        return 1 / self._documented_names.get(path.name, math.inf)

    @cached_property
    def _documents(self) -> list[Path]:
        return [path for path in self.files if path.suffix in (*SHELL_SUFFIXES, *DOCUMENT_SUFFIXES)]

    @cached_property
    def _documented_names(self) -> dict[str, int]:
        documents = sorted(self._documents, key=lambda p: len(p.parts))
        names = (
            name for path in documents for name in re.findall(r"[\w.-]+\.(?:ya?ml|json|toml|py)\b", self.text(path))
        )
        return {name: position for position, name in enumerate(dict.fromkeys(names), 1)}

    def scripts_for(self, file: Path, name: str) -> list[Path]:
        """The scripts most likely to train `name` of `file`, best first."""
        own = [file] if self.is_training_script(file) else []
        configured = bool(self.configs_naming(name))
        ranked = []
        for script in self.training_scripts:
            reached = set(filter(self.is_readable, self.closure(script)))
            loads_by_name = (configured or not own) and any(self.outline(p).loads_by_name for p in reached)
            if script == file or not (
                file in reached or (loads_by_name and file.is_relative_to(self._package_top(script)))
            ):
                continue
            words, stem = self.outline(script).words, script.stem.lower()
            mentions = self.mentions(script, file, name)
            for_training = "train" in stem or not _NOT_TRAINING.search(stem)
            purpose = 2 * bool(re.fullmatch("(main_?|run_?)?(pre)?train(er|ing)?|train_pretrain", stem)) + (
                "train" in stem
            )
            evidence = (
                mentions or configured or file.stem in words,
                -len(script.parts) if configured and "train" in stem else -99,  # not a sub-project's copy
                purpose > 1 and mentions,
                bool(self._names_of(file, name) & words),
                file.stem in words,
            )
            ranked.append(
                (
                    (
                        for_training,
                        *evidence,
                        script.suffix == ".py",
                        nearness(script, file)[0],
                        self.prominence(script) > 0,
                        purpose,
                        -len(script.parts),
                        -len(stem),
                    ),
                    script,
                )
            )
        ranked.sort(key=lambda entry: entry[0], reverse=True)
        ranked_scripts = [
            script for rank, (score, script) in enumerate(ranked[:_MAX_SCRIPTS]) if not rank or all(score[:2])
        ]
        ranked_scripts = list(dict.fromkeys(map(self._launcher_of, ranked_scripts)))
        # A model file's own `__main__` is usually a smoke test, unless it has an optimizer.
        is_real = bool(own) and bool(re.search(r"\.step\(|\.fit\(|Trainer|LightningCLI", self.outline(file).code))
        return own + ranked_scripts if is_real else ranked_scripts + own

    def _launcher_of(self, script: Path) -> Path:
        """The script that the docs run in its place, if it takes no flags and that one imports it."""
        if self.has_flags(script) or self.launch_commands(script):
            return script
        launchers = (s for s in self.training_scripts if script in self.imported_by(s) and self.launch_commands(s))
        return min((s for s in launchers if not self.only_evaluates(s)), key=lambda s: len(s.stem), default=script)

    def mentions(self, script: Path, file: Path, name: str) -> bool:
        """Whether a script imports `file`, and it or another file that it imports has the name."""
        reached = set(filter(self.is_readable, self.closure(script)))
        names = self._names_of(file, name)
        return file in reached and any(names & self.outline(path).words for path in reached - {file})

    def _names_of(self, file: Path, name: str) -> set[str]:
        """With those that its file binds to it, as in `Model = DetectionModel`."""
        return {name, *re.findall(rf"(?m)^(\w+) = {re.escape(name)} *$", self.outline(file).code)}

    def alternatives(self, file: Path, name: str) -> dict[str, str]:
        """The names that a `--model` flag might default to, each with the name that would pick this model instead.

        `ANY_MODEL` gives the first factory that registers the model, for a default that is a library's.
        """
        modules = {path.stem: file.stem for path in self.sources if path.parent == file.parent and path != file}
        nearby = {other for other, files in self._definers.items() if any(f.parent == file.parent for f in files)}
        siblings = {*self.outline(file).definitions, *filter(lambda other: other[0].isupper(), nearby)} - {name}
        lowered = {sibling.lower(): name.lower() for sibling in siblings}
        outline = self.outline(file)
        functions = ((other, node) for other, node in outline.definitions.items() if isinstance(node, Function))
        factories = [other for other, node in functions if node.decorator_list and name in outline.words_of(node)]
        registered = {ANY_MODEL: factories[0]} if factories and factories[0] != name else {}
        return lowered | dict.fromkeys(siblings, name) | modules | registered

    def has_flags(self, script: Path) -> bool:
        return any(
            "add_argument" in self.outline(path).words for path in filter(self.is_readable, self.closure(script))
        )

    def _package_top(self, script: Path) -> Path:
        return script.parent.parent if script.parent != self.root else self.root

    def launch_commands(self, script: Path) -> list[tuple[Path, int, list[str]]]:
        """The lines of shell scripts and READMEs that have a script train, split into words."""
        commands = []
        documents = (path for path in self._documents if script.stem in self.text(path))
        for path in sorted(
            documents, key=lambda p: (nearness(p, script), p.suffix in SHELL_SUFFIXES, "train" in p.stem), reverse=True
        ):
            for line, words in launches.commands_in(self.text(path)):
                if any(self._is_named_by(script, name, path) for name in launches.scripts_in(words)):
                    commands.append((path, line, words))
        return [command for command in commands if not launches.only_evaluates(command[2])] or commands

    def _is_named_by(self, script: Path, name: str, document: Path) -> bool:
        """A package may list a folder beside it as one of its own, so a name that leads nowhere may lose its head."""
        above = (folder / name for folder in document.parents if folder.is_relative_to(self.root))
        if nearest := next(filter(os.path.isfile, above), None):  # sub-projects have scripts of the same name
            return nearest == script
        exact = script.as_posix().endswith(f"/{name}")
        loose = name.count("/") > 1 and script == self.root / name.partition("/")[2]
        return exact or (loose and not (self.root / name).exists())

    def import_roots(self, files: Iterable[Path]) -> list[Path]:
        """The folders to put on sys.path so that sibling, root, package and src/ imports all work."""
        roots = []
        for file in files:
            above = [folder for folder in file.parents if folder.is_relative_to(self.root)] or [file.parent]
            roots += [folder for folder in above if not (folder / "__init__.py").exists() or folder == self.root]
        roots += [self.root, *([self.root / "src"] if (self.root / "src").is_dir() else [])]
        return list(dict.fromkeys(roots))

    def package_folders(self, files: Iterable[Path]) -> list[Path]:
        """Scripts inside a package often import their siblings as if it were not one. These go last on sys.path."""
        return [folder for file in files for folder in file.parents if folder.is_relative_to(self.root)]


def _is_other_framework(imports: Iterable[str]) -> bool:
    packages = {name.split(".")[0] for name in imports}
    return not packages.isdisjoint(_OTHER_FRAMEWORKS) and not any(map(_USES_TORCH.search, packages))


def nearness(path: Path, other: Path) -> tuple[int, int]:
    shared = len(Path(commonpath([path.parent, other.parent])).parts)
    return shared, shared - len(path.parts)
