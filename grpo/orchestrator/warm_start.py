"""Gives the training loop the supervised steps that come before step 1.

They have checkpoints of their own, and resume from those. The last one stays for the whole run, as its KL reference.
"""

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from grpo.config import Trait
from grpo.errors import InputError
from grpo.learner.supervised_trainer import SupervisedTrainer
from grpo.orchestrator.context import RunContext
from grpo.orchestrator.loop import Batch
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import Start
from grpo.orchestrator.setup import Setup
from grpo.rollout.figures import log_evaluation
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoints, Manifest, is_due
from grpo.storage.lines import all_lines, as_text
from grpo.supervisor import Wait
from grpo.types import PARTLY_WARMED, UNWARMED, DataState

if TYPE_CHECKING:
    from grpo.learner.learner import Learner
    from grpo.orchestrator.engines import Engines

log = logging.getLogger(__name__)

_TOKENS_COMPARED = 1000


class WarmStartCheckpoints:
    """Stores how far the warm start has come. Every method blocks, and is for the learner's thread."""

    def __init__(self, run: RunContext, start: Start, setup: Setup) -> None:
        config = run.config
        assert config.warm_start
        assert setup.warm_start_batches
        self.peak_lr = config.warm_start.lr or config.learner.lr
        self.saved_step = 0
        self._paths = run.folder.paths
        self._checkpoints = Checkpoints(self._paths.warm_start, 1, run.folder.check_still_ours)
        # A demonstration's tokens stand for the system prompt, the tools and the template's arguments.
        tokens = setup.warm_start_batches(1)[0].token_ids[:_TOKENS_COMPARED]
        self._settings = start.settings.stored(Trait.DECIDES_WARM_START) | {"lr": self.peak_lr, "tokens": tokens}
        if config.warm_start.from_answers:
            self._settings |= start.settings.stored(Trait.ORDERS_DATA)

    def resume(self, learner: "Learner") -> int:
        """Loads what an earlier start has warmed with these settings. Returns the policy version of the weights."""
        disk.clear_leftovers(self._paths.warm_start)
        checkpoint = self._checkpoints.newest()
        if checkpoint and all(checkpoint.manifest.settings.get(key, now) == now for key, now in self._settings.items()):
            learner.restore(checkpoint.folder)
            self.saved_step = checkpoint.manifest.position.step
        elif checkpoint:
            log.info("The warm start's settings have changed, so it begins again.")
            disk.remove_folder(self._paths.warm_start)
        kept = [line for line in all_lines(self._paths.warm_start_metrics) if line["step"] <= self.saved_step]
        disk.replace_file(self._paths.warm_start_metrics, as_text(kept))
        return PARTLY_WARMED if self.saved_step else UNWARMED

    def restore_the_reference(self, learner: "Learner") -> None:
        """Makes the warmed model the KL reference again, in a run that resumes after its warm start."""
        checkpoint = self._checkpoints.newest()
        if not checkpoint:
            raise InputError(
                f"{self._paths.warm_start}: is gone, and was the KL reference. Restore it, or set learner.kl_coef=0."
            )
        learner.restore(checkpoint.folder)
        learner.start_anew()

    def save(self, learner: "Learner", step: int) -> None:
        manifest = Manifest(position=DataState(step), settings=self._settings, dtype=learner.dtype_name)
        self._checkpoints.write(manifest, learner.save)
        self._checkpoints.prune(best=None)
        self.saved_step = step
        log.info("Saved step %d of the warm start.", step)


class WarmStart:
    """Is the source of the warm start's batches."""

    step_wait = Wait(
        "a step of the warm start has taken {seconds} s", "Lower warm_start.batch_size.", is_root_cause=True
    )
    wants_the_update = True

    def __init__(
        self, run: RunContext, setup: Setup, engines: "Engines", recorder: Recorder, checkpoints: WarmStartCheckpoints
    ) -> None:
        assert run.config.warm_start
        assert setup.warm_start_batches
        self._run = run
        self._steps = run.config.warm_start.steps
        self._batches = setup.warm_start_batches
        self._engines = engines
        self._evaluation = setup.evaluation(engines.generator, run.supervisor)
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._saved_at = time.monotonic()
        self.trainer = SupervisedTrainer(
            engines.learner, run.config.warm_start, checkpoints.peak_lr, checkpoints.saved_step
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self._evaluation.sets and not self.trainer.step:
            await self._evaluate_the_untouched_model()
        self._run.timer.restart()
        yield
        # AdamW starts anew, as the policy's gradient has another scale.
        await self._run.learner_thread.call(self._engines.learner.start_anew)
        await self._engines.sync_weights(0)

    async def next_batch(self) -> Batch:
        if self.trainer.step >= self._steps:
            return []
        with self._run.supervisor.watch.waiting(self.step_wait):
            return [await self._run.learner_thread.call(self._batches, self.trainer.step + 1)]

    async def finish_step(self, metrics: dict[str, Any]) -> None:
        step = self.trainer.step
        line = {"step": step, **metrics, "step_seconds": self._run.timer.lap()["step_seconds"]}
        await self._run.on_disk(self._write, line)
        counted = f"{step:>{len(str(self._steps))}}/{self._steps}"
        log.info(f"warm start {counted}  loss {metrics['loss']:.3f}  {metrics['trained_tokens']:,} tokens")
        if step == self._steps or is_due(self._run.config.checkpoint, step, time.monotonic() - self._saved_at):
            await self._save()
            self._run.timer.restart()

    async def save(self, has_finished: bool) -> None:
        if not self._run.supervisor.failure:
            await self._save()

    async def _evaluate_the_untouched_model(self) -> None:
        """Scores the weights that the generator began with, as a control."""
        await self._run.set_status(evaluating=True)
        with self._engines.generator_may_run.opened():
            sets = await self._evaluation.run(UNWARMED)
        log_evaluation([of_set.line for of_set in sets], "eval before the warm start  ")
        await self._recorder.record_untouched_evaluation(sets)
        await self._run.set_status(evaluating=False)

    def _write(self, line: dict[str, Any]) -> None:
        with self._run.folder.paths.warm_start_metrics.open("a", encoding="utf-8") as file:
            file.write(as_text([line]))
        self._run.folder.update_status(warm_start_step=line["step"], warm_start_steps=self._steps)

    async def _save(self) -> None:
        if self.trainer.step > self._checkpoints.saved_step:
            with self._run.supervisor.saving("Saving the warm start", self._engines.learner.checkpoint_bytes):
                await self._run.learner_thread.call(self._checkpoints.save, self._engines.learner, self.trainer.step)
            self._saved_at = time.monotonic()
