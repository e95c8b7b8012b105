"""Gives a script's argument parser the user's flags, and something workable for what it requires."""

from __future__ import annotations

import argparse
import copy
import itertools
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from normaudit.dryrun.placeholders import Placeholder, placeholder_for
from normaudit.dryrun.runtime import Finished
from normaudit.findings import AuditError, Evidence, Fact, Gap, relative_path
from normaudit.project.index import ANY_MODEL
from normaudit.project.job import Steering
from normaudit.trace import frames
from normaudit.trace.patching import Patches, returning

_CONFIG_FLAG = re.compile(r"config|cfg|^opt$|yaml|hparams|^conf$|^c$")
_DISTRIBUTED_FLAG = re.compile(r"distributed|ddp|world_size|^rank$|sync_?bn")
_HAVE_ADAPTERS = ("hydra", "hydra._internal", "jsonargparse")
_STARTS_ELSEWHERE = re.compile(r"resum|checkpoint|ckpt|weights|pretrain|load|eval|test")
_NOT_LITERAL = re.compile(r"[$<\[{]")  # a shell variable, or a blank to fill in
_CONFIG_FILE = re.compile(r"\.(ya?ml|json|toml)$")


@dataclass
class Flags:
    given: tuple[str, ...]
    steering: Steering
    assumed: dict[str, Any] = field(default_factory=dict)
    error: AuditError | None = None
    _launched: dict[str, str] = field(default_factory=dict)  # what the launch command sets differently
    _seen: list[argparse.Action] = field(default_factory=list)
    _followed: bool = False
    departs: bool = False  # the launch command gives values that the defaults, which are used, do not

    @property
    def launch(self) -> Fact:
        note = "used" if self._followed else "not used, since it is one example; pass it after -- to scan with it"
        flags = " ".join(f"{flag} {value}".strip() for flag, value in self._launched.items())
        return Fact(flags, self.steering.documented_at, note) if flags else Fact()

    def can_pick(self, name: str, alternatives: Mapping[str, str]) -> bool:
        """Whether any flag that the script has declared could make it build this model."""
        return any(_picking(action, name, alternatives) for action in self._seen)

    def install(self, patches: Patches) -> None:
        parse = argparse.ArgumentParser.parse_known_args

        def parse_known_args(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
            if any(
                frame.f_globals.get("__package__") in _HAVE_ADAPTERS
                for frame in itertools.islice(frames.walk(sys._getframe(1)), 3)
            ):
                return parse(parser, args, namespace)
            for action in parser._actions:
                self._follow_launch_command(action)
                self._compare_with_launch_command(action)
            for action in parser._actions:
                self._relax(action)
            for group in parser._mutually_exclusive_groups:
                group.required = False
            commands = next((a for a in parser._actions if isinstance(a, argparse._SubParsersAction)), None)
            if commands and args is None and not set(sys.argv) & set(commands.choices):
                training = [choice for choice in commands.choices if re.search("train|fit", choice)]
                # An optional command is for something else, such as an export.
                args = [*(training or list(commands.choices) * commands.required)[:1], *sys.argv[1:]]
            return parse(parser, args, namespace)

        def refuse(parser: argparse.ArgumentParser, message: str) -> Any:
            if not self.given:
                raise ValueError(message)
            self.error = AuditError(f"the script rejects the arguments after `--`: {message}")
            raise Finished

        patches.wrap(argparse.ArgumentParser, "parse_known_args", returning(parse_known_args))
        # Arguments that a library generates can come to clash as it changes.
        container = argparse._ActionsContainer
        patches.set(container, "_handle_conflict_error", container._handle_conflict_resolve)
        patches.set(container, "_check_help", returning(None))  # Python 3.14 refuses help texts that Hydra 1.3 has
        patches.wrap(argparse.ArgumentParser, "error", returning(refuse))

    def _relax(self, action: argparse.Action) -> None:
        if isinstance(action, argparse._SubParsersAction) or action.nargs in (0, argparse.REMAINDER):
            return
        required, many = action.required and action.nargs != "*", action.nargs in ("+", "*")
        value = None if set(action.option_strings) & set(self.given) else self._choose(action, required)
        action.required = False
        if required and not action.option_strings:
            action.nargs = "*" if many else "?"
        if value is not None:
            action.default = [value] if many else value
            self.assumed[(action.option_strings or [action.dest])[-1]] = value

    def _follow_launch_command(self, action: argparse.Action) -> None:
        """Distributed training is switched on by the command that the project documents, not by defaults."""
        flag = next((word for word in self.steering.documented if word in action.option_strings), None)
        if flag and _DISTRIBUTED_FLAG.search(action.dest):
            value = (
                action.const
                if action.nargs == 0
                else "".join(self.steering.documented[self.steering.documented.index(flag) + 1 :][:1])
            )
            if action.nargs == 0 or value.isdigit():
                action.default = self.assumed[flag] = value

    def _compare_with_launch_command(self, action: argparse.Action) -> None:
        """A project's only launch script holds its real settings. Of other commands, the numbers are only named."""
        flags, words = set(action.option_strings), self.steering.documented
        is_left = action.default == argparse.SUPPRESS or (action.default is None and not self.steering.is_followed)
        if self.given or not flags or self.assumed.keys() & flags or is_left:
            return
        is_only = self.steering.is_followed or (self.steering.is_scripted and len(set(self.steering.commands)) == 1)
        is_number = action.type in (int, float)
        if not is_number and _STARTS_ELSEWHERE.search(action.dest):
            return
        texts = _values_in(words, action)
        if not flags.intersection(_split(words)) or any(_NOT_LITERAL.search(text) for text in texts):
            return
        with suppress(ValueError, TypeError, argparse.ArgumentTypeError):
            values = [action.type(text) if callable(action.type) else text for text in texts]
            is_list = action.nargs not in (None, "?")
            value = action.const if not values else values if is_list else values[0]
            if value is None or value == action.default:
                return
            if is_only:
                self._followed, action.default = True, value
            elif values:
                self.departs = True
            if is_only or is_number:
                self._launched[action.option_strings[-1]] = " ".join(texts)

    def _is_usual(self, action: argparse.Action) -> bool:
        """Whether most of the commands that pass a flag give it the nearest one's value."""
        passed = [values for words in self.steering.commands if (values := _values_in(words, action))]
        return 2 * passed.count(_values_in(self.steering.documented, action)) > len(passed)

    def _exists(self, config: str) -> bool:
        """A script may search the project for a bare name."""
        return Path(config).exists() or any(path.name == config for path in self.steering.all_configs)

    def _choose(self, action: argparse.Action, required: bool) -> Any:
        default = action.default
        names_config = bool(_CONFIG_FILE.search(str(default))) or (
            not default and action.nargs != "+" and bool(_CONFIG_FLAG.search(action.dest))
        )
        if names_config and self.steering.configs and not re.search("data|deepspeed|ds_|log", action.dest):
            return (
                None
                if default and Path(str(default)).resolve() in self.steering.configs
                else relative_path(self.steering.configs[0])
            )
        choices = list(action.choices or ())
        self._seen.append(copy.copy(action))
        if self.steering.names and (value := _picking(action, self.steering.names[0], self.steering.alternatives)):
            return value
        is_absent = bool(_CONFIG_FILE.search(str(default))) and not self._exists(str(default))
        unset = (default in (None, "") or is_absent) and not _STARTS_ELSEWHERE.search(action.dest)
        # A script works out a number left unset from its other defaults, which such a command's would not fit.
        is_derived = action.type in (int, float) and (self.departs or not self._is_usual(action))
        if not required and (is_derived or not unset):
            return None
        text = next(iter(_values_in(self.steering.documented, action)), None)
        if text and not _NOT_LITERAL.search(text) and (not names_config or self._exists(text)):
            return text
        if (
            names_config
            and not default
            and self.steering.any_config
            and (required or action.dest in ("config", "cfg", "config_file"))
        ):
            return relative_path(self.steering.any_config)
        if not required or default is not None:
            return None
        if choices:
            return choices[0]
        if action.type not in (int, float):
            return Placeholder(action.dest, adopts=True)
        flag = (action.option_strings or [action.dest])[-1]
        place = frames.user_location(sys._getframe(1))
        return placeholder_for(
            action.dest, gap=Gap(Evidence.STEP, f"{flag} is required", place, f"pass {flag} after --")
        )


def _picking(action: argparse.Action, name: str, alternatives: Mapping[str, str]) -> Any:
    """The value with which a flag picks a model, if its default picks another."""
    default = action.default
    wanted = [choice for choice in action.choices or () if _simplified(choice) == _simplified(name)]
    if wanted and default not in wanted:
        return wanted[0]
    if not (isinstance(default, str) and re.search("model|arch|net|type", action.dest)):
        return None
    is_sibling = not default.islower() and default != name and default.lower() in (*alternatives, name.lower())
    registered = alternatives.get(ANY_MODEL) if action.dest in ("model", "arch") else None
    return alternatives.get(default, name if is_sibling else registered)


def _split(words: tuple[str, ...]) -> list[str]:
    return [part for word in words for part in (word.split("=", 1) if word.startswith("-") else [word])]


def _values_in(words: tuple[str, ...], action: argparse.Action) -> list[str]:
    after = list(itertools.dropwhile(lambda word: word not in action.option_strings, _split(words)))[1:]
    values = list(itertools.takewhile(lambda word: not re.match(r"-[-a-zA-Z]|[>|&]", word), after))
    return values[: 1 if action.nargs in (None, "?") else action.nargs if isinstance(action.nargs, int) else None]


def _simplified(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()
