"""Holds all the settings of one task, its own and those that it takes from the config's top level.

A run always has tasks. A config without `tasks` is read as a mix of one, and only this file tells the two apart.
"""

import zlib
from dataclasses import dataclass

from grpo.config.agent import AgentConfig
from grpo.config.data import DataConfig
from grpo.config.environment import EnvironmentConfig
from grpo.config.rollout import RolloutConfig
from grpo.config.task import RewardConfig
from grpo.types import hashed_seed

UNNAMED_TASK = "train"  # the name of the one task of a config without `tasks`


@dataclass(frozen=True)
class TaskSettings:
    """Says what one task trains on, and how its episodes are played and scored."""

    name: str
    is_listed: bool  # under `tasks`, so that its keys and its messages carry its name
    weight: float
    data: DataConfig
    rewards: list[RewardConfig]
    environment: EnvironmentConfig | None
    agent: AgentConfig | None
    rollout: RolloutConfig
    has_teacher: bool
    run_seed: int

    def key(self, key: str) -> str:
        """Returns the key of one of its settings as the user writes it, such as `tasks.maths.data.train`."""
        return f"tasks.{self.name}.{key}" if self.is_listed else key

    def title(self, thing: str) -> str:
        """Returns what messages call one of its parts, such as `environment of maths`."""
        return f"{thing} of {self.name}" if self.is_listed else thing

    def about(self, message: str) -> str:
        """Returns a message that says which task it is about."""
        return f"tasks.{self.name}: {message}" if self.is_listed else message

    def set_name(self, name: str) -> str:
        """Returns the name that one of its evaluation sets has in the run."""
        return f"{self.name}/{name}" if self.is_listed else name

    @property
    def seed(self) -> int:
        """Gives each task its own seed. `train` has the run's, so that it goes on unchanged when others join it."""
        if self.name == UNNAMED_TASK:
            return self.run_seed
        return hashed_seed(self.run_seed, zlib.crc32(self.name.encode()))

    @property
    def has_evaluation(self) -> bool:
        return bool(self.data.eval or self.data.holdout)

    @property
    def reward_weights(self) -> dict[str, float]:
        """Returns each reward's weight. An environment's class gives a reward of its own, called `environment`."""
        weights = {reward.name: reward.weight for reward in self.rewards}
        if self.environment and self.environment.use:
            weights["environment"] = self.environment.weight
        return weights

    @property
    def penalties(self) -> set[str]:
        """Returns the rewards that a good model earns nothing of."""
        names = {reward.name for reward in self.rewards if reward.weight < 0 or reward.use == "length_penalty"}
        if self.agent:
            names |= {name for name, weight in self.agent.weights.items() if weight < 0}
        return names

    def reward_inputs(self, columns: list[str]) -> list[str]:
        """Returns what a reward may take besides the standard arguments."""
        if "environment" in self.reward_weights and "environments" not in columns:
            return [*columns, "environments"]
        return columns

    @property
    def max_episode_tokens(self) -> int:
        """Returns the most tokens that may follow a prompt."""
        if not self.environment:
            return self.rollout.max_new_tokens
        return self.environment.max_tokens or self.environment.max_turns * self.rollout.max_new_tokens

    @property
    def max_episode_tokens_key(self) -> str:
        return "environment.max_tokens" if self.environment else "rollout.max_new_tokens"

    def context(self, longest_prompt: int, of_the_model: int | None) -> int:
        """Returns the most tokens in a training sample."""
        return self.agent.context(of_the_model) if self.agent else longest_prompt + self.max_episode_tokens

    def check(self) -> None:
        """Raises ValueError if its settings contradict each other. The message begins with a key."""
        try:
            self._check_data()
            self._check_rewards()
            self._check_rollout()
        except ValueError as error:
            raise ValueError(self.key(str(error))) from None

    def _check_data(self) -> None:
        data = self.data
        if self.agent and self.environment:
            raise ValueError("agent: takes the place of `environment`. Remove one of them")
        makes_its_own_problems = self.agent or (self.environment and self.environment.use)
        if not data.train and not makes_its_own_problems:
            raise ValueError("data.train: is required. Name a file, a folder or a data set on the Hub")
        if not data.train and (data.eval or data.template):
            key = "eval" if data.eval else "template"
            raise ValueError(f"data.{key}: needs data.train. Remove it; data.holdout evaluates on fixed seeds")
        if self.agent and data.system_prompt:
            raise ValueError("data.system_prompt: an agent writes its own messages. Put it in the agent")
        if data.holdout and "holdout" in data.eval:
            raise ValueError("data.eval: the name holdout is taken by data.holdout. Give the set another")

    def _check_rewards(self) -> None:
        needs_rewards = not (self.agent or self.has_teacher)
        if needs_rewards and not self.reward_weights:
            raise ValueError("rewards: should name at least one. Add, for example, `rewards: [{use: math_answer}]`")
        names = [reward.name for reward in self.rewards]
        if self.environment:
            names.append("environment")
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"rewards: two are named {name}. Give one another `name`")
        if needs_rewards and not any(self.reward_weights.values()):
            raise ValueError("rewards: every weight is 0, so nothing could be learned. Give one a weight")

    def _check_rollout(self) -> None:
        rollout = self.rollout
        if rollout.truncated_reward and rollout.truncated != "penalize":
            raise ValueError(
                f"rollout.truncated_reward: has no effect while rollout.truncated is "
                f"{rollout.truncated}. Remove it, or set rollout.truncated=penalize"
            )
        if rollout.max_inflight and rollout.max_inflight < rollout.group_size:
            raise ValueError(
                f"rollout.max_inflight: counts episodes, and must hold a whole group. Set it to "
                f"{rollout.group_size} (rollout.group_size) or more"
            )
        if rollout.curriculum and (self.has_teacher or not self.data.train):
            why = "with a teacher no group is flat" if self.has_teacher else "without data no prompt comes twice"
            raise ValueError(f"rollout.curriculum: has no effect, since {why}. Remove it")
