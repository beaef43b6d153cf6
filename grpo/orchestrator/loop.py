"""Runs the training loop: take a batch, compute its gradient, and update the weights.

The batches come from any warm start first (warm_start.py), and then from the rollouts (reinforcement.py). Each of those
sources also says what follows an update, such as the weight sync and the writing of the step's results. That work goes
on in the background, beside the next backward pass, which only reads the weights.

An update changes the weights. So it waits until the sync, any evaluation and the writing have finished with them.
"""

from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

from grpo.orchestrator.context import RunContext
from grpo.supervisor import Wait
from grpo.types import TrainingSample

if TYPE_CHECKING:
    from grpo.learner.learner import Learner

Batch = list[list[TrainingSample]]  # by group


class Trainer(Protocol):
    """Takes a step in two calls, on the learner's thread. Only `update` changes the weights."""

    def backward(self, batch: Batch) -> object: ...

    def update(self) -> dict[str, Any]: ...


class BatchSource(Protocol):
    """Gives the loop its batches, and takes each step's result."""

    @property
    def trainer(self) -> Trainer: ...

    @property
    def step_wait(self) -> Wait:
        """Says what to report if the learner stalls in the present step."""

    @property
    def wants_the_update(self) -> bool:
        """Is False if, during the backward pass, it has turned out that no more steps are to be taken."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Lasts from before its first batch until after its last."""

    async def next_batch(self) -> Batch:
        """Returns an empty batch when it has no more."""

    async def finish_step(self, metrics: dict[str, Any]) -> None: ...

    async def save(self, has_finished: bool) -> None:
        """Saves what it has trained, as the run ends for whatever reason."""


class TrainingLoop:
    """Trains on each source in turn, and has them save when the run ends."""

    def __init__(self, run: RunContext, learner: "Learner", sources: list[BatchSource]) -> None:
        self._run = run
        self._jobs = run.jobs
        self._learner = learner
        self._sources = sources

    async def run(self) -> None:
        supervisor = self._run.supervisor
        has_finished = await supervisor.run("learner", self._train())  # None after a failure, or a request to stop
        self._learner.abandon()
        await self._jobs.evaluating.cancel()
        await self._jobs.syncing.cancel()
        await supervisor.run("saving", self._save(bool(has_finished)), while_ending=True)

    async def _train(self) -> bool:
        for source in self._sources:
            async with source.running():
                while batch := await source.next_batch():
                    await self._step(source, batch)
        return True

    async def _step(self, source: BatchSource, batch: Batch) -> None:
        run = self._run
        if self._learner.ranks.size > 1:  # the ranks gather the weights for the sync, and can't compute meanwhile
            await self._wait_for_sync()
        with run.timer("backward_seconds"), run.supervisor.watch.waiting(source.step_wait):
            await run.learner_thread.call(source.trainer.backward, batch)
        await self._wait_for_sync()
        await run.wait_for_evaluation()
        with run.timer("write_wait_seconds"):
            await self._jobs.writing.result()
        if source.wants_the_update:
            self._jobs.updating.start(self._update(source))
            await self._jobs.updating.result()

    async def _update(self, source: BatchSource) -> None:
        run = self._run
        with run.timer("update_seconds"), run.supervisor.watch.waiting(source.step_wait):
            metrics = await run.learner_thread.call(source.trainer.update)
        run.supervisor.watch.progress()
        await source.finish_step(metrics)

    async def _wait_for_sync(self) -> None:
        with self._run.timer("sync_wait_seconds"):
            await self._jobs.syncing.result()

    async def _save(self, has_finished: bool) -> None:
        supervisor = self._run.supervisor
        jobs = self._jobs
        is_busy = jobs.updating.busy or jobs.writing.busy or jobs.saving.busy or self._learner.ranks.busy_channels
        if supervisor.stalled and is_busy:
            return  # what is stuck is the update, with the weights half changed, or the disk, or a collective
        with supervisor.saving("Finishing the last step"):
            await jobs.updating.wait()
            await jobs.writing.wait()
        for source in self._sources:
            await source.save(has_finished)
