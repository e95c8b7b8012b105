"""What a script does with a model besides training it, for the rules to read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

from normaudit.findings import Location
from normaudit.trace.origins import Site

Half = Literal["weights", "autocast"]  # what makes a call compute in float16


class Moments(NamedTuple):
    mean: float
    std: float
    low: float
    high: float


@dataclass(frozen=True)
class Evaluation:
    """One call of a model. `stack` holds the user's lines that led to it, outermost first."""

    stack: tuple[Location, ...]
    site: Site | None
    modes: Mapping[nn.Module, bool] = field(default_factory=dict)
    inputs: Moments | None = None
    loader: Location | None = None
    half: Half | None = None
    weights_written: Location | None = None  # by the script itself, once training had begun
    trains_on: bool = False  # afterwards, with no `train()` in between

    @property
    def location(self) -> Location | None:
        return self.stack[-1] if self.stack else None


@dataclass(frozen=True)
class LostMode:
    """The stacks of an `eval()` and of the evaluation that it served, and the training call that followed."""

    switch: tuple[Location, ...]
    evaluation: tuple[Location, ...]
    training: Evaluation


@dataclass(frozen=True)
class Usage:
    in_train_mode: tuple[Evaluation, ...] = ()
    lost_mode: LostMode | None = None
    training: Evaluation | None = None  # a call that trains on the script's own data
    evaluations: tuple[Evaluation, ...] = ()  # likewise
    stale_copies: tuple[Evaluation, ...] = ()
    in_half: Evaluation | None = None
    is_first_phase: bool = True
    steps: tuple[Location, ...] = ()  # the lines that lead to a backward pass
