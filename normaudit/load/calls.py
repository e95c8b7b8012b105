"""Takes over a script's calls of its models: notes each one, and answers from a small run."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.findings import AuditError, Location
from normaudit.load.loaders import Loader, Loaders
from normaudit.load.runtime import Finished, Runtime
from normaudit.load.search import Search, parameters_of
from normaudit.load.sizing import fit
from normaudit.load.subject import has_forward, materialize_lazy, parts_used_by
from normaudit.load.unknown import Unknown, holds_unknown
from normaudit.trace import frames
from normaudit.trace.example import Call, Example, map_tensors, outputs_in, tensors_in
from normaudit.trace.graph import Axis, Op, Trace
from normaudit.trace.objective import Negatives, find_negatives
from normaudit.trace.recorder import Recorder, record, unwrap
from normaudit.trace.table import Kind, Spec

_MODEL = Spec("model", Kind.MODEL)
_MAX_SAMPLER_CALLS = 8
_MAX_STEP_OPS = 50_000
_MAX_OUTPUT_VALUES = 8_000_000


@dataclass(eq=False)
class Seen:
    """One call of a model by the script."""

    module: nn.Module
    location: Location | None
    loader: Loader | None
    learns: bool  # gradients were on, and the model was not being evaluated
    modes: list[tuple[nn.Module, bool]]
    rows: int | None = None
    example: Example | None = None
    error: AuditError | None = None
    inputs: list[Op] = field(default_factory=list)
    outputs: list[Op] = field(default_factory=list)
    negatives: Negatives | None = None
    inner: dict[nn.Module, Example] = field(default_factory=dict)


class StepRecorder(Recorder):
    """Records what a script does around its models. A loss that fails for want of labels is still recorded."""

    paused = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.paused or len(self.trace.ops) > _MAX_STEP_OPS:
            return func(*args, **(kwargs or {}))
        try:
            return super().__torch_function__(func, types, args, kwargs)
        except Exception:
            failed = self.trace.failed_op
            if failed is None or failed.kind is not Kind.LOSS:
                raise
            loss = torch.zeros((), requires_grad=True).clone()
            self.add(
                loss,
                failed.spec,
                args=failed.args,
                kwargs=failed.kwargs,
                inputs=failed.inputs,
                site=failed.site,
                from_input=failed.from_input,
            )
            return loss


class Calls:
    def __init__(
        self,
        runtime: Runtime,
        loaders: Loaders,
        running: Callable[[nn.Module], AbstractContextManager[None]],
        wanted: Callable[[nn.Module], bool],
        hasty: bool,
    ) -> None:
        self.runtime, self.loaders, self.running, self.wanted = runtime, loaders, running, wanted
        self.hasty = hasty
        self.seen: list[Seen] = []
        self.step = StepRecorder(None, batch=0)
        self._answers: dict[Any, tuple[Example, Trace]] = {}

    def install(self) -> None:
        nn.Module.__call__ = self.intercepting(nn.Module.__call__, "__call__")  # type: ignore[method-assign]
        self.step.__enter__()

    def intercepting(self, function: Callable[..., Any], method: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if self.runtime.model_depth or not _is_model_call(module, method, args, kwargs):
                return function(module, *args, **kwargs)
            return self._answer(module, Call(args, kwargs, "__call__" if method == "forward" else method))

        return call

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.step.paused = self.step.paused, True
        try:
            yield
        finally:
            self.step.paused = before

    def _answer(self, module: nn.Module, call: Call) -> Any:
        self.runtime.model_calls += 1
        if (
            call.method != "__call__"
            and has_forward(module)
            and (holds_unknown([call.args, call.kwargs]) or "generat" in call.method or not torch.is_grad_enabled())
        ):
            return Unknown("output")  # sampling can take thousands of passes, and says nothing about training
        modes = [(part, part.training) for part in module.modules()]
        learns = torch.is_grad_enabled() and any(mode for _, mode in modes)
        seen = Seen(module, frames.user_location(sys._getframe(1)), self.loaders.active, learns, modes)
        self.seen.append(seen)
        outputs = self._outputs(seen, call)
        if self.hasty and learns:
            self.runtime.note_backward()
            raise Finished
        return outputs

    def _outputs(self, seen: Seen, call: Call) -> Any:
        self.step.paused = False
        with self.paused(), self.running(seen.module):
            seen.inputs = [self.step.op_of(tensor) for tensor in tensors_in(call)]
            try:
                small, trace = self._run(seen, call)
            except AuditError as error:
                seen.error = error
                return Unknown("output")
            return self._as_if_full(seen, small, trace)

    def _run(self, seen: Seen, call: Call) -> tuple[Example, Trace]:
        module = seen.module
        example = Example((call,))
        lacking = holds_unknown([call.args, call.kwargs])
        if example.tensors and not lacking:
            delivered = seen.loader.delivered if seen.loader else None
            shape = example.tensors[0].shape
            example = replace(example, axis=int(len(shape) > 1 and shape[1] == delivered and shape[0] % shape[1] != 0))
            seen.rows = example.batch if shape else None
        key = (id(module), call.method, lacking, tuple(tensor.shape for tensor in example.tensors))
        if key not in self._answers:
            self._answers[key] = self._first_run(seen, example, lacking)
        small, trace = self._answers[key]
        if trace.error is not None:
            raise frames.describe(trace.error)
        seen.example = (
            small if small.guessed else replace(example.map(lambda t, _: t.detach().clone()), axis=small.axis)
        )
        if any(op.kind is Kind.LINEAR and len(op.source.shape) == 1 for op in trace.layers[:1]):
            seen.example, seen.rows = None, 1  # one state with no batch axis, as when an agent acts
        elif seen.rows and not small.guessed:
            seen.rows = seen.example.batch
        seen.negatives = find_negatives(trace)
        return small, trace

    def _first_run(self, seen: Seen, example: Example, lacking: bool) -> tuple[Example, Trace]:
        module, call = seen.module, example.calls[0]
        inner = [part for part in module.modules() if part is not module and self.wanted(part)]

        def note(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.inner[part] = Example((Call(args, kwargs),)).map(lambda tensor, _: tensor.detach().clone())

        def run(one: Example) -> Trace:
            hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in inner]
            if not (seen.learns or self.wanted(module)):
                hooks += [part.register_forward_pre_hook(_few_calls()) for part in module.children() if is_model(part)]
            try:
                return record(module, one)
            finally:
                for hook in hooks:
                    hook.remove()

        trace = Trace(error=AuditError("the data is not there"))
        if not lacking:
            materialize_lazy(module, example)
            example, trace = fit(module, example, run, smallest=True)
        if trace.error is not None and self.wanted(module):
            names = [parameter.name for parameter in parameters_of(module, call.method)]
            known = {k: v for k, v in (dict(zip(names, call.args)) | call.kwargs).items() if not holds_unknown(v)}
            try:
                example = Search(module, call.method, known).run()
            except AuditError as error:
                return example, Trace(error=error if lacking else trace.error)
            materialize_lazy(module, example)
            trace = run(example)
        return example, trace

    def _as_if_full(self, seen: Seen, small: Example, trace: Trace) -> Any:
        """The small run's outputs, repeated to the script's batch size and entered in the step's graph."""
        rows = seen.rows or (seen.loader.batch_size if seen.loader else None) or small.batch
        made = {id(tensor): op for tensor, op in zip(outputs_in(trace.result), trace.outputs)}

        def full(tensor: Tensor) -> Tensor:
            op, value = made[id(tensor)], tensor.detach().clone()
            axis = op.samples
            if axis and tensor.numel() * rows <= _MAX_OUTPUT_VALUES * small.batch:
                count = axis.size * rows // small.batch
                split = value.unflatten(axis.dim, (-1, axis.size, axis.inner))
                value = split.index_select(axis.dim + 1, torch.arange(count) % axis.size).flatten(
                    axis.dim, axis.dim + 2
                )
                axis = Axis(axis.dim, count, axis.inner)
            if value.is_floating_point() and torch.is_grad_enabled():
                value = value.requires_grad_().clone()
            details = {"samples": axis, "channels": op.channels, "pairwise": op.pairwise}
            seen.outputs.append(
                self.step.add(
                    value, _MODEL, inputs=seen.inputs, from_input=True, item=trace.outputs.index(op), **details
                )
            )
            return value

        self.step.batch = rows
        return map_tensors(full, trace.result)


