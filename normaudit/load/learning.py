"""Turns what a rehearsal saw into one model's set-up."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn

from normaudit.findings import Fact, Location, Setup
from normaudit.load.calls import Seen
from normaudit.load.hardware import Cluster
from normaudit.load.loaders import Loader
from normaudit.load.restraint import Optimizer
from normaudit.load.unknown import SIZE
from normaudit.project.constants import Constant
from normaudit.trace.example import Example
from normaudit.trace.graph import Trace
from normaudit.trace.norms import is_synchronised
from normaudit.trace.objective import Negatives, Step, Use, find_negatives
from normaudit.trace.origins import built_at, init_of, origin_of
from normaudit.trace.queries import consumers, descends
from normaudit.trace.table import Kind, Trait

_LOSS_WITH_NEGATIVES = re.compile(r"nt_?xent|info_?nce|supcon|multiplenegatives", re.IGNORECASE)


@dataclass
class Evidence:
    """All that one rehearsal has shown so far."""

    calls: list[Seen]
    step: Trace
    stepped: bool
    loader: Loader | None
    cluster: Cluster
    optimizers: list[Optimizer]
    unknown_calls: list[tuple[str, Location | None]]
    batch_constants: Callable[[], list[Constant]]

    def calls_of(self, model: nn.Module) -> list[Seen]:
        """The calls of a model, of its parts or of what holds it, the training ones alone if there are any."""
        parts = set(model.modules())
        related = [seen for seen in self.calls if seen.module in parts or any(m is model for m, _ in seen.modes)]
        return [seen for seen in related if seen.learns] or related

    def example_for(self, model: nn.Module, has_forward: bool) -> tuple[Example | None, Location | None]:
        calls = self.calls_of(model)
        own = [seen for seen in calls if seen.module is model and seen.example]
        if own and own[0].example:
            first = own[0].example
            # A second call on other data is part of what the model's norms must serve.
            other = next((s.example for s in own[1:] if s.example and self._is_other_data(own[0], s)), None)
            return replace(first, calls=first.calls + (other.calls if other else ())), own[0].location
        for seen in calls:
            if model in seen.inner:
                return seen.inner[model], seen.location
        paths = {part: path for path, part in model.named_modules()}
        parts = {s.module: s.example for s in calls if s.module in paths and s.example and not has_forward}
        if parts:
            resized = {part: example.resized(2) for part, example in parts.items()}
            joined = tuple(replace(example.calls[0], path=paths[part]) for part, example in resized.items())
            return Example(joined, guessed=any(example.guessed for example in parts.values())), calls[0].location
        return None, None

    @staticmethod
    def _is_other_data(first: Seen, second: Seen) -> bool:
        assert first.example and second.example
        if first.example.guessed or any(op.from_input for op in (*first.inputs, *second.inputs)):
            return False  # a generator's output is meant to approach the real data
        same_form = (first.example.calls[0].method, first.rows) == (second.example.calls[0].method, second.rows)
        return same_form and first.inputs != second.inputs

    def step_for(self, model: nn.Module) -> Step:
        calls = [seen for seen in self.calls_of(model) if seen.learns]
        own = [seen for seen in calls if seen.module is model]
        uses: dict[int, list[Use]] = {}
        for output in (output for seen in {seen.location: seen for seen in own}.values() for output in seen.outputs):
            for user in consumers(output):
                if user.inputs and user.inputs[0].from_input and descends(user.inputs[0], output):
                    source = user.inputs[0]
                    aligned = source.channels.dim == 1 if source.channels else None
                    uses.setdefault(output.item, []).append(Use(user.spec, user.location, aligned))
        fed_back = len(own) > 2 and all(
            any(descends(source, output) for source in later.inputs for output in earlier.outputs)
            for earlier, later in zip(own, own[1:3])
        )
        in_train_mode = (s for s in self.calls if s.module is model and all(mode for _, mode in s.modes))
        single_at = next((seen.location for seen in in_train_mode if seen.rows == 1 and self.stepped), None)
        shapes = [p.shape for p in model.parameters()]
        passes = sum(
            seen.learns == (seen.module is model) and [p.shape for p in seen.module.parameters()] == shapes
            for seen in self.calls
        )
        return Step(
            uses, self._negatives(model, calls), max(passes, 1), fed_back, bool(calls) and self.stepped, single_at
        )

    def _negatives(self, model: nn.Module, calls: list[Seen]) -> Negatives | None:
        if not calls:
            return None
        found = find_negatives(self.step) or next(
            (s.negatives for s in calls if s.negatives and s.module is not model), None
        )
        named = next((place for path, place in self.unknown_calls if _LOSS_WITH_NEGATIVES.search(path)), None)
        return found or (Negatives(named, None, False) if named else None)

    def setup_for(self, model: nn.Module, step: Step) -> Setup:
        calls = self.calls_of(model)
        # An agent may act on one sample with gradients on, before it trains on a batch.
        training = min((seen for seen in calls if seen.learns), key=lambda seen: seen.rows == 1, default=None)
        parts = set(model.modules())
        wrapping = next(
            (w for w in self.cluster.wrappings if w.module in parts or model in set(w.module.modules())), None
        )
        devices = self.cluster.devices
        if wrapping and wrapping.devices and not isinstance(devices.source, str):
            devices = Fact(wrapping.devices, wrapping.location)
        parallel = Fact(wrapping.kind, wrapping.location) if wrapping else Fact()
        if not wrapping and self.cluster.initialized:
            parallel = Fact("DistributedDataParallel", "a process group")
        elif not wrapping and not isinstance(devices.source, str):
            devices = (
                Fact(1, training.location, "the model is not wrapped for several")
                if training and step.observed
                else Fact()
            )

        identities = {id(parameter) for parameter in model.parameters()}
        optimizer = next((fact for fact, owned in self.optimizers if owned.keys() & identities), Fact())
        loader = training.loader if training and (training.loader or training.rows) else self.loader
        if self._trains_a_model and not calls and not optimizer.value:
            loader, batch_size, views = None, Fact(), Fact()
        else:
            batch_size, views = self._batch(training, loader, bool(optimizer.value))
        if batch_size.value and parallel.value == "DataParallel" and devices.value:
            each = -(-batch_size.value // devices.value)
            batch_size = Fact(
                each,
                batch_size.source,
                f"{batch_size.value} over {devices.value} devices" if devices.value > 1 else None,
            )
        elif batch_size.value and parallel.value and not devices.value:
            batch_size = replace(batch_size, note="with one device; --devices gives their number")
        place = loader.location if loader else None
        synchronised = next(filter(is_synchronised, model.modules()), None)
        loaded = next((init for p in model.parameters() if (init := init_of(p)) and init.pretrained), None)
        loss = next(
            (
                op
                for op in self.step.of(Kind.LOSS)
                if training and any(descends(op, o) for s in calls for o in s.outputs)
            ),
            None,
        )
        unseen = None if step.observed else "no training step was reached, so it was not checked"
        return Setup(
            batch_size=batch_size,
            views=views,
            devices=devices,
            parallel=parallel,
            sync_bn=Fact(True, getattr(origin_of(synchronised), "converted_at", None) or built_at(synchronised))
            if synchronised
            else Fact(),
            drop_last=Fact(loader.drop_last, place) if loader and loader.drop_last is not None else Fact(),
            dataset_size=Fact(loader.size, place) if loader and loader.size and not parallel.value else Fact(),
            loss=Fact(loss.name, loss.location) if loss else Fact(note=unseen),
            contrastive=Fact(True, step.negatives.location) if step.negatives else Fact(),
            optimizer=optimizer,
            pretrained=Fact(True, loaded.site.location if loaded.site else None) if loaded else Fact(),
        )

    @property
    def _trains_a_model(self) -> bool:
        """Then its batch size is that model's, and says nothing about the others."""
        return self.stepped and any(seen.learns for seen in self.calls)

    def batch_size(self) -> Fact:
        found = Fact() if self._trains_a_model else self._batch(None, self.loader, False)[0]
        return (
            replace(found, note="the training script's, though it was not seen to build this model")
            if found.value
            else found
        )

    def _batch(self, training: Seen | None, loader: Loader | None, optimized: bool) -> tuple[Fact, Fact]:
        named = self.batch_constants()

        def written_at(value: int) -> Location | None:
            return next((constant.location for constant in named if constant.value == value), None)

        rows = training.rows if training else None
        if loader and loader.batch_size == 1 and loader.own_collate and not loader.delivered:
            named, rows = [constant for constant in named if constant.value > 1], None  # its items may be whole batches
        elif loader and loader.batch_size:
            size, views = loader.batch_size, Fact()
            if (
                training
                and rows
                and loader.delivered
                and rows % loader.delivered == 0
                and (rows != SIZE or rows <= 4 * loader.delivered)
                and rows > loader.delivered
            ):
                views = Fact(rows // loader.delivered, training.location)
            elif training and rows and rows < (loader.delivered or 0) and loader.delivered == size:
                return Fact(rows, training.location, f"each batch of {size} is split"), views
            return Fact(size, written_at(size) or loader.location), views
        if training and rows and self.stepped:
            twice = next((c for c in named if c.value * 2 == rows), None)
            if twice and not written_at(rows):
                return Fact(twice.value, twice.location), Fact(2, training.location)
            # One backward pass on a literal batch, with nothing to update the weights, is a smoke test.
            has_loss = any(op.kind is Kind.LOSS or op.has(Trait.CONTRASTS) for op in self.step.ops)
            if written_at(rows) or (rows != SIZE and (optimized or (has_loss and rows > 8))):
                return Fact(rows, written_at(rows) or training.location), Fact()
        if named and not (loader and any(c.location == loader.location for c in named)):
            return Fact(named[0].value, named[0].location, "from its name; no training step was seen to use it"), Fact()
        return Fact(), Fact()
