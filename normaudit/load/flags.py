"""Gives a script's argument parser the user's flags, and something workable for what it requires."""

from __future__ import annotations

import argparse
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from normaudit.findings import AuditError, relative_path
from normaudit.load.runtime import Finished
from normaudit.load.unknown import Unknown, stand_in
from normaudit.project.job import Steering

_CONFIG_FLAG = re.compile(r"config|cfg|^opt$|yaml|hparams|^conf$|^c$")
_DISTRIBUTED_FLAG = re.compile(r"distributed|ddp|world_size|^rank$|sync_?bn")
_CONFIG_FILE = re.compile(r"\.(ya?ml|json|toml)$")


@dataclass
class Flags:
    given: tuple[str, ...]
    steering: Steering
    assumed: dict[str, Any] = field(default_factory=dict)
    error: AuditError | None = None

    def install(self) -> None:
        parse = argparse.ArgumentParser.parse_known_args

        def parse_known_args(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
            for action in parser._actions:
                self._relax(action)
            for group in parser._mutually_exclusive_groups:
                group.required = False
            commands = next((a for a in parser._actions if isinstance(a, argparse._SubParsersAction)), None)
            if commands and args is None and not set(sys.argv) & set(commands.choices):
                args = [
                    next((c for c in commands.choices if re.search("train|fit", c)), next(iter(commands.choices))),
                    *sys.argv[1:],
                ]
            return parse(parser, args, namespace)

        def refuse(parser: argparse.ArgumentParser, message: str) -> Any:
            if not self.given:
                raise ValueError(message)
            self.error = AuditError(f"the script rejects the arguments after `--`: {message}")
            raise Finished

        argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign,assignment]
        argparse.ArgumentParser.error = refuse  # type: ignore[method-assign,assignment]

    def _relax(self, action: argparse.Action) -> None:
        self._follow_launch_command(action)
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

    def _choose(self, action: argparse.Action, required: bool) -> Any:
        default = action.default
        names_config = bool(_CONFIG_FILE.search(str(default))) or (
            not default and bool(_CONFIG_FLAG.search(action.dest))
        )
        if names_config and self.steering.configs and not re.search("data|deepspeed|ds_|log", action.dest):
            return (
                None
                if default and Path(str(default)).resolve() in self.steering.configs
                else relative_path(self.steering.configs[0])
            )
        choices = list(action.choices or ())
        wanted = [choice for choice in choices if _simplified(choice) in map(_simplified, self.steering.names)]
        if wanted and default not in wanted:
            return wanted[0]
        if isinstance(default, str) and self.steering.names and re.search("model|arch|net|type", action.dest):
            name, alternatives = self.steering.names[0], self.steering.alternatives
            if default in alternatives:
                return alternatives[default]
            if not default.islower() and default != name and default.lower() in (*alternatives, name.lower()):
                return name
        if not required and not (names_config and not default):
            return None
        for flag, value in zip(self.steering.documented, self.steering.documented[1:]):
            for text in (
                value if flag in action.option_strings else None,
                *(w.partition("=")[2] for w in (flag, value) if w.partition("=")[0] in action.option_strings),
            ):
                if text and not re.search(r"[$<\[{]", text) and (not names_config or Path(text).exists()):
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
        return stand_in(action.dest) if action.type in (int, float) else Unknown(action.dest, adopts=True)


def _simplified(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()
