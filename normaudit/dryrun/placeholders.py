"""Placeholders for values that a dry run cannot have: missing packages, data, and run-time sizes."""

from __future__ import annotations

import ast
import dis
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar, Literal

from torch import nn

from normaudit.findings import AuditError, Gap
from normaudit.project.constants import snake_case
from normaudit.trace.unseen import Unseen

SIZE = 96  # divisible by usual head and group counts, and an unusual batch size
_BY_NAME: list[tuple[str, Any]] = [
    (r"drop|^p$", 0.1),
    (r"(^|_)eps(ilon)?$", 1e-5),
    (r"(^|_)(lr|learning_rate|weight_decay|wd)$", 1e-3),
    (r"momentum|temperature|^tau$|^std$", 0.1),
    (r"layers$|^n_?layer$|depth$|blocks$|stages$|^n_?repeats?$|ratio$|factor$|^scale$|^expansion$", 2),
    (r"heads?$", 4),
    (r"kernel|^ks?$", 3),
    (r"patch", 8),
    (r"^(stride|groups|dilation|padding|epochs?|n_?epochs|num_epochs)$", 1),
    (r"^(in|input|img|image|n|num)_?(ch(an(nel)?s?)?|nc|colors)$|^nc$|^c_?in$|^channels$", 3),
    (r"classes$|^n_?class$|labels$|actions$", 10),
    (r"rank$|(^|_)(pad|padding|blank|bos|eos|sos)(_token)?_(id|idx|index)$|^seed$", 0),
]
_MODULE_BASE = re.compile(r"(?<!Data)Module$|Model$|Net$|Layer$|Block$|Backbone$|Encoder$|Decoder$")


def typical_value(name: str) -> Any:
    return next((value for pattern, value in _BY_NAME if re.search(pattern, snake_case(name))), SIZE)


class Placeholder(int, Unseen):
    """Acts as a number, an object, a container or a base class, and whatever comes of it is Placeholder too.

    A string that it is compared with becomes its value, so a required choice takes the first branch offered.
    """

    on_call: ClassVar[Callable[[Placeholder, tuple[Any, ...], dict[str, Any]], Any]]
    on_decision: ClassVar[Callable[[Any, FrameType], None]] = lambda placeholder, frame: None
    was_walked: ClassVar[bool] = False  # it gives one item, so a length of 1 may be made up
    on_comparison: ClassVar[Callable[[Any, FrameType], None]] = lambda placeholder, frame: None
    known_parts: ClassVar[dict[str, Any]] = {}
    _path: str
    _package: str | None
    _adopts: bool
    _text: str | None
    _owner: Placeholder | None  # the placeholder that this is an attribute of

    def __new__(
        cls, path: str = "", package: str | None = None, value: int = SIZE, adopts: bool = False, gap: Gap | None = None
    ) -> Placeholder:
        self = super().__new__(cls, value)
        self._path, self._package, self._adopts, self._text, self._owner = path, package, adopts, None, None
        self._gap = gap
        return self

    def _derived(self, path: str, value: int = SIZE) -> Placeholder:
        result = Placeholder(path, self._package, value, gap=self._gap)
        result._loader = self._loader
        return result

    def _decides(self) -> None:
        type(self).on_decision(self, sys._getframe(2))

    def _part(self, name: str) -> Any:
        if "lightning" in (self._package or "") and name in self.known_parts:
            return self.known_parts[name]
        part = placeholder_for(f"{self._path}.{name}", self._package, self._gap)
        if isinstance(part, Placeholder):
            part._owner, part._loader = self, self._loader
        return part

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, self._part(name))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return vars(self).setdefault(key, self._part(key))
        return self._derived(self._path, int(self) or SIZE)  # each of `num_blocks` is a number of blocks

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            vars(self)[key] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self).on_call(self, args, kwargs)

    def __iter__(self) -> Iterator[Placeholder]:
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        unpacks = dis.opname[opcode] == "UNPACK_SEQUENCE"
        Placeholder.was_walked |= not unpacks and self._gap is not None
        return iter([self[0] for _ in range(count if unpacks else 1)])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return isinstance(other, int | float) and int(self) == other
        self._decides()
        if self._adopts and self._text is None and other:
            self._text = other
        return other == self._text

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        if any(isinstance(base, type) and issubclass(base, nn.Module) for base in bases):
            return ()
        first = next(base for base in bases if isinstance(base, Placeholder))
        if first is not self:
            return ()
        if not _MODULE_BASE.search(self._path):
            return (_MissingBase,)
        return (type("Missing", (_MissingModule,), {"_normaudit_absent": self}),)

    def get(self, key: Any = None, *default: Any, **named: Any) -> Any:
        return default[0] if default else self[key]

    def keys(self) -> list[Any]:
        """`model(**batch)` must still show that its data is absent."""
        return ["*"] if self._loader else []

    def items(self) -> list[Any]:
        return [(key, self._derived(self._path)) for key in self.keys()]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]

    __hash__ = int.__hash__

    def lower(self) -> Placeholder:
        return self

    upper = strip = __enter__ = __next__ = lower

    def __neg__(self) -> Placeholder:
        return self._derived(self._path, -int(self))

    def __exit__(self, *error: Any) -> Literal[False]:
        return False

    __instancecheck__ = __subclasscheck__ = __exit__

    def __bool__(self, *item: Any) -> bool:
        self._decides()
        return False

    __contains__ = __bool__

    def __len__(self) -> int:
        return SIZE

    def __deepcopy__(self, memo: Any) -> Placeholder:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __fspath__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return self._text or int.__repr__(self)

    def __format__(self, spec: str) -> str:
        return self._text if self._text and not spec else format(int(self), spec)


