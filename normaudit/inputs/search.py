"""Finds an input that a model accepts: guess from its first layer, run, and learn from the call that failed."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.findings import AuditError
from normaudit.inputs.guesses import MAX_VALUES, Guesser, split_into_samples
from normaudit.inputs.hollow import Hollow
from normaudit.inputs.shapes import BATCH, STEPS, mismatch, numbers_in
from normaudit.inputs.signatures import parameters_of
from normaudit.inputs.sizing import Run, collapses, time_first
from normaudit.inputs.slots import Guess, Slot
from normaudit.options import InputSpec
from normaudit.trace import frames
from normaudit.trace.example import Call, Example
from normaudit.trace.graph import Trace
from normaudit.trace.noise import natural_noise
from normaudit.trace.queries import cost, downstream, keeps_values
from normaudit.trace.recorder import record
from normaudit.trace.state import seeded
from normaudit.trace.table import Kind

_ATTEMPTS = 120
_FOLLOW_UPS = 12
_WORK = 1.5e11  # multiplications, over all attempts
_REAL_WORK = 2e10  # after which attempts are hollow
_OVERHEAD = 3e6  # of recording one op
_MAX_SCORES = 10_000_000  # attention grows with the square of the input


Score = tuple[float, float]  # the lower, the further a run got and the nearer its sizes were


@dataclass(frozen=True)
class _Lead:
    guess: Guess
    to_mend: str = ""  # the failure that it answers
    credit: Score | None = None


class Search:
    def __init__(
        self,
        model: nn.Module,
        method: str = "__call__",
        known: Mapping[str, Any] | None = None,
        run: Run | None = None,
        also: Collection[str] = (),
    ) -> None:
        self.model, self.guesser = model, Guesser(model, method, known or {}, also)
        self._run = run or partial(record, model)
        self.work = 0.0

    def run(self, attempts: int = _ATTEMPTS) -> Example:
        order = itertools.count()
        first = (self.guesser.first_guess(as_stated=True), self.guesser.first_guess())
        queue = [((-math.inf, 0.0), next(order), _Lead(guess)) for guess in first]
        tried: set[Guess] = set()
        best: tuple[Score, Trace] | None = None
        passable: Guess | None = None
        while queue and len(tried) < attempts and self.work < _WORK:
            guess = (lead := heapq.heappop(queue)[2]).guess
            if guess in tried or (guess not in first and _values(guess) > MAX_VALUES):
                continue
            tried.add(guess)
            trace = self._attempt(example := self.guesser.example(guess))
            if (
                self.guesser.axis == 0 and all(len(slot.shape) != 3 for slot in guess[:1]) and time_first(trace)
            ):  # no image
                self.guesser.axis = 1
                trace = self._attempt(example := self.guesser.example(guess))
            if trace.error is None:
                narrow, guess = guess, self._with_vocabulary(self._shortened(guess, trace), trace)
                if not collapses(trace) and _keeps_batch(trace):
                    return example if guess == narrow else self.guesser.example(guess)
                if passable is None:
                    passable, attempts = guess, len(tried) + 4
            elif _is_hopeless(trace):
                raise frames.describe(trace.error)
            elif best is None or _score(trace) < best[0]:
                best = _score(trace), trace
            for score, following in self._leads(replace(lead, guess=guess), trace):
                heapq.heappush(queue, (score, next(order), following))
        if passable is not None:
            return self.guesser.example(passable)
        assert best is not None and best[1].error is not None
        error = frames.describe(best[1].error)
        raise AuditError(f"no input that was tried gets through the forward pass ({error.message})", error.location)

    def _leads(self, lead: _Lead, trace: Trace) -> Iterator[tuple[Score, _Lead]]:
        """What to try after a guess, each with its place in the queue."""
        (have, want), score = mismatch(trace), _score(trace)
        failure = f"{frames.describe(trace.error)} {have}" if trace.error else ""
        if failure and failure == lead.to_mend:  # a change that made no difference is no place to go on from
            score = (0.0, 0.0)
        scores = max((op.numel for op in trace.of(Kind.SOFTMAX)), default=0)
        is_informed = have != want or isinstance(trace.error, KeyError)
        asked = numbers_in(str(trace.error or ""))
        for number, guess in enumerate(self.guesser.neighbours(lead.guess, trace, have, want)):
            growth = _values(guess) / max(_values(lead.guess), 1)
            is_asked_for = growth < 8 and any(size in asked for size in guess[0].shape[-1:])
            if growth < 4 or is_asked_for or scores * growth**2 < _MAX_SCORES:
                # A size or key that was worked out may be right, and fail sooner until the rest is fitted to it.
                is_owed = lead.credit and is_informed and failure != lead.to_mend and number < _FOLLOW_UPS
                credit = (score[0], 0.0) if is_informed and number < 2 else None
                yield min(score, lead.credit or score) if is_owed else score, _Lead(guess, failure, credit)

    def _attempt(self, example: Example) -> Trace:
        """Once a search has grown costly, only a guess whose shapes fit is run with its values."""
        if self.work > _REAL_WORK:
            with Hollow():
                trace = record(self.model, example)
            self.work += 0.02 * cost(trace) + _OVERHEAD * len(trace.ops)
            if trace.error:
                return trace
        trace = self._run(example)
        products = (op.numel * op.inputs[0].shape[-1] for op in trace.of(Kind.PRODUCT) if op.inputs[0].shape)
        weights = (30 * op.weight.numel for op in trace.layers if op.weight)  # which a small input must still read
        self.work += cost(trace) + sum(products) + sum(weights) + _OVERHEAD * len(trace.ops)
        return trace

    def _fits(self, guess: Guess) -> bool:
        """For a variant of a guess that has run, whose shapes are all that is in doubt."""
        with Hollow() if self.work > _REAL_WORK else nullcontext():
            return record(self.model, self.guesser.example(guess)).error is None

    def _shortened(self, guess: Guess, trace: Trace) -> Guess:
        """With fewer steps of a sequence or a spectrogram, if it is costly and the model allows."""
        shape = guess[0].shape if guess and cost(trace) > _REAL_WORK else ()
        for dim in (dim for dim, size in enumerate(shape) if len(shape) == 2 and size > 2 * STEPS):
            short = (*shape[:dim], STEPS, *shape[dim + 1 :])
            shorter = tuple(replace(slot, shape=short) if slot.shape == shape else slot for slot in guess)
            if self._fits(shorter):
                return shorter
        return guess

    def _with_vocabulary(self, guess: Guess, trace: Trace) -> Guess:
        ops = self.guesser.slot_ops(guess, trace)

        def widened(slot: Slot) -> Slot:
            users = [user for op in ops[slot] for user in downstream(op, keeps_values) if not keeps_values(user)]
            rows = [user.weight.shape[0] for user in users if user.kind is Kind.EMBEDDING and user.weight]
            return replace(slot, high=min(rows)) if rows and slot.role in ("tokens", "index") else slot

        wider = tuple(map(widened, guess))
        works = wider == guess or self._fits(wider)
        return wider if works else guess


def _score(trace: Trace) -> Score:
    have, want = mismatch(trace)
    progress = len({(op.path, op.location) for op in trace.ops if op.from_input}) + bool(trace.failed_op) / 2
    return -progress, abs(math.log(have / want)) or 9.0


def _is_hopeless(trace: Trace) -> bool:
    """Whether no other input would help. torch's own functions call a wrong rank "not implemented"."""
    if isinstance(trace.error, NotImplementedError):
        return trace.failed_op is None
    return isinstance(trace.error, AuditError | ImportError | SystemExit) or type(trace.error) is NameError


