"""Takes the supervised steps that come before step 1. They have checkpoints of their own, and resume from those.

The last of them stays for the whole run, as its KL reference. All but `run` block, and are for the learner's thread.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo.config import CheckpointConfig, WarmStartConfig
from grpo.data.demonstrations import Demonstrations
from grpo.data.gold_replies import GoldReplies
from grpo.errors import InputError
from grpo.rollout.prompt_source import Order
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoints, is_due
from grpo.storage.lines import all_lines, as_text
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread, Wait
from grpo.types import DataState, TrainingSample

if TYPE_CHECKING:
    from grpo.learner.learner import Learner

log = logging.getLogger(__name__)

UNWARMED, _PARTLY_WARMED = -1, -2  # policy versions, since the warmed model is version 0
_STEP = Wait("a step of the warm start has taken {seconds} s", "Lower warm_start.batch_size.", is_root_cause=True)


class Batches:
    def __init__(
        self,
        rows: Demonstrations | GoldReplies,
        samples_of: Callable[[int], list[TrainingSample]],
        config: WarmStartConfig,
        seed: int,
        room: int | None,
    ) -> None:
        """Renders each row that will be used, for its errors and its length. `room` is the model's context."""
        self._samples_of, self._size, self.longest = samples_of, config.batch_size, 0
        shuffled, self._rows, too_long = Order(range(len(rows)), seed, shuffle=True), list[int](), []
        for row in (shuffled(drawn).prompt_id for drawn in range(len(rows))):
            if len(self._rows) == config.steps * self._size:
                break
            length = max((len(sample.token_ids) for sample in samples_of(row)), default=0)
            if room and length > room:
                too_long.append(row)
            elif length:
                self._rows.append(row)
                self.longest = max(self.longest, length)
        if not self._rows:
            raise InputError(f"warm_start: each row of {rows.name} is over the model's {room} tokens. Shorten them.")
        if too_long:
            message = "Skipping %d demonstrations that are over the model's %d tokens (the first: %s)."
            log.warning(message, len(too_long), room, rows.location(min(too_long)))
        self._order = Order(self._rows, seed, shuffle=True)

    def __call__(self, step: int) -> list[TrainingSample]:
        refs = map(self._order, range((step - 1) * self._size, step * self._size))
        return [sample for ref in refs for sample in self._samples_of(ref.prompt_id)]


@dataclass
class WarmStart:
    _config: WarmStartConfig
    _lr: float
    _batches: Batches
    _settings: dict[str, Any]  # those that decide its result
    _every: CheckpointConfig
    _folder: RunFolder
    _supervisor: Supervisor

    def __post_init__(self) -> None:
        self._checkpoints = Checkpoints(self._folder.paths.warm_start, 1, self._folder.check_still_ours)
        self._step = self._saved_step = 0
        self._saved_at = time.monotonic()

    @property
    def policy_version(self) -> int:
        return _PARTLY_WARMED if self._step else UNWARMED

    def restore(self, learner: "Learner", has_begun: bool) -> None:
        """Loads what an earlier start has warmed. With `has_begun`, the run is past step 0, and needs it all."""
        paths, checkpoint = self._folder.paths, self._checkpoints.newest()
        if has_begun and not checkpoint:
            raise InputError(
                f"{paths.warm_start}: is gone, and was the KL reference. Restore it, or set learner.kl_coef=0."
            )
        disk.clear_leftovers(paths.warm_start)
        if checkpoint and (has_begun or checkpoint.manifest.settings == self._settings):
            learner.restore(checkpoint.folder, 0)
            self._step = self._saved_step = checkpoint.manifest.position.step
        elif checkpoint:
            log.info("The warm start's settings have changed, so it begins again.")
            disk.remove_folder(paths.warm_start)
        if has_begun:
            learner.end_warm_start()
        else:
            kept = [line for line in all_lines(paths.warm_start_metrics) if line["step"] <= self._step]
            disk.replace_file(paths.warm_start_metrics, as_text(kept))

    async def run(self, learner: "Learner", thread: Thread) -> None:
        while self._step < self._config.steps:
            with self._supervisor.watch.waiting(_STEP):
                await thread.call(self._take_step, learner)
            self._supervisor.watch.progress()
            if self._step == self._config.steps or is_due(self._every, self._step, time.monotonic() - self._saved_at):
                with self._supervisor.saving("Saving the warm start"):
                    await thread.call(self.save, learner)
        await thread.call(learner.end_warm_start)

    def save(self, learner: "Learner") -> None:
        if self._step > self._saved_step:
            self._checkpoints.write(DataState(self._step), self._settings, learner.dtype_name, learner.save)
            self._checkpoints.prune(None)
            self._saved_step, self._saved_at = self._step, time.monotonic()
            log.info("Saved step %d of the warm start.", self._step)

    def _take_step(self, learner: "Learner") -> None:
        began, step = time.monotonic(), self._step + 1
        metrics = learner.supervised_step(self._batches(step), self._lr * self._config.lr_factor(step))
        self._step = step
        del metrics["flops"]
        with self._folder.paths.warm_start_metrics.open("a", encoding="utf-8") as file:
            file.write(as_text([{"step": step, **metrics, "step_seconds": time.monotonic() - began}]))
        self._folder.update_status(warm_start_step=step, warm_start_steps=self._config.steps)
        steps = str(self._config.steps)
        log.info(
            f"warm start {step:>{len(steps)}}/{steps}  loss {metrics['loss']:.3f}  {metrics['trained_tokens']:,} tokens"
        )
