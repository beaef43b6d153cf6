"""Holds all the settings of one task, its own and those that it takes from the config's top level.

A run always has tasks. A config without `tasks` is read as a mix of one, and only this file tells the two apart.
"""

import zlib
from dataclasses import dataclass

from grpo.config.agent import AgentConfig
from grpo.config.data import DataConfig
from grpo.config.environment import EnvironmentConfig
from grpo.config.libraries import (
    OPENENV,
    REASONING_GYM,
    VERIFIERS,
    OpenEnvArgs,
    VerifiersArgs,
    arguments,
    folders_of_the_python,
    is_made_by_a_library,
)
from grpo.config.rollout import RolloutConfig
from grpo.config.task import RewardConfig
from grpo.types import hashed_seed

UNNAMED_TASK = "train"  # the name of the one task of a config without `tasks`
_OPENING_TOKENS = 2048  # planned for what `reset` adds to a prompt, unless data.max_prompt_tokens is set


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

    def __post_init__(self) -> None:
        """Names the data that an environment of `verifiers` brings along."""
        if self.agent and self.agent.use == VERIFIERS and not self.data.train:
            own_data = self.data.model_copy(update={"train": VERIFIERS, "args": self.agent.args})
            object.__setattr__(self, "data", own_data)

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
    def has_turns(self) -> bool:
        """Says whether an episode may call the model more than once."""
        return bool(self.environment or self.agent)

    @property
    def can_start_from_answers(self) -> bool:
        """Says whether warm_start.from_answers suits it: it is the run's only task, and an episode is one reply."""
        return not self.is_listed and not self.has_turns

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
        if self.agent:
            return self.agent.context(of_the_model)
        planned = longest_prompt + self.max_episode_tokens
        if not (self.environment and self.environment.use):
            return planned
        with_opening = (self.data.max_prompt_tokens or longest_prompt + _OPENING_TOKENS) + self.max_episode_tokens
        return max(planned, min(with_opening, of_the_model or with_opening))

    @property
    def other_pythons(self) -> list[str]:
        """Returns the folders of the Python environments that a library's environment runs in."""
        programs = []
        if self.agent and self.agent.use == VERIFIERS:
            programs = [arguments(VerifiersArgs, self.agent.args).python]
        elif self.environment and self.environment.use == OPENENV:
            programs = arguments(OpenEnvArgs, self.environment.args).command[:1]
        return [folder for program in programs for folder in folders_of_the_python(program)]

    def check(self) -> None:
        """Raises ValueError if its settings contradict each other. The message begins with a key."""
        try:
            self._check_libraries()
            self._check_data()
            self._check_rewards()
            self._check_rollout()
        except ValueError as error:
            raise ValueError(self.key(str(error))) from None

    def _check_libraries(self) -> None:
        data = self.data
        plays_verifiers = self.agent and self.agent.use == VERIFIERS
        try:
            if self.agent and plays_verifiers:
                arguments(VerifiersArgs, self.agent.args)
            if self.environment and self.environment.use == OPENENV:
                arguments(OpenEnvArgs, self.environment.args)
        except ValueError as error:
            raise ValueError(f"{'agent' if plays_verifiers else 'environment'}.{error}") from None
        if self.environment and self.environment.use == VERIFIERS:
            raise ValueError("environment.use: `verifiers` plays its episodes itself. Name it in agent.use")
        if self.environment and self.environment.use == OPENENV and (self.environment.tools or self.environment.mcp):
            raise ValueError("environment: an OpenEnv server brings its own tools. Remove `tools` and `mcp`")
        if plays_verifiers and data.template:
            raise ValueError("data.template: `verifiers` writes its own prompts. Remove it")

        sets = {f"data.eval.{name}": (given.path, given.args) for name, given in data.eval.items()}
        for key, (path, args) in {"data": (data.train or "", data.args), **sets}.items():
            path_key = "data.train" if key == "data" else key
            if args and not is_made_by_a_library(path):
                raise ValueError(f"{key}.args: is for a data set such as {REASONING_GYM}chain_sum. Remove it")
            if plays_verifiers and (path != VERIFIERS or (key == "data" and self.agent and args != self.agent.args)):
                cure = "Remove it, and data.args" if key == "data" else "Set its path to `verifiers`"
                raise ValueError(f"{path_key}: `verifiers` plays only its own tasks. {cure}")
            if path == VERIFIERS and not plays_verifiers:
                raise ValueError(f"{path_key}: `verifiers` stands for the tasks of `agent.use: verifiers`. Set that")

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
            usual = "reasoning_gym" if (self.data.train or "").startswith(REASONING_GYM) else "math_answer"
            raise ValueError(f"rewards: should name at least one. Add, for example, `rewards: [{{use: {usual}}}]`")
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
