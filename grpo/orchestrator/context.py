"""Holds what all parts of a training run share, so that each can build itself."""

from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from grpo.config.root import Config
from grpo.monitor.console import Console
from grpo.monitor.timing import StepTimer
from grpo.monitor.webhook import Webhook
from grpo.service.controls import Controls
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.lines import Line
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Background, Supervisor, Thread, Wait

P = ParamSpec("P")
T = TypeVar("T")

OnStep = Callable[[Line], object]

_WRITING = Wait("writing to the run folder has taken {seconds} s", "Check the disk of run.dir.")


class Jobs:
    """Holds the work that goes on beside the training loop, one job of each kind at a time.

    The end of a run cancels the loop, but not these. So a step is either taken whole or not at all.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self.updating = Background(supervisor, "learner")  # the only one that changes the weights
        self.syncing = Background(supervisor, "weight sync")
        self.evaluating = Background(supervisor, "evaluation")
        self.writing = Background(supervisor, "writing the run folder")  # a step's records, or a snapshot
        self.saving = Background(supervisor, "writing the run folder")  # a checkpoint, from its snapshot


@dataclass(frozen=True)
class RunContext:
    """Gives a part the run's settings, its owners, its threads, and the places that it reports to."""

    config: Config
    supervisor: Supervisor
    stack: AsyncExitStack  # closes the parts when the run ends, the last one first
    folder: RunFolder
    console: Console
    webhook: Webhook
    on_step: OnStep | None
    controls: Controls
    jobs: Jobs
    disk_thread: Thread
    checkpoint_thread: Thread  # so that a step's metrics don't queue behind an earlier step's checkpoint
    learner_thread: Thread
    timer: StepTimer = field(default_factory=StepTimer)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder.paths.checkpoints, self.config.checkpoint.keep, self.folder.check_still_ours)

    async def on_disk(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the work on the disk's thread, so that a stall in it, or behind an earlier call, blames the disk."""
        with self.supervisor.watch.waiting(_WRITING):
            return await self.disk_thread.call(work, *args, **kwargs)

    async def set_status(self, **changes: object) -> None:
        await self.on_disk(self.folder.update_status, **changes)

    async def wait_for_evaluation(self) -> None:
        """Waits for any evaluation that runs beside the step, and counts that time as the evaluation's."""
        with self.timer("eval_seconds") if self.jobs.evaluating.busy else nullcontext():
            await self.jobs.evaluating.result()
