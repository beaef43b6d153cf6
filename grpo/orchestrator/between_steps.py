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

from grpo.orchestrator.context import RunContext
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.saver import Saver
from grpo.rollout.evaluation import Evaluation, Scores
from grpo.rollout.figures import log_evaluation
from grpo.rollout.loop import Rollout
from grpo.supervisor import Gate

log = logging.getLogger(__name__)


@dataclass
class BetweenSteps:
    """Serves what is due or asked for after a step. No new group starts meanwhile."""

    _run: RunContext
    _evaluation: Evaluation
    _rollout: Rollout
    _generator_may_run: Gate
    _recorder: Recorder
    _saver: Saver

    async def run(self, step: int, is_last: bool) -> None:
        every = self._evaluation.config.every
        is_due = is_last or step == 0 or (every and step % every == 0)
        with self._holding_the_rollout():
            await self._run.wait_for_evaluation()
            if is_due and self._evaluation.sets and not self._recorder.scores.has_evaluated(step):
                self._run.controls.wants_evaluation = True
            await self._serve_requests(step, is_last)

    async def _serve_requests(self, step: int, is_last: bool) -> None:
        controls = self._run.controls
        is_paused = False
        while True:
            should_be_paused = controls.wants_pause and not is_last
            if controls.wants_checkpoint:
                controls.wants_checkpoint = False
                await self._write(self._saver.start)
            elif controls.wants_evaluation:
                controls.wants_evaluation = False
                self._run.jobs.evaluating.start(self._evaluate(step))
                if self._rollout.has_batch and not (is_last or is_paused or should_be_paused):
                    return
                await self._run.wait_for_evaluation()
            elif is_paused != should_be_paused:
                is_paused = should_be_paused
                await self._write(partial(self._run.set_status, state="paused" if is_paused else "running"))
                log.info("Paused after step %d." if is_paused else "Going on from step %d.", step)
            elif is_paused:
                await self._wait_for_a_request()
            else:
                return

    async def _evaluate(self, step: int) -> None:
        if self._recorder.scores.has_evaluated(step):
            return
        with self._holding_the_rollout():
            await self._run.jobs.syncing.result()
            await self._run.set_status(evaluating=True)
            sets = await self._evaluation.run(step)
            await self._write(partial(self._record, step, sets))
            await self._run.set_status(evaluating=False)

    async def _record(self, step: int, sets: list[Scores]) -> None:
        """Writes the scores. A best step is saved first, so after a kill between the two it is evaluated again."""
        lines = [of_set.line for of_set in sets]
        log_evaluation(lines, f"eval at step {step}  ")
        scores = self._recorder.scores.adding(step, lines)
        if scores.best_step == step:
            await self._saver.save()
        await self._recorder.record_evaluation(sets, scores)
        with self._run.supervisor.saving("Removing old checkpoints"):
            await self._saver.prune()

    @contextlib.contextmanager
    def _holding_the_rollout(self) -> Iterator[None]:
        with self._rollout.paused(), self._generator_may_run.opened():
            yield

    async def _wait_for_a_request(self) -> None:
        controls = self._run.controls
        with self._run.timer("pause_seconds"), self._run.supervisor.watch.phase("Pausing", "", math.inf):
            await controls.changed.until(
                lambda: not controls.wants_pause or controls.wants_checkpoint or controls.wants_evaluation
            )

    async def _write(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs the work after the last step's own writing, and as a job that the end of the run does not cancel."""
        writing = self._run.jobs.writing
        await writing.result()
        writing.start(work())
        await writing.result()
