"""Writes down the code that a dry run does not run, with what it could have changed and what would make it run."""

from __future__ import annotations

import ast
import linecache
import re
from dataclasses import replace
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from normaudit.dryrun.effects import Code, Statement, parameters_in
from normaudit.dryrun.placeholders import SIZE
from normaudit.findings import Evidence, Gap, Location
from normaudit.guard.shadow import Refused
from normaudit.observe.events import ModelBuilt, OptimizerStep, Skipped
from normaudit.observe.observer import Observer
from normaudit.trace import frames
from normaudit.trace.origins import Init, init_of, note_init
from normaudit.trace.unseen import gap_in

_MAX_PER_LINE = 3
ABOUT_PLACEHOLDERS = re.compile(rf"Placeholder|(?<![\w.]){SIZE}(?!\w)")  # such an error only follows from another
_PACKAGES = {
    "cv2": "opencv-python",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
}


def gap_for(error: BaseException) -> Gap:
    described = frames.describe(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        remedy = f"install {_PACKAGES.get(package, package)}" + " in a version that has this module" * (
            package != error.name
        )
    elif isinstance(error, FileNotFoundError):
        remedy = "put the file there, or give the script its path after --"
    elif isinstance(error, ConnectionError | Refused):
        remedy = "a scan downloads and starts nothing, so fetch what it needs first"
    elif isinstance(error, ImportError):
        remedy = "install the version of that package which the project asks for"
    elif isinstance(error, KeyError) and "os.environ" in _source_line(described.location):
        remedy = f"set the variable {error}"
    else:
        remedy = "make this line run, giving the script its flags after -- if it needs any"
    return Gap(Evidence.STEP, described.message, described.location, remedy)


def _source_line(location: Location | None) -> str:
    return linecache.getline(location.file, location.line) if location else ""


class Skips:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.code = Code()
        self.in_training_loop = 0  # loops that have made a backward pass, and so update weights on purpose
        self._latest_cause: Gap | None = None
        self._counts: dict[object, tuple[int, Gap]] = {}

    def note(self, frame: FrameType, gap: Gap, failed: bool = True, has_effects: bool = True) -> Gap:
        """Gives the first cause: that of a placeholder which the statement met, or else its own."""
        stack = frames.user_stack(frame)
        if failed and not ABOUT_PLACEHOLDERS.search(gap.cause):
            self._latest_cause = gap if has_effects or not self._latest_cause else self._latest_cause
        elif failed:
            gap = self._latest_cause or replace(gap, cause="it needs a value from a library that a scan does not run")
        count, cause = self._counts.get((stack, failed), (0, gap))
        statement = self.code.statement_at(frame) if count < _MAX_PER_LINE and has_effects else None
        if statement is None:
            self.observer.log += [Skipped(gap, stack, failed=failed)] * (count == 0)
        else:
            with self.observer.recorder.pause():
                cause = self._note_effects(frame, statement, gap, failed)
        self._counts[stack, failed] = count + 1, cause
        return cause

    def _note_effects(self, frame: FrameType, statement: Statement, gap: Gap, failed: bool) -> Gap:
        node, values = statement.node, statement.values(frame)
        gap = gap_in(values) or gap
        parameters = parameters_in(values)
        defines = isinstance(node, ast.FunctionDef | ast.ClassDef)
        reads_data = isinstance(frames.receiver(frame), Dataset)  # where `fit` is a scaler's
        # Nothing is known of a function that does not exist, so it may have done anything to the model it was given.
        undefined = _calls_undefined(node, frame) and any(isinstance(value, nn.Module) for value in values)
        if failed and statement.applies_gradients:  # which a dry run does not compute
            self.observer.log.append(OptimizerStep(None))
        elif not defines and (undefined or statement.writes(frame)):
            self.spoil(parameters or (self._all_parameters() if statement.initializes else []), gap)
        *callers, _ = frames.user_stack(frame)
        self.observer.log.append(
            Skipped(
                gap,
                (*callers, Location(frame.f_code.co_filename, node.lineno)),
                node.end_lineno or node.lineno,
                frame.f_code.co_name,
                statement.names,
                not defines and (statement.may_train or undefined) and not reads_data,
                not defines and statement.builds_layers,
                frozenset(map(id, parameters)) if statement.switches or statement.rebinds(frame) else frozenset(),
                failed,
            )
        )
        return gap

    def spoil(self, parameters: list[Tensor], gap: Gap) -> None:
        """Marks weights whose values may not be those that training starts with. A later init clears the mark."""
        for parameter in parameters if not self.in_training_loop else ():
            if not nn.parameter.is_lazy(parameter) and not ((init := init_of(parameter)) and init.pretrained):
                note_init(parameter, Init("unseen", gap=replace(gap, evidence=Evidence.WEIGHTS)))

    def _all_parameters(self) -> list[Tensor]:
        built: list[Any] = [event.model for event in self.observer.log if isinstance(event, ModelBuilt)]
        return parameters_in(built)

    def is_fresh(self, frame: FrameType) -> bool:
        """Whether a frame's line has not yet failed so often that more is not worth trying."""
        return self._counts.get((frames.user_stack(frame), True), (0,))[0] <= _MAX_PER_LINE

    def note_branch(self, frame: FrameType) -> None:
        """A branch on a model's output may go the other way once the model has learnt."""
        statement = self.code.statement_at(frame)
        if statement and statement.may_train and isinstance(statement.node, ast.If):
            cause = "this branch depends on what the model has learnt"
            gap = Gap(Evidence.STEP, cause, frames.location_of(frame), "pass its batch size as --batch-size")
            stack = frames.user_stack(frame)
            self.observer.log.append(Skipped(gap, stack, statement.node.end_lineno or 0, may_train=True, failed=False))

    def note_cut(self, frame: FrameType, gap: Gap) -> None:
        """A loop with a backward pass in it is left before reaching that."""
        failures = (e.gap for e in reversed(self.observer.log) if isinstance(e, Skipped) and e.failed)
        last_line = (statement := self.code.statement_at(frame)) and statement.node.end_lineno
        stack = frames.user_stack(frame)
        self.observer.log.append(Skipped(next(failures, gap), stack, last_line or 0, may_train=True, failed=False))

    def note_stop(self, frame: FrameType | None, cause: str, remedy: str, surely_trains: bool = False) -> None:
        """The rest of the script will not run."""
        callers = [one for one in frames.walk(frame) if frames.is_users(one.f_code.co_filename)]
        trains = surely_trains or any(map(self.code.may_train_after, callers))
        gap = Gap(Evidence.STEP, cause, frames.user_location(frame), remedy)
        self.observer.log.append(Skipped(gap, frames.user_stack(frame), may_train=trains))


def _calls_undefined(node: ast.stmt, frame: FrameType) -> bool:
    known = {*frame.f_globals, *frame.f_locals, *frame.f_builtins}
    calls = (part.func for part in ast.walk(node) if isinstance(part, ast.Call))
    return any(isinstance(function, ast.Name) and function.id not in known for function in calls)
