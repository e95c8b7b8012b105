"""What a statement that did not run could have done, from the torch calls that it leads to and the values it names."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor, nn

from normaudit.project.outline import Function, last_name

_TRAINS = frozenset({"backward", "manual_backward", "zero_grad", "fit", "Trainer", "LightningCLI"})
INITS = frozenset(name for name in dir(nn.init) if name.endswith("_") and not name.startswith("_"))
_IN_PLACE = frozenset(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_"))
_WRITES = INITS | _IN_PLACE - {"requires_grad_"} | {"apply", "load_state_dict", "reset_parameters"}
_SWITCHES = frozenset({"eval", "train", "requires_grad", "requires_grad_", "momentum", "convert_sync_batchnorm"})
_NOT_LAYERS = (nn.modules.loss._Loss, nn.DataParallel, nn.parallel.DistributedDataParallel)
_LAYERS = frozenset(
    name
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and kind is not nn.Module
    if not issubclass(kind, _NOT_LAYERS)
)


def may_train(names: frozenset[str]) -> bool:
    return not names.isdisjoint(_TRAINS)


class Statement:
    """`names` are all that it mentions, itself or through the user's functions."""

    def __init__(self, node: ast.stmt, names: frozenset[str]) -> None:
        self.node, self.names = node, names
        self.may_train = may_train(names)
        self.called = {last_name(part) for part in ast.walk(node) if isinstance(part, ast.Call)}

    @property
    def builds_layers(self) -> bool:
        return not self.names.isdisjoint(_LAYERS)

    @property
    def applies_gradients(self) -> bool:
        """An update written by hand."""
        changes = isinstance(self.node, ast.AugAssign) or not self.called.isdisjoint(_IN_PLACE)
        target = self.node.targets[0] if isinstance(self.node, ast.Assign) else self.node
        return "grad" in self.names and (changes or last_name(target) == "data")

    @property
    def only_builds(self) -> bool:
        return self.builds_layers and not self.may_train

    @property
    def initializes(self) -> bool:
        """It calls one of torch's inits itself, so it writes to weights even if it cannot be told to which."""
        return not self.called.isdisjoint(INITS)

    def values(self, frame: FrameType) -> list[Any]:
        """The variables that it names, each followed through its attributes as far as the first tensor."""
        scope, found = {**frame.f_globals, **frame.f_locals}, []
        inner = {id(part.value) for part in ast.walk(self.node) if isinstance(part, ast.Attribute | ast.Subscript)}
        for part in ast.walk(self.node):
            if id(part) not in inner and isinstance(part, ast.Name | ast.Attribute | ast.Subscript):
                chain = list(_chain(part, scope))
                tensors = (value for value in chain if isinstance(value, Tensor))
                modules = (value for value in reversed(chain) if isinstance(value, nn.Module))
                found += [*tensors, *modules, *reversed(chain)][:1]
        own = {part.id for part in ast.walk(self.node) if isinstance(part, ast.Name)}
        reached = (frame.f_globals.get(name) for name in sorted(self.names - own))
        return found + [value for value in reached if isinstance(value, nn.Module)]

    def rebinds(self, frame: FrameType) -> bool:
        """`model = wrap(model)`."""
        target = self.node.targets[0] if isinstance(self.node, ast.Assign) else None
        return isinstance(target, ast.Name) and isinstance(frame.f_locals.get(target.id), nn.Module)

    def writes(self, frame: FrameType) -> bool:
        targets = (_chain(target, {**frame.f_globals, **frame.f_locals}) for target in _assigned(self.node))
        replaces = any(
            isinstance(value, nn.Module | nn.Parameter) for chain in targets for value in list(chain)[-2:][1:]
        )
        assigns_data = any(last_name(target) == "data" for target in _assigned(self.node))
        return (replaces or assigns_data or not self.names.isdisjoint(_WRITES)) and "grad" not in self.names

    @property
    def evaluates(self) -> bool:
        return not self.names.isdisjoint(("eval", "no_grad", "inference_mode"))

    @property
    def switches(self) -> bool:
        return not self.names.isdisjoint(_SWITCHES)


def parameters_in(values: list[Any]) -> list[Tensor]:
    """Of the models among some values, also of those that a list or a trainer holds."""
    found: list[Tensor] = []
    for value in values:
        held = [value]
        if isinstance(value, list | tuple):
            held = list(value[:100])
        elif not isinstance(value, nn.Module | Tensor | type | int) and type(value).__module__ != "builtins":
            held = list(getattr(value, "__dict__", {}).values())
        for one in held:
            if isinstance(one, nn.Module) and "_modules" in vars(one):
                found += one.parameters()
            elif isinstance(one, nn.Parameter):
                found.append(one)
    return found


def _assigned(node: ast.stmt) -> Iterator[ast.expr]:
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            yield part


def _chain(node: ast.expr, scope: dict[str, Any]) -> Iterator[Any]:
    """The values along `a.b[0].c`, as far as they exist."""
    if isinstance(node, ast.Name):
        yield from [scope[node.id]] if node.id in scope else []
    elif isinstance(node, ast.Attribute | ast.Subscript):
        before = list(_chain(node.value, scope))
        yield from before
        with suppress(Exception):  # any property or container of the user's
            if isinstance(node, ast.Attribute):
                yield getattr(before[-1], node.attr)
            elif isinstance(before[-1], nn.Module | list | tuple | dict):
                yield before[-1][ast.literal_eval(node.slice)]  # type: ignore[index]


