"""Tells a script that resumes its own run from one that loads pretrained weights."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from normaudit.findings import Location
from normaudit.project.outline import Function, Outline, last_name


def resumes_training(load: Location) -> bool:
    """Whether the checkpoint read on this line is one that the file saves, or also restores an optimizer."""
    tree = Outline(Path(load.file)).tree
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    here = (call for call in calls if call.lineno <= load.line <= (call.end_lineno or 0))
    read = next((call for call in here if last_name(call) == "load" and call.args), None)
    if read is None:
        return False
    holders = [node for node in ast.walk(tree) if read in ast.walk(node)]
    # A helper's parameter is any file at all, whatever its name.
    parameters = {arg.arg for node in holders if isinstance(node, Function) for arg in node.args.args}
    saved = {ast.unparse(call.args[1]) for call in calls if last_name(call) == "save" and len(call.args) > 1}
    if ast.unparse(read.args[0]) in saved - parameters:
        return True
    blocks = [getattr(node, part, None) for node in holders for part in ("body", "orelse")]
    block = next(b for b in reversed(blocks) if isinstance(b, list) and any(node in holders for node in b))
    siblings = (ast.unparse(node) for node in block if isinstance(node, ast.Expr))
    return any(re.search(r"opt\w*\.load_state_dict\(", text, re.IGNORECASE) for text in siblings)
