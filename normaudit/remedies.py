"""The repairs that a rule can ask `fix` for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normaudit.findings import Location


@dataclass(frozen=True)
class ReplaceNorm:
    per_position: bool = False  # the new norm may not pool over time
    freeze: bool = False
    pooling_helps: bool = False  # SyncBatchNorm would do


@dataclass(frozen=True)
class DropLastBatch:
    pass


@dataclass(frozen=True)
class PassArgument:
    name: str
    value: Any
    remove: bool = False
    guess: str | None = None  # why the value may be wrong


@dataclass(frozen=True)
class RemoveActivation:
    pass


@dataclass(frozen=True)
class PassLogits:
    pass


@dataclass(frozen=True)
class DropoutAfterNorm:
    pass


@dataclass(frozen=True)
class ReplaceActivation:
    is_output: bool = False


@dataclass(frozen=True)
class SwitchMode:
    """For the call of the model that these lines of the script lead to."""

    training: bool
    stack: tuple[Location, ...]


@dataclass(frozen=True)
class RegisterLayers:
    path: str
    name: str


@dataclass(frozen=True)
class KeepResult:
    pass


@dataclass(frozen=True)
class ZeroBias:
    pass


@dataclass(frozen=True)
class ScaleBranches:
    pass


@dataclass(frozen=True)
class Redraw:
    vanishes: bool = False


Repair = (
    ReplaceNorm
    | DropLastBatch
    | PassArgument
    | RemoveActivation
    | PassLogits
    | DropoutAfterNorm
    | ReplaceActivation
    | SwitchMode
    | RegisterLayers
    | KeepResult
    | ZeroBias
    | ScaleBranches
    | Redraw
)


@dataclass(frozen=True)
class Remedy:
    """What would repair a finding, for `fix` to plan from. `ops` index the trace."""

    repair: Repair
    ops: tuple[int, ...]
