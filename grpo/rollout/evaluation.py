"""Scores one version of the weights on the evaluation sets."""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from grpo.config import EvalConfig
from grpo.errors import RunError
from grpo.generator.protocol import Generator
from grpo.rollout.advantages import penalize_truncation
from grpo.rollout.task import RolloutRequest, Task
from grpo.supervisor import Supervisor, clock
from grpo.types import EVALUATION_EPOCH, ONLY_TASK, Group, PromptRef, mean_rewards


@dataclass(frozen=True)
class Scores:
    line: dict[str, Any]  # for eval.jsonl
    groups: list[Group]


def pass_at(k: int, samples: int, passed: int) -> float:
    """Returns the unbiased estimate of pass@k: the chance that k of the samples hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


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
                f"The evaluation at step {step} took over {self.config.timeout:g} s. "
                "Raise eval.timeout, lower eval.samples, or give a set a `limit`."
            ) from None

    async def _score(self, task: Task, step: int) -> Scores:
        began, groups, lengths = time.monotonic(), list[Group](), list[int]()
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
        lacks_metric = self.is_mix and all(self.config.metric not in e.rewards for g in groups for e in g.episodes)
        figures = summarize(groups, self.config.pass_reward, None if lacks_metric else self.config.metric)
        line = {"step": step, "set": task.name, "task": of_task, **figures}
        return Scores(line | {"completion_tokens": fmean(lengths), "seconds": time.monotonic() - began}, groups)


def summarize(groups: list[Group], pass_reward: float, metric: str | None = None) -> dict[str, Any]:
    """Returns a set's figures. The standard error is that of the prompts' means, as one prompt's samples are alike."""
    episodes, samples = [episode for group in groups for episode in group.episodes], len(groups[0].episodes)
    scores = [[e.reward for e in group.episodes if e.reward is not None] for group in groups]
    means = [fmean(of_prompt) for of_prompt in scores if of_prompt]
    rewards, by_prompt = mean_rewards(episodes), [mean_rewards(group.episodes) for group in groups]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})

    def passes(name: str | None) -> dict[str, float]:
        given = [[e.rewards.get(name) if name else e.reward for e in group.episodes] for group in groups]
        passed = [sum(score is not None and score >= pass_reward - 1e-9 for score in of_prompt) for of_prompt in given]
        return {f"pass@{k}": fmean(pass_at(k, samples, count) for count in passed) for k in ks}

    return {
        "reward": fmean(means) if means else None,
        "reward_stderr": _standard_error(means),
        "rewards": rewards,
        "rewards_stderr": {name: _standard_error(of_prompt.get(name) for of_prompt in by_prompt) for name in rewards},
        "metric": metric,
        **passes(metric),
        "passes": {name: passes(name) for name in rewards},
        "prompts": len(groups),
        "samples": samples,
        "unscored": len(episodes) - sum(map(len, scores)),
    }


def _standard_error(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return stdev(known) / math.sqrt(len(known)) if len(known) > 1 else None


def describe(line: dict[str, Any]) -> str:
    reward = "no reward gave a score" if line["reward"] is None else f"reward {line['reward']:.3f}"
    error = "" if line["reward_stderr"] is None else f" ± {line['reward_stderr']:.3f}"
    by_reward = {f"  {name}:": figures for name, figures in line["passes"].items()}
    if line["reward"] is None and any(score is not None for score in line["rewards"].values()):  # all have weight 0
        reward = ", ".join(f"{name} {score:.3f}" for name, score in line["rewards"].items() if score is not None)
    elif len(by_reward) == 1 and not line["metric"]:
        by_reward = {"": {key: value for key, value in line.items() if key.startswith("pass@")}}
    # Of several rewards, that of their sum is not shown: a bonus for the format alone may reach eval.pass_reward.
    passes = "".join(name + "".join(f"  {k} {v:.3f}" for k, v in at.items()) for name, at in by_reward.items())
    unscored = f"; {line['unscored']} episodes got no score" if line["unscored"] and line["reward"] is not None else ""
    return f"{line['set']}: {reward}{error}{passes}  ({line['prompts']:,} prompts{unscored})"
