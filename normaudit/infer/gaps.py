"""What was there in a script and could not be seen, for one phase of one model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from normaudit.findings import Evidence, Gap, Location
from normaudit.infer.phases import Phase, Run
from normaudit.infer.setup import Batch
from normaudit.observe.events import Backward, LoaderMade, ModelBuilt, ModelCall, Skipped, TrainerMocked
from normaudit.trace.origins import origin_of

_NO_STEP = Gap(Evidence.STEP, "the script ended without one", None, "give it the flags that make it train, after --")


def gaps_of(run: Run, model: nn.Module, phase: Phase, batch: Batch, script_trains: bool) -> list[Gap]:
    """`script_trains`: its code holds a backward pass, whether or not that was reached."""
    gaps = [*_in_structure(run, model, phase), *_in_modes(run, model, phase)]
    gaps += [event.gap for event in run.events(TrainerMocked)[:1]]
    optimized = run.optimizer_of(model) is not None
    if lost := lost_training(run, (script_trains or optimized) and not phase.updates, optimized):
        gaps.append(lost)
    if phase.updates:
        first = phase.updates[0]
        if batch.is_guess or not batch.size.value:
            loader = first.batch and first.batch.loader
            cause = (loader and loader.gap) or first.call.absent or _cause(run, first.call.location)
            gaps.append(replace(cause, evidence=Evidence.BATCH, remedy=f"pass --batch-size, or {cause.remedy}"))
        unseen = (u.backward.gap for u in phase.updates if not _was_seen_elsewhere(run, u.backward))
        gaps += [replace(gap, evidence=Evidence.LOSS) for gap in list(filter(None, unseen))[:1]]
        gaps += [replace(phase.optimizer_gap, evidence=Evidence.OPTIMIZER)] if phase.optimizer_gap else []
    return gaps


def lost_training(run: Run, is_expected: bool, is_optimized: bool = False) -> Gap | None:
    """Training that the script may do and that was not reached. `is_expected`: none has been seen for this model."""
    backwards = [backward.stack for backward in run.events(Backward)]
    skipped = (event for event in run.events(Skipped) if event.may_train)
    if lost := next((event for event in skipped if not any(_lies_in(stack, event) for stack in backwards)), None):
        return replace(lost.gap, evidence=Evidence.STEP)
    whole = {backward.stack for backward in run.events(Backward) if backward.reached}
    if unseen := next((b.gap for b in run.events(Backward) if b.gap and b.stack not in whole), None):
        return replace(unseen, evidence=Evidence.STEP)  # a backward pass was made with no model in sight
    if is_expected and (is_optimized or not backwards):
        unknown = next((loader.gap for loader in run.events(LoaderMade) if loader.gap), None)
        return replace(unknown or _cause(run, None), evidence=Evidence.STEP)
    return None


def lost_construction(run: Run, name: str) -> Gap | None:
    """A statement that names a model which the script then did not build."""
    lost = next((event for event in run.events(Skipped) if name in event.names and event.failed), None)
    return replace(lost.gap, evidence=Evidence.STRUCTURE) if lost else None


def _cause(run: Run, place: Location | None) -> Gap:
    """The likeliest reason for something missing: the first statement that failed, which names its own cause."""
    failures = (event.gap for event in run.events(Skipped) if event.failed and event.last_line)
    if place is None:
        return next(failures, _NO_STEP)
    return next(
        failures, Gap(Evidence.BATCH, "it comes from a library that a scan does not run", place, "set it in the script")
    )


def _lies_in(stack: tuple[Location, ...], skipped: Skipped) -> bool:
    """Whether something happened inside a skipped statement on another turn, or before it failed."""
    if not skipped.stack or skipped.last_line == 0:
        return False
    *callers, start = skipped.stack
    inside = stack[len(callers) : len(callers) + 1]
    return list(stack[: len(callers)]) == callers and any(
        place.file == start.file and start.line <= place.line <= skipped.last_line for place in inside
    )


def _was_seen_elsewhere(run: Run, backward: Backward) -> bool:
    """The same line's loss was whole on another turn, for the same lines' calls."""

    def shape(one: Backward) -> object:
        return one.stack, {call.stack for call in one.reached}

    return any(other.gap is None and shape(other) == shape(backward) for other in run.events(Backward))


def _in_structure(run: Run, model: nn.Module, phase: Phase) -> Iterator[Gap]:
    parts = set(model.modules())
    decided = [gap for built in run.events(ModelBuilt) if built.model in parts for gap in built.gaps]
    decided += [gap for call in phase.calls if call.module in parts for gap in call.gaps]
    # A layer may be missing if the function that built its neighbours skipped a line that builds one.
    origins = (origin_of(part) for part in parts - {model})
    builders = {(o.sites[0].location.file, o.sites[0].function) for o in origins if o and o.sites and o.direct}
    for event in run.events(Skipped):
        if event.builds_layers and (event.stack[-1].file, event.function) in builders:
            decided.append(event.gap)
    return (replace(gap, evidence=Evidence.STRUCTURE) for gap in decided[:1])


def _in_modes(run: Run, model: nn.Module, phase: Phase) -> Iterator[Gap]:
    own, last = set(map(id, model.parameters())), phase.calls[:1]
    for event in run.log:
        if isinstance(event, ModelCall) and event in last:
            return
        if isinstance(event, Skipped) and event.switches & own:
            yield replace(event.gap, evidence=Evidence.MODES)
            return
