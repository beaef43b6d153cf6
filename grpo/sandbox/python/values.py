"""Turns plain values into JSON and back. Reading runs no code of the sender's choice, as unpickling would.

None, bools, numbers and strings are written as they are. Any other value is a list that starts with its kind.
"""

import contextlib
import datetime
import itertools
import operator
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

_ATOMS = frozenset([type(None), bool, int, float, str])
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
# For each kind of value that can't change: the parts from which its constructor makes it again.
_PARTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    complex: operator.attrgetter("real", "imag"),
    range: operator.attrgetter("start", "stop", "step"),
    slice: operator.attrgetter("start", "stop", "step"),
    type(...): lambda _: (),
    type(NotImplemented): lambda _: (),
    Fraction: operator.attrgetter("numerator", "denominator"),
    Decimal: lambda number: [str(number)],
    pathlib.PosixPath: lambda path: [str(path)],
    datetime.date: operator.attrgetter("year", "month", "day"),
    datetime.time: operator.attrgetter(*_CLOCK),
    datetime.datetime: operator.attrgetter("year", "month", "day", *_CLOCK),
    datetime.timedelta: operator.attrgetter("days", "seconds", "microseconds"),
    datetime.timezone: lambda zone: [zone.utcoffset(None)],
}
_MUTABLE = (list, set, dict, bytearray, deque, OrderedDict, Counter, defaultdict)
KINDS: dict[str, type] = {kind.__name__: kind for kind in (*_PARTS, *_MUTABLE, tuple, frozenset, bytes)}


class Writer:
    """Writes the values of one message. A container is numbered when it is first met, and later named by its number."""

    def __init__(self, write_object: Callable[["Writer", Any], list[Any]], containers: Iterable[Any] = ()) -> None:
        """Takes in `containers` those of the request, if the message is a reply."""
        self.containers = list(containers)
        self._numbers = {id(container): number for number, container in enumerate(self.containers)}
        self._write_object = write_object

    def write(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        if kind in _MUTABLE or _is_array(value):
            self._numbers[id(value)] = len(self.containers)
            self.containers.append(value)
            return ["container", kind.__name__, self.write_all(_settings_of(value)), self.write_all(items_of(value))]
        if kind in (tuple, frozenset):
            return ["collection", kind.__name__, self.write_all(value)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in _PARTS:
            return ["made", kind.__name__, self.write_all(_PARTS[kind](value))]
        if _is_numpy_scalar(value):
            return self.write(value.item())
        return self._write_object(self, value)

    def write_all(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        if _ATOMS.issuperset(map(type, values)):  # this keeps a list of a million numbers quick
            return values
        return [self.write(value) for value in values]


class Reader:
    """Reads the values of one message, and numbers its containers as the writer did."""

    def __init__(self, read_object: Callable[["Reader", list[Any]], Any], containers: Iterable[Any] = ()) -> None:
        self.containers = list(containers)
        self._read_object = read_object

    def read(self, written: Any) -> Any:
        if type(written) in _ATOMS:
            return written
        match written:
            case ["same", number]:
                return self.containers[number]
            case ["container", kind, settings, items]:
                number = len(self.containers)
                self.containers.append(None)  # its place comes before that of any container in its settings
                container = _empty(kind, self.read_all(settings))
                self.containers[number] = container
                fill(container, self.read_all(items))
                return container
            case ["collection", "tuple" | "frozenset" as kind, items]:
                return KINDS[kind](self.read_all(items))
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["made", kind, parts] if KINDS[kind] in _PARTS:
                return KINDS[kind](*self.read_all(parts))
        return self._read_object(self, written)

    def read_all(self, written: list[Any]) -> list[Any]:
        if _ATOMS.issuperset(map(type, written)):
            return written
        return [self.read(value) for value in written]


def items_of(container: Any) -> list[Any]:
    """Returns what is in a container that can change. A mapping's keys and values alternate."""
    if isinstance(container, dict):
        return list(itertools.chain.from_iterable(container.items()))
    if _is_array(container):
        return list(container.flat) if container.dtype.hasobject else [container.tobytes()]
    return list(container)


def has_changed(container: Any, earlier_items: list[Any]) -> bool:
    items = items_of(container)
    if _is_array(container) and not container.dtype.hasobject:
        return items != earlier_items
    return len(items) != len(earlier_items) or not all(map(operator.is_, items, earlier_items))


def fill(container: Any, items: list[Any]) -> None:
    """Makes the container hold the items, as `items_of` lists them."""
    if _is_array(container):
        _fill_array(container, items)
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _fill_array(array: Any, items: list[Any]) -> None:
    if array.dtype.hasobject:
        for index, item in enumerate(items):
            array.flat[index] = item
    elif array.size:
        array[...] = sys.modules["numpy"].frombuffer(items[0], array.dtype).reshape(array.shape)


def _settings_of(container: Any) -> list[Any]:
    if isinstance(container, deque):
        return [(), container.maxlen]
    if isinstance(container, defaultdict):
        return [container.default_factory]
    if _is_array(container):
        return [container.shape, container.dtype.descr if container.dtype.names else container.dtype.str]
    return []


def _empty(kind: str, settings: list[Any]) -> Any:
    if kind == "ndarray":
        import numpy  # slow to import, and few programs need it

        return numpy.zeros(*settings)
    if KINDS[kind] not in _MUTABLE:
        raise ValueError(f"{kind} is no container")
    return KINDS[kind](*settings)


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and type(value) is getattr(sys.modules["numpy"], "ndarray", None)


def _is_numpy_scalar(value: Any) -> bool:
    """Leaves out those, such as a long double, that Python has no type for."""
    is_scalar = "numpy" in sys.modules and issubclass(type(value), getattr(sys.modules["numpy"], "generic", ()))
    return is_scalar and type(value.item()) is not type(value)


@contextlib.contextmanager
def with_room_to_nest() -> Iterator[None]:
    """Lets values nest as deeply as a program can build them under Python's usual limit on recursion."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 10_000)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
