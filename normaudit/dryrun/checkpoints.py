"""Withholds downloaded weights, and marks the parameters that would have received them."""

from __future__ import annotations

import copy
import errno
import functools
import os
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.utils.model_zoo
from torch import Tensor, nn

from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.dryrun.snapshots import Snapshots
from normaudit.findings import Evidence, Gap
from normaudit.observe.events import Backward, CheckpointSaved, WeightsLoaded
from normaudit.project.importing import when_imported
from normaudit.project.resuming import resumes_training
from normaudit.trace import frames
from normaudit.trace.example import map_tensors, tensors_in
from normaudit.trace.origins import Init, Site, init_of, note_init, user_site
from normaudit.trace.patching import Patches, returning

_MAX_LOADED_BYTES = 200_000_000
DOWNLOAD = "published weights"
_HUB_KEYWORDS = ("source", "trust_repo", "force_reload", "verbose", "skip_validation")
_RECEIPT = b"normaudit checkpoint "


class Withheld(OrderedDict[str, Any]):
    """A checkpoint that was not read, with every key that code might look for."""

    def __missing__(self, key: Any) -> Any:
        return type(self)(self) if re.search("state|model|net|weights", str(key)) else Placeholder(str(key))

    def __getattr__(self, name: str) -> Any:
        """It may have held a whole pickled model."""
        if name.startswith("_"):
            raise AttributeError(name)
        return Placeholder(
            name,
            gap=Gap(
                Evidence.STRUCTURE, "the checkpoint is absent", frames.user_location(sys._getframe(1)), "put it there"
            ),
        )

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key, None)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)


class Unsaved(Withheld):
    """A checkpoint of the script's own run, which says nothing about how training starts."""

    def __missing__(self, key: Any) -> Any:
        return Placeholder(str(key), value=0) if re.search("epoch|step|iter", str(key)) else super().__missing__(key)


def _pretrained_here(source: str) -> Init:
    caller = frames.user_frame(sys._getframe(1))
    building = any(
        f.f_code.co_name == "__init__" and isinstance(frames.receiver(f), nn.Module) for f in frames.walk(caller)
    )
    return Init("pretrained", user_site(caller), pretrained=True, source=source, in_constructor=building)


def mark_pretrained(module: nn.Module, partial: bool = False, source: str = DOWNLOAD) -> None:
    init = replace(_pretrained_here(source), withheld=True, partial=partial)
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter):
            note_init(parameter, init)


def _note_load(parameters: Iterable[Tensor], site: Site | None) -> None:
    """Only for what an init may undo. Values that are at hand are judged as they are."""
    for parameter in parameters:
        note_init(parameter, replace(init_of(parameter) or Init("copy"), loaded_by=site, replaced=None))


def _in_hub_cache(repository: str) -> str | None:
    """The folder that `torch.hub.load` has fetched `owner/name:ref` into."""
    name, _, ref = repository.partition(":")
    stems = (f"{name}/{branch}".replace("/", "_") for branch in ([ref] if ref else ["main", "master"]))
    return next(filter(os.path.isdir, (os.path.join(torch.hub.get_dir(), stem) for stem in stems)), None)


def _copied(contents: Any) -> Any:
    """torch's own deep copy would lose what is known of each tensor's init, and write out a deferred one."""
    held = tensors_in(contents.state_dict(keep_vars=True) if isinstance(contents, nn.Module) else contents)
    memo = {id(t): t.clone() for t in held if not isinstance(t, nn.Parameter)}
    try:
        return copy.deepcopy(contents, memo)
    except (TypeError, RuntimeError):  # it holds a lock, or a result with a gradient
        return contents


def _receipt_in(file: Any) -> int | None:
    """The number of a checkpoint that this run saved."""
    is_stream = hasattr(type(file), "read")
    if not (file.seekable() if is_stream else os.path.isfile(file)):
        return None
    with nullcontext(file) if is_stream else open(file, "rb") as stream:
        head = stream.read(len(_RECEIPT) + 8)
        if head.startswith(_RECEIPT):
            return int(head.removeprefix(_RECEIPT))
        stream.seek(-len(head), os.SEEK_CUR)
    return None


