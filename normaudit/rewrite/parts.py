"""Describes each module of a model as plain data, for edits to its source in another process."""

from __future__ import annotations

from torch import nn

from normaudit.findings import Location
from normaudit.inputs.entries import entry_methods
from normaudit.rewrite.changes import Part
from normaudit.rewrite.plan_norms import BatchNorm
from normaudit.trace.frames import is_users
from normaudit.trace.origins import defined_at, init_of, origin_of


def parts_of(model: nn.Module) -> dict[str, Part]:
    places: dict[type, Location | None] = {}

    def part(module: nn.Module) -> Part:
        kind = type(module)
        if kind not in places:
            place = defined_at(kind) if not kind.__module__.startswith("torch.") else None
            places[kind] = place if place and is_users(place.file) else None
        inits = {
            name: init.site if (init := init_of(p)) else None for name, p in module.named_parameters(recurse=False)
        }
        methods = frozenset(["forward", *entry_methods(module)] if module is model else ())
        return Part(kind.__name__, origin_of(module), places[kind], isinstance(module, BatchNorm), inits, methods)

    return {path: part(module) for path, module in model.named_modules()}
