"""The little of Lightning that shows a model and one step of its training, for where the real one cannot run."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import nn

from normaudit.adapters.context import Context
from normaudit.adapters.lightning_request import Request
from normaudit.dryrun.placeholders import Placeholder
from normaudit.findings import relative_path
from normaudit.trace import frames

_HOOKS_NOT_RUN = ("on_train_batch_start", "on_before_batch_transfer", "on_after_batch_transfer")


class _Hyperparameters(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__


class _Hooks:
    trainer: Any = Placeholder("trainer")
    logger: Any = Placeholder("logger")
    current_epoch = global_step = global_rank = local_rank = 0

    @property
    def hparams(self) -> Any:
        return vars(self).setdefault("_hparams", _Hyperparameters())

    @hparams.setter
    def hparams(self, values: Any) -> None:
        vars(self)["_hparams"] = values

    def save_hyperparameters(self, *chosen: Any, **options: Any) -> None:
        for frame in frames.walk(sys._getframe(1)):
            if frame.f_code.co_name == "__init__" and frames.receiver(frame) is self:
                arguments = inspect.getargvalues(frame)
                values = {name: arguments.locals[name] for name in arguments.args[1:]}
                self.hparams.update(values | arguments.locals.get(arguments.keywords or "", {}) | self.hparams)
        for values in chosen:
            if not isinstance(values, str):
                self.hparams.update(values if hasattr(values, "keys") else vars(values))

    def setup(self, *args: Any, **kwargs: Any) -> Any:
        return None

    log = log_dict = print = prepare_data = toggle_optimizer = untoggle_optimizer = clip_gradients = setup


class LightningDataModule(_Hooks):
    pass


class LightningModule(_Hooks, nn.Module):
    device = torch.device("cpu")
    dtype = torch.float32
    example_input_array = None
    automatic_optimization = True

    def optimizers(self, *args: Any, **kwargs: Any) -> Any:
        return Placeholder("optimizer")

    lr_schedulers = optimizers

    def manual_backward(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        loss.backward()

    def all_gather(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        return data[None]

    def freeze(self) -> None:
        self.requires_grad_(False).eval()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        return build_pretrained(Trainer.context, cls, kwargs)


def build_pretrained(context: Context, kind: Any, settings: dict[str, Any]) -> Any:
    arguments = {name: value for name, value in settings.items() if name not in ("map_location", "strict")}
    model = context.runtime.call_with_defaults(functools.partial(kind, **arguments))
    model.load_state_dict(Placeholder("checkpoint"))
    return model


class Trainer:
    context: ClassVar[Context]
    why: ClassVar[str | Exception] = "lightning"  # is absent, unless the real one has failed

    def __init__(self, *args: Any, callbacks: Any = None, **settings: Any) -> None:
        self._normaudit_request = Request.read(self.context.cluster, settings)
        self.world_size = self.num_devices = self.devices = self._normaudit_request.count(self.context.cluster)
        self.callbacks = callbacks if isinstance(callbacks, list) else [callbacks]

    def __getattr__(self, name: str) -> Any:
        return getattr(Placeholder("trainer"), name)

    @classmethod
    def from_argparse_args(cls, args: Any, **settings: Any) -> Trainer:
        return cls(**vars(args) | settings)

    @staticmethod
    def add_argparse_args(parser: Any) -> Any:
        return parser

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(model, nn.Module):
            fit(self.context, self, self.why, model, *args, **kwargs)
        else:
            self.context.runtime.lose_training(model)


def fit(
    context: Context,
    trainer: Any,
    why: str | Exception,
    module: Any,
    train_dataloaders: Any = None,
    *_: Any,
    **kwargs: Any,
) -> None:
    attempt, loader = context.attempt, kwargs.get("train_dataloader", train_dataloaders)
    source: Any = next((one for one in (kwargs.get("datamodule"), loader) if hasattr(one, "train_dataloader")), module)
    for owner in {id(one): one for one in (source, module)}.values():
        attempt(setattr, owner, "trainer", trainer)
        attempt(lambda one: one.setup("fit"), owner)
    attempt(getattr(module, "configure_model", lambda: None))
    if source is not module or loader is None:
        loader = attempt(lambda: source.train_dataloader())
    trainer._normaudit_request.apply(context.cluster, module)
    context.note_mocked(why, module, any(map(_has_hooks, (module, *trainer.callbacks))))
    attempt(lambda: module.configure_optimizers())
    if isinstance(why, str):
        module.train()  # as Lightning did until 2.2
    for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
        attempt(getattr(module, hook, lambda: None))
    step = getattr(module, "training_step", module)
    context.run_step(loader, lambda batch: step(batch, *[0] * _indices_taken(type(module))))


def _indices_taken(kind: type) -> int:
    """Of the batch, and in Lightning 1 of the optimizer. An override with `*args` takes what its base does."""
    steps = (inspect.unwrap(vars(base)["training_step"]) for base in kind.__mro__ if "training_step" in vars(base))
    return next((step.__code__.co_argcount - 2 for step in steps if step.__code__.co_argcount > 1), 0)


def _has_hooks(owner: Any) -> bool:
    """Whether a module or callback has code that the real trainer would run before a step, and this one does not."""
    if isinstance(owner, Placeholder):
        return "Finetuning" in owner._path
    before_step = (
        *_HOOKS_NOT_RUN,
        "setup",
        "on_fit_start",
        "on_train_start",
        "on_train_epoch_start",
        "finetune_function",
    )
    hooks = (
        getattr(type(owner), name, None) for name in (_HOOKS_NOT_RUN if isinstance(owner, nn.Module) else before_step)
    )
    codes = (inspect.unwrap(hook).__code__ for hook in hooks if inspect.isfunction(hook))
    changes = {"eval", "train", "requires_grad", "requires_grad_", "freeze", "unfreeze"}
    return any(frames.is_users(code.co_filename) and changes & set(code.co_names) for code in codes)


def command_line(
    context: Context, model_class: Any = None, datamodule_class: Any = None, *_: Any, **kwargs: Any
) -> Any:
    import yaml

    flags = context.flags
    given = [word.rpartition("=")[2] for word in flags.given if word.endswith((".yaml", ".yml"))]
    file: Any = next(iter((*given, *flags.steering.configs)), flags.steering.any_config)
    config: Any = yaml.safe_load(Path(file).read_bytes()) if file else {}
    config = config.get("fit", config)
    if file and not given:
        flags.assumed["--config"] = relative_path(file)
    trainer = Trainer(**(kwargs.get("trainer_defaults") or {}) | config.get("trainer", {}))
    data = context.attempt(_instantiate, config.get("data", {}), datamodule_class)
    model = _instantiate(config.get("model", {}), model_class)
    if kwargs.get("run", True):
        trainer.fit(model, datamodule=data)
    return SimpleNamespace(trainer=trainer, datamodule=data, model=model)


def _instantiate(node: Any, kind: Any = None) -> Any:
    """Builds the `class_path` and `init_args` entries of a LightningCLI config."""
    if isinstance(node, list):
        return [_instantiate(item) for item in node]
    if isinstance(node, str) and re.fullmatch(r"[\d.]+e-?\d+", node):
        return float(node)  # YAML 1.1 reads 1e-4 as text
    if isinstance(node, dict) and "class_path" in node:
        path, node = node["class_path"], node.get("init_args", {})
        kind = (
            Trainer.context.runtime.missing(path)
            if Trainer.context.runtime.withholds(path)
            else pkgutil.resolve_name(path)
        )
    if not isinstance(node, dict):
        return node
    arguments = {name: _instantiate(value) for name, value in node.items()}
    if not callable(kind):
        return arguments or None
    hints = inspect.signature(kind).parameters if isinstance(kind, type) else {}
    for name, value in arguments.items():
        if name in hints and isinstance(value, dict) and dataclasses.is_dataclass(hints[name].annotation):
            arguments[name] = Trainer.context.runtime.call_with_defaults(
                functools.partial(hints[name].annotation, **value)
            )
    return Trainer.context.runtime.call_with_defaults(functools.partial(kind, **arguments))


def install(context: Context) -> None:
    Trainer.context = context
    Placeholder.known_parts.update(
        LightningModule=LightningModule,
        LightningDataModule=LightningDataModule,
        Trainer=Trainer,
        LightningCLI=functools.partial(command_line, context),
    )
