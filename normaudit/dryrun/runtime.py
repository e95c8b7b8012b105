"""What instrumented code calls: which failures to skip, and what takes the place of their results."""

from __future__ import annotations

import ast
import builtins
import copy
import dataclasses
import importlib.machinery
import linecache
import marshal
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from normaudit.dryrun.init_tests import InitTests, note_init_tests
from normaudit.dryrun.instrument import RUNTIME, guarded_lines, instrument, note_coverage
from normaudit.dryrun.loops import ENDLESS, Loops, Turn, note_members
from normaudit.dryrun.placeholders import Placeholder, PlaceholderFloat, UnstatedCount, WaryFloat, placeholder_for
from normaudit.dryrun.retry import call_with_placeholders
from normaudit.dryrun.skips import ABOUT_PLACEHOLDERS, Skips, gap_for
from normaudit.findings import AuditError, Evidence, Gap
from normaudit.observe.events import Skipped
from normaudit.observe.observer import Observer
from normaudit.project.files import parse, read_source
from normaudit.trace import frames
from normaudit.trace.unseen import Unseen, gap_in, is_placeholder

UNSTATED_WORLD_SIZE = "01"  # reads as 1, and `converted` can tell it from a stated 1
_MAX_FAILURES = 20_000  # recursion and comprehensions cannot be cut short as loops are

# Loggers, plots and GPU-only launchers are never imported. Placeholders play their parts.
_WITHHELD = (
    "wandb mlflow comet_ml neptune clearml aim swanlab visdom tensorboard tensorboardX tensorboard_logger "
    "torch.utils.tensorboard matplotlib seaborn gradio streamlit deepspeed "
    "lightning.pytorch.loggers pytorch_lightning.loggers "
    "submitit torchmetrics torchsummary torchinfo thop ptflops pdb ipdb"
).split()
_MOCKED = ("lightning", "pytorch_lightning", "accelerate")  # where absent, their wrappers just give the model back


class Finished(BaseException):
    """Ends a dry run before the script's last line."""


