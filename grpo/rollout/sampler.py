"""From a row to its scored group, for training and for evaluation alike."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from grpo.config.root import Config
from grpo.generator.protocol import Generator, Request
from grpo.types import Episode, Group, PromptRef

if TYPE_CHECKING:
    from grpo.data.prompts import Prompts
    from grpo.envs.turns import Turns
    from grpo.rollout.scorer import Scorer


class Sampler:
    def __init__(
        self, config: Config, prompts: "Prompts", generator: Generator, scorer: "Scorer", turns: "Turns | None" = None
    ) -> None:
        assert bool(turns) == bool(config.environment)
        self.prompts = prompts
        self.scoring = 0  # groups
        self._config, self._generator, self._scorer, self._turns = config, generator, scorer, turns

    async def sample(self, group_id: int, ref: PromptRef, samples: int, temperature: float) -> Group:
        prompt, seed = self.prompts[ref.prompt_id], ref.seed(self._config.run.seed)
        max_new_tokens = self._config.rollout.max_new_tokens
        request = Request(prompt.token_ids, samples, max_new_tokens, temperature, self.prompts.stop_ids, seed)
        group, started = Group(group_id, ref, prompt, 0, []), time.monotonic()
        whole = await self._generate(group, request)
        sampled = time.monotonic()
        self.scoring += 1
        try:
            if whole:
                await self._scorer.score(replace(group, episodes=whole), seed, self._config.learner.steps)
        finally:
            self.scoring -= 1
        group.generation_seconds, group.reward_seconds = sampled - started, time.monotonic() - sampled
        return group

    async def _generate(self, group: Group, request: Request) -> list[Episode]:
        """Fills the group, and returns those of its episodes that have not failed."""
        if self._turns:
            return await self._turns.play(group, request, self._generator, self.prompts.decode)
        reply = await self._generator.generate(request)
        group.policy_version, group.episodes = reply.version, reply.episodes
        for episode in group.episodes:
            episode.text = self.prompts.decode(episode.token_ids)
        return group.episodes
