"""Starts a run's witness (see witness.py), and keeps showing it that the run's threads can run."""

import contextlib
import math
import os
import threading
from collections.abc import AsyncIterator
from pathlib import Path

from grpo.supervisor import witness
from grpo.supervisor.child import Child
from grpo.supervisor.process import is_under_torchrun
from grpo.supervisor.thread import Detached
from grpo.supervisor.watch import Watch

_BEAT_SECONDS = 1.0
_MARGIN_SECONDS = 15.0  # so that the stall watch, which can name the cause, comes first


@contextlib.asynccontextmanager
async def witnessed(watch: Watch, status_file: Path, log_file: Path, may_kill: bool) -> AsyncIterator[None]:
    """Write the final status inside the block. `may_kill` is False for a process that is the user's own program."""
    launcher = os.getppid() if is_under_torchrun() else 0
    arguments = [str(status_file), str(os.getpid()), str(launcher)]
    done = threading.Event()

    def keep_beating() -> None:
        while not done.is_set():
            allowed_seconds = watch.patience + _MARGIN_SECONDS if may_kill else math.inf
            child.tell(f"{allowed_seconds}\n")
            done.wait(_BEAT_SECONDS)

    async with Child(arguments, log_file, script=witness.__file__) as child:
        beating = Detached("witness")
        beating.start(keep_beating)
        try:
            yield
        finally:
            done.set()
            await beating.wait(_BEAT_SECONDS)
