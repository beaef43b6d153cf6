"""Runs the training loop: take a batch, compute its gradient, update the weights, and sync them to the generator.

Meanwhile the rollout loop (rollout/loop.py) samples the next batches. The weight sync and the writing of a step's
results also go on in the background, beside the next backward pass, which only reads the weights. With several
ranks, the sync comes before that pass. A checkpoint is written from a snapshot, beside the next steps.

`_step` waits for       until
a batch                 the rollout loop has put enough groups in the buffer
the gradient            the learner's thread has computed it
the sync, the writing   they have finished with the last step's weights, which the update will change
an evaluation           it has scored those weights
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo.errors import RunError
from grpo.generator.protocol import Generator
from grpo.monitor.collapse import Collapse, ruin
from grpo.orchestrator.between_steps import BetweenSteps
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.rollback import Rollbacks
from grpo.orchestrator.saver import Saver
from grpo.orchestrator.warm_start import UNWARMED, WarmStart
from grpo.rollout.evaluation import Evaluation
from grpo.rollout.loop import Rollout
from grpo.service.controls import Controls
from grpo.supervisor import Background, Gate, Supervisor, Thread, Wait
from grpo.types import DataState, Group

if TYPE_CHECKING:
    from grpo.learner.learner import Learner


@dataclass
class TrainingLoop:
    steps: int
    warm_start: WarmStart | None  # if it is still to come
    rollout: Rollout
    learner: "Learner"
    learner_thread: Thread
    generator: Generator
    generator_may_run: Gate  # on a CPU, the embedded generator samples only while the learner waits
    evaluation: Evaluation
    recorder: Recorder
    saver: Saver
    rollbacks: Rollbacks
    controls: Controls
    supervisor: Supervisor

    def __post_init__(self) -> None:
        # The end of a run cancels `_train`, but not these, so a step is either taken whole or not at all.
        self._updating = Background(self.supervisor, "learner")
        self._syncing = Background(self.supervisor, "weight sync")
        self._writing = Background(self.supervisor, "writing the run folder")
        self._timed = self.recorder.timer
        self._between_steps = BetweenSteps(
            self.supervisor,
            self.controls,
            self.evaluation,
            self.rollout,
            self.generator_may_run,
            self.recorder,
            self.saver,
            self._syncing,
            self._writing,
        )

    async def run(self) -> str | None:
        """Returns why the run finished. If it failed or was stopped, it saves what it can, and returns None."""
        finish_reason = await self.supervisor.run("learner", self._train())
        self.learner.abandon()
        await self._between_steps.evaluating.cancel()
        await self._syncing.cancel()
        await self.supervisor.run("saving", self._save(finish_reason is not None), while_ending=True)
        return finish_reason if self.saver.exported else None

    async def _train(self) -> str:
        if self.warm_start:
            if self.evaluation.tasks and self.warm_start.policy_version == UNWARMED:
                await self._between_steps.evaluate_untouched_model()
            await self.warm_start.run(self.learner, self.learner_thread)
            await self._sync_weights(0)
            self.recorder.timer.lap()
        self._writing.start(self.saver.save_the_start())
        await self._writing.result()
        await self._evaluate_and_serve_controls()
        async with self.supervisor.service("rollout", self.rollout.run()):
            while self.learner.step < self.steps or self.recorder.health.collapse:
                if collapse := self.recorder.health.collapse:
                    await self._roll_back(collapse)
                elif self.recorder.scores.has_stopped_improving:
                    return "plateau"
                elif batch := await self._take_batch():
                    await self._step(batch)
                elif not self.recorder.health.collapse:
                    await self._evaluate_and_serve_controls(is_last=True)
                    if not self.rollout.mix.is_used_up:
                        return "mastered"  # nearly all groups are flat, at the best reward
                    break
                await self._evaluate_and_serve_controls()
        for task in self.rollout.tasks.values():
            task.scorer.check_each_has_worked()
        return "steps"

    async def _take_batch(self) -> list[Group]:
        try:
            with self._timed("wait_seconds"), self.generator_may_run.opened():
                return await self.rollout.take_batch()
        except RunError:  # nothing is left to train on, which a rollback may mend
            self.recorder.health.check_starved(self.rollout.buffer.dropped)
            if not self.recorder.health.collapse:
                raise
            return []

    async def _step(self, batch: list[Group]) -> None:
        if self.learner.ranks.size > 1:  # the ranks gather the weights for the sync, and can't compute meanwhile
            await self._wait_for_sync()
        with self._timed("backward_seconds"), self._watching_the_learner():
            await self.learner_thread.call(lambda: self.learner.backward([g.training_samples() for g in batch]))
        await self._wait_for_sync()
        await self._between_steps.wait_for_evaluation()
        with self._timed("write_wait_seconds"):
            await self._writing.result()
        if not self.recorder.scores.has_stopped_improving:  # by an evaluation beside this backward pass
            self._updating.start(self._update())
            await self._updating.result()

    async def _update(self) -> None:
        learner, recorder = self.learner, self.recorder
        with self._timed("update_seconds"), self._watching_the_learner():
            metrics: dict[str, Any] = await self.learner_thread.call(learner.checked_update)
        self.supervisor.watch.progress()
        if collapse := ruin(learner.step, metrics):  # such a step is not recorded, and so is never saved
            recorder.health.collapse = collapse
            return
        groups, state = self.rollout.buffer.finish_step()
        metrics |= self.rollout.pop_metrics() | recorder.timer.lap()
        line = await recorder.check(metrics, groups, state.step, is_last=state.step >= self.steps)
        self._writing.start(self._record(line, groups, state))
        goes_on = not self.supervisor.ending and not recorder.health.collapse
        if (state.step < self.steps or self.evaluation.tasks) and goes_on:
            self._syncing.start(self._sync_weights(state.step))

    async def _record(self, line: dict[str, Any], groups: list[Group], state: DataState) -> None:
        await self.recorder.record(line, groups, state)
        await self.saver.start_if_due()

    async def _roll_back(self, collapse: Collapse) -> None:
        """Goes back to a good checkpoint, or ends the run if it may not."""

        async def go_back() -> None:
            self.rollout.go_back(await self.rollbacks.take(collapse), self.learner.step)
            self.saver.note_saved(self.learner.step)

        self.rollbacks.check_is_allowed(collapse)
        with self.rollout.paused(), self.generator_may_run.opened():
            await self.rollout.wait_until_idle()  # cancelling them would leave users' code half way
            for job in (self._between_steps.evaluating, self._syncing, self._writing, self.saver.saving):
                await job.result()
            self._updating.start(go_back())
            await self._updating.result()
            self.supervisor.watch.progress()
            await self._sync_weights(self.learner.step)
        self.recorder.timer.lap()

    async def _sync_weights(self, policy_version: int) -> None:
        with self._timed("sync_seconds"):
            await self.generator.sync_weights(self.learner.policy.weights, policy_version)
        self.rollout.weights_synced(policy_version)

    async def _wait_for_sync(self) -> None:
        with self._timed("sync_wait_seconds"):
            await self._syncing.result()

    async def _evaluate_and_serve_controls(self, is_last: bool = False) -> None:
        if not self.recorder.health.collapse:
            await self._between_steps.run(self.learner.step, is_last or self.learner.step >= self.steps)

    async def _save(self, finished: bool) -> None:
        is_busy = any(job.busy for job in (self._updating, self._writing, self.saver.saving))
        if self.supervisor.stalled and (is_busy or self.learner.ranks.busy_channels):
            return  # what is stuck is the update, with the weights half changed, or the disk, or a collective
        with self.supervisor.saving("Finishing the last step"):
            await self._updating.wait()
            await self._writing.wait()
            if self.warm_start and not self.supervisor.failure:
                await self.learner_thread.call(self.warm_start.save, self.learner)
        await self.saver.finish(self.rollout.buffer.dropped, export=finished)

    def _watching_the_learner(self) -> AbstractContextManager[None]:
        wait = Wait(
            f"the learner is stuck in step {self.rollout.buffer.step}, {{seconds}} s into it",
            "If it is only slow, raise supervisor.stall_timeout or lower learner.groups_per_step.",
            is_root_cause=True,
        )
        return self.supervisor.watch.waiting(wait)
