"""Lets tasks wait for a condition on state that only the event loop changes."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator


class Condition:
    """Wakes waiting tasks like `asyncio.Condition`, but has no lock, so that plain functions can notify.

    Its waits have no time-out of their own: the stall watch bounds them all.
    """

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


class Gate:
    """Lets tasks pass while it is open. Unlike an event, it lets none through if it shuts again before they run."""

    def __init__(self, is_open: bool) -> None:
        self._openers = 1 if is_open else 0
        self._changed = Condition()
        self._listeners: list[Callable[[], None]] = []

    @property
    def is_open(self) -> bool:
        return bool(self._openers)

    def when_shut(self, listener: Callable[[], None]) -> None:
        """Has the listener called each time that the gate shuts."""
        self._listeners.append(listener)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._openers += 1
        self._changed.notify()
        try:
            yield
        finally:
            self._openers -= 1
            if not self._openers:
                for listener in self._listeners:
                    listener()

    async def wait_open(self) -> None:
        await self._changed.until(lambda: self._openers)
