"""Judges each step and evaluation, writes it to the run folder off the event loop, and tells those who watch."""

import json
from dataclasses import replace

from grpo.monitor.alarms import Alarms
from grpo.monitor.collapse import Health
from grpo.monitor.headline import Headline
from grpo.monitor.metrics import line_of
from grpo.monitor.notices import Notice
from grpo.monitor.results import log_results
from grpo.monitor.scoreboard import Scoreboard
from grpo.monitor.timing import TimeBreakdown
from grpo.orchestrator.context import RunContext
from grpo.orchestrator.inputs import Inputs
from grpo.orchestrator.resume import Start
from grpo.rollout.evaluation import Scores
from grpo.storage.checkpoints import Checkpoint
from grpo.storage.lines import Line, all_lines
from grpo.storage.run_folder import warnings_up_to
from grpo.supervisor import Wait
from grpo.types import DataState, Group

_IN_ON_STEP = Wait("`on_step` has taken {seconds} s", "Have it return at once.")


class Recorder:
    """Knows the run's history up to the last step that was recorded, and adds to it."""

    def __init__(self, run: RunContext, start: Start, inputs: Inputs, peak_flops: float | None) -> None:
        """Takes the run folder back to the start's step. That blocks on the disk."""
        config = run.config
        self._run = run
        self._folder = run.folder
        self._saved_config = start.saved_config
        self._peak_flops = peak_flops
        fingerprints = {name: rows.fingerprint[:16] for name, rows in inputs.evals.items()}
        self.scores = Scoreboard(config.eval, fingerprints, start.scoring)
        self.totals = TimeBreakdown()
        self.unwritten: tuple[Line, list[Group]] | None = None  # a step that failed to reach the disk
        self.go_on_from(start.state, start.checkpoint)

    def go_on_from(self, state: DataState, checkpoint: Checkpoint | None) -> None:
        """Forgets the steps after this one, at the start and after a rollback. It blocks on the disk."""
        config = self._run.config
        metrics_file = self._folder.paths.metrics
        self.state = state  # of the last step that was recorded
        evaluations = self._folder.rewind(state.step, self._saved_config, checkpoint)
        self.scores = replace(self.scores, lines=evaluations)
        self._alarms = Alarms(config.penalties)
        self._alarms.go_on_with(warnings_up_to(state.step, self._folder.status), state.step)
        steps = self._alarms.recalling(all_lines(metrics_file), self.scores.comparable)
        self.health = Health(config.learner.rollbacks_allowed > 0, steps, bool(config.learner.max_rollbacks))
        self._headline = Headline(config.task_shares, all_lines(metrics_file) if len(config.by_task) > 1 else ())
        evaluated = max((line["step"] for line in evaluations), default=None)
        self._folder.update_status(
            state="running", eval_step=evaluated, best_step=self.scores.best_step, warnings=self._alarms.active
        )

    async def check(self, measured: Line, groups: list[Group], step: int, is_last: bool) -> Line:
        """Returns the step's line of metrics, once `health` has judged it."""
        metrics = await self._run.on_disk(line_of, step, groups, measured, self._peak_flops)
        metrics = self._headline.weighed(metrics)
        self.health.check(metrics, groups, is_last)
        return metrics

    async def record(self, metrics: Line, groups: list[Group], state: DataState) -> None:
        run = self._run
        self.state = state
        self.unwritten = (metrics, groups)
        await run.on_disk(self._folder.write_step, metrics, groups)
        self.unwritten = None
        run.console.show_step(metrics, groups, run.config.learner.steps)
        await self._show_warnings(self._alarms.check(metrics, groups))
        self.totals.add(metrics)
        if run.on_step:
            as_in_the_file = json.loads(json.dumps(metrics))
            with run.supervisor.watch.waiting(_IN_ON_STEP):
                await run.disk_thread.call(run.on_step, as_in_the_file)

    async def record_evaluation(self, sets: list[Scores], scores: Scoreboard) -> None:
        """Writes each set's episodes, and the scoreboard that has their lines."""
        step = self.state.step
        await self._run.on_disk(self._folder.write_eval_episodes, step, _groups_by_set(sets), in_training=True)
        await self._run.on_disk(self._folder.write_eval_scores, scores.lines)
        self.scores = scores
        await self._run.set_status(eval_step=step, best_step=scores.best_step)
        await self._show_warnings(self._alarms.check_evaluation([of_set.line for of_set in sets]))

    async def record_untouched_evaluation(self, sets: list[Scores]) -> None:
        """Writes the evaluation that comes before a warm start."""
        lines = self.scores.stamped([of_set.line for of_set in sets])
        await self._run.on_disk(self._folder.write_untouched_evaluation, lines, _groups_by_set(sets))

    def log_results(self) -> None:
        """Logs each evaluation set's last score beside its controls. It reads the disk."""
        untouched = None
        if self._run.config.warm_start:
            untouched = replace(self.scores, lines=list(all_lines(self._folder.paths.untouched_scores))).comparable
        log_results(self.scores.comparable, untouched)

    def tell_held_back_warnings(self) -> None:
        """Logs and sends the warnings that were waiting for a later step, which will not come."""
        self._send_warnings(self._alarms.tell_the_rest(self.state.step))

    async def _show_warnings(self, news: list[Notice]) -> None:
        self._send_warnings(news)
        if self._alarms.active != self._folder.status["warnings"]:
            await self._run.set_status(warnings=self._alarms.active)

    def _send_warnings(self, news: list[Notice]) -> None:
        step = self.state.step
        for notice in news:
            text = f"Step {step}: {notice.text}"
            self._run.webhook.send("warning", step, text, warning=notice.warnings[0], tasks=notice.tasks)


def _groups_by_set(sets: list[Scores]) -> dict[str, list[Group]]:
    return {of_set.line["set"]: of_set.groups for of_set in sets}
