"""Turns findings, or a requested conversion, into a plan."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from normaudit.catalogue import NOTICES
from normaudit.findings import Finding, Location
from normaudit.nn.recurrent import LAYER_NORMALIZED
from normaudit.probe.examination import Examination
from normaudit.probe.experiments import in_mode
from normaudit.remedies import (
    DropLastBatch,
    DropoutAfterNorm,
    KeepResult,
    PassArgument,
    PassLogits,
    Redraw,
    RegisterLayers,
    RemoveActivation,
    Repair,
    ReplaceActivation,
    ReplaceNorm,
    ScaleBranches,
    SwitchMode,
    ZeroBias,
)
from normaudit.rewrite import plan_calls, plan_free, plan_init, plan_norms
from normaudit.rewrite.advice import with_notes
from normaudit.rewrite.changes import (
    AssignResult,
    Calibrate,
    CannotEdit,
    Change,
    DropLast,
    MakeModuleList,
    NormalizeRecurrent,
    Plan,
    Reinitialize,
    SetArgument,
    SetMode,
    SwapNorm,
)
from normaudit.rewrite.plan_norms import BatchNorm
from normaudit.trace.activations import activation_after, is_gate
from normaudit.trace.graph import Op
from normaudit.trace.norms import has_learnt_statistics
from normaudit.trace.origins import loaded_at
from normaudit.trace.queries import consumers, weights_of
from normaudit.trace.table import Kind

# What `auto` tries for an init finding, mildest first.
EFFORTS = ("suited", "stronger", "calibrated")


@dataclass(frozen=True)
class Request:
    to: str = "auto"
    groups: int | None = None
    for_source: bool = False
    unsafe: bool = False
    wanted: Callable[[Finding], bool] | None = None  # leaves out the findings that the user has silenced


class Planner:
    def __init__(self, examination: Examination, request: Request, effort: str = EFFORTS[0]) -> None:
        self.examination, self.request, self.effort = examination, request, effort
        self.plan = Plan()
        self.norm_calls = plan_norms.norm_calls(examination)

    def conversion(self) -> Plan:
        to, model = self.request.to, self.examination.model
        norms = [path for path, module in model.named_modules() if isinstance(module, BatchNorm)]
        try:
            if to == "nf" and norms:
                self.plan.changes.append(plan_free.plan_normalizer_free(self.examination))
        except CannotEdit as reason:
            self.plan.decline(str(reason))
            return self.plan
        functional = [
            p
            for p, calls in self.norm_calls.items()
            if calls[0].name == "batch_norm" and calls[0].arg("training") and p not in norms
        ]
        for path in [*norms, *functional] if to != "nf" else ():
            calls = self.norm_calls.get(path, [])
            if (to == "sync" and isinstance(model.get_submodule(path), nn.SyncBatchNorm)) or (
                to == "frozen" and calls and self._stays_frozen(path)
            ):
                continue
            try:
                self.plan.changes.append(
                    plan_norms.swap(self.examination, path, to.removesuffix("-ws"), calls, self.request.groups)
                )
            except CannotEdit as reason:
                self.plan.decline(str(reason), modules=(path,))
        if to == "gn-ws":
            self.plan.changes += plan_norms.standardizations(self.examination, self.plan.changes)
        if to == "ln":
            recurrent = (
                (path, m)
                for path, m in model.named_modules()
                if type(m) in LAYER_NORMALIZED and not getattr(m, "proj_size", 0)
            )
            self.plan.changes += [
                NormalizeRecurrent(path=path, old=type(module).__name__) for path, module in recurrent
            ]
        return with_notes(self.plan, self.examination, self.request.to)

    def _stays_frozen(self, path: str) -> bool:
        with in_mode(self.examination.model, True):
            return not self.examination.model.get_submodule(path).training

    def repairs(self, findings: Iterable[Finding]) -> Plan:
        def swaps_first(finding: Finding) -> tuple[bool, bool, bool]:
            swaps = finding.remedy and isinstance(finding.remedy.repair, ReplaceNorm)
            is_special = finding.rule in ("norm-sequence-leak", "bn-recurrent", "bn-shared-domains")
            return not swaps, not is_special, finding.rule == "redundant-bias"  # which depends on all the others

        for finding in sorted(
            (f for f in findings if f.rule not in NOTICES and (not self.request.wanted or self.request.wanted(f))),
            key=swaps_first,
        ):
            try:
                if finding.remedy is None:
                    raise CannotEdit("there is no safe automatic repair")
                ops = [self.examination.trace.ops[index] for index in finding.remedy.ops]
                taken = set(map(_target, self.plan.changes))
                for change in self._changes_for(finding, finding.remedy.repair, ops):
                    if _target(change) not in taken:
                        taken.add(_target(change))
                        self.plan.changes.append(change)
            except CannotEdit as reason:
                self.plan.decline(str(reason), finding)
        self.plan.drop_idle_inits()
        self.plan.changes += plan_norms.standardizations(self.examination, self.plan.changes)
        return with_notes(self.plan, self.examination, self.request.to)

    def _changes_for(self, finding: Finding, repair: Repair, ops: list[Op]) -> Sequence[Change]:
        examination, for_source = self.examination, self.request.for_source
        match repair:
            case ReplaceNorm():
                return self._replace_norm(finding, repair, ops)
            case DropLastBatch():
                return self._drop_last(finding)
            case PassArgument():
                return self._set_argument(finding, repair, ops)
            case RemoveActivation():
                return plan_calls.remove_activation(examination, finding, ops, for_source)
            case PassLogits():
                return plan_calls.pass_logits(examination, finding, ops, for_source, self.plan.notes)
            case DropoutAfterNorm():
                return [
                    plan_calls.move_dropout(examination, finding, op, for_source)
                    for op in ops
                    if not self._swapped(finding.modules)
                ]
            case ReplaceActivation(is_output):
                last = "softplus" if is_output else "leaky_relu"
                return [
                    c
                    for op in ops
                    for c in plan_calls.swap_activation(
                        examination, finding, op, last if op is ops[-1] else "leaky_relu", for_source
                    )
                ]
            case SwitchMode():
                return [self._switch_mode(finding, repair)]
            case KeepResult():
                if not self.request.for_source:
                    raise CannotEdit("`normaudit fix` on the file can make this edit")
                return [AssignResult(path=ops[0].path, finding=finding, site=ops[0].site, name=ops[0].name)]
            case RegisterLayers(path, name):
                return [MakeModuleList(path=path, finding=finding, name=name)]
            case ZeroBias():
                return plan_init.zero_biases(finding, ops)
            case ScaleBranches():
                return plan_init.scale_branches(self.examination, finding, ops)
            case Redraw(vanishes):
                return self._init(finding, vanishes, ops)

    def _swapped(self, paths: Iterable[str], including_sync: bool = False) -> bool:
        swapped = {c.path for c in self.plan.changes if isinstance(c, SwapNorm) and (including_sync or c.to != "sync")}
        return swapped.issuperset(paths)

    def _replace_norm(self, finding: Finding, repair: ReplaceNorm, ops: list[Op]) -> list[Change]:
        examination = self.examination
        if any(op.kind is not Kind.NORM for op in ops):
            return [plan_norms.swap_handwritten(examination, op, repair.per_position, finding) for op in ops]
        kinds = {op.path: plan_norms.mildest(examination, repair, op.module, [op]) for op in ops}
        usual = next(iter(kinds.values()))
        paths = list(kinds) if usual == "frozen" else plan_calls.line_mates(examination, kinds, self.request.for_source)
        return [
            plan_norms.swap(
                examination, p, kinds.get(p, usual), self.norm_calls.get(p, []), self.request.groups, finding
            )
            for p in paths
        ]

    def _switch_mode(self, finding: Finding, repair: SwitchMode) -> SetMode:
        usage = self.examination.subject.usage
        if repair.training and usage.lost_mode:
            return SetMode(finding=finding, training=True, site=usage.lost_mode.training.site, after=finding.location)
        call = next(call for call in usage.in_train_mode if call.stack == repair.stack)
        return SetMode(finding=finding, training=False, site=call.site, restores=call.trains_on, steps=usage.steps)

    def _drop_last(self, finding: Finding) -> list[Change]:
        loader = self.examination.setup.drop_last.source
        if self._swapped(finding.modules):
            return []
        if not isinstance(loader, Location):
            raise CannotEdit("the loader is not part of the model")
        return [DropLast(finding=finding, loader=loader)]

    def _can_lose_their_bias(self, layers: list[Op]) -> list[Op]:
        """In source it is all or none, since one line builds them."""
        if self._swapped(user.path for layer in layers for user in consumers(layer)):
            return []  # the bias is redundant only before BatchNorm
        redrawn = {change.path for change in self.plan.changes if isinstance(change, Reinitialize)}

        def obstacle(layer: Op) -> str | None:
            if any(self._swapped([user.path]) for user in consumers(layer)):
                return "some of the norms after this line are being replaced"
            is_zero = (
                layer.weight and not self.examination.weights(layer.weight).rms and layer.weight.path not in redrawn
            )
            return "the layer's weights start at zero, so its bias is all that it gives" if is_zero else None

        blocked = {layer: reason for layer in layers if (reason := obstacle(layer))}
        free = [layer for layer in layers if layer not in blocked]
        if blocked and (self.request.for_source or not free):
            raise CannotEdit(next(iter(blocked.values())))
        return free

    def _set_argument(self, finding: Finding, repair: PassArgument, ops: list[Op]) -> list[Change]:
        name = repair.name
        ops = self._can_lose_their_bias(ops) if name == "bias" else ops
        changes: list[Change] = []
        for op in ops:
            swap = next((c for c in self.plan.changes if isinstance(c, SwapNorm) and c.path == op.path), None)
            if swap and name == "eps" and swap.to != "frozen":
                self.plan.changes[self.plan.changes.index(swap)] = replace(swap, eps=1e-5, resets_eps=True)
            if swap and (name != "eps" or swap.to != "frozen") and (swap.to != "sync" or name == "eps"):
                continue
            if name == "eps" and op.module is not None and (has_learnt_statistics(op.module) or loaded_at(op.module)):
                raise CannotEdit("the weights were trained with this eps")
            in_layer = plan_calls.is_layer_of(op) and name not in ("training", "dropout_p")
            names = list(inspect.signature(type(op.module)).parameters) if in_layer else op.spec.signature
            changes.append(
                SetArgument(
                    path=op.path,
                    finding=finding,
                    name=name,
                    value=repair.value,
                    risk=repair.guess,
                    position=names.index(name) if name in names else None,
                    remove=repair.remove,
                    call=None if in_layer else plan_calls.call_of(self.examination, op),
                )
            )
        return changes

    def _init(self, finding: Finding, vanishes: bool, ops: list[Op]) -> list[Change]:
        if vanishes:  # the layers after the run's last activation were built the same way
            whole = next((run.layers for run in self.examination.runs if run.layers[: len(ops)] == tuple(ops)), ops)
            ops = [*ops, *(op for op in whole[len(ops) :] if type(op.module) is type(ops[-1].module))]
        if finding.rule == "saturated-activation":  # squashing hides how large the later layers' weights are too
            ops = list(dict.fromkeys([*ops, *plan_init.oversized_layers(self.examination)]))
        sigmoids = [
            a
            for op in ops
            if vanishes
            and (a := activation_after(op))
            and a.name == "sigmoid"
            and not (is_gate(a) or self.examination.is_returned(a))
        ]
        strength = 1.0 if self.effort == "suited" or sigmoids or not vanishes else 1.15
        changes: list[Change] = [*plan_init.reinitialize(self.examination, finding, ops, strength, vanishes)]
        for op in sigmoids:
            changes += plan_calls.swap_activation(self.examination, finding, op, "tanh", self.request.for_source)
        if self.effort == "calibrated":
            changes.append(Calibrate(finding=finding, weights=tuple(w.path for op in ops for w in weights_of(op)[:1])))
        return changes


def _target(change: Change) -> tuple[Any, ...]:
    site = change.site if isinstance(change, SetMode | AssignResult) else None
    return type(change), change.path, *(getattr(change, name, None) for name in ("name", "call", "squash")), site