class Runtime:
    errors = (Exception, SystemExit, KeyboardInterrupt)  # a real Ctrl-C is the parent's to handle

    def __init__(self, observer: Observer, overlay: Mapping[str, bytes], watched: Collection[tuple[Path, str]]) -> None:
        self.observer, self.overlay, self.watched = observer, overlay, watched
        self.skips = Skips(observer)
        self.loops = Loops(observer, self.skips)
        self.failures = 0
        self.errors_seen: list[AuditError] = []
        self.executed: list[Path] = []
        self.compiled: dict[object, bytes] = {}  # may be given what earlier workers compiled
        self.init_tests = InitTests()
        self._periodic: set[object] = set()
        self.covers = False
        self.reads_samples = False
        self.ran: dict[tuple[str, int], bool] = {}  # the statements that started, if it `covers` them
        self.decisions: list[Gap] = []  # the placeholders that decided something in models' own code
        self.last_gap: Gap | None = None  # of the statement that is being recovered from
        self.absent_file: Gap | None = None  # the latest, and so the likeliest cause of a broken data set
        self.watch: Callable[[Any], Any] = lambda function: function
        self.call_with_defaults: Callable[[Any], Any] = lambda function: function()
        self.can_interrupt: Callable[[], bool] = lambda: True
        self._guarded: dict[str, list[tuple[int, int, frozenset[str]]]] = {}

    def install(self) -> None:
        setattr(builtins, RUNTIME, self)
        self.observer.recorder.on_branch = self.skips.note_branch
        Placeholder.on_decision = self._note_decision
        # In a model, comparing a size is nearly always a check of the arguments.
        Placeholder.on_comparison = lambda value, frame: None if self.in_model else self._note_decision(value, frame)
        original = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader: Any, name: str) -> Any:
            return self.compile(Path(loader.path)) if frames.is_users(loader.path) else original(loader, name)

        importlib.machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

    def compile(self, path: Path) -> types.CodeType:
        path = path.resolve()
        self.executed.append(path)
        source = read_source(path, self.overlay.get(str(path)))
        # A notebook's or an edited file's code is not what lies on disk.
        linecache.cache[str(path)] = len(source), None, [f"{line}\n" for line in source.split("\n")], str(path)
        self.skips.code.sources[str(path)] = source
        watched = frozenset(
            name for file, name in self.watched if file == path and re.search(rf"def\s+{name}\b", source)
        )
        key = path, hash(source), watched, self.covers
        if key not in self.compiled:
            self.compiled[key] = self._instrumented(path, source, watched)
        code: types.CodeType
        code, self._guarded[str(path)] = marshal.loads(self.compiled[key])
        return code

    def _instrumented(self, path: Path, source: str, watched: Collection[str]) -> bytes:
        tree = parse(path, source)
        guarded = guarded_lines(tree)
        tree = note_init_tests(tree)
        tree = note_coverage(tree, str(path)) if self.covers else tree
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if path.suffix == ".ipynb" else 0
        return marshal.dumps((compile(instrument(tree, watched), str(path), "exec", flags, dont_inherit=True), guarded))

    @property
    def in_model(self) -> bool:
        """Failures inside a model's own code are never skipped, and its loops are never shortened."""
        return self.observer.depth > 0

    @contextmanager
    def model_code(self) -> Iterator[None]:
        self.observer.depth += 1
        try:
            with self.observer.recorder.pause():
                yield
        finally:
            self.observer.depth -= 1

    def stop(self, cause: str, remedy: str, surely_trains: bool = False) -> Finished:
        self.skips.note_stop(sys._getframe(1), cause, remedy, surely_trains)
        return Finished()

    def forgive(self) -> bool:
        """Whether the statement whose exception is being handled may be skipped."""
        error, frame = sys.exc_info()[1], frames.user_frame(sys._getframe(1))
        assert error is not None
        if isinstance(error, MemoryError) or (self.in_model and not isinstance(error, ImportError)):
            return False
        if frame and (self._is_handled(error, frame) or _ends_an_iterator(error, frame)):
            return False
        self.failures += 1
        self.loops.failures += 1
        if self.failures > _MAX_FAILURES and not self.in_model:
            raise self.stop("too many statements failed", "install what the script imports, and give it its data")
        earlier = self.last_gap
        self.note_failure(error, frame)
        if isinstance(error, AttributeError) and error.name == "backward":  # of a loss that became a plain number
            self.observer.note_backward(gap=earlier or self.last_gap)
        return True

    def note_failure(self, error: BaseException, frame: types.FrameType | None = None) -> None:
        self.loops.lost_data = self.loops.lost_data or not isinstance(error, ImportError)
        if len(self.errors_seen) < 200:
            self.errors_seen.append(frames.describe(error))
        if isinstance(error, FileNotFoundError | ConnectionError) and not ABOUT_PLACEHOLDERS.search(str(error)):
            self.absent_file = gap_for(error)
        has_effects = not isinstance(error, SystemExit | ImportError)
        self.last_gap = self.skips.note(frame, gap_for(error), has_effects=has_effects) if frame else gap_for(error)

    def is_expected(self, error: BaseException) -> bool:
        """Whether the user's code that is running would catch this."""
        caller = frames.user_frame(sys._getframe(1))
        return caller is not None and self._is_handled(error, caller)

    def _is_handled(self, error: BaseException, start: types.FrameType) -> bool:
        """Whether the user's own `try` is waiting for this. A catch-all far up the stack does not count."""
        names = {kind.__name__ for kind in type(error).__mro__}
        for frame in frames.walk(start):
            for first, last, handled in self._guarded.get(frame.f_code.co_filename, ()):
                if first <= frame.f_lineno <= last and names & handled:
                    specific = names & handled - {"Exception", "BaseException"}
                    if specific or (frame is start and last - first < 12) or isinstance(error, ImportError):
                        return True
        return False

    def placeholder(self, name: str) -> Any:
        return placeholder_for(name, gap=self.last_gap)

    def keep(self, value: Any, name: str) -> Any:
        """What `x = f(x)` or `x += y` leaves in `x` when it fails."""
        if isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter):
            self.observer.loss_gap = self.last_gap if self.observer.turns else None
        return self.placeholder(name) if isinstance(value, int | float) else value

    def retry(self) -> Any:
        """Makes a statement's call again with placeholders for the arguments that fail, if any do."""
        frame, log = sys._getframe(1), self.observer.log
        statement, position = self.skips.code.statement_at(frame), len(log) - 1
        call = getattr(statement and statement.node, "value", None)
        if not isinstance(call, ast.Call) or not self.last_gap or not self.skips.is_fresh(frame):
            raise LookupError
        result = call_with_placeholders(call, frame, self.last_gap)
        if isinstance(skipped := log[position], Skipped):
            log[position] = Skipped(skipped.gap, skipped.stack)  # only the arguments are lost
        return result

    def missing(self, path: str) -> Any:
        """Stands for an import or a definition that failed or was withheld."""
        package, error = path.lstrip(".").split(".")[0], sys.exc_info()[1]
        if isinstance(error, ImportError) and sys.modules.get(package) and "." not in path:
            return sys.modules[package]
        if error is None and package == "torch" == path:
            return torch
        name, is_mocked = path.rpartition(".")[2], package in _MOCKED and isinstance(error, ImportError)
        if is_mocked and name in Placeholder.known_parts:
            return Placeholder.known_parts[name]
        return Placeholder(path, path, gap=gap_for(error) if error and not is_mocked else None)

    def withholds(self, module: str) -> bool:
        withheld = next((name for name in _WITHHELD if f"{module}.".startswith(f"{name}.")), None)
        folders = [Path(folder) for folder in sys.path if withheld and frames.is_users(f"{folder}/_")]
        return bool(withheld) and not any(
            (f / f"{withheld}.py").exists() or (f / f"{withheld}/__init__.py").exists() for f in folders
        )

    def is_own(self, module: str) -> bool:
        if module.startswith("."):
            return True
        spec = importlib.machinery.PathFinder.find_spec(module.partition(".")[0])
        return spec is not None and frames.is_users(
            spec.origin or f"{next(iter(spec.submodule_search_locations or ()), '')}/_"
        )

    def converted(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """`int`, `float`, `len` or `round`, which would turn a placeholder into a number like any other."""
        result, value = function(*args, **kwargs), args[0] if args else None
        if isinstance(value, Unseen) and type(result) is float:
            return PlaceholderFloat(result, value._gap)
        if isinstance(value, Unseen) and type(result) is int:
            return (
                value
                if function is int and isinstance(value, int)
                else Placeholder("size", value=result, gap=value._gap)
            )
        if function is len and not result and isinstance(value, Dataset | DataLoader):  # its files are absent
            empty = Gap(
                Evidence.STEP, "the data set is empty", frames.user_location(sys._getframe(1)), "put its files there"
            )
            return Placeholder("size", gap=self.absent_file or empty)
        is_unstated = isinstance(value, UnstatedCount) or (type(value) is str and value == UNSTATED_WORLD_SIZE)
        return UnstatedCount() if is_unstated and function is int else result

    @staticmethod
    def operand(value: Any) -> Any:
        """The left side of a division or a product."""
        return WaryFloat(value) if type(value) is float else value

    def among(self, value: Any, container: Any) -> Any:
        """The right side of `value in container`."""
        note_members(value, container)
        return container

    def periodic(self, holds: Any, count: Any) -> Any:
        """A test such as `step % 500 == 0`. One that leads to an evaluation holds once, in a loop that trains."""
        frame = sys._getframe(1)
        line = frame.f_code, frame.f_lineno
        if line in self._periodic or type(count) is not int or self.in_model or not self.observer.turns:
            return holds
        statement = self.skips.code.statement_at(frame) if self.observer.backwards else None
        if holds or statement:
            self._periodic.add(line)
        return holds or bool(statement and statement.evaluates)

    def counter(self, turn: Any, value: Any) -> Any:
        """The value with which a `while` loop's counter starts a turn."""
        return turn.counter(value) if isinstance(turn, Turn) else value

    def start(self, value: Any) -> Any:
        """The start of a `range`. One that is absent, as an epoch to resume from is, must not leave it empty."""
        return 0 if is_placeholder(value) and value._gap and not self.in_model else value

    def count(self, value: Any) -> Any:
        """The end or step of a `range`."""
        if is_placeholder(value):
            self._note_decision(value, sys._getframe(1), counts=True)
        return value

    def _note_decision(self, value: Placeholder, frame: types.FrameType, counts: bool = False) -> None:
        if value._gap is None or not frames.is_users(frame.f_code.co_filename):
            return
        if self.in_model:
            self.decisions.append(value._gap)
            return
        statement = self.skips.code.statement_at(frame)
        # A loop over a placeholder's count still runs, so only the number of layers that it builds is lost.
        if statement and (statement.only_builds if counts else isinstance(statement.node, ast.If)):
            self.skips.note(frame, value._gap, failed=False)

    def field_default(self, value: Any) -> Any:
        """Python 3.11 refuses the shared dataclass defaults that configs written for 3.10 are full of."""
        shared = dataclasses.is_dataclass(value) and type(value).__hash__ is None
        return dataclasses.field(default_factory=lambda: copy.deepcopy(value)) if shared else value

    @contextmanager
    def enter(self, manager: Any) -> Iterator[Any]:
        with ExitStack() as stack:
            try:
                value = stack.enter_context(manager)
            except Exception:
                if not self.forgive():
                    raise
                value = self.placeholder("context")
            yield value

    def loop(self, items: Iterable[Any] = ENDLESS) -> Iterable[Any]:
        frame = sys._getframe(1)
        if self.in_model:
            return items
        if gap := gap_in(items) if is_placeholder(items) else None:
            statement = self.skips.code.statement_at(frame)
            if statement and statement.only_builds:
                self.skips.note(frame, gap, failed=False)
        return self.loops.shortened(items, self._items, frame)

    def _items(self, items: Iterable[Any]) -> Iterator[Any]:
        try:
            for item in items:  # noqa: UP028  (`yield from` would close a generator that the script goes on using)
                yield item
        except Exception:
            if not self.forgive():
                raise
            yield (0, self.placeholder("item")) if type(items) is enumerate else self.placeholder("item")

    def lose_training(self, culprit: Any) -> None:
        """A trainer was started on, or is itself, a placeholder."""
        if gap := gap_in(culprit):
            self.observer.log.append(Skipped(gap, frames.user_stack(sys._getframe(1)), may_train=True))

    def skipped_call(self, function: Placeholder, models: list[nn.Module], with_data: bool) -> None:
        """A missing function was given models. With data it may have trained them, and as a procedure changed them."""
        frame = frames.user_frame(sys._getframe(1))
        statement = self.skips.code.statement_at(frame) if frame else None
        if frame and statement and (gap := function._gap):
            is_procedure = isinstance(statement.node, ast.Expr) and function._package is not None
            if is_procedure or statement.rebinds(frame):
                self.skips.spoil([parameter for model in models for parameter in model.parameters()], gap)
            may_train = is_procedure or with_data or statement.may_train
            self.observer.log.append(Skipped(gap, frames.user_stack(frame), frame.f_lineno, may_train=may_train))


def _ends_an_iterator(error: BaseException, frame: types.FrameType) -> bool:
    return isinstance(error, StopIteration) and any(one.f_code.co_name == "__next__" for one in frames.walk(frame))