class Code:
    """The user's files that have run. They are parsed again only when something is asked."""

    def __init__(self) -> None:
        self.sources: dict[str, str | bytes] = {}
        self._trees: dict[str, ast.Module] = {}
        self._functions: dict[str, list[ast.AST]] = defaultdict(list)
        self._methods: dict[str, list[ast.AST]] = defaultdict(list)
        self._homes: dict[ast.AST, set[str]] = {}  # the module and packages that hold each function
        self._imported: dict[str, set[str]] = defaultdict(set)  # what each name stands for, in any file
        self._statements: dict[tuple[str, int], Statement | None] = {}

    def _index(self) -> None:
        for file in [file for file in self.sources if file not in self._trees]:
            self._trees[file] = ast.parse(self.sources[file])
            self._statements.clear()
            self._add(self._trees[file].body, self._functions, file)

    def _add(self, body: list[ast.stmt], table: dict[str, list[ast.AST]], file: str) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                methods = (part for part in node.body if isinstance(part, Function))
                self._functions[node.name] += [part for part in methods if part.name in ("__init__", "__call__")]
                self._add(node.body, self._methods, file)
            elif isinstance(node, Function):
                table[node.name].append(node)
                self._homes[node] = set(Path(file).with_suffix("").parts)
                self._add(node.body, self._functions, file)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    module = alias.name.rpartition(".")[2]
                    self._imported[alias.asname or module].add(module)
            else:
                self._add(_inside(node), table, file)

    def _callees(self, owner: str | None, name: str) -> list[ast.AST]:
        """`subprocess.run`, `callbacks.run` and `val.run` are not the `run` of train.py."""
        functions = self._functions.get(name, [])
        if owner is None:
            return functions
        modules = self._imported.get(owner, set())
        if modules & sys.stdlib_module_names:
            return []
        inside = [f for f in functions if f not in self._homes or modules & self._homes[f]]
        return inside + self._methods.get(name, [])

    def names_behind(self, nodes: list[ast.stmt]) -> frozenset[str]:
        self._index()
        waiting: list[ast.AST] = list(nodes)
        seen: set[ast.AST] = set()
        names: set[str] = set()
        while waiting:
            node = waiting.pop()
            variables, attributes, calls = _mentions(node)
            names |= variables | attributes
            # `train` and `forward` are nearly always torch's, except where a script's own statement calls them.
            own = {(owner, name) for owner, name in calls if node in nodes or not hasattr(nn.Module, name)}
            fresh = {found for name in variables for found in self._callees(None, name)}
            fresh |= {found for owner, name in own for found in self._callees(owner, name)}
            waiting += fresh - seen
            seen |= fresh
        return frozenset(names)

    def statement_at(self, frame: FrameType) -> Statement | None:
        """The innermost statement that holds a frame's line."""
        self._index()
        key = frame.f_code.co_filename, frame.f_lineno
        if key not in self._statements:
            node = next(reversed(self._holders(*key)), None)
            self._statements[key] = Statement(node, self.names_behind([node])) if node else None
        return self._statements[key]

    def may_train_after(self, frame: FrameType) -> bool:
        """Whether the code after a frame's line, in the same function, holds a backward pass."""
        self._index()
        holders = self._holders(frame.f_code.co_filename, frame.f_lineno)
        start = max((n for n, node in enumerate(holders) if isinstance(node, Function)), default=-1)
        blocks = [self._trees[frame.f_code.co_filename].body, *map(_inside, holders)] if holders else []
        later = [node for block in blocks[start + 1 :] for node in block if node.lineno > frame.f_lineno]
        return may_train(self.names_behind([node for node in later if not _is_definition(node)]))

    def scope_at(self, frame: FrameType) -> ast.AST | None:
        """The function that a frame runs, or its whole file."""
        self._index()
        holders = self._holders(frame.f_code.co_filename, frame.f_lineno)
        functions = (node for node in reversed(holders) if isinstance(node, Function))
        return next(functions, self._trees.get(frame.f_code.co_filename))

    def names_in(self, file: str) -> frozenset[str]:
        self._index()
        return self.names_behind(list(self._trees[file].body)) if file in self._trees else frozenset()

    def _holders(self, file: str, line: int) -> list[ast.stmt]:
        holders: list[ast.stmt] = []
        block = self._trees[file].body if file in self._trees else []
        while node := next((n for n in block if n.lineno <= line <= (n.end_lineno or n.lineno)), None):
            holders.append(node)
            block = _inside(node)
        return holders


def _is_definition(node: ast.AST) -> bool:
    return isinstance(node, Function | ast.ClassDef)


def _inside(node: ast.stmt) -> list[ast.stmt]:
    blocks = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
    return [part for block in blocks for name in ("body", "orelse", "finalbody") for part in getattr(block, name, ())]


@cache
def _mentions(node: ast.AST) -> tuple[frozenset[str], frozenset[str], frozenset[tuple[str, str]]]:
    """Its variables, its attributes, and the owner and name of each method that it calls or starts as a thread."""
    parts = list(ast.walk(node))
    calls = [part for part in parts if isinstance(part, ast.Call)]
    return (
        frozenset(part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)),
        frozenset(part.attr for part in parts if isinstance(part, ast.Attribute)),
        frozenset(
            (last_name(one.value), one.attr)
            for call in calls
            for one in (call.func, *(k.value for k in call.keywords if k.arg == "target"))
            if isinstance(one, ast.Attribute)
        ),
    )
