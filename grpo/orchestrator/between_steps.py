"""Runs evaluations, and the checkpoints and pauses that people ask for, while the weights stand still.

They still do during the next backward pass. So if that pass has its batch, an evaluation runs beside it.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.saver import Saver
from grpo.orchestrator.warm_start import UNWARMED
from grpo.rollout.evaluation import Evaluation, Scores
from grpo.rollout.figures import describe
from grpo.rollout.loop import Rollout
from grpo.service.controls import Controls
from grpo.supervisor import Background, Gate, Supervisor

log = logging.getLogger(__name__)


@dataclass
class BetweenSteps:
    supervisor: Supervisor
    controls: Controls
    evaluation: Evaluation
    rollout: Rollout
    generator_may_run: Gate
    recorder: Recorder
    saver: Saver
    syncing: Background
    writing: Background

    def __post_init__(self) -> None:
        self.evaluating = Background(self.supervisor, "evaluation")

    async def run(self, step: int, is_last: bool) -> None:
        with self._holding_the_rollout():
            await self.wait_for_evaluation()
            await self._serve(step, is_last)

    async def evaluate_untouched_model(self) -> None:
        """Scores the weights from before a warm start, which the generator has, as a control."""
        with self._holding_the_rollout():
            await self.recorder.set_status(evaluating=True)
            sets = await self.evaluation.run(UNWARMED)
            for of_set in sets:
                log.info("eval before the warm start  %s", describe(of_set.line))
            await self._write(self.recorder.record_untouched_evaluation, sets)
            await self.recorder.set_status(evaluating=False)

    async def wait_for_evaluation(self) -> None:
        with self.recorder.timer("eval_seconds") if self.evaluating.busy else contextlib.nullcontext():
            await self.evaluating.result()

    async def _serve(self, step: int, is_last: bool) -> None:
        controls, every, paused = self.controls, self.evaluation.config.every, False
        is_due = is_last or step == 0 or (every and step % every == 0)
        controls.wants_evaluation |= bool(is_due and self.evaluation.tasks)
        while True:
            if controls.wants_checkpoint:
                controls.wants_checkpoint = False
                await self._write(self.saver.start)
            elif controls.wants_evaluation:
                controls.wants_evaluation = False
                self.evaluating.start(self._evaluate(step))
                if self.rollout.has_batch and not (is_last or paused or controls.wants_pause):
                    return
                await self.wait_for_evaluation()
            elif paused != (controls.wants_pause and not is_last):
                paused = not paused
                await self._write(partial(self.recorder.set_status, state="paused" if paused else "running"))
                log.info("Paused after step %d." if paused else "Going on from step %d.", step)
            elif paused:
                await self._wait_for_a_request()
            else:
                return

    async def _evaluate(self, step: int) -> None:
        if not self.recorder.scores.has_evaluated(step):
            with self._holding_the_rollout():
                await self.syncing.result()
                await self.recorder.set_status(evaluating=True)
                await self._write(self._record, step, await self.evaluation.run(step))
                await self.recorder.set_status(evaluating=False)

    async def _record(self, step: int, sets: list[Scores]) -> None:
        """Writes the scores. A best step is saved first, so after a kill between the two it is evaluated again."""
        for of_set in sets:
            log.info("eval at step %d  %s", step, describe(of_set.line))
        if (scores := self.recorder.scores.adding(step, [of_set.line for of_set in sets])).best_step == step:
            await self.saver.save()
        await self.recorder.record_evaluation(sets, scores)
        with self.supervisor.saving("Removing old checkpoints"):
            await self.saver.prune()

    @contextlib.contextmanager
    def _holding_the_rollout(self) -> Iterator[None]:
        with self.rollout.paused(), self.generator_may_run.opened():
            yield

    async def _wait_for_a_request(self) -> None:
        controls = self.controls
        with self.recorder.timer("pause_seconds"), self.supervisor.watch.phase("Pausing", "", math.inf):
            await controls.changed.until(
                lambda: not controls.wants_pause or controls.wants_checkpoint or controls.wants_evaluation
            )

    async def _write(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        await self.writing.result()
        self.writing.start(work(*arguments))
        await self.writing.result()
