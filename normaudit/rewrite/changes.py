"""A plan: what to change, as plain data that applies to a live model and to source alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from normaudit.findings import Finding, Location
from normaudit.results import Declined
from normaudit.trace.origins import Origin, Site

NormKind = Literal["gn", "ln", "channel_ln", "in", "frozen", "sync"]
NORM_TITLES = {
    "gn": "GroupNorm",
    "ln": "LayerNorm",
    "channel_ln": "LayerNorm over the channels",
    "in": "InstanceNorm",
    "frozen": "frozen BatchNorm",
    "sync": "SyncBatchNorm",
}


class CannotEdit(Exception):
    """Why something is left as it is."""


@dataclass(frozen=True, kw_only=True)
class Change:
    path: str = ""
    finding: Finding | None = None  # the one that it repairs, unless the user asked for it outright
    risk: str | None = None  # the guess that it rests on

    @property
    def changes_keys(self) -> bool:
        """Whether an old checkpoint no longer loads strictly."""
        return False

    @property
    def changes_output(self) -> bool:
        """Whether an old checkpoint loads, and then computes something else."""
        return False

    @property
    def minor(self) -> bool:
        return self.finding is not None and self.finding.severity == "note"

    def describe(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SwapNorm(Change):
    to: NormKind
    old: str  # the class's name
    channels: int
    rank: int
    eps: float
    affine: bool
    groups: int | None = None  # set only if the user chose it
    resets_eps: bool = False
    fused: tuple[str, ...] = ()  # classes of the activations that the old layer calls as functions
    plain: bool = True  # one of torch's own classes
    pretrained_at: Site | None = None
    loaded_while_built: bool = False
    bias: bool = True
    by_hand: bool = False  # the old layer is the user's own arithmetic

    @property
    def changes_keys(self) -> bool:
        return self.to not in ("frozen", "sync")

    @property
    def torch_class(self) -> str:
        names = {"gn": "GroupNorm", "sync": "SyncBatchNorm", "in": f"InstanceNorm{self.rank - 2}d"}
        return names.get(self.to, "LayerNorm")

    def describe(self) -> str:
        return f"{self.old} -> {NORM_TITLES[self.to]}"


@dataclass(frozen=True, kw_only=True)
class Reinitialize(Change):
    """`code` is one statement about `{w}`. The live model runs the very text that source would get."""

    code: str
    site: Site | None = None  # of the user's call that it replaces
    scales: bool = False  # it adjusts the values, and does not replace them

    def describe(self) -> str:
        return self.code.format(w=self.path.rpartition(".")[2])


@dataclass(frozen=True, kw_only=True)
class SetArgument(Change):
    """Of the module at `path`, or if `call` is set, of a function that it calls."""

    name: str
    value: Any
    position: int | None = None
    remove: bool = False
    call: Call | None = None

    @property
    def changes_keys(self) -> bool:
        return self.name in ("bias", "track_running_stats")

    @property
    def changes_output(self) -> bool:
        return not self.changes_keys and self.name != "momentum"

    def describe(self) -> str:
        return f"remove the value given as {self.name}" if self.remove else f"{self.name}={self.value}"


@dataclass(frozen=True)
class Call:
    """One call in a module's forward: the `ordinal`-th of its name, counting from 0."""

    owner: str
    name: str
    ordinal: int
    site: Site | None


@dataclass(frozen=True, kw_only=True)
class SwapActivation(Change):
    old: str
    to: Literal["leaky_relu", "softplus", "tanh"] | None
    call: Call | None = None
    before_loss: bool = False  # and nothing else

    @property
    def changes_output(self) -> bool:
        return not self.before_loss

    def describe(self) -> str:
        return f"{self.old} -> {self.to}" if self.to else f"remove the {self.old}"


@dataclass(frozen=True, kw_only=True)
class UndoSquash(Change):
    """Inverts the softmax or sigmoid `old` where its output enters a loss that expects logits."""

    old: str
    squash: Site | None
    loss: str
    losses: tuple[Site, ...]
    over_classes: bool  # the loss applies a softmax
    is_returned: bool  # by the model

    def describe(self) -> str:
        return f"undo the {self.old} where it enters {self.loss}"


@dataclass(frozen=True, kw_only=True)
class MoveDropout(Change):
    """To just after the norm at `path`: among the `layers` of a Sequential, or else between two calls."""

    layers: tuple[str, ...] = ()  # from the dropout to the norm
    calls: tuple[Site | None, ...] = ()

    @property
    def changes_keys(self) -> bool:
        return bool(self.layers)

    @property
    def old_paths(self) -> dict[str, str]:
        return dict(zip(self.layers, (*self.layers[1:], *self.layers[:1])))

    def describe(self) -> str:
        return "move the dropout after the norm"


@dataclass(frozen=True, kw_only=True)
class SetMode(Change):
    """For the script's call of the model at `site`. Train mode is set after the evaluation at `after`."""

    training: bool
    site: Site | None
    after: Location | None = None
    restores: bool = False
    steps: tuple[Location, ...] = ()  # the lines of the training step, which must stay outside

    def describe(self) -> str:
        return "train() after the evaluation" if self.training else "eval() for the evaluation"


