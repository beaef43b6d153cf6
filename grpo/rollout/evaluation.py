"""Scores one version of the weights on the evaluation sets."""

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from grpo.config.root import Config
from grpo.errors import RunError
from grpo.rollout.advantages import penalize_truncation
from grpo.rollout.sampler import Sampler
from grpo.supervisor import Supervisor
from grpo.types import EVALUATION_EPOCH, Group, PromptRef, mean_rewards


@dataclass(frozen=True)
class Scores:
    line: dict[str, Any]  # for eval.jsonl
    groups: list[Group]


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without putting back, hold one that passed. It is unbiased."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class Evaluation:
    def __init__(self, config: Config, supervisor: Supervisor, samplers: dict[str, Sampler]) -> None:
        self.samplers = samplers
        self._config, self._supervisor = config, supervisor

    async def run(self, step: int) -> list[Scores]:
        """The generator has the weights of this step, and must keep them until it returns."""
        try:
            async with asyncio.timeout(self._config.eval.timeout) as bound:
                return [await self._score(name, sampler, step) for name, sampler in self.samplers.items()]
        except TimeoutError:
            if not bound.expired():
                raise
            raise RunError(
                f"The evaluation at step {step} took over {self._config.eval.timeout:g} s. "
                "Raise eval.timeout, lower eval.samples, or give a set a `limit`."
            ) from None

    async def _score(self, name: str, sampler: Sampler, step: int) -> Scores:
        config, began = self._config, time.monotonic()
        groups: list[Group] = []
        rows = enumerate(sampler.prompts.usable_ids)
        in_flight = config.evaluation_episodes_in_flight
        workers = [
            self._supervisor.spawn("evaluation", self._work(sampler, rows, groups))
            for _ in range(math.ceil(in_flight / config.eval.samples))
        ]
        try:
            await asyncio.gather(*workers)
        finally:
            await self._supervisor.cancel(*workers)
        versions = {group.policy_version for group in groups if any(any(e.mask) for e in group.episodes)}
        assert versions <= {step}, "the weights changed during an evaluation"
        groups.sort(key=lambda group: group.id)
        line = {"step": step, "set": name, **summarize(groups, config.eval.pass_reward)}
        return Scores(line | {"seconds": time.monotonic() - began}, groups)

    async def _work(self, sampler: Sampler, rows: Iterator[tuple[int, int]], groups: list[Group]) -> None:
        config = self._config
        temperature = config.eval.temperature or config.rollout.temperature
        for number, prompt_id in rows:
            group = await sampler.sample(
                number, PromptRef(EVALUATION_EPOCH, prompt_id), config.eval.samples, temperature
            )
            penalize_truncation(group.episodes, config.rollout)
            for episode in [] if config.run.save_tokens else group.episodes:  # a whole set is held
                episode.token_ids, episode.logprobs = [], []
            groups.append(group)
            self._supervisor.watch.progress()


def summarize(groups: list[Group], pass_reward: float) -> dict[str, Any]:
    """Samples of one prompt are not independent, so the standard error is that of the prompts' means."""
    episodes, samples = [episode for group in groups for episode in group.episodes], len(groups[0].episodes)
    scores = [[e.reward for e in group.episodes if e.reward is not None] for group in groups]
    means = [fmean(of_prompt) for of_prompt in scores if of_prompt]
    passed = [sum(score >= pass_reward - 1e-9 for score in of_prompt) for of_prompt in scores]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "reward": fmean(means) if means else None,
        "reward_stderr": stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None,
        "rewards": mean_rewards(episodes),
        **{f"pass@{k}": fmean(pass_at(k, samples, count) for count in passed) for k in ks},
        "prompts": len(groups),
        "samples": samples,
        "unscored": len(episodes) - sum(map(len, scores)),
        "completion_tokens": fmean(sum(episode.mask) for episode in episodes),
    }


def describe(line: dict[str, Any]) -> str:
    reward = "no reward gave a score" if line["reward"] is None else f"reward {line['reward']:.3f}"
    error = "" if line["reward_stderr"] is None else f" ± {line['reward_stderr']:.3f}"
    passes = "".join(f"  {key} {value:.3f}" for key, value in line.items() if key.startswith("pass@"))
    unscored = f"; {line['unscored']} episodes got no score" if line["unscored"] else ""
    return f"{line['set']}: {reward}{error}{passes}  ({line['prompts']:,} prompts{unscored})"
