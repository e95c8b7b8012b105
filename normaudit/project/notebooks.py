"""A notebook's code cells as one Python file, line for line."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

_SHELL_LINE = re.compile(
    r"(?m)^([ \t]*)((?:\w+ *= *)?(?:[!?](?!=)|%+[a-z]).*|[\w.]+\?+"
    r"|(?:pip3?|conda|cd|ls|pwd|cat|mkdir|rm|cp|mv)(?: +[^\s=(].*)?)$"  # IPython takes these without their %
)


def _cells(notebook: dict[str, Any]) -> list[str]:
    cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    return [cell.rstrip("\n") for cell in cells if cell.strip()]


def code_of(notebook: dict[str, Any]) -> str:
    return "".join(_as_python(textwrap.dedent(cell)) + "\n" for cell in _cells(notebook))


def _as_python(cell: str) -> str:
    """Keeps the number of lines. A cell that Jupyter could not run fails as a whole, and the others go on."""
    if written := re.match(r"\s*%%(?:write)?file +(?:-a +)?(\S+).*", cell):
        name, body = written[1], cell[written.end() :]
        if not name.endswith(".py"):
            return _commented(cell, f"__import__('pathlib').Path({name!r}).write_text({body[1:]!r})")
        # The module's code runs where it stands, so that findings point into the notebook.
        path = PurePosixPath(name).with_suffix("")
        modules = [".".join(part.parts) for part in (path, *path.parents) if part.parts]
        alias = f"(lambda m: m.update(dict.fromkeys({modules}, m[__name__])))(__import__('sys').modules)"
        cell = "\n" * written[0].count("\n") + alias + body
    elif re.match(r"\s*%%(?!time|capture|prun)", cell):
        return _commented(cell)
    for code in (cell, _without_magics(cell)):
        with suppress(SyntaxError, ValueError):
            ast.parse(code)
            return code
    return _commented(cell, "raise SyntaxError('this cell is not Python')")


def _commented(cell: str, statement: str = "") -> str:
    return statement + re.sub(r"(?m)^", "# ", cell)


def _without_magics(cell: str) -> str:
    cell = re.sub(r"(?m)^(\s*)%time(?:it)?[ \t]+(?=\w)", r"\1", cell)
    cell = re.sub(r"(?m)^[ \t]*[%!].*(\\\n.*)+", lambda m: m[0].replace("\n", "\n#"), cell)
    return _SHELL_LINE.sub(r"\1pass  # \2", cell)


@cache
def stored_lines(file: str) -> list[int]:
    """For each line of the code, the line of the notebook's JSON that holds it."""
    text = Path(file).read_text("utf-8-sig")
    decoder, lines = json.JSONDecoder(), []
    sources = [match.end() for match in re.finditer(r'(?<!\\)"source"\s*:\s*', text)]
    code = iter(_cells(json.loads(text)))
    wanted = next(code, None)
    for start in sources:
        source = decoder.raw_decode(text, start)[0]
        if isinstance(source, str | list) and wanted is not None and "".join(map(str, source)).rstrip("\n") == wanted:
            first = text.count("\n", 0, start) + 1
            one_to_a_line = text.startswith("[\n", start)
            lines += [first + (number + 1) * one_to_a_line for number in range(wanted.count("\n") + 1)]
            wanted = next(code, None)
    return lines
