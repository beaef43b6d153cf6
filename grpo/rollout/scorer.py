"""Scores a group with every reward, and keeps each reward within its budget of failures."""

import asyncio
import itertools
import logging
import math
import re
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import Any

from grpo.config import RewardConfig, TaskSettings
from grpo.errors import InputError, RunError
from grpo.rewards.calling import TRANSCRIPTS, Reward, Scored, TrainerState
from grpo.rewards.messages import CURE
from grpo.rollout import penalty
from grpo.rollout.penalty import Penalty
from grpo.supervisor import Supervisor
from grpo.types import EVALUATION_EPOCH, Chat, Episode, Fate, Group
from grpo.workers.executor import Executor
from grpo.workers.job import Job

log = logging.getLogger(__name__)

_MAX_LOGGED = 100  # names of metrics in a step
_NAMES_THE_FORM = re.compile(r"(?:^|[\W_])(?:format\w*|form|length)(?:$|[\W_])", re.IGNORECASE)
_LARGEST = 1e100  # of a score, so that sums and squares of scores stay finite


def reward_jobs(task: TaskSettings, columns: list[str]) -> list[Job]:
    """Returns the task's rewards, for the executor."""
    return [
        Job(
            role="reward",
            title=task.title(f"reward {config.name}"),
            key=task.key(f"rewards.{config.name}"),
            config=config,
            load=partial(Reward, config.use, config.args, task.reward_inputs(columns), config.as_text),
        )
        for config in task.rewards
    ]


