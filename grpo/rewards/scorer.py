"""Scores a group with every reward, and keeps each reward within its budget of failures."""

import asyncio
import contextlib
import logging
import math
from collections import Counter, deque
from pathlib import Path
from typing import Any

from grpo.config import RewardConfig
from grpo.episode import Episode, Group
from grpo.errors import RunError, shorten
from grpo.rewards.pool import Pool
from grpo.rewards.wire import Outcome
from grpo.supervisor import Supervisor, Wait

log = logging.getLogger(__name__)

_WINDOW = 100
_FIRST_CALLS = 4


class Scorer:
    def __init__(self, configs: list[RewardConfig], columns: list[str], supervisor: Supervisor, logs: Path):
        self._configs, self._supervisor = configs, supervisor
        self._pools = {config.name: Pool(config, columns, logs) for config in configs}
        self._failed_lately = {config.name: deque[bool](maxlen=_WINDOW) for config in configs}
        self._mishaps: Counter[str] = Counter()  # by reward, over the whole run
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
        calls = [
            (config, episodes)
            for config in self._configs
            for episodes in ([group.episodes] if config.per == "group" else [[e] for e in group.episodes])
        ]
        tasks = [
            self._supervisor.spawn(f"reward {config.name}", self._call(config, group, episodes, seed + index))
            for index, (config, episodes) in enumerate(calls)
        ]
        failed = set()
        for (config, episodes), scores in zip(calls, await asyncio.gather(*tasks), strict=True):
            for index, episode in enumerate(episodes):
                episode.rewards[config.name] = scores[index] if scores else None
                if not scores and config.weight:
                    failed.add(id(episode))
        for episode in group.episodes:
            terms = [
                config.weight * score
                for config in self._configs
                if config.weight and (score := episode.rewards[config.name]) is not None
            ]
            episode.reward = math.fsum(terms) if terms and id(episode) not in failed else None

    async def _call(
        self, config: RewardConfig, group: Group, episodes: list[Episode], seed: int
    ) -> list[float | None] | None:
        wait = Wait(
            f"the reward {config.name} has had {{count}} calls open for {{seconds}} s",
            f"Make it faster, lower rewards.{config.name}.timeout or raise rewards.{config.name}.workers.",
        )
        with self._supervisor.watch.waiting(wait):
            outcome = await self._pools[config.name].call(_inputs(group, episodes), seed)
        if outcome.kind == "bad result":
            raise RunError(
                f"The reward {config.name} {outcome.detail}. It must return a list with a finite number, "
                f"or None, for each completion.\n{_describe_input(group, episodes)}"
            )
        scores = outcome.scores
        if outcome.kind == "timed out" and config.on_timeout is not None:
            scores = [config.on_timeout] * len(episodes)
        self._failed_lately[config.name].append(scores is None)
        if outcome.kind != "scored":
            self._counts.update(reward_failures=scores is None, reward_timeouts=outcome.kind == "timed out")
            self._account_for(config, outcome, _describe_input(group, episodes))
        return scores

    def _account_for(self, config: RewardConfig, outcome: Outcome, given: str) -> None:
        key, lately = f"rewards.{config.name}", self._failed_lately[config.name]
        what = f"timed out after {config.timeout:g} s" if outcome.kind == "timed out" else outcome.kind
        report = "\n".join(part for part in (outcome.detail.rstrip(), given) if part)
        if outcome.kind == "timed out":
            cure = f"Raise {key}.timeout, or give such calls a score with {key}.on_timeout."
        else:
            cure = "Mend it, or have it return None for what it can't score."
        if len(lately) == _FIRST_CALLS and all(lately):
            lead = f"failed in all of its first {_FIRST_CALLS} calls"
        elif sum(lately) > config.max_failure_share * _WINDOW:
            lead = f"failed in {sum(lately)} of its last {len(lately)} calls, over {key}.max_failure_share"
        else:
            self._mishaps[config.name] += 1
            count = self._mishaps[config.name]
            log.debug("The reward %s %s.\n%s", config.name, what, report)
            if count & (count - 1) == 0:  # the 1st, 2nd, 4th...: seen, but never a flood
                last = f" ({outcome.detail.splitlines()[-1]})" if outcome.kind == "raised" else ""
                message = "The reward %s %s%s. That makes %d so far; logs/run.log has each one."
                log.warning(message, config.name, what, shorten(last, 200), count)
            return
        raise RunError(f"The reward {config.name} {lead}; in the last it {what}. {cure}\n{report}")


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
