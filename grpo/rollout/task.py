"""Defines a task, which turns a row of its data into a scored group, for training and for evaluation alike."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from grpo.config import RolloutConfig
from grpo.data.prompts import Prompts
from grpo.envs.environment import Environment
from grpo.generator.protocol import Generator, Request
from grpo.rollout.advantages import compute_advantages, leave_out_truncated, scored_episodes, set_advantages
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


@dataclass(frozen=True)
class Grading:
    """Says how a scored group becomes a signal for the learner."""

    scales_advantages: bool = True  # by their group's standard deviation
    own_advantage: OwnAdvantage | None = None
    needs_reward: bool = True  # else a teacher alone may grade a group
    served_teacher: ServedTeacher | None = None


@dataclass
class Task:
    """Holds data, an environment, rewards and sampling settings, under a name."""

    name: str
    prompts: Prompts
    environment: Environment
    scorer: Scorer
    settings: RolloutConfig
    seed: int
    grading: Grading = Grading()
    is_trained: bool = True  # else it is an evaluation's
    groups_being_scored: int = 0

    async def tokenize(self, requests: list[RolloutRequest]) -> list[Prompt]:
        """Renders the prompts in one go, so that groups which start together also reach the generator together."""
        return await self.environment.tokenizer_thread.call(lambda: [self.prompts[r.ref.prompt_id] for r in requests])

    async def roll_out(self, request: RolloutRequest, prompt: Prompt, generator: Generator) -> Group:
        """Plays a group of episodes from the prompt, and scores them."""
        settings = self.settings
        group = Group(request.group_id, request.ref, prompt, request.policy_version, temperature=settings.temperature)
        if prompt.fault:
            log.warning("%s Its episodes count as failed.", prompt.fault)
            group.episodes = [Episode(fate=Fate.FAILED, error=prompt.fault) for _ in range(settings.group_size)]
            return group
        seed = request.ref.seed(self.seed)
        if settings.stop:
            generator = self.environment.stopping(generator)

        began = time.monotonic()
        await self.environment.play(group, await self._sampling_request(prompt, seed), generator)
        versions = [completion.policy_version for episode in group.episodes for completion in episode.completions]
        group.policy_version = min(versions, default=request.policy_version)
        waited = time.monotonic() - began
        group.generation_seconds = waited - group.agent_seconds - group.environment_seconds

        began = time.monotonic()
        self.groups_being_scored += 1
        try:
            await self.scorer.score(group, seed, self.prompts.subset(request.ref.prompt_id))
        finally:
            self.groups_being_scored -= 1
        group.reward_seconds = time.monotonic() - began
        return group

    async def compute_advantages(self, group: Group) -> None:
        """Sets each episode's advantage, and the fate of those that won't be trained."""
        grading = self.grading
        lacks_a_reward = any(episode.reward is None for episode in group.episodes if episode.fate is None)
        if lacks_a_reward and not grading.needs_reward:
            leave_out_truncated(group.episodes, self.settings)
        elif grading.own_advantage and self.scorer.has_scored:  # until then all are penalised alike
            scored = scored_episodes(group.episodes, self.settings)
            values = await grading.own_advantage(scored, group.ref.seed(self.seed))
            set_advantages(group.episodes, values, self.settings)
        else:
            compute_advantages(group.episodes, self.settings, grading.scales_advantages)
        if grading.served_teacher:
            await grading.served_teacher.grade(group.trainable)

    def pop_metrics(self) -> dict[str, Any]:
        """Returns the metrics of its rewards and its environment since the last call."""
        return self.scorer.pop_metrics() | self.environment.pop_metrics()

    async def _sampling_request(self, prompt: Prompt, seed: int) -> Request:
        return Request(
            prompt_ids=prompt.token_ids,
            media=prompt.media,
            samples=self.settings.group_size,
            max_new_tokens=self.settings.max_new_tokens,
            temperature=self.settings.temperature,
            stop_ids=self.prompts.stop_ids,
            seed=seed,
            stop=tuple(self.settings.stop),
            top_p=self.settings.top_p,
            top_k=self.settings.top_k,
            grammar=await self.environment.grammar_for(prompt),
            is_trained=self.is_trained,
        )
