"""Defines a task, which turns a row of its data into a scored group, for training and for evaluation alike."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Any

from grpo.config import RolloutConfig
from grpo.data.prompts import Prompts
from grpo.envs.environment import Environment
from grpo.generator.protocol import Generator, Request
from grpo.rollout.advantages import compute_advantages, leave_out_truncated, scored_episodes, set_advantages
from grpo.rollout.baselines import Baselines
from grpo.rollout.own_advantage import OwnAdvantage
from grpo.rollout.scorer import Scorer
from grpo.rollout.served_teacher import ServedTeacher
from grpo.types import Episode, Fate, Group, Prompt, PromptRef

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutRequest:
    """Asks for one group to be sampled and scored."""

    group_id: int
    ref: PromptRef
    policy_version: int  # that the generator had when the group was started


@dataclass
class Task:
    """Holds data, an environment, rewards and sampling settings, under a name. Each evaluation set is one too."""

    name: str
    prompts: Prompts
    environment: Environment
    scorer: Scorer
    settings: RolloutConfig
    seed: int
    scales_advantages: bool = True  # by their group's standard deviation
    own_advantage: OwnAdvantage | None = None
    needs_reward: bool = True  # else a teacher alone may grade a group
    teacher: ServedTeacher | None = None
    top_p: float = 1.0  # for evaluations, as is top_k
    top_k: int | None = None
    baselines: Baselines | None = None  # for an evaluation set, if the task has gold values
    groups_being_scored: int = 0

    async def tokenize(self, requests: list[RolloutRequest]) -> list[Prompt]:
        """Renders the prompts in one go, so that groups which start together also reach the generator together."""
        return await self.environment.tokenizer_thread.call(lambda: [self.prompts[r.ref.prompt_id] for r in requests])

    async def roll_out(self, request: RolloutRequest, prompt: Prompt, generator: Generator) -> Group:
        settings, seed, started = self.settings, request.ref.seed(self.seed), time.monotonic()
        group = Group(request.group_id, request.ref, prompt, request.policy_version, temperature=settings.temperature)
        if prompt.fault:
            log.warning("%s Its episodes count as failed.", prompt.fault)
            group.episodes = [Episode(fate=Fate.FAILED) for _ in range(settings.group_size)]
            return group
        size, stop_ids = settings.group_size, self.prompts.stop_ids
        sampling = Request(prompt.token_ids, size, settings.max_new_tokens, settings.temperature, stop_ids, seed)
        sampling = replace(sampling, stop=tuple(settings.stop), top_p=self.top_p, top_k=self.top_k)
        await self.environment.play(
            group, sampling, self.environment.stopping(generator) if settings.stop else generator
        )
        versions = (completion.policy_version for episode in group.episodes for completion in episode.completions)
        group.policy_version, sampled = min(versions, default=request.policy_version), time.monotonic()
        self.groups_being_scored += 1
        try:
            await self.scorer.score(group, seed, self.prompts.subset(request.ref.prompt_id))
        finally:
            self.groups_being_scored -= 1
        group.generation_seconds, group.reward_seconds = sampled - started, time.monotonic() - sampled
        return group

    async def compute_advantages(self, group: Group) -> None:
        played = [episode for episode in group.episodes if episode.fate is None]
        if not self.needs_reward and any(episode.reward is None for episode in played):
            leave_out_truncated(group.episodes, self.settings)
        elif self.own_advantage:
            values = await self.own_advantage(scored_episodes(group.episodes, self.settings), group.ref.seed(self.seed))
            set_advantages(group.episodes, values, self.settings)
        else:
            compute_advantages(group.episodes, self.settings, self.scales_advantages)
        if self.teacher:
            await self.teacher.grade(group.trainable)

    def pop_metrics(self) -> dict[str, Any]:
        """Returns the metrics of its rewards and its environment since the last call."""
        return self.scorer.pop_metrics() | self.environment.pop_metrics()
