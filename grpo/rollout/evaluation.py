"""Scores one version of the weights on the evaluation sets."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from grpo.config import EvalConfig
from grpo.errors import shorten
from grpo.generator.protocol import Generator
from grpo.rollout.advantages import penalize_truncation
from grpo.rollout.baselines import Baselines
from grpo.rollout.figures import Score, mean_and_error, summarize, with_the_unscored
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Supervisor
from grpo.types import EVALUATION_EPOCH, Episode, Group, PromptRef


@dataclass(frozen=True)
class EvaluationSet:
    """Holds some prompts to evaluate a task on."""

    name: str
    task: Task  # with the set's prompts, and the evaluations' sampling settings
    baselines: Baselines | None  # if the task has gold values


@dataclass(frozen=True)
class Scores:
    """Holds one set's evaluation."""

    line: dict[str, Any]  # for eval.jsonl
    groups: list[Group]


@dataclass(frozen=True)
class Evaluation:
    """Plays and scores every prompt of the evaluation sets. The stall watch ends one in which no prompt finishes."""

    sets: list[EvaluationSet]
    generator: Generator
    config: EvalConfig
    episodes_in_flight: int
    save_tokens: bool
    supervisor: Supervisor

    async def run(self, step: int) -> list[Scores]:
        """Scores every set. The generator has the weights of this step, and must keep them until this returns."""
        return [await self._score(eval_set, step) for eval_set in self.sets]

    async def _score(self, eval_set: EvaluationSet, step: int) -> Scores:
        began = time.monotonic()
        groups: list[Group] = []
        lengths: list[int] = []
        right_in_any_form: set[int] = set()  # the ids of those episodes

        def take(group: Group) -> None:
            assert group.policy_version == step, "the weights changed during an evaluation"
            groups.append(group)
            penalize_truncation(group.episodes, eval_set.task.settings)
            for episode in group.episodes:
                lengths.append(episode.sampled_tokens)
                baselines = eval_set.baselines
                if baselines and not episode.is_penalized and baselines.is_right_in_any_form(group, episode):
                    right_in_any_form.add(id(episode))
                if not self.save_tokens:  # a whole set is held in memory
                    episode.completions = []
            self.supervisor.watch.progress()

        await self._roll_out_each_prompt(eval_set.task, step, take)
        groups.sort(key=lambda group: group.id)
        eval_set.task.scorer.penalize_within(groups)
        line = {"step": step, "set": eval_set.name, "task": eval_set.task.name}
        line |= self._figures(eval_set, groups, right_in_any_form)
        line |= {"completion_tokens": fmean(lengths), "seconds": time.monotonic() - began}
        return Scores(line, groups)

    async def _roll_out_each_prompt(self, task: Task, step: int, take: Callable[[Group], None]) -> None:
        refs = [PromptRef(EVALUATION_EPOCH, prompt_id, task=task.name) for prompt_id in task.prompts.usable_ids]
        requests = [RolloutRequest(number, ref, step) for number, ref in enumerate(refs)]
        at_once = math.ceil(self.episodes_in_flight / task.settings.group_size)
        first_prompts = await task.tokenize(requests[:at_once])  # so that they reach the generator together
        waiting = iter(requests)

        async def work() -> None:
            for request in waiting:
                if request.group_id < at_once:
                    prompt = first_prompts[request.group_id]
                else:
                    [prompt] = await task.tokenize([request])
                take(await task.roll_out(request, prompt, self.generator))

        workers = [self.supervisor.spawn("evaluation", work()) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            await self.supervisor.cancel(*workers)

    def _figures(self, eval_set: EvaluationSet, groups: list[Group], right_in_any_form: set[int]) -> dict[str, Any]:
        task = eval_set.task
        metric = self.config.metric
        pass_reward = self.config.pass_reward
        if not any(metric in episode.rewards for group in groups for episode in group.episodes):
            metric = None  # it is another task's
        score = Score(task.scorer.weights_in_the_score, task.settings.truncated == "penalize")
        if metric:
            score = Score({metric: 1.0})
        figures = summarize(groups, pass_reward, score) | {"metric": metric}
        baselines = eval_set.baselines
        if not baselines:
            return figures

        def lenient_score(episode: Episode) -> float | None:
            value = score(episode)
            return max(value or 0.0, pass_reward) if id(episode) in right_in_any_form else value

        lenient = mean_and_error(with_the_unscored(groups, lenient_score))
        figures["lenient_score"], figures["lenient_score_stderr"] = lenient
        values = [score(episode) or 0.0 for group in groups for episode in group.episodes]
        if any(0 < value < pass_reward - 1e-9 for value in values):
            return figures  # the commonest answer might earn a part of the score on rows where it is wrong
        commonest = mean_and_error([[pass_reward * baselines.commonest_is_right(group)] for group in groups])
        figures["commonest_score"], figures["commonest_score_stderr"] = commonest
        return figures | {"commonest_answer": shorten(baselines.commonest_answer, 60)}
