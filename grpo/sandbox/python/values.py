"""Turns plain values into JSON and back. Reading runs no code of the sender's choice, as unpickling would.

None, bools, numbers and strings are written as they are. Any other value is a list that starts with its kind.
"""

import contextlib
import datetime
import operator
import pathlib
import re
import sys
import uuid
import zoneinfo
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from grpo.sandbox.python.contents import CONTAINERS, fill, is_array, items_of
from grpo.sandbox.python.links import MOST_LINKS, Links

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
    zoneinfo.ZoneInfo: lambda zone: [zone.key],
    uuid.UUID: lambda identifier: [identifier.hex],
    re.Pattern: operator.attrgetter("pattern", "flags"),
}
KINDS: dict[str, type] = {kind.__name__: kind for kind in (*_PARTS, *CONTAINERS, tuple, frozenset, bytes)}


@dataclass(frozen=True)
class Nodes:
    """Says which classes only hold data, as a linked list's nodes do. Their objects cross as copies."""

    names: Collection[str]
    find_class: Callable[[str], Any]  # returns this side's class of that name, or None

    def has(self, kind: Any) -> bool:
        """Leaves out a class with slots, and one whose objects can't be put in a set before they have their fields."""
        is_named = isinstance(kind, type) and kind.__name__ in self.names
        return is_named and kind.__hash__ in (None, object.__hash__) and not hasattr(kind, "__slots__")

    def blank(self, name: str) -> Any:
        if name not in self.names:
            raise ValueError(f"{name} is no class of nodes")
        kind = self.find_class(name)
        return object.__new__(kind if self.has(kind) else type(name, (), {}))


class Writer:
    """Writes the values of one message. A container is numbered when it is first met, and later named by its number."""

    def __init__(
        self,
        write_object: Callable[["Writer", Any], list[Any]],
        links: Links,
        nodes: Nodes,
        containers: Iterable[Any] = (),
    ) -> None:
        """Takes in `containers` those of the request, if the message is a reply."""
        self.containers = list(containers)
        self.makes_links = False
        self._numbers = {id(container): number for number, container in enumerate(self.containers)}
        self._write_object = write_object
        self._links = links
        self._nodes = nodes
        self._blank_nodes: list[Any] = []

    def write(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        if kind in CONTAINERS or is_array(value):
            link = self._take_in(value)
            settings = self.write_all(_settings_of(value))
            return ["container", kind.__name__, link, settings, self.write_all(items_of(value))]
        if kind in (tuple, frozenset):
            return ["collection", kind.__name__, self.write_all(value)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if kind in _PARTS:
            return ["made", kind.__name__, self.write_all(_PARTS[kind](value))]
        if _is_numpy_scalar(value):
            return self.write(value.item())
        if self._nodes.has(kind):
            self.makes_links = True
            self._blank_nodes.append(value)
            return ["node", kind.__name__, self._take_in(value)]
        return self._write_object(self, value)

    def write_all(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        if _ATOMS.issuperset(map(type, values)):  # this keeps a list of a million numbers quick
            return values
        return [self.write(value) for value in values]

    def write_fields(self) -> list[Any]:
        """Returns the fields of each node. They end the message, or a long linked list would nest too deeply."""
        return [self.write_all(items_of(node)) for node in self._blank_nodes]  # which grows as more are met

    def _take_in(self, container: Any) -> str | None:
        """Numbers the container, and returns the name of its link if it has one."""
        self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)
        if link := self._links.name_of(container):
            self.makes_links = True  # for what is new inside it
            return link
        gets_a_link = self.makes_links and len(self.containers) <= MOST_LINKS and not is_array(container)
        return self._links.add(container) if gets_a_link else None


class Reader:
    """Reads the values of one message, and numbers its containers as the writer did."""

    def __init__(
        self,
        read_object: Callable[["Reader", list[Any]], Any],
        links: Links,
        nodes: Nodes,
        containers: Iterable[Any] = (),
    ) -> None:
        self.containers = list(containers)
        self._read_object = read_object
        self._links = links
        self._nodes = nodes
        self._blank_nodes: list[Any] = []

    def read(self, written: Any) -> Any:
        if type(written) in _ATOMS:
            return written
        match written:
            case ["same", number]:
                return self.containers[number]
            case ["container", kind, link, settings, items]:
                number = len(self.containers)
                self.containers.append(None)  # its place comes before that of any container in its settings
                container = self._linked(link, _empty(kind, self.read_all(settings)))
                self.containers[number] = container
                fill(container, self.read_all(items))
                return container
            case ["node", kind, link]:
                node = self._linked(link, self._nodes.blank(kind))
                self.containers.append(node)
                self._blank_nodes.append(node)
                return node
            case ["collection", "tuple" | "frozenset" as kind, items]:
                return KINDS[kind](self.read_all(items))
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["made", "Pattern", parts]:
                return re.compile(*self.read_all(parts))
            case ["made", kind, parts] if KINDS[kind] in _PARTS:
                return KINDS[kind](*self.read_all(parts))
        return self._read_object(self, written)

    def read_all(self, written: list[Any]) -> list[Any]:
        if _ATOMS.issuperset(map(type, written)):
            return written
        return [self.read(value) for value in written]

    def read_fields(self, written: list[Any]) -> None:
        for index, items in enumerate(written):
            fill(self._blank_nodes[index], self.read_all(items))

    def _linked(self, link: str | None, new: Any) -> Any:
        """Returns the copy that this side has of a linked container, or else the new one."""
        if not link:
            return new
        known = self._links.find(link)
        container = new if known is None else known
        self._links.add(container, link)
        return container


def _settings_of(container: Any) -> list[Any]:
    if isinstance(container, deque):
        return [(), container.maxlen]
    if isinstance(container, defaultdict):
        return [container.default_factory]
    if is_array(container):
        return [container.shape, container.dtype.descr if container.dtype.names else container.dtype.str]
    return []


def _empty(kind: str, settings: list[Any]) -> Any:
    if kind == "ndarray":
        import numpy  # slow to import, and few programs need it

        return numpy.zeros(*settings)
    if KINDS[kind] not in CONTAINERS:
        raise ValueError(f"{kind} is no container")
    return KINDS[kind](*settings)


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
