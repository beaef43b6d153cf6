"""Writes checkpoints of the last step that was recorded, and the final model, off the event loop."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.orchestrator.context import RunContext
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import Start
from grpo.storage import disk
from grpo.storage.checkpoints import is_due
from grpo.types import DataState, Group

if TYPE_CHECKING:
    from grpo.learner.policy_trainer import PolicyTrainer

log = logging.getLogger(__name__)

_UNMEASURED_BYTES_PER_SECOND = 100e6


class Saver:
    """Decides when a checkpoint is written and which ones stay. It writes from a snapshot, beside the next steps."""

    def __init__(self, run: RunContext, start: Start, recorder: Recorder, trainer: "PolicyTrainer") -> None:
        self.exported = False
        self._run = run
        self._start = start
        self._recorder = recorder
        self._trainer = trainer
        self._learner = trainer.learner
        self._checkpoints = run.checkpoints
        self._saving = run.jobs.saving
        self._has_lacked_memory = False
        self._longest_save = 0.0
        self.note_saved(start.state.step)

    @property
    def save_seconds(self) -> float:
        """Returns the longest that a checkpoint has taken, or before the first, a guess for a slow disk."""
        return self._longest_save or self._learner.checkpoint_bytes / _UNMEASURED_BYTES_PER_SECOND

    def note_saved(self, step: int) -> None:
        self._saved_step = step
        self._saved_at = time.monotonic()

    async def save_the_start(self) -> None:
        """Gives a rollback somewhere to go before the first step's checkpoint."""
        if self._recorder.health.rolls_back and not await self._saved_steps():
            await self._write(self._recorder.state, from_snapshot=False)

    async def start_if_due(self) -> None:
        if self._recorder.health.collapse:
            return
        unsaved_seconds = 0 if self._saving.busy else time.monotonic() - self._saved_at
        if is_due(self._run.config.checkpoint, self._recorder.state.step, unsaved_seconds):
            await self.start()

    async def start(self) -> None:
        """Begins a checkpoint, and returns once the weights may change again, which is mostly at once.

        Only one snapshot is held, so it first waits for an earlier checkpoint that is still being written.
        """
        await self._saving.result()
        state = self._recorder.state
        if state.step <= self._saved_step:
            return
        with self._run.supervisor.saving(f"Saving step {state.step}", self._learner.snapshot_bytes):
            has_snapshot = await self._run.checkpoint_thread.call(self._learner.take_snapshot)
        if has_snapshot:
            self._saving.start(self._write(state, from_snapshot=True))
            return
        if not self._has_lacked_memory:
            self._has_lacked_memory = True
            message = (
                "Steps wait for checkpoints, as a snapshot (%.1f GB) would take over half of the free host memory."
            )
            log.info(message, self._learner.snapshot_bytes / 1e9)
        await self.save()

    async def save(self) -> None:
        """Returns when the last step that was recorded has a checkpoint on the disk."""
        await self._saving.wait()
        state = self._recorder.state
        if state.step > self._saved_step or (state.step and state.step not in await self._saved_steps()):
            await self._write(state, from_snapshot=False)

    async def prune(self) -> None:
        health = self._recorder.health
        unproven = health.unproven_step
        if not unproven and self._run.supervisor.failure:  # which may be the last weights' doing
            unproven = self._recorder.state.step
        if self.exported:  # the run has finished, and no rollback can come
            unproven = None
        best = self._recorder.scores.best_step
        await self._run.disk_thread.call(self._checkpoints.prune, best, health.doubted_step, unproven)

    async def finish(self, unfinished: list[Group], export: bool) -> None:
        """Saves the last step, unless the weights and the record disagree on which it is."""
        run = self._run
        await self._saving.wait()
        if await run.disk_thread.call(run.folder.is_gone):
            return
        health = self._recorder.health
        step = self._recorder.state.step
        # The starting weights were saved only to roll back to. A resume needs them if it must keep a lowered rate.
        if export or not (run.folder.status["rollbacks"] or health.doubted_step):
            await run.disk_thread.call(self._checkpoints.remove, 0)
        if self._trainer.step != step:
            log.warning("Step %d did not finish whole, so it can't be saved.", self._trainer.step)
            return
        if (health.rolls_back and health.collapse) or (health.jump and run.supervisor.failure):
            log.warning("Step %d is not saved, as the model may have collapsed by then.", step)
        elif not health.has_only_skipped:
            await self.save()
        if export:
            with run.supervisor.saving("Writing the model", self._learner.weights.skeleton.get_memory_footprint()):
                await run.disk_thread.call(self._export)
            self.exported = True
            await self.prune()
        if unfinished:
            path = run.folder.paths.unfinished_step
            await run.disk_thread.call(run.folder.write_episodes, path, unfinished)
            log.info("The episodes that were dropped since the last step are in %s.", path)

    async def _saved_steps(self) -> list[int]:
        return await self._run.disk_thread.call(self._checkpoints.steps)

    async def _write(self, state: DataState, from_snapshot: bool) -> None:
        run = self._run

        def save(folder: Path) -> None:
            self._learner.save(folder, from_snapshot)
            unwritten = self._recorder.unwritten  # read once, as the event loop may change it
            if unwritten:
                metrics, groups = unwritten
                if metrics["step"] == state.step:
                    run.folder.rescue_step(folder, metrics, groups)

        began = time.monotonic()
        manifest = self._start.manifest(state, self._learner.dtype_name)
        log.debug("Saving step %d.", state.step)
        with run.supervisor.saving(f"Saving step {state.step}", self._learner.checkpoint_bytes):
            checkpoint = await run.checkpoint_thread.call(self._checkpoints.write, manifest, save)
            await self.prune()
            await run.set_status(checkpoint_step=state.step or None)
        self.note_saved(state.step)
        seconds = self._saved_at - began
        self._longest_save = max(self._longest_save, seconds)
        if state.step:
            log.info("Saved %s in %.1f s.", checkpoint.folder.relative_to(run.folder.path), seconds)

    def _export(self) -> None:
        folder = self._run.folder
        policy = self._learner.policy
        if policy.can_export_adapter():
            with disk.replacing_folder(folder.paths.adapter, folder.check_still_ours) as unfinished:
                policy.export_adapter(unfinished)
        with disk.replacing_folder(folder.paths.model, folder.check_still_ours) as unfinished:
            policy.export(unfinished)
