"""The shapes that a method's own docstring and comments give for its arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

_SHAPE = r"[(\[]\s*(?:b|bs|bsz|n|batch\w*)\s*(?:,([\w ,*.]*))?[)\]]"


def stated_shape(model: nn.Module, method: Callable[..., Any], name: str) -> tuple[int | None, ...] | None:
    """Of one sample, from text such as `mel: (B, n_mels, T)`. A size that the model does not hold is None."""
    try:
        source = inspect.getsource(method)
    except (OSError, TypeError):
        return None
    entry = rf"""^[ \t#"']*(?::param )?{re.escape(name)}\b(?! *= )(?:(?!\n\s*\w+ *[(:](?<!shape:))[^"]){{0,160}}?"""
    found = re.search(entry + _SHAPE, source, re.IGNORECASE | re.MULTILINE)
    if found is None or not found[1] or "..." in found[1]:
        return None
    return tuple(_size(model, word.strip().removeprefix("self.")) for word in found[1].split(",") if word.strip())


def _size(model: nn.Module, word: str) -> int | None:
    if word.isdigit():
        return int(word)
    held = (vars(module).get(word) for module in model.modules())
    return next((size for size in held if type(size) is int and size > 0), None)
