"""What forgiving code calls: which failures to pass over, and when to leave a loop."""

from __future__ import annotations

import ast
import builtins
import copy
import dataclasses
import importlib.machinery
import itertools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normaudit.findings import AuditError, Location
from normaudit.load.forgiving import RUNTIME, guarded_lines, make_forgiving
from normaudit.load.unknown import Several, Unknown, UnknownFloat, settings_in, stand_in, with_settings
from normaudit.project.files import parse, read_source
from normaudit.trace import frames
from normaudit.trace.example import tensors_in

UNSTATED_WORLD_SIZE = "01"  # reads as 1, and `to_int` can tell it from a stated 1
_MAX_TURNS = 20_000
_MAX_IDLE_TURNS = 200  # of a loop that is working on stand-ins
_MAX_MODEL_TURNS = 3
_MAX_WARM_UP_CALLS = 1_500
_MAX_BACKWARDS = 50
_MAX_FAILURES = 20_000  # recursion and comprehensions cannot be cut short as loops are

# Loggers and trainers are never imported: they would write, connect or train. Stand-ins play their parts.
_WITHHELD = (
    "wandb mlflow comet_ml neptune clearml aim swanlab visdom tensorboard tensorboardX tensorboard_logger "
    "torch.utils.tensorboard matplotlib seaborn gradio streamlit lightning pytorch_lightning accelerate deepspeed "
    "submitit torchmetrics torchsummary torchinfo thop ptflops pdb ipdb"
).split()
_RUNS_ITS_ARGUMENT = {"cli", "Fire", "run", "CLI", "launch", "parse", "notebook_launcher"}


class Finished(BaseException):
    """Ends a rehearsal that has seen all it needs."""


