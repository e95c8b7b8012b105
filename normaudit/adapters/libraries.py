"""Adapts the libraries that download, log or train, as each is imported."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from normaudit.adapters.trainers import HuggingFaceTrainer
from normaudit.dryrun.checkpoints import Checkpoints, mark_pretrained
from normaudit.dryrun.flags import Flags
from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.trace.patching import when_imported

# Side, colour mode and training-set size. Other data sets get a large colour image and no size.
_DATASETS = {
    "MNIST": (28, "L", 60_000),
    "FashionMNIST": (28, "L", 60_000),
    "KMNIST": (28, "L", 60_000),
    "EMNIST": (28, "L", None),
    "CIFAR10": (32, "RGB", 50_000),
    "CIFAR100": (32, "RGB", 50_000),
    "SVHN": (32, "RGB", 73_257),
    "STL10": (96, "RGB", None),
    **dict.fromkeys(
        "ImageFolder ImageNet LSUN CelebA Flowers102 Food101 OxfordIIITPet Caltech101 Caltech256 Places365".split(),
        (256, "RGB", None),
    ),
}


class Libraries:
    def __init__(self, runtime: Runtime, checkpoints: Checkpoints, flags: Flags) -> None:
        self.runtime, self.checkpoints, self.flags = runtime, checkpoints, flags
        self._adapters: dict[str, Callable[[Any], None]] = {
            "torchvision.datasets": self._datasets,
            "torchvision.models._api": lambda api: setattr(api.WeightsEnum, "get_state_dict", checkpoints.withhold),
            "timm.models._builder": lambda m: setattr(
                m, "load_pretrained", lambda model, *a, **k: mark_pretrained(model)
            ),
            "transformers": self._trainer,
            "transformers.training_args": lambda m: setattr(
                m.TrainingArguments, "__post_init__", lambda arguments: None
            ),
            "transformers.modeling_utils": self._models,
            "transformers.models.auto.auto_factory": self._auto_models,
            "transformers.models.auto.configuration_auto": self._auto_config,
            "hydra": self._hydra,
        }

    def install(self) -> None:
        for name, adapt in self._adapters.items():
            when_imported(name, adapt)

    def _datasets(self, module: Any) -> None:
        for name, facts in _DATASETS.items():
            setattr(module, name, self._noise_dataset(getattr(module, name), *facts))

    def _noise_dataset(self, real: Any, side: int, mode: str, size: int | None) -> type:
        """Gives noise images through the user's own transforms, which is where input shapes come from."""
        runtime = self.runtime

        class Noise(real):
            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                return object.__new__(cls) if not runtime.in_model or cls is not Noise else real(*args, **kwargs)

            def __init__(self, root: Any = None, *args: Any, transform: Any = None, **kwargs: Any) -> None:
                self.root, self.train = root, kwargs.get("train", True)
                self.transform = transform or next(filter(callable, args), None)
                self.size_is_true = size is not None and self.train is True
                self.classes = list(map(str, range(100 if real.__name__ == "CIFAR100" else 10)))
                self.targets = [index % 10 for index in range(size or 1000)]

            def __len__(self) -> int:
                return len(self.targets)

            def __getitem__(self, index: int) -> tuple[Any, int]:
                from PIL import Image

                pixels = numpy.random.randint(256, size=(side, side, 3), dtype=numpy.uint8)
                image = Image.fromarray(pixels if mode == "RGB" else pixels[..., 0])
                return self.transform(image) if self.transform else image, int(index) % 10

        return Noise

    def _trainer(self, module: Any) -> None:
        module.Trainer = module.Seq2SeqTrainer = HuggingFaceTrainer

    def _config(self, read: Callable[..., Any], name: Any, known_kind: Any, **settings: Any) -> Any:
        """The real config if it is on disk, or else the architecture's default."""
        from transformers import CONFIG_MAPPING

        settings = {
            k: v for k, v in settings.items() if not re.search("token$|cache|revision|trust|dtype|device|attn_", k)
        }
        try:
            return read(name, **settings)
        except Exception:  # noqa: BLE001  (a library's own errors have no common class)
            plain = re.sub(r"[\W_]", "", str(name).rpartition("/")[2].lower())
            matches = [key for key in CONFIG_MAPPING.keys() if re.sub(r"[\W_]", "", key) in plain]  # noqa: SIM118
            kind = known_kind or (CONFIG_MAPPING[max(matches, key=len)] if matches else None)
            if kind is None:
                raise ImportError(f"the config of {name} is not on disk, and a scan does not download it") from None
            self.flags.assumed[f"config of {name}"] = f"{kind.__name__}()"
            return kind(**settings)

    def _models(self, module: Any) -> None:
        def from_pretrained(kind: Any, name: Any = None, *args: Any, config: Any = None, **settings: Any) -> Any:
            model = kind(
                config or self._config(kind.config_class.from_pretrained, name, kind.config_class, **settings), *args
            )
            mark_pretrained(model)
            return model.eval()

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    def _auto_models(self, module: Any) -> None:
        def from_pretrained(kind: Any, name: Any = None, *args: Any, config: Any = None, **settings: Any) -> Any:
            model = kind.from_config(config or module.AutoConfig.from_pretrained(name, **settings))
            mark_pretrained(model)
            return model.eval()

        module._BaseAutoModelClass.from_pretrained = classmethod(from_pretrained)

    def _auto_config(self, module: Any) -> None:
        read = module.AutoConfig.from_pretrained
        module.AutoConfig.from_pretrained = staticmethod(
            lambda name, **settings: self._config(read, name, None, **settings)
        )

    def _hydra(self, hydra: Any) -> None:
        from hydra._internal.instantiate import _instantiate2

        locate = _instantiate2._locate

        def locate_or_stand_in(path: str) -> Any:
            try:
                return self.runtime.missing(path) if self.runtime.withholds(path) else locate(path)
            except ImportError:
                return self.runtime.missing(path)

        def main(config_path: str | None = None, config_name: str | None = None, version_base: Any = "1.1") -> Any:
            def decorate(task: Any) -> Any:
                script = Path(sys._getframe(1).f_code.co_filename)
                folder = (script.parent / (config_path or ".")).resolve()

                @functools.wraps(task)
                def run(config: Any = None) -> Any:
                    return task(self._compose(hydra, folder, config_name, version_base) if config is None else config)

                return run

            return decorate

        _instantiate2._locate, hydra.main = locate_or_stand_in, main

    def _compose(self, hydra: Any, folder: Path, name: str | None, version_base: Any) -> Any:
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf, open_dict

        def variable(name: str, default: Any = os.curdir) -> Any:
            return os.environ.get(name, default)  # those without a default are nearly always folders

        OmegaConf.register_new_resolver("oc.env", variable, replace=True)
        with hydra.initialize_config_dir(str(folder), version_base=version_base):
            given = list(self.flags.given)
            steering = self._steering(hydra, folder, name, given)
            config = hydra.compose(name, steering + given, return_hydra_config=True)
        self.flags.assumed.update(
            choice.lstrip("+").partition("=")[::2] for choice in steering if not choice.startswith("hydra/")
        )
        config.hydra.runtime.output_dir, config.hydra.job.num, config.hydra.job.id = str(Path.cwd()), 0, "0"
        HydraConfig.instance().set_config(config)
        config = OmegaConf.masked_copy(config, [key for key in config if key != "hydra"])
        with open_dict(config):
            _fill_missing(config)
        return config

    def _steering(self, hydra: Any, folder: Path, name: str | None, given: list[str]) -> list[str]:
        """Chooses the group option that names the wanted model, and one for each group that demands a choice."""
        choices: list[str] = []
        for _ in range(8):
            try:
                text = str(hydra.compose(name, choices + given))
                break
            except Exception as error:
                demand = re.search(r"You must specify '([\w/@.]+)'.*Available options:\s*(\S+)", str(error), re.DOTALL)
                if plugin := re.search(r"Could not find '(hydra/\w+)/", str(error)):
                    choices.append(f"{plugin[1]}={'default' if 'logging' in plugin[1] else 'basic'}")
                    continue
                if not demand:
                    raise
                options = [c.stem for c in self.flags.steering.configs if c.parent == folder / demand[1]]
                choices.append(f"{demand[1]}={(options or [demand[2]])[0]}")
        if self.flags.steering.names and not any(wanted in text for wanted in self.flags.steering.names) and not given:
            for config in (c for c in self.flags.steering.configs if c.parent != folder and c.is_relative_to(folder)):
                for prefix in ("", "+"):
                    choice = f"{prefix}{config.parent.relative_to(folder).as_posix()}={config.stem}"
                    try:
                        hydra.compose(name, [*choices, choice])
                        return [*choices, choice]
                    except Exception:  # noqa: BLE001  (a library's own errors have no common class)
                        continue
        return choices


def _fill_missing(config: Any) -> None:
    """Mandatory values (`???`) are nearly always paths, so an empty one lets the script go on."""
    from omegaconf import DictConfig, OmegaConf

    for key in list(config):
        try:
            if OmegaConf.is_missing(config, key):
                config[key] = str(Placeholder(key)) if re.search("path|dir|root|file|name", key) else None
            elif not OmegaConf.is_interpolation(config, key) and isinstance(config[key], DictConfig):
                _fill_missing(config[key])
        except Exception:  # noqa: BLE001  (a library's own errors have no common class)
            continue
