"""A built model with all that is known of how it is trained, ready to be probed."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normaudit.findings import AuditError, Fact, Location, Setup
from normaudit.load import stored
from normaudit.load.search import Search, from_specs
from normaudit.load.sizing import Run
from normaudit.load.stage import Stage
from normaudit.options import Options
from normaudit.trace import deferred, frames
from normaudit.trace.example import Call, Example
from normaudit.trace.objective import Step
from normaudit.trace.origins import carry_pretrained
from normaudit.trace.recorder import record, unwrap
from normaudit.trace.state import seeded

_MAX_PARTS = 64
_MODULE_PARTS = frozenset(vars(nn.Module()))


@dataclass
class Subject:
    model: nn.Module
    name: str
    location: Location | None = None
    example: Example | None = None
    setup: Setup = field(default_factory=Setup)
    step: Step = field(default_factory=Step)
    options: Options = field(default_factory=Options)
    passed_over: tuple[AuditError, ...] = ()
    doubt: AuditError | None = None  # why the weights may differ from those that training starts with
    failed_parts: dict[str, AuditError] = field(default_factory=dict)  # the script trains these, and they did not run
    stage: Stage | None = None
    optimized: dict[str, str] = field(default_factory=dict)  # the optimizer settings of each parameter that has any
    definition: Location | None = None  # of its class, if that is the user's
    files: tuple[Path, ...] = ()  # the source that ran
    outdated: dict[str, tuple[int, Location | str | None]] = field(default_factory=dict)  # what the script now says
    progress: Callable[[str], None] = lambda text: None

    @property
    def is_trained(self) -> bool:
        return self.setup.weights.value is not None

    def with_options(self) -> Subject:
        """Applies the user's overrides, which beat whatever the source says."""
        options = self.options
        given = {
            "batch_size": options.batch_size,
            "devices": options.devices,
            "contrastive": options.contrastive or None,
        }
        found = {"batch_size": self.setup.samples_per_pass, "devices": self.setup.devices.value}
        checked = {name: value for name, value in found.items() if value and options.follows_script(name)}
        facts = {
            name: Fact(value, options.source(name)) for name, value in given.items() if value and name not in checked
        }
        outdated = {
            name: (value, getattr(self.setup, name).source)
            for name, value in checked.items()
            if value != given[name] and (not options.script_args or "script_args" in options.sources)
        }
        if "batch_size" in facts:
            facts["views"] = Fact()
        example = self.example
        if options.weights:
            stored.load_weights(self.model, options.weights)
            facts["weights"] = Fact(str(options.weights), options.source("weights"))
        if options.data is not None:
            example = stored.example_from(self.model, stored.first_batch(options.data), example)
            facts["inputs"] = Fact(example.describe(), options.source("data"))
        elif options.inputs:
            example = from_specs(self.model, options.inputs, example.calls[0].method if example else "__call__")
            facts["inputs"] = Fact(example.describe(), options.source("input"))
        return replace(self, example=example, setup=replace(self.setup, **facts), outdated=outdated)

    @property
    def input_is_given(self) -> bool:
        return isinstance(self.setup.inputs.source, str) and self.example is not None and not self.example.guessed