class PlaceholderFloat(float, Unseen):
    def __new__(cls, value: float, gap: Gap | None = None) -> PlaceholderFloat:
        self = super().__new__(cls, value)
        self._gap = gap
        return self

    def __getattr__(self, name: str) -> Any:
        """Its name suggested a rate, but `x.std` may be a method and `dropout` a layer."""
        return getattr(Placeholder(gap=self._gap), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Placeholder(gap=self._gap)(*args, **kwargs)


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        mine: Any = int(self) if isinstance(self, int) else float(self)
        if isinstance(other, tuple | list | str) and operation is operator.add:
            mine = str(self) if isinstance(other, str) else type(other)([self])
        elif isinstance(other, int | float):
            other = int(other) if isinstance(other, int) else float(other)
        elif isinstance(other, tuple | list) and operation is operator.mul and isinstance(self, Placeholder):
            self._decides()
        else:
            return self if isinstance(other, str) else NotImplemented
        result = operation(other, mine) if reflected else operation(mine, other)
        if isinstance(result, int):
            # The batches in an absent data set must not come to none.
            is_lost = operation is operator.floordiv and not reflected and mine and not result and self._gap
            return self._derived(self._path, SIZE if is_lost else result)
        return PlaceholderFloat(result, self._gap) if isinstance(result, float) else result

    return method


for _name, _kind in itertools.product("add sub mul floordiv truediv mod pow".split(), (Placeholder, PlaceholderFloat)):
    setattr(_kind, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(_kind, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))


class WaryFloat(float):
    """A plain float takes a placeholder on its right for a number, so that what comes of it looks real."""

    def __mul__(self, other: Any) -> Any:
        return float(self) * _as_float(other)

    def __truediv__(self, other: Any) -> Any:
        return float(self) / _as_float(other)


def _as_float(value: Any) -> Any:
    return PlaceholderFloat(value, value._gap) if isinstance(value, Placeholder) else value


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Placeholder, Any], Any]:
    def method(self: Placeholder, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        type(self).on_comparison(self, sys._getframe(1))
        return compare(int(self), float(other))

    return method


for _name in ("lt", "le", "gt", "ge"):
    setattr(Placeholder, f"__{_name}__", _comparison(getattr(operator, _name)))


def placeholder_for(path: str, package: str | None = None, gap: Gap | None = None) -> Any:
    value = typical_value(path.rpartition(".")[2])
    if isinstance(value, float) and package is None:
        return PlaceholderFloat(value, gap)
    return Placeholder(path, package, value if isinstance(value, int) else SIZE, gap=gap)


def with_settings(holder: Placeholder, settings: dict[Any, Any]) -> Placeholder:
    """A missing config class (HParams, EasyDict) still holds the values that it was given."""
    for name, value in settings.items():
        if type(value) is dict:
            section = vars(holder).get(name)
            value = with_settings(section if isinstance(section, Placeholder) else holder._derived(str(name)), value)
        holder[name] = value
    return holder


def settings_in(file: Any) -> dict[Any, Any]:
    """What a missing config library would have read from this YAML or JSON file."""
    if not isinstance(file, str | Path) or Path(file).suffix not in (".yaml", ".yml", ".json"):
        return {}
    import yaml

    def typed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: typed(item) for key, item in value.items()}
        try:
            return ast.literal_eval(value) if isinstance(value, str) else value  # (0, 1) and 1e-4 are text to YAML
        except (ValueError, SyntaxError):
            return value

    contents = typed(yaml.safe_load(Path(file).read_bytes())) if Path(file).is_file() else None
    return contents if isinstance(contents, dict) else {}


class _MissingBase:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(Placeholder(type(self).__name__), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return Placeholder(type(self).__name__)


class _NotInherited(AuditError, AttributeError):
    """An attribute that a missing base class may have had."""


class _MissingModule(nn.Module):
    _normaudit_absent: Placeholder

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (gap := self._normaudit_absent._gap) is None:
                raise
            raise _NotInherited(f"the model needs {self._normaudit_absent._path} ({gap.cause}); {gap.remedy}") from None


class MissingLayer(nn.Module):
    """A missing package's layer inside a container, which accepts nothing but modules."""

    def __init__(self, absent: Placeholder) -> None:
        super().__init__()
        self.absent = absent

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.absent(*args, **kwargs)


class UnstatedCount(int):
    """A device count that nobody has stated. It divides like 1, takes the `> 1` branch, and matches any count."""

    def __new__(cls) -> UnstatedCount:
        return super().__new__(cls, 1)

    def __gt__(self, other: Any) -> bool:
        return bool(other < 8)

    def __ge__(self, other: Any) -> bool:
        return bool(other <= 8)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnstatedCount) or (type(other) is int and other > 1)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mul__(self, other: Any) -> Any:
        return self if isinstance(other, int) and int(other) == 1 else 1 * other

    def __reduce__(self) -> tuple[Any, ...]:
        return UnstatedCount, ()

    __rmul__ = __mul__
    __hash__ = int.__hash__
