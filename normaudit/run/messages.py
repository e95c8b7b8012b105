"""What a worker tells its parent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from normaudit.findings import AuditError, Fact, Gap
from normaudit.project.candidates import Candidate
from normaudit.project.dependencies import Dependencies

if TYPE_CHECKING:
    from normaudit.infer.transcript import Transcript


@dataclass(frozen=True)
class Busy:
    """What the worker is at work on, should it hang or crash. None is the script itself."""

    candidate: Candidate | None


@dataclass(frozen=True)
class Called:
    """The script has come to this many calls of its models."""

    count: int


@dataclass(frozen=True)
class Compiled:
    """Instrumented code, which later workers need not make again."""

    code: Mapping[object, bytes]


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Settled:
    """One model's result. With neither a result nor an error, it turned out not to be a model."""

    candidate: Candidate
    name: str
    result: Any = None
    error: AuditError | None = None


@dataclass(frozen=True)
class ScriptEnded:
    """What a script showed about the wanted models that it did not build."""

    batch_size: Fact = field(default_factory=Fact)
    gaps: Mapping[Candidate, Gap] = field(default_factory=dict)
    untrained: tuple[Candidate, ...] = ()  # those that it built and was not seen to train
    unrunnable: tuple[Candidate, ...] = ()  # with the script's defaults, where a launch command gives others
    unsteerable: tuple[Candidate, ...] = ()  # those that no flag or config would make it build
    first_failure: AuditError | None = None


@dataclass(frozen=True)
class Transcribed:
    transcript: Transcript


@dataclass(frozen=True)
class Stopped:
    error: AuditError
    is_usage: bool


@dataclass(frozen=True)
class Done:
    dependencies: Dependencies


@dataclass(frozen=True)
class Crashed:
    """The parent's own finding, in place of a worker's last message."""

    reason: str


Message = Busy | Called | Compiled | Progress | Settled | ScriptEnded | Transcribed | Stopped | Done | Crashed
