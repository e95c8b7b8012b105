"""One script to run dry, and the models wanted from it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from normaudit.findings import Fact, Gap, Location
from normaudit.options import Options
from normaudit.project.candidates import Candidate
from normaudit.project.files import CONFIG_SUFFIXES, SHELL_SUFFIXES
from normaudit.project.index import Project, nearness


@dataclass(frozen=True)
class Steering:
    """What the project says about the flags and config file that make its script build the wanted model."""

    names: tuple[str, ...] = ()
    alternatives: Mapping[str, str] = field(default_factory=dict)
    configs: tuple[Path, ...] = ()  # those that name the model
    any_config: Path | None = None
    all_configs: tuple[Path, ...] = ()
    commands: tuple[tuple[str, ...], ...] = ()  # that launch the script, the nearest first
    documented_at: Location | None = None
    is_followed: bool = False  # the nearest command, since the model did not run with the defaults

    @property
    def documented(self) -> tuple[str, ...]:
        return self.commands[0] if self.commands else ()

    @property
    def is_scripted(self) -> bool:
        return self.documented_at is not None and self.documented_at.file.endswith(SHELL_SUFFIXES)


@dataclass(frozen=True)
class Job:
    root: Path
    script: Path | None
    wanted: tuple[Candidate, ...]
    options: Options
    folder: Path  # the working directory that the script expects
    build_rest: frozenset[Candidate] = frozenset()  # to be built on their own if the script does not build them
    must_train: frozenset[Candidate] = frozenset()  # which another script may train if this one only builds them
    as_main: bool = True
    stop_at_call: int | None = None  # of a model, since the script crashed after it last time
    crash: Gap | None = None
    seconds: float = 120
    gaps: Mapping[Candidate, Gap] = field(default_factory=dict)  # why an earlier script did not build a model
    devices: Fact = field(default_factory=Fact)
    batch_size: Fact = field(default_factory=Fact)  # of a script that was tried before
    steering: Steering = field(default_factory=Steering)
    crashed: frozenset[Candidate] = frozenset()
    overlay: Mapping[str, bytes] = field(default_factory=dict)  # edited files to run in place of those on disk
    transcribe: bool = False  # for a fix to compare with another run
    outdated: frozenset[str] = frozenset()  # checkpoints that a training script writes anew


def plan_job(
    project: Project, script: Path | None, wanted: tuple[Candidate, ...], options: Options, steer: bool
) -> Job:
    """`steer` picks the script's flags and config file to suit the first wanted model."""
    is_set = options.devices and not options.follows_script("devices")
    devices = Fact(options.devices, options.source("devices")) if is_set else Fact()
    if script is None:
        return Job(project.root, None, wanted, options, Path.cwd(), devices=devices)
    commands = project.launch_commands(script)
    counts = {_processes(words): Location(str(path), line) for path, line, words in commands[::-1]}
    if not devices.value and len(counts) == 1 and None not in counts:
        devices = Fact(*next(iter(counts.items())))
    names = tuple(candidate.name for candidate in wanted if candidate.name)[:1] if steer else ()
    words = set(re.findall(r"[^\W_]+", " ".join([script.stem, *(commands[0][2] if commands else ())])))

    def fitness(config: Path) -> tuple[object, ...]:
        folders = config.relative_to(project.root).parts[:-1]
        shared = len(words.intersection(folders) - {"config", "configs"})
        near = nearness(config, script)
        return (
            near[0],
            not project.is_fragment(config),
            shared,
            project.prominence(config),
            near,
            "train" in str(config.relative_to(project.root)),
            -len(config.name),
        )

    configs = sorted((config for name in names for config in project.configs_naming(name)), key=fitness, reverse=True)
    any_config = max(project.training_configs, key=fitness, default=None)
    alternatives = project.alternatives(wanted[0].file, names[0]) if names else {}
    place = Location(str(commands[0][0]), commands[0][1]) if commands else None
    steering = Steering(
        names,
        alternatives,
        tuple(configs),
        any_config,
        tuple(p for p in project.files if p.suffix in CONFIG_SUFFIXES),
        tuple(tuple(words) for _, _, words in commands),
        place,
    )
    return Job(
        project.root, script, wanted, options, _working_folder(project, script), devices=devices, steering=steering
    )


def _processes(command: list[str]) -> int | None:
    """In all, as the launcher is told."""
    text = " ".join(command)
    each = re.search(r"--(?:nproc[_-]per[_-]node|num_processes|num_gpus)[ =](\d+)", text)
    nodes = re.search(r"--nnodes[ =](\d+)", text)
    return int(each[1]) * int(nodes[1] if nodes else 1) if each else None


def _working_folder(project: Project, script: Path) -> Path:
    """The script's own folder, unless the relative paths in it only exist from the root."""
    paths = set(re.findall(r"""["']([\w.][\w./-]*[/.][\w./-]+)["']""", project.outline(script).text))
    from_root, from_own = (
        sum((base / path).exists() for path in paths if len(path) < 200) for base in (project.root, script.parent)
    )
    packaged = (script.parent / "__init__.py").exists() or script.parent.name in ("scripts", "tools", "src", "bin")
    return project.root if from_root > from_own or (from_root == from_own and packaged) else script.parent