def _few_calls() -> Callable[..., None]:
    """A sampler calls its network a thousand times, and the first few show all there is to see."""
    turns = itertools.count()

    def hook(*_: Any) -> None:
        if next(turns) >= _MAX_SAMPLER_CALLS:
            raise AuditError("sampling was cut short")

    return hook


def _is_model_call(module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Losses, transforms, single layers and wrappers just run."""
    if not isinstance(module, nn.Module) or "_modules" not in vars(module) or unwrap(module) is not module:
        return False
    if method not in ("__call__", "forward"):
        given = tensors_in([args, kwargs]) or holds_unknown([args, kwargs])
        return bool(given and parts_used_by(module, method))
    return is_model(module)


def is_model(module: nn.Module) -> bool:
    composite = bool(module._modules) or not type(module).__module__.startswith("torch.")
    return (composite and any(nn.parameter.is_lazy(p) or p.ndim > 1 for p in module.parameters())) or (
        bool(module._modules) and any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in module.modules())
    )


def methods_to_intercept(kind: type) -> list[str]:
    return [
        name
        for name, value in vars(kind).items()
        if inspect.isfunction(value)
        and not inspect.isgeneratorfunction(value)
        and (name == "forward" or not (hasattr(nn.Module, name) or name.startswith(("_", "on_")) or "step" in name))
    ]
