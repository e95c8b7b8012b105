"""What a script does with a model besides training it: evaluations, changes of mode, and copies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from normaudit.infer.phases import Phase, Run
from normaudit.observe.events import Backward, Exported, ModeChanged, ModelCall, Skipped
from normaudit.trace.graph import Op
from normaudit.trace.origins import loaded_at
from normaudit.trace.queries import downstream, keeps_values, upstream
from normaudit.trace.table import Kind
from normaudit.trace.usage import Evaluation, LostMode, Usage

_DECISIONS = frozenset("argmax topk argsort sort round gt ge lt le softmax sigmoid".split())


def usage_of(run: Run, model: nn.Module, phase: Phase) -> Usage:
    alike = {module for module in {call.module for call in run.calls} if _is_like(module, model)}
    like = [call for call in run.calls if call.module in alike]
    copies = [call for call in like if model not in call.modes and call.module not in run.trained and phase.calls]
    evaluations = [call for call in (*run.calls_of(model), *copies) if _is_evaluation(run, model, call)]
    trained = next((call for call in phase.calls if call.module is model and call.inputs_seen), None)
    scaled = (call for call in evaluations if call.module is model and call.inputs_seen)
    return Usage(
        tuple(_in_train_mode(run, model, evaluations)),
        _lost_mode(run, model, phase),
        _described(run, trained) if trained else None,
        tuple(_described(run, call) for call in scaled),
        tuple(_described(run, call) for call in like if _has_stale_statistics(run, call)) if phase.calls else (),
        next((_described(run, call) for call in sorted(like, key=lambda c: c.half != "weights") if call.half), None),
        not phase.updates or phase.updates[0].number == min(u.number for p in run.phases(model) for u in p.updates),
        tuple({place for backward in run.events(Backward) for place in backward.stack}),
    )


def _described(run: Run, call: ModelCall) -> Evaluation:
    batch = run.contexts[call][0]
    return Evaluation(
        call.stack,
        call.site,
        call.modes,
        call.inputs_seen,
        batch.loader.location if batch else None,
        call.half,
        call.weights_written,
        _trains_on_unswitched(run, call),
    )


def _is_like(module: nn.Module, model: nn.Module) -> bool:
    """The model or a copy of it, alone or inside a wrapper that holds nothing else."""
    holds = type(module) is type(model) or any(type(child) is type(model) for child in module.children())
    return holds and [p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p)] == [
        p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p)
    ]


def _is_evaluation(run: Run, model: nn.Module, call: ModelCall) -> bool:
    """A call of a model that has learnt something, whose output is scored or acted on, and trains nothing."""
    batch, steps = run.contexts[call]
    if call in run.in_losses or not (steps or any(map(loaded_at, model.modules()))):
        return False
    readers = [op for output in call.outputs for op in downstream(output, lambda op: op.kind is not Kind.MODEL)]
    if any(_scores(op) for op in readers) and not (call.grad_enabled and run.lost_backward_after(call)):
        return True
    loader = call.loader or (batch.loader if batch and batch.samples == call.rows else None)
    is_held_out = loader is not None and loader not in run.training_loaders
    may_train = call.grad_enabled and loader is not None and (loader.shuffled or run.lost_backward_after(call))
    if is_held_out and not may_train and (readers or not call.outputs) and run.is_repeated(call):
        return True
    is_over = steps == run.steps and not any(skipped.may_train for skipped in run.events(Skipped))
    return is_over and not call.grad_enabled and any(op.name in _DECISIONS or op.item for op in readers)


def _scores(op: Op) -> bool:
    """Whether it compares an output with a target."""
    has_target = any(not other.from_input and other.numel == op.numel > 1 for other in op.inputs)
    return op.kind is Kind.LOSS or (op.name in ("eq", "ne", "sub") and has_target)


def _in_train_mode(run: Run, model: nn.Module, evaluations: list[ModelCall]) -> list[Evaluation]:
    own = set(map(id, model.parameters()))
    if any(skipped.switches & own for skipped in run.events(Skipped)) or _is_generator(run, model):
        return []
    found = {
        call.stack: replace(_described(run, call), modes=_modes_as_of(model, call))
        for call in reversed(evaluations)
        if call.modes[call.module] and call.modes.get(model, True) and not _is_on_purpose(run, call)
    }
    exported = (event for event in run.events(Exported) if event.module is model and event.fixes_mode)
    return [*reversed(found.values()), *(Evaluation(e.stack, None, e.modes) for e in exported if e.modes[model])]


def _modes_as_of(model: nn.Module, call: ModelCall) -> Mapping[nn.Module, bool]:
    """A copy's modes, under the model's own modules."""
    if not call.modes.keys().isdisjoint(model.modules()):
        return call.modes
    root = next(module for module in call.modes if type(module) is type(model))
    return {own: call.modes.get(other, False) for own, other in zip(model.modules(), root.modules())}


def _is_on_purpose(run: Run, call: ModelCall) -> bool:
    """Several passes over one input are a Monte Carlo estimate. So is a call that the script asks train mode for."""
    steps = run.contexts[call][1]
    alike = [other for other in run.calls if other.stack == call.stack and run.contexts[other][1] == steps]
    inputs = [tuple(map(_origin, other.inputs)) for other in alike if other.inputs]
    if len(set(inputs)) < len(inputs):
        return True
    changes = run.mode_changes_since_step(call)
    asks = bool(changes) and changes[-1].training and _same_caller(changes[-1], call)
    restores = any(not change.training and not _same_function(change, changes[-1]) for change in changes)
    return asks and not restores


def _origin(op: Op) -> Op:
    while op.kind is Kind.RESHAPE and op.inputs:
        op = op.inputs[0]
    return op


def _same_caller(change: ModeChanged, call: ModelCall) -> bool:
    return change.stack[:-1] == call.stack[: len(change.stack) - 1]


def _same_function(one: ModeChanged, other: ModeChanged) -> bool:
    return one.stack[:-1] == other.stack[:-1]


def _is_generator(run: Run, model: nn.Module) -> bool:
    """Its output is judged by a model that another optimizer trains. Such models are sampled in train mode."""
    outputs = {op for call in run.calls_of(model) for op in call.outputs}
    for other, updates in run.trained.items():
        if other not in set(model.modules()) and run.optimizer_of(other) is not run.optimizer_of(model):
            fed = (op for update in updates[:8] for start in update.call.inputs for op in (start, *_sources(start)))
            if not outputs.isdisjoint(fed) and run.trained.get(model):
                return True
    return False


def _sources(op: Op) -> list[Op]:
    return list(upstream(op, lambda other: keeps_values(other) or other.kind in (Kind.JOIN, Kind.ADD, Kind.SCALE)))


def _lost_mode(run: Run, model: nn.Module, phase: Phase) -> LostMode | None:
    """Training in eval mode, where the `eval()` that set it was made for an evaluation."""
    call = next((u.call for u in phase.updates if u.step and u.call.module is model), None)
    if call is None or any(call.modes.values()):
        return None
    before = run.log[: run.positions[call]]
    changes = [(n, e) for n, e in enumerate(before) if isinstance(e, ModeChanged) and model in set(e.module.modules())]
    leaving = next((pair for pair in reversed(changes) if pair[1].was_training), None)

    def evaluation_after(position: int) -> ModelCall | None:
        return next((e for e in before[position:] if isinstance(e, ModelCall) and e.module is model), None)

    served = [evaluation_after(position) for position, _ in filter(None, (leaving, *changes[-1:]))]
    if not leaving or not all(other and other not in run.in_losses for other in served):
        return None
    own = set(map(id, model.parameters()))
    if any(skipped.switches & own for skipped in run.events(Skipped)) or not served[-1]:
        return None
    return LostMode(changes[-1][1].stack, served[-1].stack, _described(run, call))


def _trains_on_unswitched(run: Run, call: ModelCall) -> bool:
    """Whether the model trains again after a call, with no `train()` in between. A loop may go on unseen."""
    for event in run.log[run.positions[call] :]:
        if isinstance(event, ModeChanged) and event.training and call.module in set(event.module.modules()):
            return False
        if isinstance(event, ModelCall) and event.module is call.module and event in run.in_losses:
            return True
    return call.in_training_loop


def _has_stale_statistics(run: Run, call: ModelCall) -> bool:
    """An untrained copy in eval mode, whose weights have been updated while its statistics never were."""
    norms = [module for module in call.modes if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    if not call.weights_written or call.statistics_written or any(call.modes[norm] for norm in norms):
        return False
    earlier = (other for other in run.calls[: run.calls.index(call)] if other.modes.keys() >= set(norms))
    return bool(norms) and not any(other.modes[norms[0]] for other in earlier)
