"""Hugging Face models are built from their configs and marked as pretrained. No weights are read or written."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from normaudit.adapters.context import Context
from normaudit.dryrun.checkpoints import DOWNLOAD, mark_pretrained
from normaudit.project.importing import when_imported
from normaudit.trace import frames
from normaudit.trace.origins import is_users_class
from normaudit.trace.patching import returning
from normaudit.trace.unseen import is_placeholder

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# The keywords that say how to load, and not what to build.
_LOADING = re.compile(
    "token$|cache_dir|revision|trust|dtype|device|attn_|quantiz|load_in|low_cpu|_files_only|download|proxies|subfolder"
    "|^from_(tf|flax)|mismatched|safetensors|variant|_loading_info|max_memory|offload|flash|weights_only|state_dict"
)


def install(context: Context) -> None:
    when_imported("transformers.modeling_utils", functools.partial(_adapt_models, context))
    when_imported("transformers.models.auto.auto_factory", functools.partial(_adapt_auto_models, context))
    when_imported("transformers.models.auto.configuration_auto", functools.partial(_adapt_auto_config, context))
    when_imported("transformers.configuration_utils", functools.partial(_adapt_configs, context))
    when_imported("huggingface_hub.file_download", functools.partial(_adapt_downloads, context))
    when_imported("diffusers.models.modeling_utils", functools.partial(_adapt_diffusers, context))


def _building(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not _LOADING.search(name)}


def _config(context: Context, read: Callable[..., Any], name: Any, known_kind: Any, **settings: Any) -> tuple[Any, Any]:
    """The real config if it is on disk, or else the architecture's default; and the keywords that it does not take."""
    from transformers import CONFIG_MAPPING

    where = {key: settings[key] for key in ("subfolder", "cache_dir", "revision") if settings.get(key)}
    settings = {
        key: int(v) if is_placeholder(v) and key == "num_labels" else v for key, v in _building(settings).items()
    }
    settings = {key: value for key, value in settings.items() if not is_placeholder(value)}
    try:
        return read(name, **where, **settings, return_unused_kwargs=True)
    except Exception:  # noqa: BLE001  (a library's own errors have no common class)
        plain = re.sub(r"[\W_]", "", str(name).rpartition("/")[2].lower())
        matches = [key for key in CONFIG_MAPPING.keys() if re.sub(r"[\W_]", "", key) in plain]  # noqa: SIM118
        kind = known_kind or (CONFIG_MAPPING[max(matches, key=len)] if matches else None)
        if kind is None:
            raise FileNotFoundError(f"the config of {name} is not on disk, and a scan does not download it") from None
        context.flags.assumed[f"config of {name}"] = f"{kind.__name__}()"
        return kind.from_dict({}, **settings, return_unused_kwargs=True)


def _loaded(context: Context, model: Any, name: Any) -> Any:
    """A subclass's own layers may be new, since `from_pretrained` loads the keys that it finds."""
    source = "" if context.checkpoints.is_outdated(name) else DOWNLOAD
    mark_pretrained(model, is_users_class(type(model)), source)
    for part in filter(lambda part: hasattr(part, "from_pretrained"), model.children()):
        mark_pretrained(part, source=source)
    return model.eval()


def _replace_class_method(context: Context, kind: Any, name: str, function: Callable[..., Any]) -> None:
    context.patches.set(kind, name, classmethod(functools.wraps(getattr(kind, name).__func__)(function)))


def _adapt_models(context: Context, module: Any) -> None:
    def from_pretrained(
        kind: Any, pretrained_model_name_or_path: Any = None, *args: Any, config: Any = None, **settings: Any
    ) -> Any:
        rest, configs = _building(settings), kind.config_class
        if config is None or isinstance(config, str):
            name = config or pretrained_model_name_or_path
            config, rest = _config(context, configs.from_pretrained, name, configs, **settings)
        with context.runtime.model_code():
            model = kind(config, *args, **{k: v for k, v in rest.items() if k != "name_or_path"})
            return _loaded(context, model, pretrained_model_name_or_path)

    def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        model.config.save_pretrained(save_directory)
        context.checkpoints.note_saved(save_directory)

    _replace_class_method(context, module.PreTrainedModel, "from_pretrained", from_pretrained)
    context.patches.wrap(module.PreTrainedModel, "save_pretrained", returning(save_pretrained))


def _adapt_auto_models(context: Context, module: Any) -> None:
    def from_pretrained(
        kind: Any, pretrained_model_name_or_path: Any = None, *args: Any, config: Any = None, **settings: Any
    ) -> Any:
        config = config or module.AutoConfig.from_pretrained(pretrained_model_name_or_path, **settings)
        with context.runtime.model_code():
            return _loaded(context, kind.from_config(config), pretrained_model_name_or_path)

    _replace_class_method(context, module._BaseAutoModelClass, "from_pretrained", from_pretrained)


def _adapt_auto_config(context: Context, module: Any) -> None:
    read = module.AutoConfig.from_pretrained

    def from_pretrained(
        kind: Any, pretrained_model_name_or_path: Any, return_unused_kwargs: bool = False, **settings: Any
    ) -> Any:
        both = _config(context, read, pretrained_model_name_or_path, None, **settings)
        return both if return_unused_kwargs else both[0]

    _replace_class_method(context, module.AutoConfig, "from_pretrained", from_pretrained)


def _adapt_configs(context: Context, module: Any) -> None:
    base = module.PretrainedConfig
    read = base.from_pretrained.__func__

    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **settings: Any) -> Any:
        if args or not frames.is_users(sys._getframe(1).f_code.co_filename) or kind is base:
            return read(kind, pretrained_model_name_or_path, *args, **settings)
        wants_rest = settings.pop("return_unused_kwargs", False)
        both = _config(context, functools.partial(read, kind), pretrained_model_name_or_path, kind, **settings)
        return both if wants_rest else both[0]

    _replace_class_method(context, base, "from_pretrained", from_pretrained)


def _adapt_downloads(context: Context, module: Any) -> None:
    real = module.hf_hub_download

    def download(repo_id: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Weights that are not in the cache get a path with nothing at it, and so are withheld when they are read."""
        try:
            return real(repo_id, filename, *args, **kwargs)
        except Exception:
            if not str(filename).endswith(_WEIGHT_SUFFIXES):
                raise
            return f"{repo_id}/{filename}"

    context.patches.for_users(module, "hf_hub_download", download)


def _adapt_diffusers(context: Context, module: Any) -> None:
    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, **settings: Any) -> Any:
        """The defaults of these classes are not those of any published model, so a config must be on disk."""
        where = {key: settings[key] for key in ("subfolder", "cache_dir", "revision") if settings.get(key)}
        config = kind.load_config(pretrained_model_name_or_path, **where)
        with context.runtime.model_code():
            return _loaded(context, kind.from_config(config, **_building(settings)), pretrained_model_name_or_path)

    _replace_class_method(context, module.ModelMixin, "from_pretrained", from_pretrained)
    context.patches.wrap(module.ModelMixin, "save_pretrained", returning(returning(None)))
