"""Writes each step's metrics and episodes, evaluations, checkpoints and the final model, off the event loop."""

import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from grpo.config import CheckpointConfig, EvalConfig
from grpo.monitor import metrics as step_metrics
from grpo.monitor.alarms import Alarms
from grpo.monitor.collapse import Health
from grpo.monitor.console import Console, seconds_per_step
from grpo.monitor.timing import StepTimer, TimeBreakdown
from grpo.monitor.webhook import Webhook
from grpo.orchestrator.resume import Start
from grpo.rollout.evaluation import Scores, describe
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.lines import all_lines
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Background, Supervisor, Thread, Wait
from grpo.types import DataState, Group

if TYPE_CHECKING:
    from grpo.learner.learner import Learner

log = logging.getLogger(__name__)

_WRITING = Wait("writing to the run folder has taken {seconds} s", "Check the disk of run.dir.")
_IN_ON_STEP = Wait("`on_step` has taken {seconds} s", "Have it return at once.")
_UNMEASURED_BYTES_PER_SECOND = 100e6

OnStep = Callable[[dict[str, Any]], object]


@dataclass
class Recorder:
    _config: CheckpointConfig
    _folder: RunFolder
    _checkpoints: Checkpoints
    _start: Start
    _fingerprints: dict[str, str]  # of each evaluation set's rows
    _eval: EvalConfig
    _penalties: dict[str, set[str]]
    _saved_config: str
    _rolls_back: bool
    _learner: "Learner"
    _console: Console
    _webhook: Webhook
    _thread: Thread
    _checkpoint_thread: Thread  # so that a step's metrics don't queue behind an earlier step's checkpoint
    _supervisor: Supervisor
    _on_step: OnStep | None

    def __post_init__(self) -> None:
        self.timer, self.totals = StepTimer(), TimeBreakdown()
        self.saving = Background(self._supervisor, "writing the run folder")
        self.exported = self._has_lacked_memory = False
        self._save_seconds = 0.0
        self._unwritten: tuple[dict[str, Any], list[Group]] | None = None  # a step that failed to reach the disk

    @property
    def save_seconds(self) -> float:
        """Returns the longest that a checkpoint has taken, or before the first, a guess for a slow disk."""
        return self._save_seconds or self._learner.checkpoint_bytes / _UNMEASURED_BYTES_PER_SECOND

    async def go_on_from(self, state: DataState, checkpoint: Path | None) -> None:
        """Forgets the steps after this one, at the start and after a rollback."""
        self._state = state  # of the last step that was recorded
        self._saved_step, self._saved_at = state.step, time.monotonic()
        lines = await self._thread.call(self._folder.rewind, state.step, self._saved_config, checkpoint)
        self._alarms = Alarms(self._penalties)
        # An earlier release's lines don't say which rewards gave them. It was those of its checkpoint.
        self._evaluations: list[dict[str, Any]] = [
            line | {"scoring": line.get("scoring", self._start.earlier_scoring)} for line in lines
        ]
        if self._evaluations != lines:
            await self._thread.call(self._folder.write_eval_scores, self._evaluations)
        taken = self._alarms.recalling(
            all_lines(self._folder.paths.metrics), filter(self._is_comparable, self._evaluations)
        )
        self.health = await self._thread.call(Health, self._rolls_back, taken)
        evaluated = max((line["step"] for line in self._evaluations), default=None)
        await self.set_status(state="running", eval_step=evaluated, best_step=self._best_step(self._evaluations))

    async def save_the_start(self) -> None:
        """Gives a rollback somewhere to go before the first step's checkpoint."""
        if self._rolls_back and not await self._thread.call(self._checkpoints.steps):
            await self._write_checkpoint(self._state, from_snapshot=False)

    async def set_status(self, **changes: Any) -> None:
        with self._supervisor.watch.waiting(_WRITING):
            await self._thread.call(self._folder.update_status, **changes)

    async def check(self, measured: dict[str, Any], groups: list[Group], step: int, is_last: bool) -> dict[str, Any]:
        """Returns the step's line of metrics, once `health` has judged it."""
        measured["tokens_per_second"] = measured["trained_tokens"] / (seconds := seconds_per_step([measured]))
        flops, peak = measured.pop("flops"), self._learner.peak_flops
        measured["mfu"] = flops / seconds / peak if peak else None
        with self._supervisor.watch.waiting(_WRITING):
            metrics = await self._thread.call(_metrics_of, step, measured, groups)
        self.health.check(metrics, groups, is_last)
        return metrics

    async def record(self, metrics: dict[str, Any], groups: list[Group], state: DataState) -> None:
        self._state, self._unwritten = state, (metrics, groups)
        with self._supervisor.watch.waiting(_WRITING):
            await self._thread.call(self._folder.write_step, metrics, groups)
        self._unwritten = None
        self._console.show_step(metrics, groups)
        await self._show_warnings(self._alarms.check(metrics, groups))
        self.totals.add(metrics)
        if self._on_step:
            with self._supervisor.watch.waiting(_IN_ON_STEP):
                await self._thread.call(self._on_step, json.loads(json.dumps(metrics)))  # a copy, as the file has it
        every, minutes = self._config.every, self._config.every_minutes
        is_time = minutes and time.monotonic() - self._saved_at > 60 * minutes and not self.saving.busy
        if ((every and state.step % every == 0) or is_time) and not self.health.collapse:
            await self.start_checkpoint()

    def has_evaluated(self, step: int) -> bool:
        return set(self._fingerprints) <= {
            line["set"] for line in self._evaluations if line["step"] == step and self._is_comparable(line)
        }

    async def record_evaluation(self, scores: list[Scores]) -> None:
        """Writes the scores. A best step is saved first, so after a kill between the two it is evaluated again."""
        step, scoring = self._state.step, self._start.scoring
        lines = [s.line | {"fingerprint": self._fingerprints[s.line["set"]], "scoring": scoring} for s in scores]
        for line in lines:
            log.info("eval at step %d  %s", step, describe(line))
        evaluations = [line for line in self._evaluations if line["step"] != step] + lines
        if (best := self._best_step(evaluations)) == step:
            await self._checkpoint()
        with self._supervisor.watch.waiting(_WRITING):
            groups = {s.line["set"]: s.groups for s in scores}
            await self._thread.call(self._folder.write_eval_episodes, step, groups, in_training=True)
            await self._thread.call(self._folder.write_eval_scores, evaluations)
        self._evaluations = evaluations
        await self.set_status(eval_step=step, best_step=best)
        with self._supervisor.saving("Removing old checkpoints"):
            await self._prune()
        await self._show_warnings(self._alarms.check_evaluation(lines))

    async def start_checkpoint(self) -> None:
        """Saves the last step that was recorded. It returns once the weights may change again, which is mostly at once.

        Only one snapshot is held, so it first waits for an earlier checkpoint that is still being written.
        """
        await self.saving.result()
        if (state := self._state).step <= self._saved_step:
            return
        with self._supervisor.saving(f"Saving step {state.step}"):
            has_snapshot = await self._checkpoint_thread.call(self._learner.take_snapshot)
        if has_snapshot:
            self.saving.start(self._write_checkpoint(state, from_snapshot=True))
            return
        if not self._has_lacked_memory:
            self._has_lacked_memory = True
            message = (
                "Steps wait for checkpoints, as a snapshot (%.1f GB) would take over half of the free host memory."
            )
            log.info(message, self._learner.checkpoint_bytes / 1e9)
        await self._checkpoint()

    async def _checkpoint(self) -> None:
        """Returns when the last step that was recorded has a checkpoint on the disk."""
        await self.saving.wait()
        step = self._state.step
        if step > self._saved_step or (step and step not in await self._thread.call(self._checkpoints.steps)):
            await self._write_checkpoint(self._state, from_snapshot=False)

    async def _write_checkpoint(self, state: DataState, from_snapshot: bool) -> None:
        def save(folder: Path) -> None:
            self._learner.save(folder, from_snapshot)
            if self._unwritten and self._unwritten[0]["step"] == state.step:
                self._folder.rescue_step(folder, *self._unwritten)

        began, checkpoints = time.monotonic(), self._checkpoints
        log.debug("Saving step %d.", state.step)
        with self._supervisor.saving(f"Saving step {state.step}"):
            settings, dtype = self._start.settings, self._learner.dtype_name
            path = await self._checkpoint_thread.call(checkpoints.write, state, settings, dtype, save)
            await self._prune()
            await self.set_status(checkpoint_step=state.step)
        self._saved_step, self._saved_at = state.step, time.monotonic()
        self._save_seconds = max(self._save_seconds, self._saved_at - began)
        log.info("Saved %s in %.1f s.", path.relative_to(self._folder.path), self._saved_at - began)

    async def _prune(self) -> None:
        best, health = self._best_step(self._evaluations), self.health
        # A failure may be the last weights' doing.
        unproven = health.unproven_step or (self._state.step if self._supervisor.failure else None)
        await self._thread.call(self._checkpoints.prune, best, health.doubted_step, unproven)

    async def finish(self, unfinished: list[Group], export: bool) -> None:
        """Saves the last step, unless the weights and the record disagree on which it is."""
        await self.saving.wait()
        if await self._thread.call(self._folder.is_gone):
            return
        health = self.health
        if self._learner.step != self._state.step:
            log.warning("Step %d did not finish whole, so it can't be saved.", self._learner.step)
            return
        if (self._rolls_back and health.collapse) or (health.jump and self._supervisor.failure):
            log.warning("Step %d is not saved, as the model may have collapsed by then.", self._state.step)
        elif not health.has_only_skipped:
            await self._checkpoint()
        if export:
            with self._supervisor.saving("Writing the model"):
                await self._thread.call(self._export)
            self.exported = True
        if unfinished:
            path = self._folder.paths.unfinished_step
            await self._thread.call(self._folder.write_episodes, path, unfinished)
            log.info("The episodes that were dropped since the last step are in %s.", path)

    @property
    def has_stopped_improving(self) -> bool:
        """Says whether eval.patience evaluations have followed the best one, which may be that before training."""
        scores = self._scores(self._evaluations)
        best = max(scores, key=scores.__getitem__, default=0)
        return sum(step > best for step in scores) >= (self._eval.patience or math.inf)

    def _best_step(self, evaluations: list[dict[str, Any]]) -> int | None:
        """Returns the first of the best trained steps."""
        scores = self._scores(evaluations) if self._config.keep_best else {}
        return max(filter(None, scores), key=scores.__getitem__, default=None)

    def _scores(self, evaluations: list[dict[str, Any]]) -> dict[int, float]:
        """Returns the mean score of each step that was scored on all of the current sets."""
        rewards: dict[int, list[float]] = {}
        for line in evaluations:
            score = line["rewards"].get(self._eval.metric, line["reward"])  # in a mix, not every task has that reward
            if self._is_comparable(line) and score is not None:
                rewards.setdefault(line["step"], []).append(score)
        return {step: fmean(scores) for step, scores in rewards.items() if len(scores) == len(self._fingerprints)}

    def _is_comparable(self, line: dict[str, Any]) -> bool:
        """Says whether the line is of a current set's rows under the current rewards. A resume may change either."""
        same_rows = line["set"] in self._fingerprints and line.get("fingerprint") == self._fingerprints[line["set"]]
        return same_rows and bool(line["scoring"] == self._start.scoring)

    async def _show_warnings(self, begun: list[dict[str, Any]]) -> None:
        step = self._state.step
        for warning in begun:
            self._webhook.send("warning", step, f"Step {step}: {warning['message']}", warning=warning)
        if self._alarms.active != self._folder.status.get("warnings"):
            await self.set_status(warnings=self._alarms.active)

    def _export(self) -> None:
        folder, policy = self._folder, self._learner.policy
        if policy.can_export_adapter():
            with disk.replacing_folder(folder.paths.adapter, folder.check_still_ours) as unfinished:
                policy.export_adapter(unfinished)
        with disk.replacing_folder(folder.paths.model, folder.check_still_ours) as unfinished:
            policy.export(unfinished)


def _metrics_of(step: int, measured: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    metrics = step_metrics.of_groups(step, groups) | measured
    metrics["tasks"] = step_metrics.by_task(groups, measured["tasks"])
    return metrics
