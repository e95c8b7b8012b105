"""The Python API. Each function leaves the caller's model, its mode and the global random state as they were."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from torch import fx, nn

from normaudit.catalogue import UNKNOWN_BATCH_SIZE, rule_names
from normaudit.findings import SEVERITIES, AuditError, Fact, Report, Severity
from normaudit.inputs.entries import find_example, has_lazy, materialize_lazy
from normaudit.inputs.signatures import parameters_of
from normaudit.live.session import Watch
from normaudit.live.settings import settings_for
from normaudit.options import CONVERSIONS, Options
from normaudit.probe import profiler
from normaudit.probe.from_python import check_module, live_subject
from normaudit.probe.subject import Subject
from normaudit.project.gate import by_cause, selected
from normaudit.report.keywords import naming_keywords
from normaudit.report.page import fix_in_notebook
from normaudit.results import FixResult, Profile
from normaudit.rewrite.planner import Request
from normaudit.rules.engine import audit
from normaudit.trace.example import Example
from normaudit.trace.fx_export import to_graph
from normaudit.trace.state import seeded
from normaudit.verify.fixer import Measures, fix_live

Weights = str | os.PathLike[str] | None
Loss = Callable[..., Any] | None


def _subject(
    model: nn.Module,
    inputs: Any,
    weights: Weights = None,
    loss: Loss = None,
    trained: bool = False,
    one_batch: bool = False,
    **options: Any,
) -> Subject:
    chosen = Options(weights=os.fspath(weights) if weights else None, **options)
    with seeded():
        subject = live_subject(model, inputs, chosen, loss, one_batch)
    return replace(subject, setup=replace(subject.setup, weights=Fact(True, "trained"))) if trained else subject


def _example(subject: Subject) -> Example:
    example = subject.example
    if example is None:
        with seeded():
            example = find_example(subject.model).resized(subject.options.batch_size or 8)
    materialize_lazy(subject.model, example)
    return example


@naming_keywords
def scan(
    model: nn.Module,
    inputs: Any = None,
    *,
    loss: Loss = None,
    batch_size: int | None = None,
    devices: int | None = None,
    contrastive: bool = False,
    weights: Weights = None,
    data: Any = None,
    trained: bool = False,
    select: Collection[str] = (),
    ignore: Collection[str] = (),
) -> Report:
    """Audits a model.

    `inputs` is a DataLoader, an `(x, y)` batch, or the model's arguments: a tensor, a tuple or a dict. Left out, they
    are inferred. Only a DataLoader or `batch_size` gives the training batch size. `loss` is called as
    `loss(output, y)`. Raises AuditError if the model cannot be run whole, so that "could not check" never looks clean.
    """
    chosen, ignored = (rule_names([names] if isinstance(names, str) else names) for names in (select, ignore))
    subject = _subject(
        model,
        inputs,
        weights,
        loss,
        trained,
        batch_size=batch_size,
        devices=devices,
        contrastive=contrastive,
        data=data,
    )
    report = selected(Report((audit(subject),)), chosen, ignored, {})
    for result in report.incomplete:
        raise AuditError(f"{result.name} could not be audited: {result.reason}", result.failed_at)
    return by_cause(report)


def assert_clean(
    model: nn.Module,
    inputs: Any = None,
    *,
    fail_on: Severity = "warning",
    loss: Loss = None,
    batch_size: int | None = None,
    devices: int | None = None,
    contrastive: bool = False,
    weights: Weights = None,
    data: Any = None,
    trained: bool = False,
    select: Collection[str] = (),
    ignore: Collection[str] = (),
) -> None:
    """For tests: fails, listing the findings, if any is as severe as `fail_on`. The other options are `scan`'s.

    A model with BatchNorm also fails if neither a DataLoader nor `batch_size` gives its batch size.
    """
    __tracebackhide__ = True
    if fail_on not in SEVERITIES:
        raise AuditError(f"unknown fail_on={fail_on!r}; choose from {', '.join(SEVERITIES)}")
    report = scan(
        model,
        inputs,
        loss=loss,
        batch_size=batch_size,
        devices=devices,
        contrastive=contrastive,
        weights=weights,
        data=data,
        trained=trained,
        select=select,
        ignore=ignore,
    )
    if report.exit_status(fail_on):
        raise AssertionError(f"normaudit found:\n{report}")
    if any(finding.rule == UNKNOWN_BATCH_SIZE for finding in report.findings):
        raise AssertionError(
            f"{report.models[0].name} has BatchNorm, and bn-small-batch cannot be checked without its batch size. Pass "
            'batch_size= (the samples per device in training) or the training DataLoader, or ignore="bn-small-batch"'
        )


@naming_keywords
def fix(
    model: nn.Module,
    inputs: Any = None,
    *,
    loss: Loss = None,
    to: str = "auto",
    groups: int | None = None,
    batch_size: int | None = None,
    devices: int | None = None,
    contrastive: bool = False,
    weights: Weights = None,
    data: Any = None,
    trained: bool = False,
    device: str = "auto",
    timing: bool = True,
    trial: bool = False,
    unsafe: bool = False,
) -> FixResult:
    """Rewrites a copy and checks it. `auto` repairs what a scan finds; the others convert every BatchNorm.

    `inputs` and `loss` are as for `scan`. A trial trains on them.
    """
    if to not in CONVERSIONS:
        raise AuditError(f"unknown conversion {to!r}; choose from {', '.join(CONVERSIONS)}")
    subject = _subject(
        model,
        inputs,
        weights,
        loss,
        trained,
        batch_size=batch_size,
        devices=devices,
        contrastive=contrastive,
        data=data,
        device=device,
    )
    with seeded():
        if has_lazy(subject.model):
            materialize_lazy(subject.model, subject.example or find_example(subject.model))
        result = fix_live(subject, Request(to, groups, unsafe=unsafe), Measures(timing, trial))
    return replace(result, renderer=fix_in_notebook)


@naming_keywords
def profile(
    model: nn.Module,
    inputs: Any = None,
    *,
    loss: Loss = None,
    device: str = "auto",
    gradients: bool = False,
    timing: bool = False,
    checks: bool = False,
    autocast: str | None = None,
    weights: Weights = None,
    data: Any = None,
) -> Profile:
    """Measures every call of one forward pass, in the mode that the model is in.

    `inputs` and `loss` are as for `scan`. A DataLoader gives its first batch, and `gradients` are those of `loss`.
    """
    subject = _subject(model, inputs, weights, loss, one_batch=True, data=data)
    return profiler.profile(subject, _example(subject), device, profiler.Extras(gradients, timing, checks, autocast))


def watch(
    *models: nn.Module, steps: int | None = None, every: int | None = None, stop_on: Severity | None = None
) -> Watch:
    """For a `with` block around real training. With no model given, it watches all that train.

    The block ends early after `steps` steps, or at a finding as severe as `stop_on`. `every` fixes the steps between
    samples.
    """
    for model in models:
        check_module(model)
    return Watch(models, settings_for(steps, every, stop_on))


@naming_keywords
def graph(model: nn.Module, inputs: Any = None) -> fx.Graph:
    """The recorded run, which `torch.fx.GraphModule(model, graph)` repeats: in its mode, shapes and branches.

    Each node's `meta` holds its `kind`, `shape`, `module` and `source` line.
    """
    subject = _subject(model, inputs, one_batch=True)
    example = _example(subject)
    names = [parameter.name for parameter in parameters_of(subject.model, example.calls[0].method)]
    path = next((f"{path}." for path, part in model.named_modules() if path and part is subject.model), "")
    return to_graph(subject.model, example, names, path)
