"""Reads the commands that start Python scripts out of a shell script or a README."""

from __future__ import annotations

import re
import shlex
import string
from collections.abc import Iterator

_COMMAND = re.compile(r"\b(?:python[\d.]*|torchrun|accelerate|deepspeed) (?:\\ *\n(?: *#.*\n)*|[^\n`])*")
_EVALUATION_SWITCH = re.compile(r"--(test|eval(uate)?|infer(ence)?|predict|export)([_-](only|phase|mode))?")


def commands_in(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each with its line, split into words."""
    for match in _COMMAND.finditer(text):
        command = _with_variables(re.sub(r"\\ *\n( *#.*\n)*", " ", match[0]), text[: match.start()])
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        yield text.count("\n", 0, match.start()) + 1, words


def scripts_in(command: list[str]) -> list[str]:
    """The files that it may run, as it names them."""
    modules = [f"{word.replace('.', '/')}.py" for flag, word in zip(command, command[1:]) if flag == "-m"]
    return modules + [word.lstrip("./") for word in command if word.endswith(".py")][:1]


def only_evaluates(command: list[str]) -> bool:
    """It throws a switch such as `--evaluate` or `--test-only`."""
    switches = (word for word, following in zip(command, [*command[1:], "-"]) if following.startswith("-"))
    return any(map(_EVALUATION_SWITCH.fullmatch, switches))


def _with_variables(command: str, before: str) -> str:
    """Fills in the shell variables that the lines before it set to one plain word. Any other stays as it is."""
    assigned = dict(re.findall(r"(?m)^[ \t]*(?:export +)?(\w+)=(.*?)[ \t]*(?: #.*)?$", before))
    plain = {
        name: word[2] for name, text in assigned.items() if (word := re.fullmatch(r"""(["']?)([\w./+-]+)\1""", text))
    }
    return string.Template(command).safe_substitute(plain)
