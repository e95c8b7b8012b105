"""One phase's set-up: its batch, devices, loss and optimizer, each with the line that it came from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from normaudit.findings import Fact, Location, Setup
from normaudit.infer.phases import Phase, Run, Update, views_in
from normaudit.observe.events import DevicesStated, LoaderMade, ModelCall, ProcessGroupStarted, Wrapped
from normaudit.project.constants import Constant
from normaudit.trace.example import Example
from normaudit.trace.objective import Training
from normaudit.trace.queries import descends

_MAX_NAMED_BATCH = 8192  # a larger one counts tokens or frames
Constants = Callable[[], list[Constant]]  # those named like a batch size, in the files that the script read


@dataclass(frozen=True)
class Batch:
    size: Fact = Fact()
    views: Fact = Fact()
    rows: Fact = Fact()
    is_guess: bool = False  # no call that trains was seen to get it


def setup_of(run: Run, model: nn.Module, phase: Phase, batch: Batch, training: Training) -> Setup:
    first = next(iter(phase.updates), None)
    loader = first.batch.loader if first and first.batch else None if first or run.trained else likeliest_loader(run)
    wrapped = _wrapper(run, model)
    parallel, devices = _parallelism(run, wrapped, first)
    size, rows = batch.size, batch.rows
    if size.value and wrapped and wrapped.splits_batches and devices.value:
        split = f"{size.value} over {devices.value} devices" if devices.value > 1 else None
        size = Fact(-(-size.value // devices.value), size.source, split)
        rows = replace(rows, value=rows.value and -(-rows.value // devices.value))
    elif size.value and parallel.value and not devices.value:
        size = replace(size, note="with one device; --devices gives their number")
    losses = [update.backward.losses.get(update.call) or update.call.loss for update in phase.updates]
    losses += [Fact("hand-written", u.backward.location) for u in phase.updates[:1] if not u.backward.gap]
    optimizer = phase.optimizer or run.optimizer_of(model)
    is_filled = wrapped and wrapped.fills_batches and (devices.value or 1) > 1
    return Setup(
        batch_size=size,
        views=batch.views,
        rows=rows,
        devices=devices,
        parallel=parallel,
        drop_last=Fact(loader.drop_last, loader.location)
        if loader and loader.drop_last is not None and not is_filled
        else Fact(),
        dataset_size=Fact(loader.size, loader.location) if loader and loader.size and not parallel.value else Fact(),
        loss=next(filter(None, losses), Fact(note="not seen")),
        contrastive=Fact(True, training.negatives.location) if training.negatives else Fact(),
        optimizer=Fact(optimizer.name, optimizer.location) if optimizer else Fact(),
    )


def _wrapper(run: Run, model: nn.Module) -> Wrapped | None:
    parts = set(model.modules())
    return next((w for w in run.events(Wrapped) if w.module in parts or model in set(w.module.modules())), None)


def _parallelism(run: Run, wrapped: Wrapped | None, first: Update | None) -> tuple[Fact, Fact]:
    devices = next((event.count for event in run.events(DevicesStated)), Fact())
    by_user = isinstance(devices.source, str)
    if wrapped:
        listed = Fact(wrapped.devices, wrapped.location) if wrapped.devices and not by_user else devices
        return Fact(wrapped.kind, wrapped.location), listed
    if run.events(ProcessGroupStarted):
        return Fact("DistributedDataParallel", "a process group"), devices
    alone = Fact(1, first.call.location, "the model is not wrapped for several") if first else Fact()
    return Fact(), devices if by_user else alone


def likeliest_loader(run: Run) -> LoaderMade | None:
    """For a script that reached no step: a loader that shuffles, and that was not seen to feed an evaluation."""
    evaluating = {batch.loader for call, (batch, _) in run.contexts.items() if batch and not call.grad_enabled}
    loaders = (loader for loader in run.events(LoaderMade) if loader not in evaluating)
    return max(loaders, key=lambda loader: loader.shuffled + bool(loader.drop_last), default=None)


def batch_of(run: Run, phase: Phase, constants: Constants) -> Batch:
    """The rows that the model got. Where the data is absent, the size that its loader was asked for."""

    def written(value: int, place: Location | None) -> Fact:
        return Fact(value, next((constant.location for constant in constants() if constant.value == value), place))

    if not phase.updates:
        return Batch() if run.trained else guessed_batch(run, constants)
    call, drawn = phase.updates[0].call, phase.updates[0].batch
    loader, rows = drawn and drawn.loader, call.rows
    if loader and loader.gap:
        return Batch()
    if drawn and loader and loader.batch_size and not (rows and not drawn.samples):
        if drawn.samples is None:
            whole_batches = loader.batch_size == 1 and loader.own_collate  # as its items may be
            return _from_name(constants, 2) if whole_batches else Batch(written(loader.batch_size, loader.location))
        is_sample = drawn.samples < loader.batch_size and (loader.size or loader.batch_size) > drawn.samples
        size = written(loader.batch_size if is_sample else drawn.samples, loader.location)
        if not rows or (views := views_in(rows, drawn.samples)) == 1:
            return Batch(size)
        if views:
            return Batch(size, Fact(views, call.location))
        if rows > drawn.samples:
            return Batch(size, rows=Fact(rows, call.location, "each sample gives many"))
        return Batch(Fact(rows, call.location, f"each batch of {size.value} is split"), is_guess=is_sample)
    if not rows:
        return _from_name(constants)
    if loader and loader.batch_size and (views := views_in(rows, loader.batch_size)):
        return Batch(written(loader.batch_size, loader.location), Fact(views, call.location) if views > 1 else Fact())
    return Batch(written(rows, call.location))


def guessed_batch(run: Run, constants: Constants) -> Batch:
    loader = likeliest_loader(run)
    if not (loader and loader.batch_size and (loader.batch_size > 1 or not loader.own_collate)):
        return _from_name(constants) if not (loader and loader.gap) else Batch()
    place = next((c.location for c in constants() if c.value == loader.batch_size), loader.location)
    return Batch(Fact(loader.batch_size, place, "its loader's; no training step was seen to use it"), is_guess=True)


def _from_name(constants: Constants, least: int = 1) -> Batch:
    note = "from its name; no training step was seen to use it"
    named = (
        Fact(constant.value, constant.location, note)
        for constant in constants()
        if least <= constant.value <= _MAX_NAMED_BATCH and constant.is_setting
    )
    return Batch(next(named, Fact()), is_guess=True)


def training_of(run: Run, model: nn.Module, phase: Phase) -> Training:
    if not phase.updates:
        return Training()
    own = [update for update in phase.updates if update.call.module is model]
    uses: dict[int, list] = {}
    for call in {update.call.stack: update.call for update in own}.values():
        for item, found in call.uses.items():
            uses.setdefault(item, []).extend(found)
    inner = (call.negatives for call in phase.calls if call.module is not model)
    negatives = next(filter(None, (*(update.backward.negatives for update in phase.updates), *inner)), None)
    backward = phase.updates[0].backward
    step = [call for call in run.calls if call in backward.reached and call.module is model]
    fed_back = len(step) > 2 and all(
        any(descends(source, output) for source in later.inputs for output in earlier.outputs)
        for earlier, later in zip(step, step[1:3])
    )
    shapes = [parameter.shape for parameter in model.parameters()]
    twins = {call.module for call in backward.feeding if [p.shape for p in call.module.parameters()] == shapes}
    passes = len(step) + sum(call.module in twins - {model} for call in backward.feeding)
    squashes = tuple(dict.fromkeys(pair for update in phase.updates for pair in update.backward.squashes))
    return Training(
        uses, negatives, max(passes, 1), fed_back, True, _acts_alone(run, model), phase.single_remainder, squashes
    )


def _acts_alone(run: Run, model: nn.Module) -> Location | None:
    """A call on one sample in train mode that is not a loader's last batch, as when an agent acts."""
    singles = (call for call in run.calls if call.module is model and call.rows == 1 and all(call.modes.values()))
    return next((c.location for c in singles if not ((batch := run.contexts[c][0]) and batch.is_remainder)), None)


