"""Replaces layers inside a model.

`fix` also copies these functions into users' files, so each uses only `nn` and the others here.
"""

from typing import Any

from torch import nn


def group_norm(num_features: int, eps: float = 1e-5, momentum: Any = None, affine: bool = True, **rest: Any) -> Any:
    """Takes BatchNorm's arguments. At most 32 groups, of 8 channels or more where the width allows."""
    rest.pop("track_running_stats", None)
    fitting = [g for g in range(1, 33) if num_features % g == 0 and num_features >= 8 * g]
    return nn.GroupNorm(max(fitting, default=1), num_features, eps, affine, **rest)


def swap_batch_norm(module: nn.Module, make: Any) -> None:
    """Replaces each BatchNorm inside `module` with a layer from `make`, which takes over its tensors."""
    for name, old in module.named_children():
        if isinstance(old, nn.modules.batchnorm._BatchNorm):
            new = make(old.num_features, old.eps, affine=old.affine)
            for key in new.state_dict():
                setattr(new, key, getattr(old, key))
            setattr(module, name, new.train(old.training))
        else:
            swap_batch_norm(old, make)


def run_children(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook for norms that hold their own dropout and activation."""
    for child in module.children():
        output = child(output)
    return output


def carry_over(old: Any, new: Any) -> nn.Module:
    """Gives a new norm the old one's parameters, statistics, hooks, mode and fused layers."""
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        if getattr(new, name, None) is not None:
            setattr(new, name, getattr(old, name, None))
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward")):
            vars(new)[name] = value.copy() if isinstance(value, dict) else value
    for name, child in old.named_children():
        new.add_module(name, child)
    if new._modules:
        new.register_forward_hook(run_children, prepend=True)
    new.training = old.training
    return new


def replace_batch_norm(model: nn.Module, make: Any, within: str = "") -> nn.Module:
    """Swaps each BatchNorm under `within` for `make(channels, eps, affine=...)`. Shared layers stay shared."""
    made: dict[nn.Module, nn.Module] = {}
    for path, old in list(model.named_modules(remove_duplicate=False)):
        if isinstance(old, nn.modules.batchnorm._BatchNorm) and f"{path}.".startswith(f"{within}.".lstrip(".")):
            if old not in made:
                made[old] = carry_over(old, make(old.num_features, old.eps, affine=old.affine))
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, made[old])
    return model
