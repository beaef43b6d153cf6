"""Scores a group with every reward, and keeps each reward within its budget of failures."""

import asyncio
import contextlib
import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Any

from grpo.config import RewardConfig
from grpo.episode import Episode, Group
from grpo.errors import RunError, shorten
from grpo.rewards.budget import Budget
from grpo.rewards.pool import Pool
from grpo.rewards.wire import Outcome
from grpo.supervisor import Supervisor, Wait


class Scorer:
    def __init__(self, configs: list[RewardConfig], columns: list[str], supervisor: Supervisor, logs: Path):
        self._configs, self._supervisor = configs, supervisor
        self._pools = {config.name: Pool(config, columns, logs) for config in configs}
        self._budgets = {config.name: Budget(config) for config in configs}
        self._group_numbers = itertools.count()
        self._counts: Counter[str] = Counter()  # since the last `take_counts`

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        for pool in self._pools.values():
            await pool.start(stack, self._supervisor)

    async def ready(self) -> None:
        for name, pool in self._pools.items():
            wait = Wait(f"the reward {name} has been loading for {{seconds}} s", "Look at what its file runs.")
            with self._supervisor.watch.waiting(wait):
                await pool.ready()

    def take_counts(self) -> dict[str, int]:
        counts, self._counts = self._counts, Counter()
        return {key: counts[key] for key in ("reward_failures", "reward_timeouts")}

    async def score(self, group: Group, seed: int) -> None:
        """Sets each episode's rewards. A call that fails leaves its episodes unscored, not short of a term."""
        number, spawn = next(self._group_numbers), self._supervisor.spawn
        tasks = [spawn(f"reward {c.name}", self._score_with(c, group, number, seed)) for c in self._configs]
        failed = {id(episode) for episodes in await asyncio.gather(*tasks) for episode in episodes}
        for episode in group.episodes:
            # In the config's order, whichever answered first.
            episode.rewards = {config.name: episode.rewards[config.name] for config in self._configs}
            terms = [
                config.weight * score
                for config in self._configs
                if config.weight and (score := episode.rewards[config.name]) is not None
            ]
            episode.reward = math.fsum(terms) if terms and id(episode) not in failed else None

    async def _score_with(self, config: RewardConfig, group: Group, number: int, seed: int) -> list[Episode]:
        """Returns the episodes that a failure of this reward leaves unscored."""
        parts = [group.episodes] if config.per == "group" else [[episode] for episode in group.episodes]
        calls = [self._call(config, _inputs(group, part), seed + index) for index, part in enumerate(parts)]
        outcomes = await asyncio.gather(*(self._supervisor.spawn(f"reward {config.name}", call) for call in calls))
        failed, mishap = [], None
        for episodes, outcome in zip(parts, outcomes, strict=True):
            if outcome.kind == "bad result":
                raise RunError(
                    f"The reward {config.name} {outcome.detail}. It must return a list with a finite number, "
                    f"or None, for each completion.\n{_describe_input(group, episodes)}"
                )
            scores = outcome.scores
            if outcome.kind == "timed out" and config.on_timeout is not None:
                scores = [config.on_timeout] * len(episodes)
            for index, episode in enumerate(episodes):
                episode.rewards[config.name] = scores[index] if scores else None
            if outcome.kind != "scored":
                failed += [] if scores else episodes
                mishap = outcome, _describe_input(group, episodes)
                self._counts["reward_failures"] += not scores
                self._counts["reward_timeouts"] += outcome.kind == "timed out"
        self._budgets[config.name].spend(number, len(failed) / len(group.episodes), mishap)
        return failed if config.weight else []

    async def _call(self, config: RewardConfig, inputs: dict[str, Any], seed: int) -> Outcome:
        wait = Wait(
            f"the reward {config.name} has had {{count}} calls open for {{seconds}} s",
            f"Make it faster, lower rewards.{config.name}.timeout or raise rewards.{config.name}.workers.",
        )
        with self._supervisor.watch.waiting(wait):
            return await self._pools[config.name].call(inputs, seed)


def _inputs(group: Group, episodes: list[Episode]) -> dict[str, Any]:
    prompt = group.prompt
    is_chat = not isinstance(prompt.content, str)
    return {
        **{name: [value] * len(episodes) for name, value in prompt.columns.items()},
        "prompts": [prompt.content] * len(episodes),
        "completions": [[{"role": "assistant", "content": e.text}] if is_chat else e.text for e in episodes],
        "completion_ids": [episode.token_ids for episode in episodes],
    }


def _describe_input(group: Group, episodes: list[Episode]) -> str:
    return (
        f"Its input was row {group.draw.prompt_id} (from 0):\n"
        f"  prompt: {shorten(repr(group.prompt.content), 500)}\n"
        f"  columns: {shorten(repr(group.prompt.columns), 500)}\n"
        f"  completions: {shorten(repr([episode.text for episode in episodes]), 1500)}"
    )
