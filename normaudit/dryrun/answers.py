"""Answers a script's calls of its models from one small run for each kind of call."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.dryrun.lending import lend
from normaudit.dryrun.placeholders import SIZE, Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.dryrun.snapshots import Snapshots
from normaudit.findings import AuditError, Evidence, Fact, Gap
from normaudit.infer.phases import views_in
from normaudit.inputs.entries import has_forward, has_lazy, is_model, materialize_lazy
from normaudit.inputs.search import Search
from normaudit.inputs.signatures import parameters_of
from normaudit.inputs.sizing import Run, fit
from normaudit.observe.events import BatchDrawn, ModelCall
from normaudit.observe.observer import Answer
from normaudit.trace import frames
from normaudit.trace.example import Call, Example, map_outputs, outputs_in, tensors_in
from normaudit.trace.graph import Op, Trace
from normaudit.trace.objective import Negatives, find_negatives
from normaudit.trace.queries import descends
from normaudit.trace.recorder import record
from normaudit.trace.table import Kind
from normaudit.trace.unseen import gap_in, holds_placeholder

_MAX_SAMPLER_CALLS = 8
_MAX_UNSIZED = 16
_MAX_OUTPUT_VALUES = 8_000_000
_MAX_SHARED_VALUES = 50_000_000  # in an output whose rows are all one in memory
_KEPT_EXAMPLES = 2  # for each kind of call from one line


class Connected(torch.autograd.Function):
    """Puts a value that was computed elsewhere into the autograd graph, after the tensors that it comes from."""

    @staticmethod
    def forward(ctx: Any, value: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.shapes = [source.shape for source in sources]
        return value[0]  # in a list, so that autograd takes it for a new tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.mean().expand(shape) for shape in ctx.shapes)


def connected(value: Tensor, sources: list[Tensor]) -> Tensor:
    learning = [source for source in sources if source.requires_grad]
    return Connected.apply([value], *learning) if learning and torch.is_grad_enabled() else value


@dataclass
class _SmallRun:
    example: Example
    trace: Trace
    inner: dict[nn.Module, Example] = field(default_factory=dict)
    negatives: Negatives | None = None
    gaps: tuple[Gap, ...] = ()
    kept: Example | None = None  # the latest copy of a call's real inputs


class Answers:
    """`running` readies a model to be run. `wanted` tells the models that will be audited.

    `on_gpu` moves a model to the GPU and gives that device, or None if there is none to use.
    """

    def __init__(
        self,
        runtime: Runtime,
        snapshots: Snapshots,
        running: Callable[[nn.Module], AbstractContextManager[None]],
        wanted: Callable[[nn.Module], bool],
        placeholder_sizes: set[int],
        on_gpu: Callable[[nn.Module], AbstractContextManager[torch.device | None]],
    ) -> None:
        self.runtime, self.snapshots, self.running, self.wanted = runtime, snapshots, running, wanted
        self.placeholder_sizes, self.on_gpu = placeholder_sizes, on_gpu
        self._runs: dict[Any, _SmallRun] = {}
        self._kept: Counter[object] = Counter()
        self._unsized: deque[ModelCall] = deque(maxlen=_MAX_UNSIZED)

    def __call__(self, event: ModelCall, call: Call, run: Callable[[], Any]) -> Answer:
        module, given = event.module, [call.args, call.kwargs]
        lacking = holds_placeholder(given)
        if call.method != "__call__" and has_forward(module) and (lacking or not event.grad_enabled):
            event.grad_enabled = event.grad_enabled and "generat" not in call.method
            return Answer(self._placeholder(event, gap_in(given)))  # sampling can take thousands of passes
        drawn = next((e for e in reversed(self.runtime.observer.log[-50:]) if isinstance(e, BatchDrawn)), None)
        example = Example((call,)).drawn_as(drawn.samples if drawn else None)
        small = self._small_run(event, example, lacking)
        event.state = self.snapshots.take(event)
        if small.trace.error is not None:
            event.error = frames.describe(small.trace.error)
            event.rows = None if lacking or self._is_made_up(event, event.rows, drawn) else event.rows
            return Answer(self._placeholder(event, gap_in(given) or _gap_for(event.error)))
        self._describe(event, example, small, drawn)
        loader = event.loader or (drawn and drawn.loader)
        rows = event.rows or (loader and loader.batch_size) or small.example.batch
        if not small.example.guessed and not event.rows and not example.unbatched:
            rows = replace(example, axis=small.example.axis).batch
        is_sized = bool(event.rows or (loader and loader.batch_size))
        self._unsized += [event] * (small.example.guessed and not is_sized)
        if small.example.guessed and event.grad_enabled and is_sized:
            self._lend(module, call, small.example, rows)
        sources = [*tensors_in(given), *module.parameters()]
        return Answer(_as_if_full(small, rows, sources), small.trace.outputs)

    def _lend(self, module: nn.Module, call: Call, found: Example, rows: int) -> None:
        if found.unbatched or sum(t.numel() for t in found.tensors) * rows > _MAX_OUTPUT_VALUES * found.batch:
            return
        full = found.take(torch.arange(rows) % found.batch).calls[0]
        for frame in frames.walk(sys._getframe(1)):
            if frames.is_users(frame.f_code.co_filename) and (scope := self.runtime.skips.code.scope_at(frame)):
                lend(frame, scope, _by_name(module, call), _by_name(module, full))

    @staticmethod
    def _placeholder(event: ModelCall, gap: Gap | None) -> Placeholder:
        output = Placeholder(
            "output", gap=gap or Gap(Evidence.LOSS, "the model was not run here", event.location, "call its forward")
        )
        output._loader = event.loader
        return output

    def _describe(self, event: ModelCall, example: Example, small: _SmallRun, drawn: BatchDrawn | None) -> None:
        event.loss = next((Fact(op.name, op.location) for op in small.trace.of(Kind.LOSS)), None)
        event.inner, event.negatives, event.gaps = small.inner, small.negatives, small.gaps
        example = replace(example, axis=small.example.axis)
        self._kept[id(small), event.stack] += 1
        if small.example.guessed:
            event.example = small.example
        else:
            if small.kept is None or (event.grad_enabled and self._kept[id(small), event.stack] <= _KEPT_EXAMPLES):
                small.kept = example.map(lambda tensor, _: tensor.detach().clone())
            event.example = small.kept
        if any(op.kind is Kind.LINEAR and len(op.source.shape) == 1 for op in small.trace.layers[:1]):
            event.example, event.rows = None, 1  # one state with no batch axis, as when an agent acts
        elif example.unbatched:
            event.rows = example.rows
        elif event.rows:
            event.rows = None if self._is_made_up(event, example.batch, drawn) else example.batch

    def _is_made_up(self, event: ModelCall, rows: int | None, drawn: BatchDrawn | None) -> bool:
        """Whether a number of rows may come from a placeholder's size, or from an answer to a call that had none."""
        answers = [output for call in self._unsized for output in call.outputs]
        if any(descends(op, output) for op in event.inputs if op.from_input for output in answers):
            return True
        is_multiple = bool(rows and self.runtime.loops.failures and rows % SIZE == 0)
        is_suspect = rows in self.placeholder_sizes or is_multiple or (rows == 1 and Placeholder.was_walked)
        return is_suspect and not (drawn and views_in(rows, drawn.samples))

    def _small_run(self, event: ModelCall, example: Example, lacking: bool) -> _SmallRun:
        call = example.calls[0]
        settings = [value for value in (*call.args, *call.kwargs.values()) if type(value) in (bool, str, type(None))]
        shapes = [tensor.shape for tensor in example.tensors]
        key = (event.module, call.method, lacking, *event.modes.items(), *shapes, *settings, *call.kwargs)
        if key not in self._runs:
            decided = len(self.runtime.decisions)
            with self.running(event.module):
                small = self._first_run(event, example, lacking)
                if small.trace.error is not None and lacking and event.grad_enabled:
                    small = self._run_on_gpu(event, example, lacking) or small
                self._runs[key] = small
            self._runs[key].gaps = tuple(self.runtime.decisions[decided:][:1]) if not lacking else ()
        return self._runs[key]

    def _run_on_gpu(self, event: ModelCall, example: Example, lacking: bool) -> _SmallRun | None:
        """For a model with kernels of its own. The script gets the results on the CPU, where its tensors are."""
        with suppress(AuditError), self.on_gpu(event.module) as device:
            small = self._first_run(event, example.to(device), lacking, on_gpu=True) if device else None
            if small and small.trace.error is None:
                cpu = torch.device("cpu")
                small.trace.result = map_outputs(lambda tensor: tensor.to(cpu), small.trace.result)
                inner = {part: given.to(cpu) for part, given in small.inner.items()}
                return replace(small, example=small.example.to(cpu), inner=inner)
        return None

    def _first_run(self, event: ModelCall, example: Example, lacking: bool, on_gpu: bool = False) -> _SmallRun:
        module, call, given = event.module, example.calls[0], example
        parts = [part for part in module.modules() if part is not module and self.wanted(part)]
        inner: dict[nn.Module, Example] = {}
        last: list[tuple[Example, Trace]] = []  # so that the run which ends a search is not made again

        def note(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            inner[part] = Example((Call(args, kwargs),)).map(lambda tensor, _: tensor.detach().clone())

        def run(one: Example) -> Trace:
            hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in parts]
            if not (event.grad_enabled and module.training) and not self.wanted(module):
                hooks += [part.register_forward_pre_hook(_few_calls()) for part in module.children() if is_model(part)]
            try:
                last[:] = [(one, record(module, one))]
                return last[0][1]
            finally:
                for hook in hooks:
                    hook.remove()

        trace = Trace(error=AuditError("the data is not there"))
        try:
            if not lacking:
                materialize_lazy(module, example)
                example, trace = fit(module, example, run, smallest=True)
                if trace.error is not None and on_gpu:
                    return _SmallRun(example, trace)
                if trace.error is not None and (there := self._run_on_gpu(event, given, lacking)):
                    return there
            if trace.error is not None and (parts or self.wanted(module)) and event.grad_enabled:
                example = _search(module, call.method, _by_name(module, call), run)
                if has_lazy(module) or not last or last[0][0] is not example:
                    materialize_lazy(module, example)
                    run(example)
                trace = last[0][1]
        except AuditError as error:
            return _SmallRun(example, Trace(error=error if lacking or not trace.ops else trace.error))
        return _SmallRun(example, trace, inner, None if trace.error else find_negatives(trace))


