"""A notebook's code cells as one Python file, line for line."""

from __future__ import annotations

import ast
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

Splice = tuple[int, int, str]  # the text for a range of offsets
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


def _stored_cells(text: str) -> Iterator[tuple[int, int, str]]:
    """Each code cell, after where its source starts and ends in the notebook's JSON."""
    code = iter(_cells(json.loads(text)))
    wanted = next(code, None)
    for match in re.finditer(r'(?<!\\)"source"\s*:\s*', text):
        source, end = json.JSONDecoder().raw_decode(text, match.end())
        if isinstance(source, str | list) and wanted is not None and "".join(map(str, source)).rstrip("\n") == wanted:
            yield match.end(), end, wanted
            wanted = next(code, None)


@cache
def stored_lines(file: str) -> list[int]:
    """For each line of the code, the line of the notebook's JSON that holds it."""
    text, lines = Path(file).read_text("utf-8-sig"), []
    for start, _, cell in _stored_cells(text):
        first, one_to_a_line = text.count("\n", 0, start) + 1, text.startswith("[\n", start)
        lines += [first + (number + 1) * one_to_a_line for number in range(cell.count("\n") + 1)]
    return lines


def spliced(text: str, splices: Iterable[Splice]) -> str:
    """The splices are in order, and do not overlap."""
    parts, done = [], 0
    for start, end, new in splices:
        parts += [text[done:start], new]
        done = end
    return "".join(parts) + text[done:]


def with_edits(text: str, splices: list[Splice]) -> str:
    """A notebook's JSON, with splices of its `code_of` made in the cells. All else stays byte for byte."""
    stored, offset, waiting = [], 0, list(splices)
    for start, end, cell in _stored_cells(text):
        code = _as_python(textwrap.dedent(cell)) + "\n"
        # What is added after a cell's last line belongs to that cell.
        own = [splice for splice in waiting if splice[1] <= offset + len(code)]
        waiting = waiting[len(own) :]
        if own:
            moved = [(*(_in_cell(code, cell, at - offset) for at in (a, b)), new) for a, b, new in own]
            source = spliced(cell + "\n", moved).rstrip("\n")  # type: ignore[arg-type]
            stored.append((start, end, _as_stored(source, text[start:end])))
        offset += len(code)
    return spliced(text, stored)


def _in_cell(code: str, cell: str, offset: int) -> int:
    """An offset in a cell's Python, as an offset in the cell as it was typed."""
    *above, before = code[:offset].split("\n")
    lines = (cell + "\n").split("\n")
    if textwrap.dedent(cell) != cell or not lines[len(above)].startswith(before):
        raise ValueError("the cell is indented as a whole, or the line holds an IPython command")
    return sum(len(line) + 1 for line in lines[: len(above)]) + len(before)


def _as_stored(source: str, old: str) -> str:
    """In the layout of the JSON that it replaces."""
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=old.isascii() and "\\u" in old)
    items = [json.dumps(line, ensure_ascii=old.isascii() and "\\u" in old) for line in re.findall(r".*\n|.+", source)]
    opening, closing = old[: old.index('"')], old[old.rindex('"') + 1 :]
    return opening + f",{opening[1:] or ' '}".join(items) + closing
