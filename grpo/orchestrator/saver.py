"""Writes checkpoints of the last step that was recorded, and the final model, off the event loop."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.config import CheckpointConfig
from grpo.orchestrator.recorder import Recorder
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoints, is_due
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Background, Supervisor, Thread
from grpo.types import DataState, Group

if TYPE_CHECKING:
    from grpo.learner.learner import Learner

log = logging.getLogger(__name__)

_UNMEASURED_BYTES_PER_SECOND = 100e6


@dataclass
class Saver:
    _config: CheckpointConfig
    _settings: dict[str, Any]  # those that a resume must not change
    _folder: RunFolder
    _checkpoints: Checkpoints
    _recorder: Recorder
    _learner: "Learner"
    _disk_thread: Thread
    _checkpoint_thread: Thread  # so that a step's metrics don't queue behind an earlier step's checkpoint
    _supervisor: Supervisor

    def __post_init__(self) -> None:
        self.saving = Background(self._supervisor, "writing the run folder")
        self.exported = self._has_lacked_memory = False
        self._longest_save = 0.0
        self.note_saved(self._recorder.state.step)

    @property
    def save_seconds(self) -> float:
        """Returns the longest that a checkpoint has taken, or before the first, a guess for a slow disk."""
        return self._longest_save or self._learner.checkpoint_bytes / _UNMEASURED_BYTES_PER_SECOND

    def note_saved(self, step: int) -> None:
        self._saved_step, self._saved_at = step, time.monotonic()

    async def save_the_start(self) -> None:
        """Gives a rollback somewhere to go before the first step's checkpoint."""
        if self._recorder.health.rolls_back and not await self._disk_thread.call(self._checkpoints.steps):
            await self._write(self._recorder.state, from_snapshot=False)

    async def start_if_due(self) -> None:
        unsaved_seconds = 0 if self.saving.busy else time.monotonic() - self._saved_at
        if is_due(self._config, self._recorder.state.step, unsaved_seconds) and not self._recorder.health.collapse:
            await self.start()

    async def start(self) -> None:
        """Begins a checkpoint, and returns once the weights may change again, which is mostly at once.

        Only one snapshot is held, so it first waits for an earlier checkpoint that is still being written.
        """
        await self.saving.result()
        if (state := self._recorder.state).step <= self._saved_step:
            return
        with self._supervisor.saving(f"Saving step {state.step}"):
            has_snapshot = await self._checkpoint_thread.call(self._learner.take_snapshot)
        if has_snapshot:
            self.saving.start(self._write(state, from_snapshot=True))
            return
        if not self._has_lacked_memory:
            self._has_lacked_memory = True
            message = (
                "Steps wait for checkpoints, as a snapshot (%.1f GB) would take over half of the free host memory."
            )
            log.info(message, self._learner.checkpoint_bytes / 1e9)
        await self.save()

    async def save(self) -> None:
        """Returns when the last step that was recorded has a checkpoint on the disk."""
        await self.saving.wait()
        step = (state := self._recorder.state).step
        if step > self._saved_step or (step and step not in await self._disk_thread.call(self._checkpoints.steps)):
            await self._write(state, from_snapshot=False)

    async def prune(self) -> None:
        recorder, health = self._recorder, self._recorder.health
        # A failure may be the last weights' doing.
        unproven = health.unproven_step or (recorder.state.step if self._supervisor.failure else None)
        if self.exported:  # the run has finished, and no rollback can come
            unproven = None
        await self._disk_thread.call(self._checkpoints.prune, recorder.scores.best_step, health.doubted_step, unproven)

    async def finish(self, unfinished: list[Group], export: bool) -> None:
        """Saves the last step, unless the weights and the record disagree on which it is."""
        await self.saving.wait()
        if await self._disk_thread.call(self._folder.is_gone):
            return
        health, step = self._recorder.health, self._recorder.state.step
        # The starting weights were saved only to roll back to. A resume needs them if it must keep a lowered rate.
        if export or not (self._folder.status["rollbacks"] or health.doubted_step):
            await self._disk_thread.call(self._checkpoints.remove, 0)
        if self._learner.step != step:
            log.warning("Step %d did not finish whole, so it can't be saved.", self._learner.step)
            return
        if (health.rolls_back and health.collapse) or (health.jump and self._supervisor.failure):
            log.warning("Step %d is not saved, as the model may have collapsed by then.", step)
        elif not health.has_only_skipped:
            await self.save()
        if export:
            with self._supervisor.saving("Writing the model"):
                await self._disk_thread.call(self._export)
            self.exported = True
            await self.prune()
        if unfinished:
            path = self._folder.paths.unfinished_step
            await self._disk_thread.call(self._folder.write_episodes, path, unfinished)
            log.info("The episodes that were dropped since the last step are in %s.", path)

    async def _write(self, state: DataState, from_snapshot: bool) -> None:
        def save(folder: Path) -> None:
            self._learner.save(folder, from_snapshot)
            if (unwritten := self._recorder.unwritten) and unwritten[0]["step"] == state.step:
                self._folder.rescue_step(folder, *unwritten)

        began, dtype = time.monotonic(), self._learner.dtype_name
        log.debug("Saving step %d.", state.step)
        with self._supervisor.saving(f"Saving step {state.step}"):
            path = await self._checkpoint_thread.call(self._checkpoints.write, state, self._settings, dtype, save)
            await self.prune()
            await self._recorder.set_status(checkpoint_step=state.step or None)
        self.note_saved(state.step)
        self._longest_save = max(self._longest_save, seconds := self._saved_at - began)
        if state.step:
            log.info("Saved %s in %.1f s.", path.relative_to(self._folder.path), seconds)

    def _export(self) -> None:
        folder, policy = self._folder, self._learner.policy
        if policy.can_export_adapter():
            with disk.replacing_folder(folder.paths.adapter, folder.check_still_ours) as unfinished:
                policy.export_adapter(unfinished)
        with disk.replacing_folder(folder.paths.model, folder.check_still_ours) as unfinished:
            policy.export(unfinished)