def _by_name(module: nn.Module, call: Call) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in parameters_of(module, call.method)), call.args)) | call.kwargs


def _search(module: nn.Module, method: str, given: dict[str, Any], run: Run) -> Example:
    """Optional arguments such as targets are searched for too, since the model may compute its loss from them."""
    known = {name: value for name, value in given.items() if not holds_placeholder(value)}
    optional = {p.name for p in parameters_of(module, method) if p.default is not p.empty}
    absent = optional & (given.keys() - known.keys())
    if "*" in given:  # a batch that was unpacked with **
        absent |= optional & {"labels"}
    known.pop("*", None)
    if absent:
        with suppress(AuditError):
            return Search(module, method, known, run, absent).run(attempts=24)
    return Search(module, method, known, run).run()


def _gap_for(error: AuditError) -> Gap:
    return Gap(Evidence.LOSS, error.message, error.location, "give real batches with --data")


def _as_if_full(small: _SmallRun, rows: int, sources: list[Tensor]) -> Any:
    """The small run's outputs, repeated to the script's batch size."""
    trace, batch = small.trace, small.example.batch
    made: dict[int, Op] = {id(tensor): op for tensor, op in zip(outputs_in(trace.result), trace.outputs)}

    def full(tensor: Tensor) -> Tensor:
        op, value = made[id(tensor)], tensor.detach()
        axis, values = None if small.example.unbatched else op.samples, tensor.numel() * rows / batch
        if axis and _MAX_OUTPUT_VALUES < values <= _MAX_SHARED_VALUES and value.shape[axis.dim] == batch:
            value = value.narrow(axis.dim, 0, 1).expand(*value.shape[: axis.dim], rows, *value.shape[axis.dim + 1 :])
        elif axis and values <= _MAX_OUTPUT_VALUES:
            picked = torch.arange(max(axis.size * rows // batch, 1)) % axis.size
            split = value.unflatten(axis.dim, (-1, axis.size, axis.inner))
            value = split.index_select(axis.dim + 1, picked).flatten(axis.dim, axis.dim + 2).detach()
        else:
            value = value.clone()
        return connected(value, sources if value.is_floating_point() else [])

    return map_outputs(full, trace.result)


def _few_calls() -> Callable[..., None]:
    """A sampler calls its network a thousand times, and the first few show all there is to see."""
    turns = itertools.count()

    def hook(*_: Any) -> None:
        if next(turns) >= _MAX_SAMPLER_CALLS:
            raise AuditError("sampling was stopped early")

    return hook
