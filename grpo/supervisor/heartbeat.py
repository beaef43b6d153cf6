"""Measures the silence of whatever must keep showing that it is alive: a rank, a node, a server, a sink, the loop."""

import time
from collections.abc import Callable


class Heartbeat:
    """Counts the seconds since another party's last sign of life. Its listener looks for one at regular times.

    Silence grows only when the listener looks, and by `longest_gap` at most. So a listener that was suspended or stuck
    does not blame the other party for that time. Only the listener's clock is read, so the two need not agree.
    """

    def __init__(self, longest_gap: float, clock: Callable[[], float] = time.monotonic) -> None:
        """Takes the most seconds that pass between two looks while all is well."""
        self.silent_seconds = 0.0
        self._longest_gap = longest_gap
        self._clock = clock
        self._looked_at = clock()

    def note(self, *, heard: bool) -> None:
        """Notes whether there has been a sign of life since the last look."""
        now = self._clock()
        gap = min(now - self._looked_at, self._longest_gap)
        self._looked_at = now
        self.silent_seconds = 0.0 if heard else self.silent_seconds + gap
