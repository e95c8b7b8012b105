"""What one dry run of a script did, as plain data, for comparing the runs before and after a fix."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from normaudit.findings import Location
from normaudit.trace.objective import Use
from normaudit.trace.origins import Origin, Site

Form = tuple[tuple[str, str], ...]  # the path and class of each module


@dataclass(frozen=True)
class Instance:
    """A model as the script left it."""

    form: Form
    sizes: tuple[int, ...]  # of its parameters
    origin: Origin | None
    loaded: Mapping[str, str]  # each pretrained parameter, with its `Init.source`
    untrained: frozenset[str]  # the parameters that take no gradient
    frozen_fresh: frozenset[str]  # the BatchNorms that it trains on stored statistics, though none were loaded

    @property
    def kind(self) -> str:
        return self.form[0][1]

    @property
    def foreign_weights(self) -> str | None:
        """Those that it loads and that training will not write anew."""
        return next(filter(None, self.loaded.values()), None)

    def shares_weights(self, beside_the_model: bool) -> bool:
        """Whether it takes a trained model's state: as a copy in the same script, or from a checkpoint in another."""
        return not self.foreign_weights and bool(self.loaded) != beside_the_model


@dataclass(frozen=True)
class Loader:
    stack: tuple[Site, ...]  # innermost first
    sizes: tuple[int | None, int | None]  # of a batch and of the data
    shuffled: bool
    drop_last: bool | None
    only_trains: bool


@dataclass(frozen=True)
class Load:
    site: Site
    kind: str  # the class of the module
    missed: int  # keys that only one side had


@dataclass(frozen=True)
class Transcript:
    files: frozenset[Path]
    ran: frozenset[Location]
    handled: frozenset[Location]  # the statements of `except` blocks that ran
    failures: Mapping[Location, str]
    optimizers: tuple[tuple[Location | None, str], ...]
    loaders: tuple[Loader, ...]
    loads: Mapping[Location, Load]
    saved: frozenset[str]
    instances: tuple[Instance, ...]
    logit_takers: Mapping[Site, frozenset[Use | None]]  # what made the inputs of each call that expects logits


def form_of(model: nn.Module) -> Form:
    return tuple((path, type(module).__name__) for path, module in model.named_modules())