@dataclass(frozen=True, kw_only=True)
class AssignResult(Change):
    site: Site | None
    name: str
    changes_output = True

    def describe(self) -> str:
        return f"assign the result of {self.name}"


@dataclass(frozen=True, kw_only=True)
class MakeModuleList(Change):
    name: str
    changes_keys = True

    def describe(self) -> str:
        return f"{self.name} -> nn.ModuleList"


@dataclass(frozen=True, kw_only=True)
class DropLast(Change):
    loader: Location

    def describe(self) -> str:
        return "drop_last=True"


@dataclass(frozen=True, kw_only=True)
class NormalizeRecurrent(Change):
    old: str
    changes_keys = True

    def describe(self) -> str:
        return f"{self.old} -> LayerNorm{self.old}"


@dataclass(frozen=True, kw_only=True)
class StandardizeWeights(Change):
    """Of a convolution that feeds a new GroupNorm. The swap is sound without it."""

    old: str
    minor = True

    def describe(self) -> str:
        return f"{self.old} -> Std{self.old}, with weight standardization"


@dataclass(frozen=True, kw_only=True)
class Convert(Change):
    """A call of `normaudit.nn.normalizer_free`."""

    arguments: Mapping[str, Any]
    norms: tuple[str, ...]  # that it removes
    layers: int
    branches: int
    changes_keys = True

    def describe(self) -> str:
        return (
            f"standardize the weights of {self.layers} layers, replace {len(self.norms)} BatchNorms by fixed scales"
            + f", scale {self.branches} residual branches by {self.arguments.get('alpha')}" * bool(self.branches)
        )


@dataclass(frozen=True, kw_only=True)
class Calibrate(Change):
    """Layer-sequential unit-variance init (arXiv 1511.06422) of these weights, on the example."""

    weights: tuple[str, ...]

    def describe(self) -> str:
        return f"scale {len(self.weights)} layers to unit output variance on the data (LSUV)"


@dataclass(frozen=True)
class Part:
    """What source edits need to know about one module."""

    kind: str
    origin: Origin | None
    defined_at: Location | None  # of its class, if that is the user's
    is_batch_norm: bool
    inits: Mapping[str, Site | None]
    methods: frozenset[str] = frozenset()  # of the whole model


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def decline(self, reason: str, finding: Finding | None = None, modules: tuple[str, ...] = ()) -> None:
        if finding is None:
            same = next((d for d in self.declined if d.reason == reason and d.rule is None), None)
            if same:
                self.declined.remove(same)
            self.declined.append(Declined(reason, (*(same.modules if same else ()), *modules)))
        elif not any((d.rule, d.location) == (finding.rule, finding.location) for d in self.declined):
            advice = f"{reason}; by hand: {finding.advice}"
            self.declined.append(
                Declined(advice, finding.modules, finding.rule, finding.location, finding.severity == "note")
            )

    def drop_idle_inits(self) -> None:
        """Those of a bias that another change removes."""
        removed = {
            f"{c.path}.bias".lstrip(".") for c in self.changes if isinstance(c, SetArgument) and c.name == "bias"
        }
        self.changes = [c for c in self.changes if not (isinstance(c, Reinitialize) and c.path in removed)]

    def leave_out(self, change: Change, reason: str) -> None:
        """For a minor change."""
        if change.finding:
            return self.decline(reason, change.finding)
        note = f"The convolutions' weights are not standardized, since {reason}. GroupNorm alone often trains worse."
        self.notes += [note] * (note not in self.notes)

    def hold_back(self, changes: list[Change], risk: str) -> None:
        finding = next(filter(None, (change.finding for change in changes)), None)
        self.declined.append(
            Declined(
                f"{'; '.join(Plan(changes).summary())} needs --unsafe, since {risk}",
                tuple(change.path for change in changes if change.path),
                finding.rule if finding else None,
                finding.location if finding else None,
                all(change.minor for change in changes),
                unsafe=True,
            )
        )

    def notes_on_checkpoints(self) -> list[str]:
        """What the changes do to weights that were trained before."""
        notes = []
        if any(isinstance(c, SwapNorm | NormalizeRecurrent) and c.changes_keys for c in self.changes):
            notes.append(
                "This needs retraining: weights learnt with the old layers do not suit the new ones, and old "
                "checkpoints no longer load strictly. A swap can cost accuracy, which --trial measures."
            )
        elif any(c.changes_keys and not isinstance(c, Convert) for c in self.changes):
            notes.append("Old checkpoints no longer load strictly; --weights converts one.")
        if altering := Plan([change for change in self.changes if change.changes_output]).summary():
            notes.append(f"An old checkpoint gives other outputs after this, so retrain it: {'; '.join(altering)}.")
        return notes

    def summary(self) -> tuple[str, ...]:
        counts = Counter(change.describe() for change in self.changes)
        first = {change.describe(): change.path for change in reversed(self.changes)}
        return tuple(
            text + (f" ({first[text]}{f' and {count - 1} more' if count > 1 else ''})" if first[text] else "")
            for text, count in counts.items()
        )
