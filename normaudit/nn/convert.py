"""Whole-model conversions that `fix` writes into source."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from normaudit.nn.norms import FrozenBatchNorm, ScaleShift, SkipInit
from normaudit.nn.standardized import STANDARDIZED, Standardized
from normaudit.nn.swap import carry_over, replace_batch_norm, run_children

Model = TypeVar("Model", bound=nn.Module)


def put(model: nn.Module, path: str, new: nn.Module) -> None:
    """Replaces the module at `path`, and under every other name that it has."""
    old = model.get_submodule(path)
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is old:
                parent._modules[name] = new


def freeze_batch_norm(model: Model, within: str = "") -> Model:
    """Makes each BatchNorm under `within` use its stored statistics, also after `.train()`."""
    replace_batch_norm(model, FrozenBatchNorm, within)
    return model


def standardize_weights(model: Model, gammas: Mapping[str, float] | Iterable[str]) -> Model:
    """Turns the named convolutions and linear layers into their weight-standardized forms."""
    for path in gammas:
        layer: Any = model.get_submodule(path)
        if not isinstance(layer, Standardized):
            if type(layer) not in STANDARDIZED:
                raise TypeError(f"{path} is a {type(layer).__name__}, which has no weight-standardized form")
            layer.__class__ = STANDARDIZED[type(layer)]
            layer.start_standardizing(gammas[path] if isinstance(gammas, Mapping) else 1.0)
    return model


def normalizer_free(
    model: Model,
    *,
    gammas: Mapping[str, float],
    scales: Mapping[str, float],
    branch_ends: Iterable[str] = (),
    alpha: float = 0.2,
) -> Model:
    """Applies a plan made by `normaudit fix --to nf`. Raises if the model no longer fits the plan."""
    norms = {path for path, m in model.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    if norms != set(scales):
        changed = ", ".join(sorted(norms ^ set(scales))[:5])
        raise ValueError(f"the model has changed since `normaudit fix --to nf` planned this call (at {changed})")
    standardize_weights(model, gammas)
    for path, scale in scales.items():
        old: Any = model.get_submodule(path)
        new: Any = carry_over(old, ScaleShift(old.num_features, scale, old.affine))
        with torch.no_grad():  # a zero here, with SkipInit's zero after it, would never learn
            if new.weight is not None:
                new.weight.fill_(1)
            if new.bias is not None:
                new.bias.zero_()
        put(model, path, new)
    like = next(model.parameters())
    for path in branch_ends:
        end = model.get_submodule(path)
        if not end._modules:
            end.register_forward_hook(run_children, prepend=True)
        skip = SkipInit(alpha).to(like.device, like.dtype)
        end.add_module("skip_init", skip.requires_grad_(all(p.requires_grad for p in end.parameters())))
    return model
