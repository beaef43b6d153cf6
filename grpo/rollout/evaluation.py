"""Scores one version of the weights on the evaluation sets."""

import asyncio
import math
import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from grpo.config import EvalConfig
from grpo.errors import RunError, shorten
from grpo.generator.protocol import Generator
from grpo.rollout.advantages import penalize_truncation
from grpo.rollout.figures import Score, mean_and_error, summarize, with_the_unscored
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Supervisor, clock
from grpo.types import EVALUATION_EPOCH, ONLY_TASK, Episode, Group, PromptRef


@dataclass(frozen=True)
class Scores:
    line: dict[str, Any]  # for eval.jsonl
    groups: list[Group]


@dataclass(frozen=True)
class Evaluation:
    tasks: list[Task]
    generator: Generator
    config: EvalConfig
    episodes_in_flight: int
    save_tokens: bool
    supervisor: Supervisor
    is_mix: bool = False  # if so, each set's name begins with its task's

    async def run(self, step: int) -> list[Scores]:
        """Scores every set. The generator has the weights of this step, and must keep them until this returns."""
        try:
            async with clock.timeout(self.config.timeout) as bound:
                return [await self._score(task, step) for task in self.tasks]
        except TimeoutError:
            if not bound.expired():
                raise
            raise RunError(
                f"The evaluation at step {max(step, 0)} took over {self.config.timeout:g} s. "
                "Raise eval.timeout, lower eval.samples, or give a set a `limit`."
            ) from None

    async def _score(self, task: Task, step: int) -> Scores:
        began, groups, lengths = time.monotonic(), list[Group](), list[int]()
        right_in_any_form: set[int] = set()  # the ids of those episodes
        of_task = task.name.partition("/")[0] if self.is_mix else ONLY_TASK
        refs = [PromptRef(EVALUATION_EPOCH, prompt_id, task=of_task) for prompt_id in task.prompts.usable_ids]
        requests = [RolloutRequest(number, ref, step) for number, ref in enumerate(refs)]
        at_once = math.ceil(self.episodes_in_flight / task.settings.group_size)
        first_prompts, waiting = await task.tokenize(requests[:at_once]), iter(requests)

        async def work() -> None:
            for request in waiting:
                [prompt] = first_prompts[request.group_id : request.group_id + 1] or await task.tokenize([request])
                groups.append(group := await task.roll_out(request, prompt, self.generator))
                assert group.policy_version == step, "the weights changed during an evaluation"
                penalize_truncation(group.episodes, task.settings)
                if baselines := task.baselines:
                    right_in_any_form.update(id(e) for e in group.episodes if baselines.is_right_in_any_form(group, e))
                lengths.extend(episode.sampled_tokens for episode in group.episodes)
                for episode in [] if self.save_tokens else group.episodes:  # a whole set is held in memory
                    episode.completions = []
                self.supervisor.watch.progress()

        workers = [self.supervisor.spawn("evaluation", work()) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            await self.supervisor.cancel(*workers)
        groups.sort(key=lambda group: group.id)
        line = {"step": step, "set": task.name, "task": of_task, **self._figures(task, groups, right_in_any_form)}
        return Scores(line | {"completion_tokens": fmean(lengths), "seconds": time.monotonic() - began}, groups)

    def _figures(self, task: Task, groups: list[Group], right_in_any_form: set[int]) -> dict[str, Any]:
        metric, pass_reward = self.config.metric, self.config.pass_reward
        if self.is_mix and all(metric not in episode.rewards for group in groups for episode in group.episodes):
            metric = None  # it is another task's
        score = Score(task.scorer.weights_in_the_score, task.settings.truncated == "penalize")
        if metric:
            score = Score({metric: 1.0})
        figures = summarize(groups, pass_reward, score) | {"metric": metric}
        if not (baselines := task.baselines):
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
