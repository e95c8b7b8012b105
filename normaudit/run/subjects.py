"""Picks the wanted models out of a finished dry run, and makes each of their phases a subject to audit."""

from __future__ import annotations

import functools
import importlib
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normaudit.dryrun.arguments import as_shown
from normaudit.dryrun.effects import may_train
from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.script import seed_everything
from normaudit.dryrun.snapshots import Snapshot
from normaudit.findings import AuditError, Evidence, Fact, Gap, relative_path
from normaudit.infer import gaps, setup
from normaudit.infer.phases import Phase, Run
from normaudit.infer.usage import usage_of
from normaudit.inputs.entries import has_forward, is_model
from normaudit.observe.events import ModelBuilt, ModelCall, OptimizerMade, Skipped
from normaudit.probe.subject import Phases, Subject
from normaudit.project.candidates import Candidate
from normaudit.project.constants import batch_constants
from normaudit.run.dry_run import DryRun
from normaudit.run.messages import Busy, ScriptEnded, Settled
from normaudit.trace import frames
from normaudit.trace.exported import EXPORTED, is_exported_program
from normaudit.trace.norms import is_synchronised
from normaudit.trace.origins import built_at, definition_of, init_of, name_of, origin_of
from normaudit.trace.patching import Patches
from normaudit.trace.recorder import unwrap
from normaudit.trace.unseen import is_placeholder

_MAX_PHASES = 12


