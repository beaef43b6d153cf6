"""Gives the training loop the rollouts' groups, and does what follows each update: checks, records and the sync.

Meanwhile the rollout loop (rollout/loop.py) samples the next batches.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Literal

from grpo.config.root import Config
from grpo.errors import RunError
from grpo.learner.policy_trainer import PolicyTrainer
from grpo.monitor.collapse import Collapse, ruin
from grpo.orchestrator.between_steps import BetweenSteps
from grpo.orchestrator.context import RunContext
from grpo.orchestrator.loop import Batch
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import Start, mix_at
from grpo.orchestrator.rollback import Rollbacks, peak_lr_after_rollbacks
from grpo.orchestrator.saver import Saver
from grpo.orchestrator.setup import Setup
from grpo.rollout.buffer import Batching
from grpo.rollout.loop import Rollout
from grpo.supervisor import Wait
from grpo.types import DataState, Group

if TYPE_CHECKING:
    from grpo.orchestrator.engines import Engines

FinishReason = Literal["steps", "plateau", "mastered"]


class Reinforcement:
    """Is the source of GRPO's batches. It also decides when the run has finished."""

    def __init__(self, run: RunContext, start: Start, setup: Setup, engines: "Engines", recorder: Recorder) -> None:
        config = run.config
        step = start.state.step
        self._run = run
        self._steps = config.learner.steps
        self._finish_reason: FinishReason = "steps"
        self.engines = engines
        self.recorder = recorder
        self.trainer = PolicyTrainer(engines.learner, step, peak_lr_after_rollbacks(run))
        mix = mix_at(start.state, setup.tasks, config)
        rules = batching(config, _runs_in_lockstep(setup))
        self.rollout = Rollout(setup.tasks, mix, engines.generator, rules, step, run.supervisor)
        self.saver = Saver(run, start, recorder, self.trainer)
        self._rollbacks = Rollbacks(run, start, setup.tasks, recorder, self.trainer)
        evaluation = setup.evaluation(engines.generator, run.supervisor)
        self._between_steps = BetweenSteps(
            run, evaluation, self.rollout, engines.generator_may_run, recorder, self.saver
        )

    @property
    def finish_reason(self) -> FinishReason | None:
        """Returns why the run has finished, or None until its model is written."""
        return self._finish_reason if self.saver.exported else None

    @property
    def step_wait(self) -> Wait:
        return Wait(
            f"the learner is stuck in step {self.rollout.buffer.step}, {{seconds}} s into it",
            "If it is only slow, raise supervisor.stall_timeout or lower learner.groups_per_step.",
            is_root_cause=True,
        )

    @property
    def wants_the_update(self) -> bool:
        return not self.recorder.scores.has_stopped_improving  # by an evaluation beside the backward pass

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        run = self._run
        run.timer.restart()
        run.jobs.writing.start(self.saver.save_the_start())  # the first update waits for it
        with run.supervisor.watch.minding(self.rollout), run.controls.showing_pipeline(self.rollout.groups_by_stage):
            await self._evaluate_and_serve_controls()
            async with run.supervisor.service("rollout", self.rollout.run()):
                yield
        if self._finish_reason == "steps":
            for name, task in self.rollout.tasks.items():
                if self.rollout.mix.sources[name].drawn:  # in a large mix, a task's turn may never have come
                    task.scorer.check_each_has_worked()

    async def next_batch(self) -> Batch:
        while True:
            await self._evaluate_and_serve_controls()
            if self.recorder.health.collapse:
                await self._roll_back(self.recorder.health.collapse)
                continue
            if self.trainer.step >= self._steps:
                return []
            if self.recorder.scores.has_stopped_improving:
                self._finish_reason = "plateau"
                return []
            groups = await self._take_groups()
            if groups:
                return await self._samples_of(groups)
            if not self.recorder.health.collapse:
                await self._evaluate_and_serve_controls(is_last=True)
                # Either the epochs have ended, or nearly all groups are flat at the best reward.
                self._finish_reason = "steps" if self.rollout.mix.is_used_up else "mastered"
                return []

    async def finish_step(self, metrics: dict[str, Any]) -> None:
        run = self._run
        health = self.recorder.health
        collapse = ruin(self.trainer.step, metrics)
        if collapse:  # such a step is not recorded, and so is never saved
            health.collapse = collapse
            return
        groups, state = self.rollout.buffer.finish_step()
        is_last = state.step >= self._steps
        metrics |= self.rollout.pop_metrics() | run.timer.lap()
        line = await self.recorder.check(metrics, groups, state.step, is_last)
        run.jobs.writing.start(self._record(line, groups, state))
        generator_is_needed = not is_last or run.config.has_evaluation
        if generator_is_needed and not run.supervisor.ending and not health.collapse:
            run.jobs.syncing.start(self._sync_weights(state.step))

    async def save(self, has_finished: bool) -> None:
        await self.saver.finish(self.rollout.buffer.dropped, export=has_finished)

    async def _take_groups(self) -> list[Group]:
        try:
            with self._run.timer("wait_seconds"), self.engines.generator_may_run.opened():
                return await self.rollout.take_batch()
        except RunError:  # nothing is left to train on, which a rollback may mend
            self.recorder.health.check_starved(self.rollout.buffer.dropped)
            if not self.recorder.health.collapse:
                raise
            return []

    async def _samples_of(self, groups: list[Group]) -> Batch:
        run = self._run
        with run.timer("backward_seconds"), run.supervisor.watch.waiting(self.step_wait):
            return await run.learner_thread.call(lambda: [group.training_samples() for group in groups])

    async def _record(self, line: dict[str, Any], groups: list[Group], state: DataState) -> None:
        await self.recorder.record(line, groups, state)
        await self.saver.start_if_due()

    async def _sync_weights(self, policy_version: int) -> None:
        with self._run.timer("sync_seconds"):
            await self.engines.sync_weights(policy_version)
        self.rollout.weights_synced(policy_version)

    async def _evaluate_and_serve_controls(self, is_last: bool = False) -> None:
        if not self.recorder.health.collapse:
            await self._between_steps.run(self.trainer.step, is_last or self.trainer.step >= self._steps)

    async def _roll_back(self, collapse: Collapse) -> None:
        """Goes back to a good checkpoint, or ends the run if it may not."""
        jobs = self._run.jobs

        async def go_back() -> None:
            mix = await self._rollbacks.take(collapse)
            self.rollout.go_back(mix, self.trainer.step)
            self.saver.note_saved(self.trainer.step)

        self._rollbacks.check_is_allowed(collapse)
        with self.rollout.paused(), self.engines.generator_may_run.opened():
            await self.rollout.wait_until_idle()  # cancelling its groups would leave users' code half way
            for job in (jobs.evaluating, jobs.syncing, jobs.writing, jobs.saving):
                await job.result()
            jobs.updating.start(go_back())
            await jobs.updating.result()
            self._run.supervisor.watch.progress()
            await self._sync_weights(self.trainer.step)
        self._run.timer.restart()


def batching(config: Config, in_lockstep: bool = False) -> Batching:
    return Batching(
        steps=config.learner.steps,
        groups_per_step=config.learner.groups_per_step,
        max_staleness=config.rollout.max_staleness,
        on_stale=config.rollout.on_stale,
        max_dropped_groups=config.max_dropped_groups,
        max_groups_in_flight=config.max_groups_in_flight,
        in_lockstep=in_lockstep,
    )


def _runs_in_lockstep(setup: Setup) -> bool:
    """Says whether a seeded run can be repeated exactly.

    If so, groups start only when none is in flight, since which prompts share a forward pass changes the rounding.
    """
    one_request = all(task.environment.max_requests(task.settings.group_size) == 1 for task in setup.tasks)
    return setup.model.generator_kind == "embedded" and setup.config.rollout.max_staleness == 0 and one_request
