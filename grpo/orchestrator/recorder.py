"""Judges each step and evaluation, writes it to the run folder off the event loop, and tells those who watch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from grpo.config.root import Config
from grpo.monitor.alarms import Alarms
from grpo.monitor.collapse import Health
from grpo.monitor.console import Console
from grpo.monitor.headline import Headline
from grpo.monitor.metrics import line_of
from grpo.monitor.results import results_by_set
from grpo.monitor.scoreboard import Scoreboard
from grpo.monitor.timing import StepTimer, TimeBreakdown
from grpo.monitor.webhook import Webhook
from grpo.orchestrator.resume import Start
from grpo.rollout.evaluation import Scores
from grpo.storage.lines import Line, all_lines
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Supervisor, Thread, Wait
from grpo.types import DataState, Group

P = ParamSpec("P")
T = TypeVar("T")

_WRITING = Wait("writing to the run folder has taken {seconds} s", "Check the disk of run.dir.")
_IN_ON_STEP = Wait("`on_step` has taken {seconds} s", "Have it return at once.")

OnStep = Callable[[Line], object]


@dataclass
class Recorder:
    scores: Scoreboard
    _config: Config
    _start: Start
    _folder: RunFolder
    _peak_flops: float | None
    _console: Console
    _webhook: Webhook
    _on_step: OnStep | None
    _thread: Thread
    _supervisor: Supervisor

    def __post_init__(self) -> None:
        self.timer, self.totals = StepTimer(), TimeBreakdown()
        self.unwritten: tuple[Line, list[Group]] | None = None  # a step that failed to reach the disk

    async def go_on_from(self, state: DataState, checkpoint: Path | None) -> None:
        """Forgets the steps after this one, at the start and after a rollback."""
        self.state = state  # of the last step that was recorded
        stored = await self._on_disk(self._folder.rewind, state.step, self._start.saved_config, checkpoint)
        lines = [line | {"scoring": self._start.scoring_of_line(line)} for line in stored]
        if lines != stored:
            await self._on_disk(self._folder.write_eval_scores, lines)
        self.scores, self._alarms = replace(self.scores, lines=lines), Alarms(self._config.penalties)
        learner = self._config.learner
        taken = self._alarms.recalling(all_lines(self._folder.paths.metrics), self.scores.comparable)
        self.health = await self._thread.call(Health, learner.rollbacks_allowed > 0, taken, bool(learner.max_rollbacks))
        of_a_mix = all_lines(self._folder.paths.metrics) if self._config.tasks else ()
        self._headline = await self._thread.call(Headline, of_a_mix)
        evaluated = max((line["step"] for line in stored), default=None)
        await self.set_status(state="running", eval_step=evaluated, best_step=self.scores.best_step)

    async def set_status(self, **changes: Any) -> None:
        await self._on_disk(self._folder.update_status, **changes)

    async def check(self, measured: Line, groups: list[Group], step: int, is_last: bool) -> Line:
        """Returns the step's line of metrics, once `health` has judged it."""
        metrics = await self._on_disk(line_of, step, groups, measured, self._peak_flops)
        metrics = self._headline.weighed(metrics)
        self.health.check(metrics, groups, is_last)
        return metrics

    async def record(self, metrics: Line, groups: list[Group], state: DataState) -> None:
        self.state, self.unwritten = state, (metrics, groups)
        await self._on_disk(self._folder.write_step, metrics, groups)
        self.unwritten = None
        self._console.show_step(metrics, groups)
        await self._show_warnings(self._alarms.check(metrics, groups))
        self.totals.add(metrics)
        if self._on_step:
            with self._supervisor.watch.waiting(_IN_ON_STEP):
                await self._thread.call(self._on_step, json.loads(json.dumps(metrics)))  # a copy, as the file has it

    async def record_evaluation(self, sets: list[Scores], scores: Scoreboard) -> None:
        """Writes each set's episodes, and the scoreboard that has their lines."""
        step, groups = self.state.step, {s.line["set"]: s.groups for s in sets}
        await self._on_disk(self._folder.write_eval_episodes, step, groups, in_training=True)
        await self._on_disk(self._folder.write_eval_scores, scores.lines)
        self.scores = scores
        await self.set_status(eval_step=step, best_step=scores.best_step)
        await self._show_warnings(self._alarms.check_evaluation([s.line for s in sets]))

    async def record_untouched_evaluation(self, sets: list[Scores]) -> None:
        """Writes the evaluation that comes before a warm start."""
        lines = self.scores.stamped([of_set.line for of_set in sets])
        await self._on_disk(self._folder.write_untouched_evaluation, lines, {s.line["set"]: s.groups for s in sets})

    def results(self) -> list[str]:
        """Returns a table for each evaluation set, of its last score beside its controls. It reads the disk."""
        untouched = None
        if self._config.warm_start:
            untouched = replace(self.scores, lines=list(all_lines(self._folder.paths.untouched_scores))).comparable
        return results_by_set(self.scores.comparable, untouched)

    async def _show_warnings(self, begun: list[Line]) -> None:
        step = self.state.step
        for warning in begun:
            self._webhook.send("warning", step, f"Step {step}: {warning['message']}", warning=warning)
        if self._alarms.active != self._folder.status.get("warnings"):
            await self.set_status(warnings=self._alarms.active)

    async def _on_disk(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs the work on the disk's thread, so that a stall in it, or behind an earlier call, blames the disk."""
        with self._supervisor.watch.waiting(_WRITING):
            return await self._thread.call(work, *args, **kwargs)
