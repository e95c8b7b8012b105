"""Records what a script does with its models' outputs, and reads a backward pass from that."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from normaudit.findings import Fact, Gap
from normaudit.observe.events import Backward, ModelCall, Stack
from normaudit.trace.example import tensors_in
from normaudit.trace.graph import Axis, Op, Trace
from normaudit.trace.objective import Use, find_negatives
from normaudit.trace.queries import computed_by, consumers, descends, upstream
from normaudit.trace.recorder import Recorder
from normaudit.trace.table import Kind, Spec, Trait
from normaudit.trace.unseen import gap_in

_MODEL = Spec("model", Kind.MODEL)
_MAX_OPS = 400_000
_CALL = "normaudit.call"


class StepRecorder(Recorder):
    """Records the ops around models. `recover` may answer for a loss that raises, as one does for want of labels."""

    def __init__(self) -> None:
        super().__init__(None, batch=0)
        self.paused = True  # until a model has been called
        self.recover: Callable[[list[Tensor]], Tensor] | None = None
        self.on_branch: Callable[[FrameType], None] | None = None  # told of each test of a model's output
        self._calls: dict[Op, ModelCall] = {}

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.paused or len(self.trace.ops) > _MAX_OPS or self._is_bookkeeping(func, args):
            return func(*args, **(kwargs or {}))
        if func is Tensor.__bool__ and self.on_branch and self.op_of(args[0]).from_input:
            self.on_branch(sys._getframe(1))
        count, self.trace.failed_op = len(self.trace.ops), None
        try:
            return super().__torch_function__(func, types, args, kwargs)
        except Exception:
            failed: Op | None = self.trace.failed_op
            if failed is None or failed.kind is not Kind.LOSS or not self.recover:
                raise
            loss = self.recover([value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)])
            self.add(loss, failed.spec, inputs=failed.inputs, site=failed.site, from_input=failed.from_input)
            return loss
        finally:
            for op in self.trace.ops[count:]:
                op.value = None  # or every batch would stay in memory

    def _is_bookkeeping(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """Work without gradients on tensors that no model made, such as the update of a moving average."""
        if torch.is_grad_enabled() or func is torch.randperm:
            return False
        known = (self._ops.get(id(tensor)) for tensor in tensors_in([arg for arg in args if not isinstance(arg, dict)]))
        return not any(entry and entry[0]() is not None and entry[1].kind is not Kind.PARAMETER for entry in known)

    def note_input(self, tensor: Tensor) -> Op:
        op = self.op_of(tensor)
        op.value = None
        return op

    def note_output(self, call: ModelCall, value: Tensor, like: Op | None, item: int) -> None:
        """`like` is the op that made the output, where the call itself was recorded."""
        details: dict[str, Any] = {"samples": Axis(0, len(value)) if value.shape[:1] == (call.rows,) else None}
        if like:
            axis = like.samples and Axis(like.samples.dim, like.samples.size, like.samples.inner)
            if axis and like.shape[axis.dim]:
                axis = axis._replace(size=axis.size * value.shape[axis.dim] // like.shape[axis.dim])
            details = {"samples": axis, "channels": like.channels, "pairwise": like.pairwise}
        op = self.add(value, _MODEL, inputs=call.inputs, from_input=True, item=item, **details)
        call.outputs.append(op)
        if like and (last := computed_by(like)).has(Trait.GATE):
            call.squashes[item] = _as_use(last)
        self._calls[op] = call
        node: Any = value.grad_fn
        if node:
            node.metadata[_CALL] = call

    def forget(self) -> None:
        self.trace, self._calls = Trace(), {}
        self._ops.clear()

    def logit_takers(self) -> Iterator[tuple[Use, Use | None]]:
        """Each call that expects logits, with the softmax or sigmoid that made its input, if one did."""
        for op in self.trace.ops:
            if op.has(Trait.TAKES_LOGITS) and op.inputs:
                source = computed_by(op.inputs[0])
                own = _as_use(source) if source.has(Trait.GATE) else None
                yield _as_use(op), self._calls[source].squashes.get(source.item) if source in self._calls else own

    def backward(self, losses: list[Tensor], stack: Stack, recent: list[ModelCall], gap: Gap | None) -> Backward:
        """`recent` are the calls that are presumed to get a gradient if the loss is not whole."""
        ends = [self.op_of(loss) for loss in losses]
        ops = {op for end in ends for op in (end, *upstream(end))}
        gap = gap or next(filter(None, map(_unseen_term, ops)), None)
        presumed = [call for call in recent if call.grad_enabled and (gap or call.error)]
        reached = dict.fromkeys([*presumed, *_reached(losses)])
        calls = [*reached, *(self._calls[op] for op in sorted(ops & self._calls.keys(), key=lambda op: op.index))]
        if gap:
            start = min((op.index for call in calls for op in call.outputs), default=len(self.trace.ops))
            ops.update(self.trace.ops[start:])
        step = Trace(sorted(ops, key=lambda op: op.index))
        for call in calls:
            call.uses = _uses(call)
        named = {call: Fact(op.name, op.location) for call in calls if (op := _first_loss(call, step))}
        place = next((end.location for end in ends if end.location), stack[-1] if stack else None)
        feeding = tuple(call for call in dict.fromkeys(calls) if call not in reached)
        return Backward(tuple(reached), feeding, stack, named, find_negatives(step), gap, place, _squashes(step))


def _first_loss(call: ModelCall, step: Trace) -> Op | None:
    """That a call's outputs went into. A detector has hundreds of both, so the ops are gone through once."""
    reached = set(call.outputs)
    waiting = list(reached)
    while waiting:
        fresh = [user for user in waiting.pop().users if user not in reached]
        reached.update(fresh)
        waiting += fresh
    return next((op for op in step.of(Kind.LOSS) if op in reached), None)


def _reached(losses: Iterable[Tensor]) -> Iterator[ModelCall]:
    """The calls whose outputs lie in the autograd graph."""
    waiting: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if _CALL in node.metadata:
            yield node.metadata[_CALL]
        fresh = [before for before, _ in node.next_functions if before is not None and before not in seen]
        seen.update(fresh)
        waiting += fresh


def _unseen_term(op: Op) -> Gap | None:
    """A placeholder that is added to a single number stands for a term of the loss. Elsewhere it stands for data."""
    return gap_in(op.args) if op.kind is Kind.ADD and op.numel == 1 and op.dtype != torch.bool else None


def _squashes(step: Trace) -> tuple[tuple[Use, Use], ...]:
    losses = (op for op in step.of(Kind.LOSS) if op.inputs[0].from_input)
    pairs = ((computed_by(loss.inputs[0]), loss) for loss in losses)
    return tuple((_as_use(op), _as_use(loss)) for op, loss in pairs if op.has(Trait.GATE))


def _as_use(op: Op, aligned: bool | None = None) -> Use:
    return Use(op.spec, op.location, aligned, op.site)


def _uses(call: ModelCall) -> dict[int, list[Use]]:
    uses: dict[int, list[Use]] = {}
    for output in call.outputs:
        for user in consumers(output):
            if user.inputs and (source := user.inputs[0]).from_input and descends(source, output):
                aligned = source.channels.dim == 1 if source.channels else None
                uses.setdefault(output.item, []).append(_as_use(user, aligned))
    return uses
