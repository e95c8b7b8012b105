"""A guess at a model's input, as one slot for each tensor, and the example that it stands for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normaudit.inputs.shapes import BATCH, SIDES, STEPS
from normaudit.trace.noise import natural_noise

_ROLES = [
    (r"^max_", "count"),
    (r"len(gth)?s?($|_)|_sizes$", "lengths"),
    (r"pad.*mask|mask.*pad", "padding"),
    (r"mask", "mask"),
    (
        r"^(hidden|hid|h|hx|hc|h_?0|c_?0|states?|memory|cache|past\w*)$|hidden_?state$|(lstm|rnn|gru|prev)_(state|h)",
        "state",
    ),
    (r"^(t|ts|time|timesteps?|times|sigmas?|y|labels?|targets?|class(es|_\w+)?|actions?|dones?)$", "index"),
    (r"(^|_)(ids?|idx|indices|tokens?|words?|text|captions?)$", "tokens"),
    (r"^(is|use|return|with|do)_|^(train|training|reverse|infer|deterministic)$", "flag"),
]
TARGET_ROLES = ("boxes", "padded_boxes", "numbered_boxes")  # as torchvision and DETR, YOLOX, and YOLO take them
_BOX = (0.3, 0.3, 0.5, 0.5)  # valid as two corners, and as a centre and a size


@dataclass(frozen=True)
class Slot:
    """One argument, or the entry of it that `path` leads to. `shape` is that of a sample."""

    name: str
    role: str
    shape: tuple[int, ...] = ()
    path: tuple[str | int, ...] = ()
    high: int = 2

    @property
    def label(self) -> str:
        return next((key for key in reversed(self.path) if isinstance(key, str)), self.name)


Guess = tuple[Slot, ...]


class Entries(dict[str, Any]):
    """A made-up batch, which a model may read by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the input has no attribute {name!r}", name=name, obj=self)
        return self[name]


def role_of(name: str) -> str:
    return next((role for pattern, role in _ROLES if re.search(pattern, name.lower())), "data")


def describes(companion: str, name: str) -> bool:
    """As `mel_lengths` or `mel_mask` describes `mel` or `mels`."""
    return role_of(companion) in ("lengths", "mask", "padding") and bool(
        re.match(rf"{re.escape(name.removesuffix('s'))}s?_", companion)
    )


def arguments_for(guess: Guess, model: nn.Module, axis: int) -> dict[str, Any]:
    """Call it under `seeded`."""
    return dict(_nested(((slot.name, *slot.path), value_of(slot, guess, model, axis)) for slot in guess))


def _nested(leaves: Iterable[tuple[tuple[Any, ...], Any]]) -> Any:
    branches: dict[Any, list[tuple[tuple[Any, ...], Any]]] = {}
    for path, value in leaves:
        if not path:
            return value
        branches.setdefault(path[0], []).append((path[1:], value))
    entries = Entries({key: _nested(inside) for key, inside in branches.items()})
    return tuple(entries.values()) if 0 in branches else entries


def value_of(slot: Slot, guess: Guess, model: nn.Module, axis: int) -> Any:
    if slot.role in ("data", "tokens"):
        shape = (BATCH, *slot.shape)
        tensor = natural_noise(shape) if slot.role == "data" else torch.randint(int(slot.high > 2), slot.high, shape)
        return tensor.transpose(0, 1).contiguous() if axis and tensor.ndim > 1 else tensor
    if slot.role in ("state", "pair"):
        return _state(slot.role, model)
    main = next((other for other in guess if other.shape and describes(slot.label, other.label)), guess[0])
    if slot.role in TARGET_ROLES:
        return _targets(slot.role, main)
    steps = _steps(main.shape)
    lengths = torch.tensor([steps, max(steps * 2 // 3, 1)])
    real = torch.arange(steps) < lengths[:, None]
    return {
        "lengths": lengths,
        "mask": real,
        "padding": ~real,
        "channel_mask": real[:, None].float(),
        "index": torch.arange(BATCH) % slot.high,
        "shared_index": torch.zeros(1, dtype=torch.long),
        "flag": False,
        "count": 2,
        "fraction": 0.5,
        "none": None,
    }[slot.role]


def _steps(shape: tuple[int, ...]) -> int:
    channels_first = len(shape) > 2 or (len(shape) == 2 and shape[1] in (STEPS, *SIDES[1]) and shape[0] != STEPS)
    return int(shape[-1 if channels_first else 0]) if shape else 1


def _targets(role: str, image: Slot) -> Any:
    """One object in each image."""
    if role == "padded_boxes":
        return torch.tensor([[[0.0, *_BOX]]] * BATCH)
    if role == "numbered_boxes":
        return torch.tensor([[sample, 0.0, *_BOX] for sample in range(BATCH)])
    masks = torch.ones(1, *image.shape[-2:], dtype=torch.uint8)
    labels = torch.ones(1, dtype=torch.long)
    return [{"boxes": torch.tensor([_BOX]), "labels": labels.clone(), "masks": masks.clone()} for _ in range(BATCH)]


def _state(role: str, model: nn.Module) -> Any:
    rnn: Any = next((m for m in model.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase)), model)
    layers = getattr(rnn, "num_layers", 0) * (1 + getattr(rnn, "bidirectional", 0))
    stacked = (int(layers),) if layers else ()
    zeros = torch.zeros(*stacked, BATCH, int(getattr(rnn, "hidden_size", STEPS)))
    paired = (role == "pair") != isinstance(rnn, nn.LSTM | nn.LSTMCell)
    return (zeros, zeros.clone()) if paired else zeros
