"""Says what the executor needs of the machines that run its workers. It has this one, or else a cluster's nodes."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from grpo.errors import InputError
from grpo.supervisor import Condition
from grpo.workers.job import Job
from grpo.workers.process import LocalProcess, Process
from grpo.workers.workplace import Bounds, Workplace


class Machine(Protocol):
    """Starts workers' processes."""

    usual_workers: int  # that it runs of a pool whose number of `workers` is not set
    is_lost: bool

    def start(self, jobs: list[Job], log_file: Path) -> contextlib.AbstractAsyncContextManager[Process]: ...

    def about(self, failure: str) -> str:
        """Adds to the text of a failure of the users' code where that happened, unless it goes without saying."""

    def leave_out(self, error: InputError) -> None:
        """Takes a failure to load code that has loaded before. It raises that, unless the run has other machines."""


class Machines(Protocol):
    """Is one of the executor's back ends."""

    own_address: str  # at which the workers reach this process
    changed: Condition  # is notified when a machine comes or goes

    @property
    def available(self) -> Sequence[Machine]: ...

    def open(self) -> contextlib.AbstractAsyncContextManager[None]: ...


class ThisMachine:
    """Is the back end of a run on one machine, and that machine too."""

    def __init__(self, jobs: list[Job], bounds: Bounds, run_dir: Path) -> None:
        cores = len(os.sched_getaffinity(0))
        self.usual_workers = min(max(cores // 4, 2), 8)  # the learner and the generator need the others
        self.is_lost = False
        self.own_address = "127.0.0.1"
        self.changed = Condition()
        self._workplace = Workplace(jobs, bounds, run_dir)

    @property
    def available(self) -> Sequence[Machine]:
        return [self]

    def open(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._workplace.open()

    def start(self, jobs: list[Job], log_file: Path) -> contextlib.AbstractAsyncContextManager[LocalProcess]:
        return LocalProcess.start(jobs, self._workplace.launch(jobs[0], log_file))

    def about(self, failure: str) -> str:
        return failure

    def leave_out(self, error: InputError) -> None:
        raise error