class Scorer:
    """Gives a task's episodes their rewards, and each one's weighted sum."""

    def __init__(
        self,
        task: TaskSettings,
        executor: Executor,
        supervisor: Supervisor,
        total_steps: int = 1,
        environment_gives_reward: bool = True,
    ) -> None:
        self.task_settings = task
        self._configs = task.rewards
        self._executor = executor
        self._supervisor = supervisor
        self._total_steps = total_steps
        self._runners = {config.name: executor[task.key(f"rewards.{config.name}")] for config in task.rewards}
        self._weights = task.reward_weights  # an agent's rewards join them as they are first returned
        if not environment_gives_reward:
            del self._weights["environment"]
        self._agent_weights = task.agent.weights if task.agent else {}
        self._penalties = task.penalties
        self._group_numbers = itertools.count()
        self._last_penalty = Penalty()  # of the last group in training that the rewards have scored
        self.has_scored = False  # an episode; until then the names of an agent's rewards are not known
        self._warn_once = cache(log.warning)
        # Since the last `pop_metrics`:
        self._counts: Counter[str] = Counter()
        self._logged: dict[str, tuple[float, int]] = {}  # a sum, and how many went into it

    @property
    def positive_weights(self) -> dict[str, float]:
        """Returns the weights of the rewards that a good model earns something of."""
        return {name: weight for name, weight in self._weights.items() if weight > 0 and name not in self._penalties}

    @property
    def weights_in_the_score(self) -> dict[str, float]:
        """Returns the rewards by which evaluations are compared. Where it can, it leaves out those for the form."""
        unnamed = {name: weight for name, weight in self.positive_weights.items() if not _NAMES_THE_FORM.search(name)}
        of_the_answer = {
            name: weight
            for name, weight in unnamed.items()
            if name not in self._runners or self._runners[name].metadata["judges_the_answer"]
        }
        return of_the_answer or unnamed or self.positive_weights

    def pop_metrics(self) -> dict[str, Any]:
        counts: dict[str, Any] = {key: self._counts.pop(key, 0) for key in ("reward_failures", "reward_timeouts")}
        if self._logged:
            counts["logged"] = {name: total / count for name, (total, count) in self._logged.items()}
            self._logged = {}
        return counts

    async def score(self, group: Group, seed: int, subset: tuple[str, int] = ("", 0)) -> None:
        """Sets each episode's rewards. A call that fails leaves its episodes unscored, not short of a term.

        `subset` is the name and the size of the part of the data that the group's prompt is from.
        """
        played = [episode for episode in group.episodes if episode.fate is not Fate.FAILED and not episode.is_penalized]
        if played:
            number = next(self._group_numbers)
            part = replace(group, episodes=played)
            calls = {config.name: self._score_with(config, part, number, seed, subset) for config in self._configs}
            await asyncio.gather(*(self._supervisor.spawn(f"reward {name}", call) for name, call in calls.items()))
        for episode in group.episodes:
            for name in episode.rewards:
                self._weights.setdefault(name, self._agent_weights.get(name, 1.0))
        for episode in group.episodes:
            # In the config's order, whichever answered first.
            episode.rewards = {name: episode.rewards.get(name) for name in self._weights}
            total = self._weighted_sum(episode.rewards, group.ref.prompt_id)
            episode.reward = None if episode.fate is Fate.FAILED or episode.is_penalized else total
        self._penalize(group)

    def _penalize(self, group: Group) -> None:
        """Gives the group's penalised episodes their reward."""
        penalized = penalty.penalized(group.episodes)
        scored = penalty.scored(group.episodes)
        no_reward_applies = any(episode.fate is None and not episode.is_penalized for episode in group.episodes)
        has_only_a_teacher = self.task_settings.has_teacher and not any(self._weights.values())
        if scored:
            self.has_scored = True
            of_the_group = Penalty.among(scored, self._weights, self.task_settings.rollout)
            of_the_group.give_to(penalized, self._weights)
            if group.ref.epoch != EVALUATION_EPOCH:
                self._last_penalty = of_the_group
        elif no_reward_applies or has_only_a_teacher:  # they share the fate of the others
            for episode in penalized:
                episode.is_penalized = False
        else:  # where rewards are negative, 0 would make the group look like the best of all
            self._last_penalty.for_every_reward(self._weights).give_to(penalized, self._weights)

    def penalize_within(self, groups: list[Group]) -> None:
        """Gives the lowest reward of an evaluation's set to its penalised episodes that have none beside them."""
        episodes = [episode for group in groups for episode in group.episodes]
        of_the_set = Penalty.among(penalty.scored(episodes), self._weights, self.task_settings.rollout)
        for group in groups:
            if not penalty.scored(group.episodes):
                of_the_set.for_every_reward(self._weights).give_to(penalty.penalized(group.episodes), self._weights)

    def _weighted_sum(self, rewards: dict[str, float | None], row: int) -> float | None:
        """Returns None if no reward that counts has given a score."""
        terms = []
        for name, score in rewards.items():
            if score is None:
                continue
            weight = self._weights[name]
            if abs(score) * max(abs(weight), 1) > _LARGEST:
                raise RunError(
                    f"The reward {name} gave {score:g} on row {row} (from 0), at a weight of {weight:g}, "
                    "which is too large to compute with. Keep rewards near 1."
                )
            if weight:
                terms.append(weight * score)
        return math.fsum(terms) if terms else None

    async def _score_with(
        self, config: RewardConfig, group: Group, number: int, seed: int, subset: tuple[str, int]
    ) -> None:
        """Scores the group with one reward. `number` counts the groups as their scoring starts."""
        state = TrainerState(max(group.policy_version, 0), self._total_steps, float(group.ref.epoch))
        parts = [group.episodes] if config.per == "group" else [[episode] for episode in group.episodes]
        runner = self._runners[config.name]
        subset_name, subset_size = subset
        runner.budget.begin(subset_name)
        calls = [runner.call(_inputs(group, part, state), seed + index) for index, part in enumerate(parts)]
        if len(calls) == 1:  # it needs no task of its own
            outcomes = [await calls[0]]
        else:
            outcomes = await asyncio.gather(*(self._supervisor.spawn(f"reward {config.name}", call) for call in calls))
        failed: list[Episode] = []
        last_failure = None
        in_training = group.ref.epoch != EVALUATION_EPOCH  # else it is no part of a step's metrics
        for episodes, outcome in zip(parts, outcomes, strict=True):
            if outcome.kind == "returned":
                self._take(outcome.value, config.name, episodes)
                if in_training:
                    self._log(outcome.value.metrics)
                continue
            texts = [episode.text for episode in episodes]
            last_failure = runner.budget.failure(outcome, group, "completions", texts)
            timed_out = outcome.kind == "timed out"
            score = config.on_timeout if timed_out else None
            self._take(Scored([score] * len(episodes)), config.name, episodes)
            if score is None:
                failed += episodes
            if score is None and config.weight:  # a reward without weight costs no episode
                for episode in episodes:
                    episode.fate = Fate.FAILED
                    episode.error = runner.budget.describe(outcome)
            if score is not None:
                note = f"The reward {config.name} timed out after {config.timeout:g} s, so on_timeout gave {score:g}."
                for episode in episodes:
                    episode.error = episode.error or note  # a failure that costs the episode says more
            if in_training and score is None:
                self._counts["reward_failures"] += 1
            if in_training and timed_out:
                self._counts["reward_timeouts"] += 1

        runner.budget.record(number, len(failed) / len(group.episodes), last_failure)
        failure_of_the_group = last_failure if len(failed) == len(group.episodes) else None
        runner.budget.end(subset_name, subset_size, group.ref.prompt_id, failure_of_the_group)

    def check_each_has_worked(self) -> None:
        """Raises if a reward, the agent or the environment has failed on every group so far."""
        task = self.task_settings
        runners = list(self._runners.values())
        if task.agent or task.environment:
            runners.append(self._executor[task.key("agent" if task.agent else "environment")])
        for runner in runners:
            runner.budget.check_has_worked()

    def _take(self, scored: Scored, reward: str, episodes: list[Episode]) -> None:
        if scored.took_messages_for_text:
            problem = "treats a completion as a string, but with chat prompts it is a list of messages"
            if not self.task_settings.has_turns:
                raise InputError(f"rewards.{reward}: {problem}, so its scores would be wrong. {CURE}")
            self._warn_once(f"Unless it means to count turns, the reward %s {problem}. {CURE}", reward)
        for episode, score in zip(episodes, scored.scores, strict=True):
            episode.rewards[reward] = score
        for column, values in scored.extra.items():
            for episode, value in zip(episodes, values, strict=False):  # a note is not worth a failure
                episode.extra[column] = value

    def _log(self, metrics: list[tuple[str, float]]) -> None:
        for name, value in metrics:
            has_room = name in self._logged or len(self._logged) < _MAX_LOGGED
            if has_room and abs(value) < _LARGEST:
                total, count = self._logged.get(name, (0.0, 0))
                self._logged[name] = total + value, count + 1


def _inputs(group: Group, episodes: list[Episode], state: TrainerState) -> dict[str, Any]:
    """Returns all that a reward may ask for, in TRL's form: a list for each argument, with an entry per episode."""
    inputs: dict[str, Any] = {
        **{name: [value] * len(episodes) for name, value in group.prompt.columns.items()},
        "prompts": [group.prompt_of(episode) for episode in episodes],
        "completions": [_completion(group, episode) for episode in episodes],
        "completion_ids": [group.completion_ids(episode) for episode in episodes],
        "trainer_state": state,
    }
    if episodes[0].environment is not None:
        inputs["environments"] = [episode.environment for episode in episodes]
    if episodes[0].transcript:
        inputs[TRANSCRIPTS] = [episode.transcript for episode in episodes]
    return inputs


def _completion(group: Group, episode: Episode) -> str | Chat:
    """Returns it in TRL's way: messages for a chat, and text for plain text."""
    if episode.turns:
        return episode.turns
    is_plain_text = isinstance(group.prompt.content, str)
    return episode.text if is_plain_text else [{"role": "assistant", "content": episode.text}]
