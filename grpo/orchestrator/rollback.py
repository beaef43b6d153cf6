"""Takes a run that has collapsed back to its last good checkpoint, as a resume would, with a lower learning rate."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo.config import LearnerConfig
from grpo.errors import RunError
from grpo.monitor.collapse import LOWER_LR, Collapse
from grpo.monitor.webhook import Webhook
from grpo.orchestrator.recorder import Recorder
from grpo.rollout.mix import Mix
from grpo.storage.checkpoints import Checkpoint, Checkpoints
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread

if TYPE_CHECKING:
    from grpo.learner.learner import Learner

log = logging.getLogger(__name__)


@dataclass
class Rollbacks:
    _config: LearnerConfig
    _folder: RunFolder
    _checkpoints: Checkpoints
    _mix_at: Callable[[Checkpoint], Mix]
    _learner: "Learner"
    _thread: Thread  # the learner's
    _recorder: Recorder
    _webhook: Webhook
    _supervisor: Supervisor

    def __post_init__(self) -> None:
        # A lowered rate outlasts a resume, unless the user has set another one since.
        if self._done and self._folder.status.get("lr_before_rollbacks") == self._config.lr:
            self._learner.peak_lr = self._done[-1]["lr"]
            log.info("The learning rate stays at %g, as the last rollback left it.", self._learner.peak_lr)

    @property
    def _done(self) -> list[dict[str, Any]]:
        return list(self._folder.status["rollbacks"])

    def check_is_allowed(self, collapse: Collapse) -> None:
        """Raises the collapse as the run's failure, unless a rollback is left."""
        if not (allowed := self._config.rollbacks_allowed):
            raise RunError(f"{collapse.cause} {collapse.cure or f'{LOWER_LR}, or raise learner.max_rollbacks.'}")
        if len(self._done) >= allowed:
            cure = f"Read the last episodes, and check the rewards. {LOWER_LR}, or raise learner.max_rollbacks."
            raise RunError(
                f"{collapse.cause} The run has no rollback left of its {allowed}, and the learning rate is down to "
                f"{self._learner.peak_lr:g}. {collapse.cure or cure}"
            )

    async def take(self, collapse: Collapse) -> Mix:
        """Puts the learner and the run folder back, and returns the data as it stood. Nothing else may use them."""
        learner, from_step = self._learner, self._learner.step
        with self._supervisor.saving("Going back to a checkpoint"):
            checkpoint = await self._thread.call(self._checkpoints.newest_before, collapse.doubted_step)
            mix, step = self._mix_at(checkpoint), checkpoint.manifest.position.step
            learner.peak_lr = lr = float(f"{min(learner.peak_lr * collapse.lr_factor, collapse.highest_lr):.6g}")
            # The status comes first, so that a kill from here on can't undo the count or the lower rate.
            rollback = {"from_step": from_step, "to_step": step, "lr": lr}
            await self._recorder.set_status(
                rollbacks=[*self._done, rollback], lr_before_rollbacks=self._config.lr, step=step, checkpoint_step=step
            )
            await self._thread.call(self._checkpoints.remove_after, step)
            await self._thread.call(learner.restore, checkpoint.folder, step)
            await self._recorder.go_on_from(mix.state(step), checkpoint.folder)
        text = (
            f"{collapse.cause} Going back from step {from_step} to step {step}, with a learning rate of {lr:g} "
            f"(rollback {len(self._done)} of {self._config.rollbacks_allowed})."
        )
        log.warning("%s", text)
        self._webhook.send("rollback", from_step, text, rollback=rollback)
        return mix
