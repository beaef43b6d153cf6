"""Keeps the two copies of a container alike after the call in which it crossed.

A test needs that for `board.rows[0][0] = "x"`, and for a list that it has given to a constructor.
Each message looks at every link, so only a few small containers have one.
"""

import itertools
import os
from dataclasses import dataclass
from typing import Any

from grpo.sandbox.python import contents

MOST_LINKS = 200  # the oldest goes first
_MOST_ITEMS = 200


@dataclass
class _Link:
    """Holds this side's copy."""

    container: Any
    items: list[Any]  # as the other side has them


class Links:
    """Knows the linked containers of one side, each by a name that the other side knows too."""

    def __init__(self) -> None:
        self._by_name: dict[str, _Link] = {}
        self._names: dict[int, str] = {}  # by the container's id
        self._new_names = map(f"{os.getpid()}-{{}}".format, itertools.count())

    def name_of(self, container: Any) -> str | None:
        return self._names.get(id(container))

    def find(self, name: str) -> Any:
        """Returns None if this side has dropped the link."""
        link = self._by_name.get(name)
        return link.container if link else None

    def add(self, container: Any, name: str | None = None) -> str:
        name = name or next(self._new_names)
        self._drop(name)
        self._by_name[name] = _Link(container, [])
        self._names[id(container)] = name
        return name

    def changed(self) -> list[Any]:
        return [link.container for link in self._by_name.values() if contents.has_changed(link.container, link.items)]

    def note_as_sent(self, containers: list[Any]) -> None:
        """Takes those of a message that has just been sent or read, which are now alike on both sides."""
        if not self._names:
            return
        for container in containers:
            if name := self.name_of(container):
                self._by_name[name].items = contents.items_of(container)
                if len(self._by_name[name].items) > _MOST_ITEMS:
                    self._drop(name)
        for name in list(self._by_name)[:-MOST_LINKS]:
            self._drop(name)

    def _drop(self, name: str) -> None:
        if link := self._by_name.pop(name, None):
            del self._names[id(link.container)]
