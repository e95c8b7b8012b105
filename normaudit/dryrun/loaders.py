"""Has each DataLoader give a few batches from a few samples, or placeholders if the data is not there."""

from __future__ import annotations

import ast
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from normaudit.dryrun.placeholders import Placeholder
from normaudit.dryrun.runtime import Runtime
from normaudit.dryrun.skips import gap_for
from normaudit.findings import Gap
from normaudit.observe.events import LoaderMade
from normaudit.trace import frames
from normaudit.trace.example import map_tensors, tensors_in
from normaudit.trace.patching import Patches, patched
from normaudit.trace.unseen import gap_in, holds_placeholder, is_placeholder

_DISTINCT_VALUES = 600_000
_BATCH_VALUES = 100_000_000
_COPIED_VALUES = 4_000_000
_BATCHES = 3
_DRAWN_BATCHES = 64
_KEPT_ARGUMENTS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "collate_fn", "drop_last")


def without_workers(patches: Patches) -> None:
    def wrapper(start: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(start)

        def construct(loader: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind_partial(loader, *args, **kwargs).arguments
            start(loader, **{name: given[name] for name in _KEPT_ARGUMENTS if name in given})

        return construct

    patches.wrap(DataLoader, "__init__", wrapper)


class Loaders:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def install(self, patches: Patches) -> None:
        patches.wrap(DataLoader, "__init__", self._tolerating_absent_data)
        patches.wrap(DataLoader, "__iter__", lambda real: lambda loader: self._batches(loader, real))

    def _tolerating_absent_data(self, start: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(start)

        def construct(loader: Any, *args: Any, **kwargs: Any) -> None:
            given = signature.bind_partial(loader, *args, **kwargs).arguments
            try:
                if isinstance(given.get("dataset"), Sized) and not len(given["dataset"]):
                    raise LookupError("the data set is empty")
                start(loader, *args, **kwargs)
            except Exception as error:  # noqa: BLE001  (a sampler asks the user's data set for its length)
                size = getattr(given.get("batch_sampler"), "batch_size", None) or given.get("batch_size", 1)
                absent = Placeholder("dataset", gap=self.runtime.absent_file or self.runtime.last_gap or gap_for(error))
                settings = {name: given[name] for name in ("collate_fn", "drop_last") if name in given}
                start(loader, absent, size if isinstance(size, int) and int(size) > 0 else None, **settings)
                vars(loader)["_normaudit_shuffled"] = bool(given.get("shuffle")) or "sampler" in given
            vars(loader)["_normaudit_size_unknown"] = self.runtime.loops.lost_data or _is_made_up(loader.dataset)

        return construct

    def _batches(self, loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """A last batch of one sample comes second, since the loop may be left before the third."""
        made: LoaderMade | None = vars(loader).get("_normaudit_event")
        if made is None:
            yield from iterate(loader)
            return
        ends_single = made.drop_last is False and made.size and made.batch_size and made.size % made.batch_size == 1
        for number in itertools.count():
            if number >= _BATCHES and number >= self._allowance() and not self.runtime.loops.awaits_step():
                return
            single = bool(number == 1 and ends_single and made.size != 1)
            with self.runtime.observer.recorder.pause():
                batch, samples = self._batch(loader, made, iterate, single)
            vars(loader)["_normaudit_batch"] = {"samples": samples, "is_remainder": single}
            yield batch

    def _allowance(self) -> int:
        """A script that counts its steps and calls `next` does not expect the batches to end early."""
        frame = frames.user_frame(sys._getframe(1))
        statement = self.runtime.skips.code.statement_at(frame) if frame else None
        is_drawn = statement and isinstance(statement.node, ast.Assign | ast.Return) and "next" in statement.called
        return _DRAWN_BATCHES if is_drawn else _BATCHES

    def _read(self, loader: Any, made: LoaderMade, iterate: Any, single: bool) -> tuple[Any, int | None]:
        """A sample that was made around a failure is not the data."""
        failures = self.runtime.failures

        def check(sample: Any) -> Any:
            if self.runtime.failures > failures or holds_placeholder(sample):
                raise LookupError("the data is absent")
            return sample

        with patched(self.runtime, "reads_samples", True):
            batch, samples = _read_batch(loader, made, iterate, single, check)
        return check(batch), samples

    def _batch(self, loader: Any, made: LoaderMade, iterate: Any, single: bool) -> tuple[Any, int | None]:
        kept = vars(loader).setdefault("_normaudit_kept", {})
        if single not in kept:
            try:
                kept[single] = self._read(loader, made, iterate, single)
            except Exception as error:  # noqa: BLE001  (the user's data set)
                kept[single] = (
                    gap_in(loader.dataset) or self.runtime.absent_file or self.runtime.last_gap or gap_for(error),
                    None,
                )
        batch, samples = kept[single]
        if isinstance(batch, Gap):
            batch = Placeholder("batch", gap=batch)
            batch._loader = made
            return batch, None
        with self.runtime.observer.recorder.pause():
            return map_tensors(lambda t: t.clone() if t.numel() < _COPIED_VALUES else t.detach(), batch), samples


def _is_made_up(dataset: Any) -> bool:
    inner = (
        [dataset.dataset]
        if isinstance(dataset, Subset)
        else vars(dataset).get("datasets", [])
        if hasattr(dataset, "__dict__")
        else []
    )
    made_up = is_placeholder(dataset) or getattr(dataset, "size_is_true", True) is not True
    return made_up or (isinstance(inner, list) and any(map(_is_made_up, inner)))


def _spread(length: int, made: LoaderMade) -> Iterator[int]:
    """Indices from all over a data set, which may be sorted by class or by time. A guessed length may be too long."""
    stride = next(n for n in itertools.count(int(0.382 * length) or 1) if math.gcd(n, length) == 1) if made.size else 1
    return (n * stride % length for n in range(length))


def _read_batch(
    loader: Any, made: LoaderMade, iterate: Any, single: bool, check: Callable[[Any], Any]
) -> tuple[Any, int | None]:
    """Reads a few samples and repeats them, since decoding a whole batch of images is slow."""
    dataset = loader.dataset
    if is_placeholder(dataset):
        raise LookupError("the data set is absent")
    if made.batch_size is None or loader.batch_sampler is None:
        return next(iterate(loader)), None
    size = 1 if single else min(made.batch_size, made.size or made.batch_size)
    source = (
        iter(dataset) if isinstance(dataset, IterableDataset) else (dataset[i] for i in _spread(len(dataset), made))
    )
    samples = [check(next(source))]
    values = max(sum(tensor.numel() for tensor in tensors_in(samples[0])), 1)
    samples += itertools.islice(source, max(min(size, _DISTINCT_VALUES // values, 128), 2) - 1)
    count = size if size * values <= _BATCH_VALUES else min(size, 8)
    return loader.collate_fn(list(itertools.islice(itertools.cycle(samples), count))), count