class Runtime:
    errors = (Exception, SystemExit, KeyboardInterrupt)  # a real Ctrl-C is the parent's to handle

    def __init__(self, overlay: Mapping[str, bytes], watched: Collection[tuple[Path, str]]) -> None:
        self.overlay = overlay
        self.watched = watched
        self.auditing = False  # normaudit is working on a model, and torch behaves as usual
        self.model_depth = 0  # failures inside a model's own code are never passed over
        self.steps = self.model_calls = self.setbacks = self.failures = self.cuts = 0
        self.lost_data = False  # a statement was passed over, so sizes computed since may be wrong
        self.skipped: list[AuditError] = []
        self.executed: list[Path] = []
        self.causes: dict[str, AuditError] = {}
        self.on_step_end: Callable[[], None] = lambda: None
        self.watch: Callable[[Any], Any] = lambda function: function
        self.call_with_defaults: Callable[[Any], Any] = lambda function: function()
        self.unknown_calls: list[tuple[str, Location | None]] = []
        self._guarded: dict[str, list[tuple[int, int, frozenset[str]]]] = {}

    def install(self) -> None:
        setattr(builtins, RUNTIME, self)
        Unknown.on_call = self._call_unknown
        original = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader: Any, name: str) -> Any:
            return self.compile(Path(loader.path)) if frames.is_users(loader.path) else original(loader, name)

        importlib.machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]

    def compile(self, path: Path) -> types.CodeType:
        path = path.resolve()
        self.executed.append(path)
        edited = self.overlay.get(str(path))
        tree = ast.parse(edited, str(path)) if edited else parse(path, read_source(path))
        self._guarded[str(path)] = guarded_lines(tree)
        return compile(
            make_forgiving(tree, {name for file, name in self.watched if file == path}),
            str(path),
            "exec",
            dont_inherit=True,
        )

    @contextmanager
    def in_model(self) -> Iterator[None]:
        self.model_depth += 1
        try:
            yield
        finally:
            self.model_depth -= 1

    def note_backward(self) -> None:
        self.steps += not self.auditing
        if self.steps > _MAX_BACKWARDS and not self.auditing:  # a library's loop, which cannot be left in any other way
            raise Finished

    def forgive(self) -> bool:
        error = sys.exc_info()[1]
        assert error is not None
        if self._is_handled(error, sys._getframe(1)) or isinstance(error, StopIteration | MemoryError):
            return False
        if self.model_depth and not isinstance(error, ImportError):
            return False
        if isinstance(error, AttributeError) and error.name == "backward":  # of a loss that became a plain number
            self.note_backward()
        self.setbacks += 1
        self.failures += 1
        if self.failures > _MAX_FAILURES and not self.model_depth:
            raise Finished
        self.lost_data = self.lost_data or not isinstance(error, ImportError)
        self.note_skipped(error)
        return True

    def note_skipped(self, error: BaseException) -> None:
        if len(self.skipped) < 200:
            self.skipped.append(frames.describe(error))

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

    def unknown(self, name: str) -> Any:
        return stand_in(name)

    def keep(self, value: Any, name: str) -> Any:
        return stand_in(name) if isinstance(value, int | float) else value

    def missing(self, path: str) -> Any:
        """Stands for an import or a definition that failed or was withheld."""
        package = path.lstrip(".").split(".")[0]
        if (error := sys.exc_info()[1]) is not None:
            if isinstance(error, ImportError) and package in sys.modules and "." not in path:
                return sys.modules[package]
            self.causes[path] = frames.describe(error)
        elif package == "torch" == path:
            return torch
        name = path.rpartition(".")[2]
        return Unknown.known_parts[name] if name in Unknown.known_parts else Unknown(path, path)

    def withholds(self, module: str) -> bool:
        withheld = next((name for name in _WITHHELD if f"{module}.".startswith(f"{name}.")), None)
        folders = [Path(folder) for folder in sys.path if withheld and frames.is_users(f"{folder}/_")]
        return bool(withheld) and not any(
            (f / f"{withheld}.py").exists() or (f / f"{withheld}/__init__.py").exists() for f in folders
        )

    def to_int(self, *args: Any, **kwargs: Any) -> int:
        value = args[0] if args else None
        if isinstance(value, Unknown | Several):
            return value
        if isinstance(value, UnknownFloat):
            return Unknown("size", value=int(value))
        return Several() if isinstance(value, str) and value == UNSTATED_WORLD_SIZE else int(*args, **kwargs)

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
                value = Unknown("context")
            yield value

    def loop(self, items: Iterable[Any] = itertools.repeat(None)) -> Iterable[Any]:
        return items if self.model_depth else self._limited(items)

    def training_loop(self, items: Iterable[Any] = itertools.repeat(None)) -> Iterable[Any]:
        """An agent acts for many turns, to fill its replay buffer, before it first learns."""
        return items if self.model_depth else self._limited(items, _MAX_WARM_UP_CALLS)

    def _limited(self, items: Iterable[Any], warm_up: int = 0) -> Iterator[Any]:
        """One training step is enough, and so are a few turns of a loop that only evaluates or waits for data."""
        steps, calls, setbacks, cuts = self.steps, self.model_calls, self.setbacks, self.cuts
        for turn, item in enumerate(self._items(items), 1):
            yield item
            if self.steps > steps:
                self.on_step_end()
                return
            limit = _MAX_IDLE_TURNS if self.setbacks > setbacks else _MAX_TURNS
            warming_up = self.model_calls < warm_up and self.setbacks == setbacks and not self.steps
            if (self.model_calls > calls and not warming_up) or (
                self.setbacks > setbacks and not torch.is_grad_enabled()
            ):
                limit = _MAX_MODEL_TURNS
            if turn >= limit or self.cuts > cuts:
                self.cuts += 1
                return

    def _items(self, items: Iterable[Any]) -> Iterator[Any]:
        try:
            for item in items:  # noqa: UP028  (`yield from` would close a generator that the script goes on using)
                yield item
        except Exception:
            if not self.forgive():
                raise
            yield Unknown("item")

    def _call_unknown(self, function: Unknown, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path, package = function._path, function._package
        name = path.rpartition(".")[2]
        first = args[0] if args else None
        self.setbacks += 1
        needed = package in self.causes and (tensors_in([args, kwargs]) or isinstance(first, nn.Module))
        if self.model_depth and needed:
            cause = self.causes[package or ""]
            raise AuditError(f"the model needs {package}, which did not load ({cause.message}); install or repair it")
        if name == "backward":
            self.note_backward()
        elif package and len(self.unknown_calls) < 10_000:
            self.unknown_calls.append((path, frames.user_location(sys._getframe(1))))
        if isinstance(first, type | types.FunctionType):
            # A command-line library runs its argument. Anything else that is given one is a decorator.
            return self.call_with_defaults(first) if package and name in _RUNS_ITS_ARGUMENT else first
        if name in ("trange", "range"):
            return range(*args)
        iterates = name in ("tqdm", "track", "progress_bar") and isinstance(first, Iterable)
        if iterates or (package and isinstance(first, nn.Module | torch.utils.data.DataLoader) and self._wraps(name)):
            wrapped = [arg for arg in args if not isinstance(arg, str | int | float | Tensor)]
            return first if iterates or len(wrapped) < 2 else tuple(wrapped)
        settings = first if type(first) is dict else settings_in(first)
        if settings and function._owner is not None and name.startswith(("merge", "update")):
            return with_settings(function._owner, settings)
        return with_settings(Unknown(path, package), {**settings, **kwargs})

    @staticmethod
    def _wraps(name: str) -> bool:
        """Whether a missing function that is given a model would give it back, as `prepare` and `convert` do."""
        return not any(word in name.lower() for word in ("optim", "ema", "trainer", "learner", "summary", "engine"))