def _values(guess: Guess) -> int:
    return sum(math.prod(slot.shape) for slot in guess)


def _keeps_batch(trace: Trace) -> bool:
    """`view(-1, n)` accepts a wrong size by changing the number of samples, and torch's layers accept no batch."""
    first = next(iter(trace.layers), None)
    if split_into_samples(trace) or (first and first.kind is Kind.CONV and first.channel_dim == 0):
        return False
    return not any(
        op.kind is Kind.RESHAPE
        and op.source.samples
        and len(op.shape) == 2 < len(op.source.shape) - 1
        and op.shape[0] != BATCH
        and op.source.shape[0] == BATCH
        and op.source.channel_dim == 1
        and not op.channels
        for op in trace.of(Kind.RESHAPE)
    )


def from_specs(model: nn.Module, specs: tuple[InputSpec, ...], method: str = "__call__") -> Example:
    """Inputs of the shapes that the user gave. Integers stay within the smallest embedding that could take them."""
    sizes = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
    names = [p.name for p in parameters_of(model, method)] + [""] * len(specs)

    def make(spec: InputSpec, name: str, high: int) -> Tensor:
        dtype, shape = getattr(torch, spec.dtype), (BATCH, *spec.shape)
        if dtype is torch.bool:
            return torch.full(shape, "pad" not in name)
        if dtype.is_floating_point:
            return natural_noise(shape).to(dtype)
        if not spec.shape and "len" in name and specs[0].shape:
            steps = specs[0].shape[0 if len(specs[0].shape) < 3 else -1]
            return torch.tensor([steps, max(steps * 2 // 3, 1)], dtype=dtype)
        return torch.randint(256 if dtype is torch.uint8 else high, shape, dtype=dtype)

    for high in (*sizes[:1], min(sizes, default=2)):
        with seeded():
            example = Example((Call(tuple(make(s, n, high) for s, n in zip(specs, names)), {}, method),))
        if len(set(sizes)) < 2 or record(model, example).error is None:
            break
    return example