class Checkpoints:
    """`outdated` are the files that a training script of the project writes anew, which count as absent."""

    def __init__(self, runtime: Runtime, snapshots: Snapshots, outdated: Collection[str]) -> None:
        self.runtime, self.snapshots, self.outdated = runtime, snapshots, outdated
        self._saved: list[Any] = []  # what the script wrote itself is not pretrained
        self._awaited: str | None = None  # code often copies a checkpoint into another dict before it loads it

    def note_saved(self, target: Any) -> None:
        if isinstance(target, str | os.PathLike):
            self.runtime.observer.log.append(CheckpointSaved(os.path.abspath(target)))

    def is_outdated(self, source: Any) -> bool:
        return isinstance(source, str | os.PathLike) and os.path.abspath(source) in self.outdated

    def withhold(self, *args: Any, **kwargs: Any) -> Withheld:
        return self._withheld(DOWNLOAD)

    def _withheld(self, source: str) -> Withheld:
        """Code inside a constructor must not fail, so it is shown the keys of the module that it has at hand."""
        self._awaited = source
        caller = frames.user_frame(sys._getframe(1)) if self.runtime.in_model else None
        at_hand = [value for value in caller.f_locals.values() if isinstance(value, nn.Module)] if caller else []
        return Withheld(at_hand[-1].state_dict() if at_hand and "_modules" in vars(at_hand[-1]) else {})

    def _read(self, read: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        file = f
        if (number := _receipt_in(file)) is not None:
            return _copied(self._saved[number])
        if hasattr(type(file), "read"):
            return read(file, *args, **kwargs)
        self._refuse_if_absent(file)
        place = frames.user_location(sys._getframe(1))
        if place and not self.runtime.in_model and resumes_training(place, os.fspath(file)):
            return Unsaved()
        if not os.path.isfile(file := os.fspath(file)) or self.is_outdated(file):
            return self._withheld("")
        if os.path.getsize(file) > _MAX_LOADED_BYTES:
            return self._withheld(file)
        with open(file, "rb") as stream:
            contents = read(stream, "cpu", weights_only=kwargs.get("weights_only", True))
        init = _pretrained_here(file)
        for tensor in tensors_in(contents):
            note_init(tensor, init)
        return contents

    def _read_safetensors(self, read: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_if_absent(filename)
        return read(filename, *args, **kwargs) if os.path.isfile(filename) else self._withheld("")

    def _refuse_if_absent(self, file: Any) -> None:
        """A sample is no checkpoint. And a script may resume if it can, and start afresh if not."""
        runtime = self.runtime
        if not os.path.isfile(os.fspath(file)) and (runtime.reads_samples or runtime.is_expected(FileNotFoundError())):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(file))

    def _load(
        self,
        load: Callable[..., Any],
        module: nn.Module,
        state_dict: Any,
        strict: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        place, log = user_site(sys._getframe(1)), self.runtime.observer.log
        if self._awaited is None and not isinstance(state_dict, Withheld | Placeholder):
            missed = load(module, state_dict, strict, *args, **kwargs)
            log.append(WeightsLoaded(module, place, sum(map(len, missed))))
            if not any(isinstance(event, Backward) and any(module in c.modes for c in event.reached) for event in log):
                _note_load((p for name, p in module.named_parameters() if name in state_dict), place)
            return missed
        log.append(WeightsLoaded(module, place))
        if not (isinstance(state_dict, Unsaved) and strict):
            source, self._awaited = self._awaited or "", None
            merged_into_own = hasattr(state_dict, "_metadata") and not isinstance(state_dict, Placeholder)
            mark_pretrained(module, not strict or merged_into_own, source)
        return nn.modules.module._IncompatibleKeys([], [])

    def install(self, patches: Patches) -> None:
        read, load = torch.load, nn.Module.load_state_dict

        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            """The file holds only a receipt, since large weights and placeholders have no bytes to write."""
            with nullcontext(f) if hasattr(type(f), "write") else open(f, "wb") as stream:
                stream.write(_RECEIPT + b"%08d" % len(self._saved))
            self.note_saved(f)
            with self.runtime.observer.recorder.pause():
                self._saved.append(map_tensors(self.snapshots.frozen_copy, obj))

        def hub_load(repo_or_dir: str, model: str, *args: Any, **kwargs: Any) -> Any:
            if not str(repo_or_dir).startswith("pytorch/vision"):
                folder = repo_or_dir if kwargs.get("source") == "local" else _in_hub_cache(repo_or_dir)
                if folder is None:
                    raise ConnectionError(f"{repo_or_dir} is not in torch.hub's cache")
                settings = {name: value for name, value in kwargs.items() if name not in _HUB_KEYWORDS}
                return torch.hub._load_local(folder, model, *args, **settings)
            import torchvision

            return torchvision.models.get_model_builder(model)(*args, **kwargs)

        def from_vectors(kind: type, *args: Any, **kwargs: Any) -> nn.Module:
            table: nn.Module = make_table(kind, *args, **kwargs)
            _note_load(table.parameters(), user_site(sys._getframe(1)))
            return table

        def withhold_safetensors(library: Any) -> None:
            patches.for_users(library, "load_file", functools.partial(self._read_safetensors, library.load_file))

        when_imported("safetensors.torch", withhold_safetensors)
        make_table = vars(nn.Embedding)["from_pretrained"].__func__
        patches.set(nn.Embedding, "from_pretrained", classmethod(functools.wraps(make_table)(from_vectors)))
        for owner, name, replacement in (
            (torch, "load", lambda *args, **kwargs: self._read(read, *args, **kwargs)),
            (torch, "save", save),
            (nn.Module, "load_state_dict", lambda *args, **kwargs: self._load(load, *args, **kwargs)),
            (torch.hub, "load_state_dict_from_url", lambda *args, **kwargs: self.withhold()),
            (torch.utils.model_zoo, "load_url", lambda *args, **kwargs: self.withhold()),
            (torch.hub, "load", hub_load),
        ):
            patches.wrap(owner, name, returning(replacement))