class Subjects:
    """`deliver` is given each model's candidate, name and phases."""

    def __init__(
        self, dry_run: DryRun, files_read: Collection[str], deliver: Callable[[Candidate, str, Phases], None]
    ) -> None:
        self.dry_run, self.job, self.deliver = dry_run, dry_run.job, deliver
        self.run = Run(dry_run.observer.log)
        self.pending = [candidate for candidate in self.job.wanted if candidate.name]
        self.delivered: list[nn.Module] = []
        self._constants = functools.cache(
            lambda: batch_constants(
                dry_run.project, map(Path, list(files_read)), dry_run.runtime.executed, self.job.script
            )
        )

    @functools.cached_property
    def _script_trains(self) -> bool:
        script = self.job.script
        if script is None or not self.job.as_main:
            return False
        broke = any(event.failed and event.last_line for event in self.run.events(Skipped))
        is_known = self.dry_run.project.is_training_script(script)
        # One that breaks down in a library's pipeline shows no backward pass of its own.
        in_library = broke and is_known and "train" in script.stem
        return in_library or ((broke or is_known) and may_train(self.dry_run.runtime.skips.code.names_in(str(script))))

    def deliver_all(self) -> ScriptEnded:
        groups = {candidate: models for candidate in self.pending if (models := self._instances(candidate))}
        untrained = tuple(c for c in groups if c in self.job.must_train and not self._takes_part(groups[c][0]))
        unrunnable = tuple(c for c in groups if c not in untrained and self._needs_launch_command(c, groups[c][0]))
        self.delivered += [model for candidate in unrunnable for model in groups[candidate]]  # by the next run
        groups = {c: models for c, models in groups.items() if c not in (*untrained, *unrunnable)}
        for model in self._unnamed_models():
            if catcher := self.dry_run.catcher(model):
                place = definition_of(model) or built_at(model)
                groups.setdefault(replace(catcher, name=name_of(model), line=-place.line if place else 0), []).append(
                    model
                )
        # Largest first, so that a model's blocks are not audited again on their own.
        for candidate, models in sorted(groups.items(), key=lambda pair: -sum(1 for _ in pair[1][0].modules())):
            self._hand_over(candidate, models)
        ended = replace(
            self._ending(),
            untrained=untrained,
            unrunnable=unrunnable,
            unsteerable=tuple(filter(self._is_unsteerable, self.pending)),
        )
        dtype = torch.get_default_dtype()
        for candidate in [c for c in self.pending if c in self.job.build_rest]:
            torch.set_default_dtype(dtype)  # the model before may have changed it
            self._build_alone(candidate, ended.gaps.get(candidate) or self.job.gaps.get(candidate))
        return ended

    def _ending(self) -> ScriptEnded:
        errors = self.dry_run.runtime.errors_seen
        failure = min(errors, key=lambda error: "No module named" in error.message, default=None)
        if not self.pending or not self._script_trains:
            return ScriptEnded(first_failure=failure)
        broke_down = not self.run.trained and any(event.failed for event in self.run.events(Skipped))
        lost = gaps.lost_training(self.run, True) if broke_down else None
        found = {
            c: gaps.lost_construction(self.run, c.name) or (lost if self._is_meant(c) else None) for c in self.pending
        }
        size = Fact() if self.run.trained else setup.guessed_batch(self.run, self._constants).size
        note = "the training script's, though it was not seen to build this model"
        return ScriptEnded(
            replace(size, note=note) if size.value else size,
            {c: gap for c, gap in found.items() if gap},
            first_failure=failure,
        )

    def _is_unsteerable(self, candidate: Candidate) -> bool:
        project, name = self.dry_run.project, candidate.name
        if candidate in self.job.build_rest or self.job.steering.names or project.configs_naming(name):
            return False
        return not self.dry_run.flags.can_pick(name, project.alternatives(candidate.file, name))

    def _needs_launch_command(self, candidate: Candidate, model: nn.Module) -> bool:
        calls = self.run.calls_of(model)
        is_retried = self.dry_run.flags.departs and candidate not in self.job.build_rest
        held = (value for part in model.modules() for value in vars(part).values())
        lacks_a_part = any(isinstance(value, Placeholder) and value._gap for value in held)
        return is_retried and (bool(calls) or lacks_a_part) and all(call.error for call in calls)

    def _takes_part(self, model: nn.Module) -> bool:
        return bool(self.run.optimizer_of(model) or self.run.training(model) or self.run.supporting(model))

    def _is_meant(self, candidate: Candidate) -> bool:
        """Whether the script or a config names a model, which a leftover block's file alone does."""
        project, script = self.dry_run.project, self.job.script
        named = script is not None and candidate.name in self.dry_run.runtime.skips.code.names_in(str(script))
        return candidate.explicit or named or bool(project.configs_naming(candidate.name))

    def _instances(self, candidate: Candidate) -> list[nn.Module]:
        """Those that train, or else the one that is most like it."""
        variable = self.dry_run.script.scope_of(candidate.file).get(candidate.name)
        built = self.dry_run.construction.instances.get(candidate, [])
        found = [unwrap(variable)] if isinstance(variable, nn.Module) else list(dict.fromkeys(built))
        trained = [model for model in found if self.run.training(model)]
        return trained or sorted(found, key=lambda model: (not self.run.supporting(model), not _learns(model)))[:1]

    def _unnamed_models(self) -> list[nn.Module]:
        supporting = (call.module for backward in self.run.trained_backwards for call in backward.reached)
        used = set(filter(_learns, (*self.run.trained, *supporting)))
        if used:
            return list(dict.fromkeys(call.module for call in self.run.calls if call.module in used))
        if any(map(self._instances, self.pending)):
            return []
        variables = (unwrap(value) for value in self.dry_run.script.scope.values() if isinstance(value, nn.Module))
        return list(dict.fromkeys([*variables, *self.dry_run.construction.outermost]))

    def _hand_over(self, named: Candidate, models: list[nn.Module], inherited: Gap | None = None) -> None:
        is_named = named in self.pending
        candidate = named if is_named else replace(named, name="", line=1)
        named = named if is_named else replace(named, line=1)
        self.pending = [other for other in self.pending if other != candidate]
        done = {part for model in self.delivered for part in model.modules()}
        forms = [] if is_named else [_form(model) for model in self.delivered]
        fresh = [m for m in models if is_model(m) and m not in done and (self.run.training(m) or _form(m) not in forms)]
        if not (models := models if candidate.explicit else fresh):
            self.dry_run.send(Settled(candidate, candidate.name))
        elif named not in self.job.crashed:
            self.delivered += models
            phases = [(model, phase) for model in models for phase in self.run.phases(model) or [Phase()]]
            distinct = list({self._identity(*pair): pair for pair in phases[::-1]}.values())
            distinct.sort(key=phases.index)
            if len(distinct) > _MAX_PHASES:
                cause = f"it has more than {_MAX_PHASES} phases"
                inherited = Gap(Evidence.STEP, cause, named.location, "scan fewer at a time, with the script's flags")
            subjects = [functools.partial(self._subject, named, *pair, inherited) for pair in distinct[:_MAX_PHASES]]
            self.deliver(candidate, named.name, subjects)

    def _identity(self, model: nn.Module, phase: Phase) -> object:
        """Folds and seeds train like instances in like ways."""
        call, batch = next(iter(phase.calls), None), setup.batch_of(self.run, phase, self._constants)
        losses = {(use.spec.name, use.location) for c in phase.calls for uses in c.uses.values() for use in uses}
        weights = call.state.weights.values() if call and call.state else ()
        state = call and (tuple(call.modes.values()), tuple((w.init, w.requires_grad) for w in weights))
        return (
            repr(_form(model)),
            batch.size.value,
            batch.views.value,
            state,
            frozenset(losses),
            phase.optimizer and phase.optimizer.name,
        )

    @contextmanager
    def _subject(
        self, candidate: Candidate, model: nn.Module, phase: Phase, inherited: Gap | None
    ) -> Iterator[Subject]:
        calls = phase.calls or sorted(self.run.calls_of(model), key=lambda call: not call.grad_enabled)
        snapshot = (phase.calls and phase.calls[0].state) or Snapshot([model])
        with snapshot.restored(), self.dry_run.running(model, candidate), torch.enable_grad():
            if not phase.calls:
                model.train()
            yield self._describe(candidate, model, phase, calls, inherited)

    def _describe(
        self, candidate: Candidate, model: nn.Module, phase: Phase, calls: list[ModelCall], inherited: Gap | None
    ) -> Subject:
        run, dry_run = self.run, self.dry_run
        training, batch = setup.training_of(run, model, phase), setup.batch_of(run, phase, self._constants)
        step = [update.call for update in phase.updates if update.number == phase.updates[0].number]
        example = setup.example_of(model, calls, step if phase.calls else calls, has_forward(model))
        facts = replace(setup.setup_of(run, model, phase, batch, training), **self._facts_of(model, example, calls))
        if not facts.batch_size.value and not phase.updates:
            facts = replace(facts, batch_size=self.job.batch_size)
        definition, errors = definition_of(model), {call.module: call.error for call in phase.calls}
        named = list(model.named_parameters())
        optimizers = [made.settings for made in run.events(OptimizerMade)]
        unseen = gaps.gaps_of(run, model, phase, batch, self._script_trains and inherited is None)
        return Subject(
            model,
            candidate.name,
            (candidate.location if candidate.line > 1 else None) or definition or built_at(model) or candidate.location,
            example,
            facts,
            training,
            self.job.options,
            gaps=(*filter(None, [inherited]), *map(self._with_offer, unseen)),
            passed_over=tuple({str(error): error for error in dry_run.runtime.errors_seen}.values()),
            failed_parts={path: error for path, part in model.named_modules() if (error := errors.get(part))},
            tensors=dry_run.tensors,
            optimized={path: owned[id(p)] for owned in optimizers for path, p in named if id(p) in owned},
            definition=definition,
            usage=usage_of(run, model, phase),
            idle_inits=dry_run.runtime.init_tests.idle_for(model),
            optimized_ids=frozenset().union(*optimizers),
            files=tuple(dict.fromkeys(dry_run.runtime.executed)),
        )

    def _with_offer(self, gap: Gap) -> Gap:
        """A real run shows what a dry run could not."""
        if self.job.script is None or self.job.script.suffix != ".py" or gap.evidence is Evidence.STRUCTURE:
            return gap
        arguments = self.job.options.script_args
        words = [relative_path(str(self.job.script), self.job.root), *(["--", *arguments] if arguments else [])]
        return replace(
            gap, remedy=f"{gap.remedy}, or, where it trains, run `normaudit watch --steps 20 {shlex.join(words)}`"
        )

    def _facts_of(self, model: nn.Module, example: Any, calls: list[ModelCall]) -> dict[str, Fact]:
        """Those that come from the model and the command line, and not from the log."""
        dry_run, facts = self.dry_run, {}
        if example and not example.guessed:
            facts["inputs"] = Fact(example.describe(dry_run.tensors.made_up_sizes), calls[0].location)
        built = (event.assumed for event in self.run.events(ModelBuilt) if event.model is model)
        if assumed := dry_run.flags.assumed | {name: value for given in built for name, value in given.items()}:
            facts["stand_ins"] = Fact({name: as_shown(value) for name, value in assumed.items()}, "assumed")
        if dry_run.tensors.sketching:
            facts["sketched"] = Fact(
                True, "too large to allocate, so its weights are approximated; --full runs the real weights"
            )
        if norm := next(filter(is_synchronised, model.modules()), None):
            facts["sync_bn"] = Fact(True, getattr(origin_of(norm), "converted_at", None) or built_at(norm))
        if loaded := next((init for p in model.parameters() if (init := init_of(p)) and init.pretrained), None):
            facts["pretrained"] = Fact(True, loaded.site.location if loaded.site else None)
        return facts | {"launch": dry_run.flags.launch}

    def _build_alone(self, candidate: Candidate, inherited: Gap | None) -> None:
        seed_everything()
        construction = self.dry_run.construction
        self.dry_run.send(Busy(candidate))
        error = AuditError("it does not give a torch.nn.Module") if candidate.explicit else None
        try:
            with Patches() as patches:
                self.dry_run.install_construction(patches)
                if isinstance(maker := self._maker(candidate), nn.Module):
                    construction.instances[candidate] = [unwrap(maker)]
                elif is_exported_program(maker) or is_exported_program(
                    construction.call_with_defaults(maker, candidate)
                ):
                    error = AuditError(EXPORTED)
        except self.dry_run.runtime.errors as raised:
            cause = construction.errors.get(candidate) or frames.describe(raised)
            advice = "; --arg name=value sets its arguments" * bool(candidate.needs_arguments or candidate.module)
            error = AuditError(f"it could not be built ({cause.message}){advice}", cause.location)
            if (
                inherited and inherited.location != cause.location
            ):  # the script's arguments would have been the right ones
                error = AuditError(
                    f"its script did not build it ({inherited.cause}); {inherited.remedy}", inherited.location
                )
        else:
            if models := construction.instances.get(candidate):
                return self._hand_over(candidate, models[-1:], inherited)
        self.pending.remove(candidate)
        self.dry_run.send(Settled(candidate, candidate.name, error=error))

    def _maker(self, candidate: Candidate) -> Any:
        if candidate.module:
            return functools.reduce(getattr, candidate.name.split("."), importlib.import_module(candidate.module))
        maker = self.dry_run.script.scope_of(candidate.file).get(candidate.name)
        if maker is None:
            raise AuditError(f"{candidate.file.name} does not define {candidate.name}")
        if is_placeholder(maker):
            raise AuditError(maker._gap.cause, maker._gap.location) if maker._gap else AuditError("it is missing")
        return maker


def _learns(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _form(model: nn.Module) -> tuple[Any, ...]:
    shapes = [() if nn.parameter.is_lazy(parameter) else parameter.shape for parameter in model.parameters()]
    return type(model), shapes, [(type(part), built_at(part)) for part in list(model.modules())[1:]]
