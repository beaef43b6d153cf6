"""Scores a group with every reward, and keeps each reward within its budget of failures."""

import asyncio
import contextlib
import itertools
import math
from collections import Counter
from functools import partial
from typing import Any

from grpo.config import EnvironmentConfig, RewardConfig, weights_by_name
from grpo.envs.environment import Environment
from grpo.errors import RunError
from grpo.rewards.calling import Reward, Scored, TrainerState
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor
from grpo.types import EVALUATION_EPOCH, Chat, Episode, Fate, Group
from grpo.workers.budget import Budget, describe_input
from grpo.workers.pool import Job, Pool

_MAX_LOGGED = 100  # names of metrics in a step


class Scorer:
    """Owns all the workers that run users' code, the environment's too."""

    def __init__(
        self,
        configs: list[RewardConfig],
        columns: list[str],
        supervisor: Supervisor,
        paths: RunPaths,
        environment: EnvironmentConfig | None = None,
    ) -> None:
        self.environment = Environment(environment, columns, supervisor, paths) if environment else None
        self._configs, self._supervisor = configs, supervisor
        jobs = {
            c.name: Job(f"reward {c.name}", f"rewards.{c.name}", c, partial(Reward, c.use, c.args, columns))
            for c in configs
        }
        self._pools = {name: Pool(job, supervisor, paths) for name, job in jobs.items()}
        self._budgets = {name: Budget(job) for name, job in jobs.items()}
        self._weights = weights_by_name(configs, environment)
        self._group_numbers = itertools.count()
        # Since the last `take_counts`:
        self._counts: Counter[str] = Counter()
        self._logged: dict[str, tuple[float, int]] = {}  # a sum, and how many went into it

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        for pool in self._pools.values():
            await pool.start(stack)
        if self.environment:
            await self.environment.start(stack)

    async def ready(self) -> None:
        for pool in self._pools.values():
            await pool.ready()
        if self.environment:
            await self.environment.ready()

    def take_counts(self) -> dict[str, Any]:
        counts: dict[str, Any] = {key: self._counts.pop(key, 0) for key in ("reward_failures", "reward_timeouts")}
        if self._logged:
            counts["logged"] = {name: total / count for name, (total, count) in self._logged.items()}
            self._logged = {}
        return counts | (self.environment.take_counts() if self.environment else {})

    async def score(self, group: Group, seed: int, max_steps: int = 1) -> None:
        """Sets each episode's rewards. A call that fails leaves its episodes unscored, not short of a term."""
        number, spawn = next(self._group_numbers), self._supervisor.spawn
        state = TrainerState(group.policy_version, max_steps, float(group.ref.epoch))
        tasks = [spawn(f"reward {c.name}", self._score_with(c, group, number, seed, state)) for c in self._configs]
        await asyncio.gather(*tasks)
        for episode in group.episodes:
            # In the config's order, whichever answered first.
            episode.rewards = {name: episode.rewards.get(name) for name in self._weights}
            terms = [
                weight * score
                for name, weight in self._weights.items()
                if weight and (score := episode.rewards[name]) is not None
            ]
            episode.reward = math.fsum(terms) if terms and episode.fate is not Fate.FAILED else None

    async def _score_with(
        self, config: RewardConfig, group: Group, number: int, seed: int, state: TrainerState
    ) -> None:
        parts = [group.episodes] if config.per == "group" else [[episode] for episode in group.episodes]
        pool = self._pools[config.name]
        calls = [pool.call(_inputs(group, part, state), seed + index) for index, part in enumerate(parts)]
        outcomes = await asyncio.gather(*(self._supervisor.spawn(f"reward {config.name}", call) for call in calls))
        failed, mishap = [], None
        in_training = group.ref.epoch != EVALUATION_EPOCH  # else it is no part of a step's metrics
        for episodes, outcome in zip(parts, outcomes, strict=True):
            if outcome.kind == "returned":
                self._take(outcome.value, config.name, episodes)
                self._log(outcome.value.metrics if in_training else [])
                continue
            given = describe_input(group.ref.prompt_id, group.prompt, "completions", [e.text for e in episodes])
            if outcome.kind == "bad result":
                raise RunError(f"The reward {config.name} {outcome.detail}\n{given}")
            score, mishap = config.on_timeout if outcome.kind == "timed out" else None, (outcome, given)
            self._take(Scored([score] * len(episodes)), config.name, episodes)
            failed += episodes if score is None else []
            self._counts["reward_failures"] += in_training and score is None
            self._counts["reward_timeouts"] += in_training and outcome.kind == "timed out"
        self._budgets[config.name].spend(number, len(failed) / len(group.episodes), mishap)
        for episode in failed if config.weight else []:
            episode.fate = Fate.FAILED

    def _take(self, scored: Scored, reward: str, episodes: list[Episode]) -> None:
        for episode, score in zip(episodes, scored.scores, strict=True):
            episode.rewards[reward] = score
        for column, values in scored.extra.items():
            for episode, value in zip(episodes, values, strict=False):  # a note is not worth a failure
                episode.extra[column] = value

    def _log(self, metrics: list[tuple[str, float]]) -> None:
        for name, value in metrics:
            if name in self._logged or len(self._logged) < _MAX_LOGGED:
                total, count = self._logged.get(name, (0.0, 0))
                self._logged[name] = total + value, count + 1


def _inputs(group: Group, episodes: list[Episode], state: TrainerState) -> dict[str, Any]:
    exchanges = [_exchange(group.prompt.content, episode) for episode in episodes]
    return {
        **{name: [value] * len(episodes) for name, value in group.prompt.columns.items()},
        "prompts": [prompt for prompt, _ in exchanges],
        "completions": [completion for _, completion in exchanges],
        "completion_ids": [episode.token_ids for episode in episodes],
        "trainer_state": state,
    }


def _exchange(prompt: str | Chat, episode: Episode) -> tuple[str | Chat, str | Chat]:
    if isinstance(prompt, str):
        return prompt, episode.turns or episode.text
    turns = episode.turns or [{"role": "assistant", "content": episode.text}]
    # What `reset` returned is the prompt's, since rewards take completion[0] for the model's.
    return (prompt, turns) if turns[0]["role"] == "assistant" else (prompt + turns[:1], turns[1:])
