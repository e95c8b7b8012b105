"""mmengine's Runner is replaced by one step, on the model and the loader that its config describes."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from torch.utils.data import DataLoader

from normaudit.adapters.context import Context
from normaudit.dryrun.checkpoints import mark_pretrained
from normaudit.dryrun.placeholders import Placeholder
from normaudit.findings import Evidence, Gap
from normaudit.project.importing import when_imported
from normaudit.trace.patching import returning

_NO_DATA = Gap(Evidence.LOSS, "a scan does not run mmengine's data pipelines", None, "give real batches with --data")


def install(context: Context) -> None:
    when_imported("mmengine.runner.runner", functools.partial(_adapt_runner, context))
    when_imported("mmengine.model.weight_init", functools.partial(_withhold_weights, context))
    when_imported("mmcv", _without_operators)


def _without_operators(mmcv: Any) -> None:
    """mmcv's plain build has no compiled operators, and most of what imports them never calls them."""
    if importlib.util.find_spec("mmcv._ext") is None:
        gap = Gap(Evidence.STRUCTURE, "mmcv has no compiled operators", None, "install mmcv in place of mmcv-lite")
        sys.modules["mmcv._ext"] = operators = types.ModuleType("mmcv._ext")
        operators.__spec__ = importlib.machinery.ModuleSpec("mmcv._ext", None)
        vars(operators)["__getattr__"] = Placeholder("mmcv", "mmcv", gap=gap).__getattr__


def _withhold_weights(context: Context, module: Any) -> None:
    context.patches.wrap(module.PretrainedInit, "__call__", returning(lambda init, module: mark_pretrained(module)))


def _adapt_runner(context: Context, module: Any) -> None:
    def construct(runner: Any, model: Any, *args: Any, **settings: Any) -> None:
        module.DefaultScope.get_instance("normaudit", scope_name=settings.get("default_scope") or "mmengine")
        if isinstance(model, dict) and settings.get("data_preprocessor"):
            model.setdefault("data_preprocessor", settings["data_preprocessor"])
        runner.model = runner.build_model(model)
        runner._normaudit_settings = settings

    def train(runner: Any) -> Any:
        model, settings = runner.model, runner._normaudit_settings
        with context.runtime.model_code():
            getattr(model, "init_weights", returning(None))()
        if settings.get("load_from"):
            mark_pretrained(model, partial=True)
        if settings.get("launcher", "none") != "none" or context.cluster.is_several:
            context.cluster.note_wrapped("DistributedDataParallel", model)
        loader: Any = settings.get("train_dataloader") or {}
        if isinstance(loader, dict):
            absent: Any = Placeholder("dataset", gap=_NO_DATA)
            loader = DataLoader(absent, loader.get("batch_size", 1), drop_last=loader.get("drop_last", False))

        def step(batch: Any) -> Any:
            model.train()(batch)
            return Placeholder("loss", gap=_NO_DATA)

        context.run_step(loader, step)
        return model

    context.patches.wrap(module.Runner, "__init__", returning(construct))
    context.patches.wrap(module.Runner, "train", returning(train))