def live_subject(model: Any, inputs: Any, options: Options) -> Subject:
    """A subject from the Python API. The caller's model is copied only if it would otherwise change."""
    if not isinstance(model, nn.Module):
        raise AuditError(f"expected a torch.nn.Module, not {type(model).__name__}")
    setup = Setup()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        setup = Setup(parallel=Fact("DistributedDataParallel", "the model"))
    model = unwrap(model)
    if isinstance(model, getattr(torch.jit, "ScriptModule", ())):
        raise AuditError("a TorchScript model hides its layers; pass the model as it was before torch.jit")
    if options.weights or has_lazy(model):
        model = copy_of(model)
    example = None if inputs is None else Example.of(inputs)
    if example and not example.tensors and any(hasattr(arg, "__array__") for arg in example.calls[0].args):
        raise AuditError("the inputs are arrays, not tensors; convert them with torch.as_tensor")
    if example:
        setup = replace(setup, inputs=Fact(example.describe(), "inputs"))
    return Subject(model, type(model).__name__, None, example, setup, options=options).with_options()


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy that copes with the computed weights of `weight_norm`, and shares settings that cannot be copied."""
    computed = (
        value for module in model.modules() for value in vars(module).values() if isinstance(value, torch.Tensor)
    )
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in computed if not tensor.is_leaf}
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):
        memo[id(buffer)] = type(buffer)(device=buffer.data.device, dtype=buffer.data.dtype)  # type: ignore[call-arg]
    try:
        duplicate = copy.deepcopy(model, dict(memo))
    except Exception:
        plain = (v for module in model.modules() for name, v in vars(module).items() if name not in _MODULE_PARTS)
        duplicate = copy.deepcopy(model, memo | {id(value): value for value in plain if not _can_copy(value, memo)})
    carry_pretrained(model, duplicate)
    return duplicate


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return isinstance(value, nn.Module | torch.Tensor) or inspect.ismethod(value)  # never shared with the original
    return True


def find_example(model: nn.Module, run: Run | None = None) -> Example:
    declared = getattr(model, "example_input_array", None)
    if declared is not None:
        return Example.of(tuple(declared) if isinstance(declared, list) else declared).to(
            next(model.parameters()).device
        )
    if has_forward(model):
        return Search(model, run=run).run()
    for method in sorted(entry_methods(model), key=lambda name: -len(parts_used_by(model, name))):
        try:
            return Search(model, method).run(attempts=40)
        except AuditError:
            continue
    raise AuditError("the model has no forward method, and none of its other methods could be run")


def has_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def materialize_lazy(model: nn.Module, example: Example) -> None:
    """Lazy modules take their sizes from a first run, which the recorder would undo."""
    if has_lazy(model):
        modes = [(module, module.training) for module in model.modules()]
        with seeded(), torch.no_grad():
            try:
                example.run(model.eval())
            except Exception as error:
                raise frames.describe(error) from None
            finally:
                for module, mode in modes:
                    module.training = mode


def has_forward(model: nn.Module) -> bool:
    return getattr(model.forward, "__func__", None) is not nn.Module.forward


def parts_used_by(model: nn.Module, method: str, depth: int = 3) -> set[str]:
    """The layers with weights that a method names, directly or through the model's other methods."""
    function = getattr(type(model), method, None)
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__  # type: ignore[union-attr]
    names = set(function.__code__.co_names) if hasattr(function, "__code__") else set()  # type: ignore[union-attr]
    if names & {"backward", "manual_backward", "apply"} and method != "forward":
        return set()
    used = {name for name, child in model.named_children() if name in names and any(True for _ in child.parameters())}
    for name in names - {method} if depth else ():
        if not hasattr(nn.Module, name) or name == "forward":
            used |= parts_used_by(model, name, depth - 1)
    return used


def entry_methods(model: nn.Module) -> list[str]:
    own = (name for kind in type(model).__mro__ for name in vars(kind) if not hasattr(nn.Module, name))
    return [
        name for name in own if not name.startswith("_") and not name.endswith("_step") and parts_used_by(model, name)
    ]


def example_of_parts(model: nn.Module) -> Example | None:
    """Calls of the largest submodules that can run alone, for a model whose own forward cannot."""
    calls: list[Call] = []
    waiting = list(model.named_children())
    tried = 0
    while waiting and len(calls) < _MAX_PARTS:
        path, part = waiting.pop(0)
        if not any(True for _ in part.parameters()) and not any(True for _ in part.buffers()):
            continue
        try:
            if not has_forward(part) or (part._modules and (tried := tried + 1) > _MAX_PARTS):
                raise AuditError("not worth trying")
            found = Search(part).run(attempts=8)
            if found.axis == 0 and record(part, found).error is None:
                calls.append(replace(found.calls[0], path=path))
        except AuditError:
            waiting += [(f"{path}.{name}", child) for name, child in part.named_children()]
    return Example(tuple(calls), guessed=True) if calls else None


def write_weights(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        deferred.materialize(tensor)
