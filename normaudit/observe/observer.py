"""The hooks that turn a running script into a log of events."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, SequentialSampler, default_collate

from normaudit.findings import Gap
from normaudit.inputs.entries import is_model, parts_used_by
from normaudit.observe.events import (
    Event,
    GradientsCleared,
    LoaderMade,
    ModeChanged,
    ModelCall,
    OptimizerMade,
    OptimizerStep,
    Stack,
)
from normaudit.observe.losses import StepRecorder
from normaudit.trace import frames
from normaudit.trace.example import Call, Example, outputs_in, tensors_in
from normaudit.trace.graph import Op
from normaudit.trace.origins import init_of, user_site, user_sites
from normaudit.trace.patching import Patches
from normaudit.trace.recorder import unwrap
from normaudit.trace.unseen import gap_in, holds_placeholder, is_placeholder, placeholders_in
from normaudit.trace.usage import Half, Moments


class Answer(NamedTuple):
    result: Any
    ops: list[Op] | None = None  # that made each of its outputs, if the call was recorded


_SETTINGS = (int, float, tuple)  # of an optimizer's group
Execute = Callable[[ModelCall, Call, Callable[[], Any]], Answer]


class Observer:
    """`execute` runs a call of a model. A dry run passes its own, which answers from a small run."""

    def __init__(self) -> None:
        self.log: list[Event] = []
        self.execute: Execute = lambda event, call, run: Answer(run())
        self.recorder = StepRecorder()
        self.depth = 0  # of models' own code, whose inner calls are not events
        self.backwards = self.calls = 0
        self.kinds: set[object] = set()  # of call, for a dry run to tell a turn of a loop that showed something new
        self.turns: list[int] = []  # where in the log the turns of the running loops began
        self.loss_gap: Gap | None = None  # a term that is missing from the coming backward pass
        self._since_backward = 0
        self._measured: set[object] = set()

    def install(self, patches: Patches) -> None:
        patches.set(nn.Module, "__call__", self.watching(nn.Module.__call__, "__call__"))
        patches.wrap(nn.Module, "train", self.noting_mode)
        self._watch_gradients(patches)
        self._watch_loaders(patches)
        patches.enter_context(self.recorder)

    def watching(self, function: Callable[..., Any], method: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.depth or not is_model_call(module, method, args, kwargs):
                return function(module, *args, **kwargs)
            given = Call(args, kwargs, "__call__" if method == "forward" else method)
            return self._call(module, given, functools.partial(function, module, *args, **kwargs))

        return call

    def _call(self, module: nn.Module, call: Call, run: Callable[[], Any]) -> Any:
        self.recorder.paused = False
        with self.recorder.pause():
            tensors = tensors_in(call)
            trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
            event = ModelCall(
                module,
                frames.user_stack(sys._getframe(1)),
                Example((call,)).batch if tensors and tensors[0].ndim else None,
                torch.is_grad_enabled(),
                {part: part.training for part in module.modules()},
                frozenset(map(id, trainable)),
                tuple(map(init_of, trainable)) if torch.is_grad_enabled() else (),
                next((p._loader for p in placeholders_in([call.args, call.kwargs]) if p._loader), None),
                gap_in([call.args, call.kwargs]),
                [self.recorder.note_input(tensor) for tensor in tensors],
            )
            event.site, event.half = user_site(sys._getframe(1)), _half_precision(module)
            if (line := (module, event.stack)) not in self._measured and not event.absent:
                self._measured.add(line)
                event.inputs_seen = _moments(tensors, event.inputs)
            self.log.append(event)
            self.calls += 1
            self.depth += 1
            try:
                result, ops = self.execute(event, call, run)
            finally:
                self.depth -= 1
            self.recorder.batch = event.rows or 0
            for item, output in enumerate(outputs_in(result)):
                self.recorder.note_output(event, output, ops[item] if ops else None, item)
            self.kinds.add(
                (
                    module,
                    event.stack,
                    event.rows,
                    tuple(event.modes.values()),
                    event.trainable,
                    event.inits,
                    event.loader and event.loader.batch_size,
                )
            )
        return result

    def noting_mode(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def train(module: nn.Module, mode: bool = True) -> Any:
            if not self.depth:
                self.log.append(ModeChanged(module, mode, module.training, _outside(module, sys._getframe(1))))
            self.depth += 1  # it calls itself for each part
            try:
                return real(module, mode)
            finally:
                self.depth -= 1

        return train

    def note_backward(self, losses: Any = (), gap: Gap | None = None) -> None:
        start = max([self._since_backward, *self.turns[-1:]])
        recent = [event for event in self.log[start:] if isinstance(event, ModelCall)]
        recent = recent or [event for event in self.log[self._since_backward :] if isinstance(event, ModelCall)]
        with self.recorder.pause():
            stack = frames.user_stack(sys._getframe(1))
            self.log.append(self.recorder.backward(tensors_in(losses), stack, recent, gap or self.loss_gap))
        self.backwards += 1
        self.loss_gap, self._since_backward = None, len(self.log)

    def _watch_gradients(self, patches: Patches) -> None:
        def noting_backward(real: Callable[..., Any]) -> Callable[..., Any]:
            def backward(*args: Any, **kwargs: Any) -> Any:
                if self.depth:
                    return real(*args, **kwargs)
                self.note_backward(args[0] if args else kwargs["tensors"])
                self.depth += 1  # one backward function calls the other, and checkpointing calls layers again
                try:
                    with self.recorder.pause():
                        return real(*args, **kwargs)
                finally:
                    self.depth -= 1

            return backward

        def noting_clear(real: Callable[..., Any]) -> Callable[..., Any]:
            def zero_grad(owner: Any, *args: Any, **kwargs: Any) -> Any:
                self.log.append(GradientsCleared(parameter_ids(owner)))
                return real(owner, *args, **kwargs)

            return zero_grad

        def noting_grad(real: Callable[..., Any]) -> Callable[..., Any]:
            def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                inputs = inputs if isinstance(inputs, Tensor | Mapping) else tuple(inputs)
                # Under a torch function mode this function is entered again, from the mode.
                outermost = not self.depth and frames.is_users(sys._getframe(1).f_code.co_filename)
                if outermost and any(isinstance(one, nn.Parameter) for one in tensors_in(inputs)):
                    self.note_backward(outputs)
                return real(outputs, inputs, *args, **kwargs)

            return grad

        patches.wrap(torch.autograd, "grad", noting_grad)
        for owner in (Tensor, torch.autograd):
            patches.wrap(owner, "backward", noting_backward)
        for kind in (nn.Module, torch.optim.Optimizer):
            patches.wrap(kind, "zero_grad", noting_clear)
        patches.after(torch.optim.Optimizer, "__init__", functools.partial(self._watch_optimizer, patches))

    def _watch_optimizer(self, patches: Patches, optimizer: Any) -> None:
        made, real = describe_optimizer(optimizer), optimizer.step
        self.log.append(made)

        @functools.wraps(real)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)  # first, since a closure makes its backward pass in here
            self.log.append(OptimizerStep(parameter_ids(optimizer), made))
            return result

        patches.set(optimizer, "step", types.MethodType(step, optimizer))  # a method, as schedulers expect

    def _watch_loaders(self, patches: Patches) -> None:
        def note_loader(loader: Any) -> None:
            vars(loader)["_normaudit_event"] = made = describe_loader(loader)
            self.log.append(made)

        def noting_batches(real: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
            def batches(loader: Any) -> Iterator[Any]:
                made = vars(loader).get("_normaudit_event")
                return self._batches(loader, made, real(loader)) if made else real(loader)

            return batches

        patches.after(DataLoader, "__init__", note_loader)
        patches.wrap(DataLoader, "__iter__", noting_batches)

    def _batches(self, loader: Any, made: LoaderMade, batches: Iterator[Any]) -> Iterator[Any]:
        for earlier, batch in enumerate(batches):
            drawn = made.batch(earlier)
            # A dry run's loader does not read its data in order, and says what it gave.
            self.log.append(replace(drawn, **vars(loader).get("_normaudit_batch", {})))
            yield batch


def _outside(module: nn.Module, frame: types.FrameType) -> Stack:
    """The user's stack, less a module's own override of `train`."""
    own = itertools.dropwhile(
        lambda f: f.f_code.co_name in ("train", "eval") and frames.receiver(f) is module, frames.walk(frame)
    )
    return frames.user_stack(next(own, None))


def _half_precision(module: nn.Module) -> Half | None:
    if next((p.dtype for p in module.parameters()), None) == torch.float16:
        return "weights"
    types = (torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    return "autocast" if torch.float16 in types else None


def _moments(tensors: list[Tensor], ops: list[Op]) -> Moments | None:
    """Of a sample of the first input, unless a model made that."""
    first = tensors[0].detach() if tensors and not ops[0].from_input else None
    if first is None or not first.is_floating_point() or first.layout is not torch.strided or first.numel() < 64:
        return None
    values = first.flatten()[:: first.numel() // 100_000 | 1].float()
    return Moments(float(values.mean()), float(values.std()), float(values.min()), float(values.max()))


def parameter_ids(owner: Any) -> frozenset[int]:
    if isinstance(owner, nn.Module):
        return frozenset(map(id, owner.parameters()))
    return frozenset(id(parameter) for group in owner.param_groups for parameter in group["params"])


def describe_optimizer(optimizer: Any) -> OptimizerMade:
    settings = {
        id(parameter): text
        for group in optimizer.param_groups
        for text in [", ".join(f"{name} {value}" for name, value in group.items() if isinstance(value, _SETTINGS))]
        for parameter in group["params"]
    }
    return OptimizerMade(type(optimizer).__name__, frames.user_location(sys._getframe(1)), settings)


def describe_loader(loader: Any) -> LoaderMade:
    batcher = loader.batch_sampler if loader.batch_size is None else loader
    batch_size, drop_last = (getattr(batcher, name, None) for name in ("batch_size", "drop_last"))
    if inspect.isgenerator(batcher):  # its arguments are its settings
        batch_size = inspect.getgeneratorlocals(batcher).get("batch_size")
    size = None
    if not vars(loader).get("_normaudit_size_unknown") and type(loader.sampler).__name__ != "DistributedSampler":
        with suppress(Exception):  # the data set is the user's code, and may have no length
            size = len(loader.sampler) if batcher is loader else None
    return LoaderMade(
        int(batch_size) if isinstance(batch_size, int) and not is_placeholder(batch_size) else None,
        frames.user_location(sys._getframe(1)),
        None if drop_last is None or is_placeholder(drop_last) else bool(drop_last),
        size or None,
        vars(loader).get("_normaudit_shuffled", not isinstance(loader.sampler, SequentialSampler)),
        loader.collate_fn is not default_collate,
        gap_in(batch_size),
        user_sites(sys._getframe(1)),
    )


def is_model_call(module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Losses, transforms, single layers and wrappers just run."""
    if not isinstance(module, nn.Module) or "_modules" not in vars(module) or unwrap(module) is not module:
        return False
    if method not in ("__call__", "forward"):
        given = tensors_in([args, kwargs]) or holds_placeholder([args, kwargs])
        return bool(given and parts_used_by(module, method))
    return is_model(module)
