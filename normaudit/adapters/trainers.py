"""Stand-ins for Lightning and the Hugging Face Trainer, which run one step of the user's training code."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from normaudit.adapters.cluster import Cluster
from normaudit.dryrun.flags import Flags
from normaudit.dryrun.placeholders import Placeholder, UnstatedCount
from normaudit.dryrun.runtime import Runtime
from normaudit.findings import relative_path
from normaudit.observe.events import OptimizerStep
from normaudit.trace import frames
from normaudit.trace.example import tensors_in
from normaudit.trace.unseen import gap_in, is_placeholder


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
    def load_from_checkpoint(cls, checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        model = _Trainer.runtime.call_with_defaults(cls)
        model.load_state_dict(Placeholder("checkpoint"))
        return model


class _Trainer:
    runtime: ClassVar[Runtime]
    cluster: ClassVar[Cluster]
    flags: ClassVar[Flags]

    def __getattr__(self, name: str) -> Any:
        return getattr(Placeholder("trainer"), name)

    def attempt(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception:
            if not self.runtime.forgive():
                raise
            return self.runtime.placeholder("result")

    def run_step(self, loader: Any, step: Callable[[Any], Any]) -> None:
        batch = self.attempt(lambda: next(iter(loader)))
        observer, backwards = self.runtime.observer, self.runtime.observer.backwards
        result = self.attempt(step, batch)
        losses = tensors_in(result.get("loss") if isinstance(result, Mapping) else result)[:1]
        if observer.backwards == backwards:  # unless the step made its own
            observer.note_backward(losses, None if losses else gap_in(result) or self.runtime.last_gap)
        observer.log.append(OptimizerStep(None))


class LightningTrainer(_Trainer):
    def __init__(self, *args: Any, **settings: Any) -> None:
        asked: Any = settings.get("devices", settings.get("gpus"))
        count = len(asked) if hasattr(asked, "__len__") and not isinstance(asked, str | Placeholder) else asked
        parallel = any(
            word in str(settings.get(key, "")).lower()
            for key in ("strategy", "accelerator")
            for word in ("ddp", "fsdp")
        )
        if type(count) is int and count > 0:
            nodes = settings.get("num_nodes", 1)
            self.cluster.note_devices(count * (nodes if type(nodes) is int else 1))
        parallel = parallel or count == -1 or isinstance(count, UnstatedCount)
        self.world_size = self.num_devices = self.devices = (
            self.cluster.count if parallel or self.cluster.devices.value else 1
        )
        self.synchronised = settings.get("sync_batchnorm") is True
        self.location = frames.user_location(sys._getframe(1))

    @classmethod
    def from_argparse_args(cls, args: Any, **settings: Any) -> LightningTrainer:
        return cls(**vars(args) | settings)

    @staticmethod
    def add_argparse_args(parser: Any) -> Any:
        return parser

    def fit(self, model: Any, train_dataloaders: Any = None, *args: Any, datamodule: Any = None, **kwargs: Any) -> None:
        if not isinstance(model, nn.Module):
            return
        module: Any = model
        loader = kwargs.get("train_dataloader", train_dataloaders)
        source = next((one for one in (datamodule, loader) if hasattr(one, "train_dataloader")), module)
        for owner in {id(one): one for one in (source, module)}.values():
            self.attempt(setattr, owner, "trainer", self)
            self.attempt(lambda one: one.setup("fit"), owner)
        if source is not module or loader is None:
            loader = self.attempt(lambda: source.train_dataloader())
        if self.synchronised:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        if self.world_size > 1:
            self.cluster.start_process_group()
            self.cluster.note_wrapped("DistributedDataParallel", module)
        self.attempt(lambda: module.configure_optimizers())
        if not _lightning_keeps_modes():
            module.train()
        for hook in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
            self.attempt(getattr(module, hook, lambda: None))
        step = getattr(module, "training_step", module)
        self.run_step(loader, lambda batch: step(batch, *[0] * (len(inspect.signature(step).parameters) - 1)))


def _lightning_keeps_modes() -> bool:
    """Lightning called `train()` on the whole model until 2.2."""
    installed = (
        d.version for name in ("lightning", "pytorch-lightning") for d in importlib.metadata.distributions(name=name)
    )
    return any(tuple(map(int, version.split(".")[:2])) >= (2, 2) for version in installed)


def lightning_cli(model_class: Any = None, datamodule_class: Any = None, *args: Any, **kwargs: Any) -> Any:
    import yaml

    flags = _Trainer.flags
    given = [word.rpartition("=")[2] for word in flags.given if word.endswith((".yaml", ".yml"))]
    file: Any = next(iter((*given, *flags.steering.configs)), flags.steering.any_config)
    config = yaml.safe_load(Path(file).read_bytes()) if file else {}
    if file and not given:
        flags.assumed["--config"] = relative_path(file)
    cli: Any = Placeholder("cli")
    cli.trainer = LightningTrainer(**kwargs.get("trainer_defaults", {}) | config.get("trainer", {}))
    cli.datamodule = cli.trainer.attempt(_instantiate, config.get("data", {}), datamodule_class)
    cli.model = _instantiate(config.get("model", {}), model_class)
    if kwargs.get("run", True):
        cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    return cli


def _instantiate(node: Any, kind: Any = None) -> Any:
    """Builds the `class_path` and `init_args` entries of a LightningCLI config."""
    if isinstance(node, list):
        return [_instantiate(item) for item in node]
    if isinstance(node, str) and re.fullmatch(r"[\d.]+e-?\d+", node):
        return float(node)  # YAML 1.1 reads 1e-4 as text
    if isinstance(node, dict) and "class_path" in node:
        path, node = node["class_path"], node.get("init_args", {})
        kind = _Trainer.runtime.missing(path) if _Trainer.runtime.withholds(path) else pkgutil.resolve_name(path)
    if not isinstance(node, dict):
        return node
    arguments = {name: _instantiate(value) for name, value in node.items()}
    if not callable(kind):
        return arguments or None
    hints = inspect.signature(kind).parameters if isinstance(kind, type) else {}
    for name, value in arguments.items():
        if name in hints and isinstance(value, dict) and dataclasses.is_dataclass(hints[name].annotation):
            arguments[name] = _Trainer.runtime.call_with_defaults(functools.partial(hints[name].annotation, **value))
    return _Trainer.runtime.call_with_defaults(functools.partial(kind, **arguments))


class HuggingFaceTrainer(_Trainer):
    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *_: Any,
        **rest: Any,
    ) -> None:
        self.model = rest["model_init"]() if model is None and rest.get("model_init") else model
        self.args, self.data_collator, self.train_dataset = args, data_collator, train_dataset

    def train(self, *args: Any, **kwargs: Any) -> Any:
        size = getattr(self.args, "per_device_train_batch_size", 8)
        drop_last = getattr(self.args, "dataloader_drop_last", False)
        collate = None if is_placeholder(self.data_collator) else self.data_collator
        loader = DataLoader(self.train_dataset, size, shuffle=True, collate_fn=collate, drop_last=drop_last)
        self.model.train()
        self.run_step(loader, lambda batch: self.compute_loss(self.model, batch))
        return Placeholder("result")

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return model(inputs) if is_placeholder(inputs) else model(**inputs)


def install(runtime: Runtime, cluster: Cluster, flags: Flags) -> None:
    _Trainer.runtime, _Trainer.cluster, _Trainer.flags = runtime, cluster, flags
    Placeholder.known_parts.update(
        LightningModule=LightningModule,
        LightningDataModule=LightningDataModule,
        Trainer=LightningTrainer,
        LightningCLI=lightning_cli,
    )
