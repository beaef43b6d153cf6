"""The algorithm. Beside `_learn`, the rollout loop keeps the buffer full (see rollout/loop.py).

`_step` waits for        until
a batch                  the rollout loop has scored enough groups
the gradient             the learner's thread has it
publishing and writing   they have finished with the last step's weights, which the update will change
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo.config.root import Config
from grpo.generator.protocol import Generator
from grpo.orchestrator.between_steps import Interlude
from grpo.rollout.evaluation import Evaluation
from grpo.rollout.loop import Rollout
from grpo.service.controls import Controls
from grpo.supervisor import Background, Gate, Supervisor, Thread, Wait

if TYPE_CHECKING:
    from grpo.learner.learner import Learner
    from grpo.orchestrator.recorder import Recorder


@dataclass
class Run:
    config: Config
    supervisor: Supervisor
    controls: Controls
    rollout: Rollout
    evaluation: Evaluation
    generator: Generator
    learner: "Learner"
    learner_thread: Thread
    recorder: "Recorder"
    generators_turn: Gate
    uses_vllm: bool

    def __post_init__(self) -> None:
        # The end of a run cancels `_learn`, but not these: so a step is either whole or not taken.
        self._updating = Background(self.supervisor, "learner")
        self._publishing = Background(self.supervisor, "publishing weights")
        self._writing = Background(self.supervisor, "writing the run folder")
        self._clock = self.recorder.clock
        self._interlude = Interlude(
            self.config, self.supervisor, self.controls, self.evaluation, self.recorder, self._publishing, self._writing
        )

    async def train(self) -> str | None:
        """Says why the run finished. If it failed or was stopped, gives None, having saved what it could."""
        finish_reason = await self.supervisor.run("learner", self._learn())
        self.learner.abandon()
        await self._publishing.cancel()
        await self.supervisor.run("saving", self._save(finish_reason is not None), while_ending=True)
        return finish_reason if self.recorder.exported else None

    async def _learn(self) -> str:
        await self._between_steps()
        async with self.supervisor.service("rollout", self.rollout.run()):
            while self.learner.step < self.config.learner.steps:
                if not await self._step():
                    await self._between_steps(is_last=True)
                    return "mastered"
                await self._between_steps()
        return "steps"

    async def _step(self) -> bool:
        with self._clock("wait_seconds"), self.generators_turn.opened():
            batch = await self.rollout.take()
        if not batch:
            return False
        with self._clock("backward_seconds"), self._learner_at_work():
            metrics: dict[str, Any] = await self.learner_thread.call(self.learner.backward, batch)
        with self._clock("sync_wait_seconds"):
            await self._publishing.idle()
        with self._clock("write_wait_seconds"):
            await self._writing.idle()
        self._updating.start(self._update(metrics))
        await self._updating.idle()
        return True

    async def _update(self, metrics: dict[str, Any]) -> None:
        with self._clock("update_seconds"), self._learner_at_work():
            metrics["lr"] = await self.learner_thread.call(self.learner.update)
        groups, position = self.rollout.buffer.finish_step()
        self.supervisor.watch.progress()
        self._writing.start(self.recorder.record(metrics | self._clock.lap(), groups, position))
        if (position.step < self.config.learner.steps or self.evaluation.samplers) and not self.supervisor.ending:
            self._publishing.start(self._publish(position.step))

    async def _publish(self, version: int) -> None:
        with self._clock("sync_seconds"):
            await self.generator.load(self.learner.model, version)
        self.rollout.loaded(version)

    async def _between_steps(self, is_last: bool = False) -> None:
        step = self.learner.step
        with self.rollout.held(), self.generators_turn.opened():
            await self._interlude.after(step, is_last or step >= self.config.learner.steps)

    async def _save(self, finished: bool) -> None:
        if self.supervisor.stalled and (self._updating.busy or self._writing.busy or self.learner.ranks.at_work):
            return  # what is stuck is the update, with the weights half changed, or the disk, or a collective
        with self.supervisor.saving("Finishing the last step"):
            await self._updating.over()
            await self._writing.over()
        await self.recorder.finish(self.rollout.buffer.settled, export=finished)

    def _learner_at_work(self) -> AbstractContextManager[None]:
        wait = Wait(
            f"the learner is stuck in step {self.rollout.buffer.step}, {{seconds}} s into it",
            "If it is only slow, raise supervisor.stall_timeout or lower learner.groups_per_step.",
            on_nobody=True,
        )
        return self.supervisor.watch.waiting(wait)
