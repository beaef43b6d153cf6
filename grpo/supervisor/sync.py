"""Waiting for a condition on state that only the event loop changes."""

import asyncio
from collections.abc import Callable


class Changed:
    """A condition variable with no lock, so that plain functions can notify.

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
