"""Watches a script's DataLoaders, and has each give one batch, or a stand-in if the data is not there."""

from __future__ import annotations

import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from normaudit.findings import Location
from normaudit.load.runtime import Runtime
from normaudit.load.unknown import Unknown, is_unknown
from normaudit.trace import frames
from normaudit.trace.example import tensors_in

_DISTINCT_VALUES = 600_000
_BATCH_VALUES = 40_000_000
_EVALUATION = re.compile(
    r"(?<![a-z])(val|valid|validation|test|eval|dev|predict)(?![a-z])|(val|test|valid)(loader|set)"
)
_KNOWN_ARGUMENTS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "collate_fn", "drop_last")


@dataclass
class Loader:
    batch_size: int | None
    drop_last: bool | None
    size: int | None
    location: Location | None
    for_training: int  # positive if it looks like the training loader, negative if not
    own_collate: bool
    delivered: int | None = None  # the samples in the batch that it gave, if that was real data


class Loaders:
    def __init__(self, runtime: Runtime) -> None:
        self.made: list[Loader] = []
        self.active: Loader | None = None
        self.runtime = runtime

    @property
    def likeliest(self) -> Loader | None:
        return max((one for one in self.made if one.for_training >= 0), key=lambda one: one.for_training, default=None)

    def install(self) -> None:
        kind: Any = DataLoader
        start, iterate = kind.__init__, kind.__iter__
        signature = inspect.signature(start)

        def construct(loader: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind_partial(loader, *args, **kwargs).arguments
            plain = {name: given[name] for name in _KNOWN_ARGUMENTS if name in given}
            if self.runtime.auditing:
                return start(loader, **plain)
            try:
                start(loader, **plain)
            except Exception:
                start(loader, Unknown("dataset"), plain.get("batch_size") or 1)
            vars(loader)["_normaudit"] = self._describe(loader, plain)
            self.made.append(loader._normaudit)

        def batches(loader: Any) -> Iterator[Any]:
            return (
                self._batches(loader, iterate)
                if not self.runtime.auditing and "_normaudit" in vars(loader)
                else iterate(loader)
            )

        kind.__init__, kind.__iter__ = construct, batches

    def _describe(self, loader: Any, given: dict[str, Any]) -> Loader:
        sampler = given.get("batch_sampler")
        batch_size = given.get("batch_size", 1) if sampler is None else getattr(sampler, "batch_size", None)
        drop_last = given.get("drop_last", False) if sampler is None else getattr(sampler, "drop_last", None)
        callers = [f for f in frames.walk(sys._getframe(1)) if frames.is_users(f.f_code.co_filename)][:2]
        names = " ".join(
            f"{f.f_code.co_name} {linecache.getline(f.f_code.co_filename, f.f_lineno).split('=')[0]}"
            for f in callers[:1]
        ).lower()
        score = (
            2 * ("train" in names)
            + bool(given.get("shuffle"))
            + (drop_last is True)
            - 3 * bool(_EVALUATION.search(names))
        )
        return Loader(
            batch_size if type(batch_size) is int else None,
            None if drop_last is None or is_unknown(drop_last) else bool(drop_last),
            self._size(loader) if given.get("sampler") is None and sampler is None else None,
            frames.location_of(callers[0]) if callers else None,
            score,
            given.get("collate_fn") is not None,
        )

    def _size(self, loader: Any) -> int | None:
        dataset = loader.dataset
        try:
            known = (
                not (self.runtime.cuts or self.runtime.lost_data)
                and not is_unknown(dataset)
                and getattr(dataset, "size_is_true", True) is True
            )
            return len(dataset) or None if known else None
        except Exception:
            return None

    def _batches(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        seen: Loader = loader._normaudit
        for _ in range(3):
            try:
                batch, seen.delivered = _one_batch(loader, seen, iterate)
            except Exception:
                batch, seen.delivered, seen.size = Unknown("batch"), None, None
            self.active = seen
            yield batch


def _one_batch(loader: Any, seen: Loader, iterate: Callable[[Any], Iterator[Any]]) -> tuple[Any, int | None]:
    """Reads a few samples and repeats them, since decoding a whole batch of images is slow."""
    dataset = loader.dataset
    if is_unknown(dataset):
        raise LookupError
    if seen.batch_size is None or loader.batch_sampler is None:
        return next(iterate(loader)), None
    source = iter(dataset) if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
    samples = [next(source)]
    values = max(sum(tensor.numel() for tensor in tensors_in(samples[0])), 1)
    samples += itertools.islice(source, max(min(seen.batch_size, _DISTINCT_VALUES // values, 128), 2) - 1)
    count = seen.batch_size if seen.batch_size * values <= _BATCH_VALUES else min(seen.batch_size, 8)
    return loader.collate_fn(list(itertools.islice(itertools.cycle(samples), count))), count
