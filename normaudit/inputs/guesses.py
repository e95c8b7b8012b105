"""Guesses a model's input from its signature and layers, and better ones from a run that failed."""

from __future__ import annotations

import itertools
import linecache
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from normaudit.inputs.shapes import SIDES, STEPS, fitted_shapes, sample_shape
from normaudit.inputs.signatures import as_call, method_of, parameters_of, takes_any_keyword
from normaudit.inputs.sizing import keeps_resolution
from normaudit.inputs.slots import TARGET_ROLES, Entries, Guess, Slot, arguments_for, describes, role_of, value_of
from normaudit.inputs.stated import stated_shape
from normaudit.trace import frames
from normaudit.trace.example import Example, tensors_in
from normaudit.trace.graph import Op, Trace
from normaudit.trace.queries import upstream
from normaudit.trace.state import seeded
from normaudit.trace.table import Kind

MAX_VALUES = 1_000_000  # in one sample
_MAX_RANK = 6
_ABOUT_RANK = re.compile(r"to unpack|number of dim|Dimension out of range|too many indices|\dD\b")


class Guesser:
    """`known` holds the arguments that a script gave. `also` names optional ones to give values to."""

    def __init__(self, model: nn.Module, method: str, known: Mapping[str, Any], also: Collection[str]) -> None:
        self.model, self.method, self.known, self.also = model, method, known, also
        self.parameters = parameters_of(model, method)
        self.axis = 0  # of the samples
        self.layers = [m for m in model.modules() if sample_shape(m) is not None]
        self.sequential = any(isinstance(m, nn.RNNBase | nn.MultiheadAttention) for m in model.modules())

    def first_guess(self, as_stated: bool = False) -> Guess:
        open_ = [p for p in self.parameters if p.name not in self.known or tensors_in(self.known[p.name])]
        wanted = [p for p in open_ if p.default is p.empty or p.name in self.known] or open_[:1]
        main = getattr(self.model, "main_input_name", None)
        if isinstance(main, str) and any(p.name == main for p in open_) and not self.known:
            wanted = [p for p in open_ if p.name == main or p.default is p.empty]
            if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
                wanted += [p for p in open_ if p.name == "decoder_input_ids"]
        wanted += [p for p in open_ if p.name in self.also and p not in wanted]
        slots = [self._slot(p.name, str(p.annotation), first=p is wanted[0]) for p in wanted]
        slots = [self._as_stated(self._as_sequence(s, slots)) if as_stated else s for s in slots]
        if slots and slots[0].role == "tokens":  # a language model has a label for each token
            slots = [replace(slots[0], name=s.name) if s.name in self.also and s.role == "index" else s for s in slots]
        wanted_too = (name for name, value in self.known.items() if tensors_in(value))
        slots += [self._slot(name) for name in wanted_too if all(p.name != name for p in self.parameters)]
        tables = [layer for layer in self.layers if isinstance(layer, nn.Embedding)]
        return tuple(
            replace(s, high=len(tables[0].weight)) if s.role == "tokens" and len(tables) == 1 else s for s in slots
        )

    @staticmethod
    def _as_sequence(slot: Slot, slots: list[Slot]) -> Slot:
        """What has lengths of its own is no label."""
        has_lengths = any(describes(other.name, slot.name) for other in slots)
        return replace(slot, role="tokens", shape=(STEPS,)) if slot.role == "index" and has_lengths else slot

    def _as_stated(self, slot: Slot) -> Slot:
        sizes = stated_shape(self.model, method_of(self.model, self.method), slot.name)
        if not sizes or slot.role not in ("data", "tokens", "index"):
            return slot
        shapes = (slot.shape, *(sample_shape(layer) or () for layer in self.layers), (STEPS,) * len(sizes))
        usual = next(shape for shape in shapes if len(shape) == len(sizes))
        role = "tokens" if slot.role == "tokens" and len(sizes) == 1 else "data"
        return replace(slot, role=role, shape=tuple(size or other for size, other in zip(sizes, usual)))

    def _slot(self, name: str, annotation: str = "", first: bool = False) -> Slot:
        role = role_of(name)
        if first and role not in ("tokens", "data") and len(name) > 1:
            role = "data"
        if re.search(r"LongTensor|IntTensor|Int\d*\[", annotation) and role == "data":
            role = "tokens"
        if scalar := re.fullmatch(r"(?:<class ')?(bool|int|float)(?:'>)?", annotation):
            return Slot(name, {"bool": "flag", "int": "count", "float": "fraction"}[scalar[1]])
        if role == "index" and name.startswith("target") and "ict" in annotation:
            return Slot(name, "boxes")
        given = self.known.get(name)
        if isinstance(given, Tensor) and given.is_floating_point() and given.ndim <= _MAX_RANK and role == "data":
            return Slot(name, role, tuple(given.shape[1:]))
        if role != "data":
            return Slot(name, role, (STEPS,) if role == "tokens" else ())
        layer = self.layers[0] if self.layers else None
        if isinstance(layer, nn.Embedding) and not re.search("im|pixel|feat|noise|^z$|latent|audio|wav|mel|spec", name):
            return Slot(name, "tokens", (STEPS,))
        layer = next((m for m in self.layers if not isinstance(m, nn.Embedding)), None)
        shape = (sample_shape(layer) if layer else None) or (STEPS,)
        if len(shape) == 3 and shape[1] > 32 and keeps_resolution(self.model):
            shape = (shape[0], 32, 32)
        while len(shape) > 1 and math.prod(shape) > MAX_VALUES // 4 and shape[1] > 1:  # a block with many channels
            shape = (shape[0], *(side // 2 for side in shape[1:]))
        return Slot(name, "data", (STEPS, *shape) if len(shape) == 1 and self.sequential else shape)

    def example(self, guess: Guess) -> Example:
        values = {name: value for name, value in self.known.items() if not tensors_in(value)}
        with seeded():
            values |= arguments_for(guess, self.model, self.axis)
        return Example((as_call(self.parameters, values, self.method),), self.axis, guessed=True).suited_to(self.model)

    def slot_ops(self, guess: Guess, trace: Trace) -> dict[Slot, list[Op]]:
        """Tensors are recorded in the order of the arguments, and within one in the order of the slots."""
        order = {p.name: position for position, p in enumerate(self.parameters)}
        inputs = iter(op for op in trace.ops if op.kind is Kind.INPUT)
        values = {slot: value_of(slot, guess, self.model, self.axis) for slot in guess if not slot.shape}
        counts = {slot: len(tensors_in(values[slot])) if slot in values else 1 for slot in guess}
        return {
            slot: list(itertools.islice(inputs, counts[slot]))
            for slot in sorted(guess, key=lambda s: order.get(s.name, len(order)))
        }

    def neighbours(self, guess: Guess, trace: Trace, have: int, want: int) -> Iterator[Guess]:
        message = str(trace.error or "")
        failed = trace.failed_op
        restructured = list(self._restructured(guess, trace, message))
        yield from restructured
        if restructured and split_into_samples(trace):
            return
        reached = set(upstream(failed)) if failed else set()
        ops = self.slot_ops(guess, trace)
        blamed = [slot for slot in guess if reached.intersection(ops[slot])] or list(guess)
        for slot in blamed if guess and len(guess[0].shape) == 3 else ():
            if slot.role == "index" and slot.label.startswith(("target", "label")):
                yield from (_swapped(guess, slot, replace(slot, role=role)) for role in TARGET_ROLES)
        options = [[(slot, new) for new in self._alternatives(slot, failed, message, have, want)] for slot in blamed]
        later = []
        for old, new in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*options))):
            alike = [slot for slot in guess if (slot.role, slot.shape) == (old.role, old.shape)]
            # Inputs that met without failing are likely to be wrong together.
            if failed and len(failed.sources) == 1 and reached and set(alike) <= set(blamed):
                later.append(_swapped(guess, old, new))
            else:
                yield _swapped(guess, old, new)
            yield tuple(replace(slot, role=new.role, shape=new.shape) if slot in alike else slot for slot in guess)
        yield from later

    def _restructured(self, guess: Guess, trace: Trace, message: str) -> Iterator[Guess]:
        """Adds what the model asks for by name: a key of a dict argument, or an optional argument."""
        yield from self._with_entry(guess, trace)
        split = split_into_samples(trace)
        place = split.location if split else frames.describe(trace.error).location if trace.error else None
        unpacked = place and re.fullmatch(
            r"\(?([\w, ]+,[\w ]*)\)? *= *(\w+)", linecache.getline(place.file, place.line).strip()
        )
        if unpacked and [slot.path for slot in guess if slot.name == unpacked[2]] == [()]:
            parts = [self._slot(name, first=not n) for n, name in enumerate(unpacked[1].replace(",", " ").split())]
            yield (
                *(replace(part, name=unpacked[2], path=(n,)) for n, part in enumerate(parts)),
                *(s for s in guess if s.name != unpacked[2]),
            )
        for parameter in self.parameters:
            absent = all(slot.name != parameter.name for slot in guess) and parameter.default is None
            is_named = re.search(rf"\b{parameter.name}\b|NoneType", f"{message} {_asserted(trace)}")
            if absent and (is_named or isinstance(trace.error, NameError)):
                yield (*guess, self._slot(parameter.name, str(parameter.annotation)))
        asked = re.findall(r"(\w+) is not None", _asserted(trace)) + re.findall(r"argument: '(\w+)'", message)
        for name in asked if takes_any_keyword(self.model, self.method) else ():  # it is passed on to a part
            if all(slot.name != name for slot in guess):
                yield (*guess, self._slot(name))

    def _with_entry(self, guess: Guess, trace: Trace) -> Iterator[Guess]:
        """A tensor that is asked for a key or an attribute becomes a dict, and a dict gets what it lacks."""
        error, failed = trace.error, trace.failed_op
        ops = self.slot_ops(guess, trace)
        key, tensors = None, []
        if failed and failed.name == "getitem":
            key, tensors = failed.args[1], [slot for slot in guess if failed.args[0] in ops[slot]]
        elif (
            isinstance(error, AttributeError) and isinstance(error.obj, Tensor) and not hasattr(dict, error.name or "")
        ):
            key, tensors = error.name, [s for s in guess if any(op.shape == error.obj.shape for op in ops[s])]
        holders = [(slot.name, slot.path) for slot in tensors]
        if isinstance(error, KeyError) or (isinstance(error, AttributeError) and isinstance(error.obj, Entries)):
            key = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
            holders = [
                (s.name, s.path[:end]) for s in guess for end, part in enumerate(s.path) if isinstance(part, str)
            ]
            holders = holders or [(slot.name, slot.path) for slot in guess[:1]]  # the model made a dict of a tensor
        for name, path in dict.fromkeys(holders) if isinstance(key, str) else ():
            inside = [n for n, s in enumerate(guess) if s.name == name and s.path[: len(path)] == path]
            if all(guess[n].path[len(path) :][:1] != (key,) for n in inside):
                end = inside[-1] + 1
                start = end - (guess[inside[-1]].path == path)
                entry = replace(self._slot(str(key), first=not start), name=name, path=(*path, str(key)))
                yield (*guess[:start], entry, *guess[end:])

    def _alternatives(self, slot: Slot, failed: Op | None, message: str, have: int, want: int) -> Iterator[Slot]:
        if failed and failed.kind is Kind.EMBEDDING and slot.role == "data":
            yield from (replace(slot, role="tokens", shape=(STEPS,)), replace(slot, role="index", shape=()))
        if slot.role in ("data", "tokens"):
            fitted = list(fitted_shapes(slot.shape, failed, message, have, want))
            yield from (replace(slot, shape=shape) for shape in fitted if slot.role == "tokens" and len(shape) == 1)
            yield from (replace(slot, role="data", shape=shape) for shape in fitted if all(size > 0 for size in shape))
        else:
            others = {
                "state": ("none", "pair"),
                "mask": ("none", "padding", "channel_mask"),
                "padding": ("none",),
                "index": ("tokens", "none"),
            }
            yield from (replace(slot, role=r, shape=(STEPS,) * (r == "tokens")) for r in others.get(slot.role, ()))
            yield from (replace(slot, role="data", shape=shape) for shape in ((), (1,), (want,)))
        shaped = [replace(slot, role="data", shape=shape) for shape in self._usual_shapes(slot)]
        if _ABOUT_RANK.search(message):
            shaped.sort(key=lambda other: len(other.shape) == len(slot.shape))
        plain = [replace(slot, role="tokens", shape=shape) for shape in ((STEPS,), (4,), (1,))]
        plain += [replace(slot, role=role, shape=()) for role in ("index", "none", "shared_index")]
        yield from shaped + plain if slot.role == "data" else plain + shaped

    def _usual_shapes(self, slot: Slot) -> Iterator[tuple[int, ...]]:
        shape = slot.shape
        if len(shape) - 1 in SIDES:
            yield from ((shape[0], *[side] * (len(shape) - 1)) for side in SIDES[len(shape) - 1])
        if shape:
            yield from ((STEPS, *shape), shape[1:], shape[::-1], (*shape[1:], shape[0]), (*shape, 1, 1))
        first = {type(layer): sample_shape(layer) or () for layer in reversed(self.layers[:40])}
        yield from reversed(first.values())
        yield from ((3, 96, 96), (1, 28, 28), (STEPS, STEPS), (), (16000,))


def _swapped(guess: Guess, old: Slot, new: Slot) -> Guess:
    return tuple(new if slot == old else slot for slot in guess)


def _asserted(trace: Trace) -> str:
    """The line of an assertion that failed, which names what it wants."""
    place = frames.describe(trace.error).location if isinstance(trace.error, AssertionError) else None
    return linecache.getline(place.file, place.line) if place else ""


def split_into_samples(trace: Trace) -> Op | None:
    """`left, right = pair` also accepts a tensor with a batch of two."""
    return next(
        (op for op in trace.of(Kind.MOVE) if op.name == "unbind" and op.source.kind is Kind.INPUT and not op.samples),
        None,
    )
