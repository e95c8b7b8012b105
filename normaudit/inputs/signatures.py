"""The parameters of a model's method, and calls that fit them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from normaudit.trace.example import Call


def method_of(model: nn.Module, method: str) -> Any:
    return getattr(model, "forward" if method == "__call__" else method)


def _signature(model: nn.Module, method: str) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(method_of(model, method)).parameters.values())
    except (TypeError, ValueError):
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def takes_any_keyword(model: nn.Module, method: str) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _signature(model, method))


def parameters_of(model: nn.Module, method: str = "__call__") -> list[inspect.Parameter]:
    listed = _signature(model, method)
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return named or [inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)] * bool(listed)


def as_call(parameters: list[inspect.Parameter], values: Mapping[str, Any], method: str = "__call__") -> Call:
    leading = list(itertools.takewhile(lambda p: p.name in values and p.kind is not p.KEYWORD_ONLY, parameters))
    rest = {p.name: values[p.name] for p in parameters[len(leading) :] if p.name in values}
    rest |= {name: value for name, value in values.items() if all(p.name != name for p in parameters)}
    return Call(tuple(values[p.name] for p in leading), rest, method)