def example_of(model: nn.Module, calls: list[ModelCall], step: list[ModelCall], has_forward: bool) -> Example | None:
    """What the model was called with. `step` are the calls of one training step."""
    own = [call for call in calls if call.module is model and call.example]
    if own and (first := own[0].example):
        # A second call on other data is part of what the model's norms must serve.
        other = next((call.example for call in own[1:] if call in step and _is_other_data(own[0], call)), None)
        return replace(first, calls=first.calls + (other.calls if other else ()))
    if inner := next((call.inner[model] for call in calls if model in call.inner), None):
        return inner
    paths = {part: path for path, part in model.named_modules()}
    parts = {c.module: c.example for c in calls if c.module in paths and c.example and not has_forward}
    joined = tuple(replace(example.resized(2).calls[0], path=paths[part]) for part, example in parts.items())
    return Example(joined, guessed=any(example.guessed for example in parts.values())) if parts else None


def _is_other_data(first: ModelCall, second: ModelCall) -> bool:
    assert first.example and second.example
    if first.example.guessed or any(op.from_input for op in (*first.inputs, *second.inputs)):
        return False  # a generator's output is meant to approach the real data
    same_form = (first.example.calls[0].method, first.rows) == (second.example.calls[0].method, second.rows)
    return same_form and first.inputs != second.inputs
