"""Takes a run that has collapsed back to its last good checkpoint, as a resume would, with a lower learning rate."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo.errors import RunError
from grpo.monitor.collapse import LOWER_LR, Collapse
from grpo.orchestrator.context import RunContext
from grpo.orchestrator.recorder import Recorder
from grpo.orchestrator.resume import Start, mix_at, state_after
from grpo.rollout.mix import Mix
from grpo.rollout.task import Task

if TYPE_CHECKING:
    from grpo.learner.policy_trainer import PolicyTrainer

log = logging.getLogger(__name__)


def peak_lr_after_rollbacks(run: RunContext) -> float:
    """Returns the learning rate to start with. A lowered one outlasts a resume, unless the user has set another."""
    status = run.folder.status
    if not status["rollbacks"] or status["lr_before_rollbacks"] != run.config.learner.lr:
        return run.config.learner.lr
    lr: float = status["rollbacks"][-1]["lr"]
    log.info("The learning rate stays at %g, as the last rollback left it.", lr)
    return lr


@dataclass
class Rollbacks:
    """Takes and counts a run's rollbacks. The status holds the count, so that it outlasts a resume."""

    _run: RunContext
    _start: Start
    _tasks: list[Task]
    _recorder: Recorder
    _trainer: "PolicyTrainer"

    @property
    def _done(self) -> list[dict[str, Any]]:
        return list(self._run.folder.status["rollbacks"])

    def check_is_allowed(self, collapse: Collapse) -> None:
        """Raises the collapse as the run's failure, unless a rollback is left."""
        allowed = self._run.config.learner.rollbacks_allowed
        cure = f"{LOWER_LR}, or raise learner.max_rollbacks."
        if not allowed:
            raise RunError(f"{collapse.cause} {collapse.cure or cure}")
        if len(self._done) >= allowed:
            cure = f"Read the last episodes, and check the rewards. {cure}"
            raise RunError(
                f"{collapse.cause} The run has no rollback left of its {allowed}, and the learning rate is down to "
                f"{self._trainer.peak_lr:g}. {collapse.cure or cure}"
            )

    async def take(self, collapse: Collapse) -> Mix:
        """Puts the learner and the run folder back, and returns the data as it stood. Nothing else may use them."""
        run = self._run
        config = run.config
        from_step = self._trainer.step
        lowered = min(self._trainer.peak_lr * collapse.lr_factor, collapse.highest_lr)
        lr = float(f"{lowered:.6g}")
        with run.supervisor.saving("Going back to a checkpoint", self._trainer.learner.checkpoint_bytes):
            checkpoint = await run.learner_thread.call(run.checkpoints.newest_before, collapse.doubted_step)
            changes = self._start.settings.changes_since(checkpoint.manifest.settings)  # it may be from before a resume
            mix = mix_at(state_after(changes, checkpoint.manifest.position, config), self._tasks, config)
            step = checkpoint.manifest.position.step
            rollback = {"from_step": from_step, "to_step": step, "lr": lr}
            # The status comes first, so that a kill from here on can't undo the count or the lower rate.
            await run.set_status(
                rollbacks=[*self._done, rollback],
                lr_before_rollbacks=config.learner.lr,
                step=step,
                checkpoint_step=step,
            )
            await run.learner_thread.call(run.checkpoints.remove_after, step)
            await run.learner_thread.call(self._trainer.go_back, checkpoint.folder, step, lr)
            await run.on_disk(self._recorder.go_on_from, mix.state(step), checkpoint)
        text = (
            f"{collapse.cause} Going back from step {from_step} to step {step}, with a learning rate of {lr:g} "
            f"(rollback {len(self._done)} of {config.learner.rollbacks_allowed})."
        )
        log.warning("%s", text)
        run.webhook.send("rollback", from_step, text, rollback=rollback)
        return mix
