"""Defines what can be diagnosed: the run, a task, a task's reward, a task's place in a mix, an evaluation's score.

Each is a history. It adds the series that the metrics lack, and knows the facts that make a finding harmless or not.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from grpo.monitor.mastery import Outcome, is_mastered
from grpo.monitor.trends import LONG, RECENT, SHORT, History, Level
from grpo.storage.lines import Line
from grpo.types import Episode, mean

_MASTERED_SLACK = 0.05
_NEARLY_SOLVED_SLACK = 0.3
_LEAST_OF_ITS_DUE = 0.75  # the share of its groups that a task in a mix should get trained on


@dataclass(frozen=True)
class Gain:
    """Names a reward that has risen in training, with its means before and after."""

    name: str
    then: float
    now: float


def _scores(lines: list[Line], reward: str | None) -> list[float | None]:
    """Returns one reward's mean in each of a task's steps, or for None that of the weighted sum."""
    return [line["rewards"].get(reward) if reward else line["reward"] for line in lines]


def _first_gain(rewards: Iterable[str | None], before: list[Line], after: list[Line]) -> Gain | None:
    """Returns the first of these rewards that has risen by more than the noise of the steps explains."""
    for reward in rewards:
        then = Level.of(_scores(before, reward))
        now = Level.of(_scores(after, reward))
        if then and now and now.is_clearly_above(then):
            return Gain(reward or "the reward", then.mean, now.mean)
    return None


class TaskSubject(History):
    """Holds a task's part of the metrics, for each step in which the task had a group."""

    def __init__(self, penalties: Collection[str] = (), is_sample: bool = False) -> None:
        """Takes the rewards that are meant to stay low."""
        super().__init__(is_sample=is_sample)
        self.penalties = penalties
        self.rewards: dict[str, RewardSubject] = {}
        self.best_reward: float | None = None  # of any episode

    def add(self, line: Line) -> None:
        if line["completion_tokens"] is None:  # the task had no group in this step
            return
        self.append(line)
        highest = line["reward_max"]
        if highest is not None and (self.best_reward is None or highest > self.best_reward):
            self.best_reward = highest
        for name in line["rewards"]:
            if name not in self.rewards:
                self.rewards[name] = RewardSubject(name, self)
        for reward in self.rewards.values():
            reward.add(line)

    @property
    def goals(self) -> list["RewardSubject"]:
        """Returns the rewards that are no penalties and have lately given a score, the lowest first."""
        rewards = [reward for name, reward in self.rewards.items() if name not in self.penalties and reward.scores]
        return sorted(rewards, key=lambda reward: (reward.now, reward.name))

    @property
    def reward(self) -> float | None:
        """Returns the mean of the weighted sum in the latest steps."""
        return mean(_scores(self.latest(LONG), None))

    @property
    def earns_more(self) -> bool:
        """Says whether the weighted sum has risen since the first steps."""
        return _first_gain([None], self.first(SHORT), self.latest(LONG)) is not None

    @property
    def is_mastered(self) -> bool:
        outcome = self._outcome(_MASTERED_SLACK)
        if outcome is None or self.best_reward is None:
            return False
        has_varied = any(reward.has_varied for reward in self.rewards.values())
        # The metrics lack the weights, so full marks are known only if every reward gives them.
        full_marks = outcome.reward if all(score >= 1 for score in outcome.scores) else 0.0
        return is_mastered([outcome], self.best_reward, has_varied, full_marks)

    @property
    def is_nearly_solved(self) -> bool:
        """Says whether most answers are right, so that flat groups and a low entropy are no cause for a warning."""
        outcome = self._outcome(_NEARLY_SOLVED_SLACK)
        if outcome is None or self.best_reward is None:
            return False
        return outcome.is_at_the_top(self.best_reward)

    def _outcome(self, slack: float) -> Outcome | None:
        """Returns the average of the latest steps, or None if that can't stand for their episodes.

        It can't if a reward is far from its own best, as an average above 0 may hide that most episodes got 0.
        """
        reward = self.reward
        if reward is None or any(goal.now < (1 - slack) * goal.best for goal in self.goals):
            return None
        flat_share = mean(line["flat_share"] for line in self.latest(LONG)) or 0.0
        return Outcome(flat_share, reward, [goal.now for goal in self.goals], slack)


class RewardSubject(History):
    """Holds a task's lines with two more series for one of its rewards: `score` and `is_constant`."""

    def __init__(self, name: str, task: TaskSubject) -> None:
        super().__init__(name, task.is_sample)
        self.task = task
        self.has_varied = False  # it has told the episodes of some group apart
        self.best = -math.inf  # of its means in a step
        self.peak_score = -math.inf  # the mean of `peak`, its best few steps in a row before the latest ones

    def add(self, line: Line) -> None:
        score = line["rewards"].get(self.name)
        spread = line["spreads"].get(self.name)
        self.append(line | {"score": score, "is_constant": None if spread is None else spread == 0})
        if spread:
            self.has_varied = True
        if score is not None:
            self.best = max(self.best, score)
        if self.count >= SHORT + LONG:
            earlier = self.latest(SHORT + LONG)[:SHORT]
            earlier_score = mean(line["score"] for line in earlier)
            if earlier_score is not None and earlier_score > self.peak_score:
                self.peak = earlier
                self.peak_score = earlier_score

    @property
    def scores(self) -> list[float]:
        """Returns its mean in each of the latest steps that has one."""
        return [line["score"] for line in self.latest(LONG) if line["score"] is not None]

    @property
    def now(self) -> float:
        return mean(self.scores) or 0.0

    @property
    def should_vary(self) -> bool:
        """Says whether equal scores are a fault. They are none if the model has learned it, or if it rarely applies."""
        lines = self.latest(LONG)
        if self.name not in lines[-1]["rewards"]:  # a resume has removed it
            return False
        compared = sum(line["is_constant"] is not None for line in lines)
        if compared < len(lines) / 2 or self.task.is_mastered:
            return False
        has_lost_a_quarter = self.now < self.peak_score - 0.25 * abs(self.peak_score)
        return not self.has_varied or has_lost_a_quarter

    @property
    def sameness(self) -> str:
        """Says in words how a constant reward is constant."""
        scores = self.scores
        return f"is always {scores[0]:.3g}" if len(set(scores)) == 1 else "is the same for all answers to a prompt"

    @property
    def rival(self) -> Gain | None:
        """Returns another reward of the task that has risen since the peak of this one."""
        others = [name for name in self.task.rewards if name != self.name]
        return _first_gain(others, self.peak, self.latest(LONG))

    def lead_of_the_rival(self, episode: Episode) -> float:
        rival = self.rival
        assert rival
        return (episode.rewards.get(rival.name) or 0) - (episode.rewards.get(self.name) or 0)


class ScoreSubject(History):
    """Holds one reward's `score` in each evaluation of a set, with the task's last training steps before it."""

    def __init__(self, set_name: str, reward: str | None, task: TaskSubject) -> None:
        """A reward of None stands for the weighted sum."""
        super().__init__(reward or "the reward")
        self.set_name = set_name
        self._task = task

    def add(self, step: int, score: float, error: float | None) -> None:
        line: Line = {"step": step, "score": score, "score_stderr": error or 0.0, "training": self._task.latest(LONG)}
        self.append(line)
        if not self.peak or score >= self.peak[0]["score"]:
            self.peak = [line]

    @property
    def best_step(self) -> int:
        return int(self.peak[0]["step"])

    @property
    def gain(self) -> Gain | None:
        """Returns a reward that has risen in training since the best evaluation."""
        before = self.peak[0]["training"]
        if len(before) < SHORT:  # the best evaluation came before training, or soon after its start
            before = self._task.first(SHORT)
        [last] = self.latest(1)
        return _first_gain([None, *self._task.rewards], before, last["training"])


class RunSubject(History):
    """Holds the metrics of the steps that were not skipped, with the series `on_policy_gap` and `has_no_gradient`."""

    def __init__(self, tasks: Mapping[str, TaskSubject], configured: Collection[str] = ()) -> None:
        """Takes the tasks by name, which the caller keeps up to date, and the names that the config has now."""
        super().__init__()
        self.tasks = tasks
        self.trained_in_the_mix = 0  # groups, over all steps
        self._configured = configured
        self._rewards: dict[str, History] = {}
        self._places: dict[str, MixSubject] = {}

    def add(self, line: Line) -> None:
        on_policy_gap = line["logprob_gap"] if line["staleness_max"] == 0 else None
        self.append(line | {"on_policy_gap": on_policy_gap, "has_no_gradient": not line["grad_norm"]})
        for name, score in line["rewards"].items():
            self._rewards.setdefault(name, History(name)).append({"is_silent": score is None})
        of_a_mix = {name: own for name, own in line["tasks"].items() if own.get("share", 1) < 1}
        for name in of_a_mix.keys() - self._places.keys():
            self._places[name] = MixSubject(name, self)
        self.trained_in_the_mix += sum(own["groups"] for own in of_a_mix.values())
        for name, own in of_a_mix.items():
            self._places[name].add(own)

    @property
    def task_names(self) -> list[str]:
        """Returns the tasks that have had a group, but for those that a resume has removed."""
        return [name for name in self.tasks if name in self._configured or not self._configured]

    @property
    def rewards(self) -> list[History]:
        """Returns the rewards of the last step, each with the series `is_silent` over all tasks."""
        return [self._rewards[name] for name in sorted(self._last["rewards"])]

    @property
    def places_in_the_mix(self) -> list["MixSubject"]:
        if len(self._configured) == 1:  # a resume has ended the mix
            return []
        return [self._places[name] for name in self.task_names if name in self._places]

    @property
    def is_nearly_solved(self) -> bool:
        return all(self.tasks[name].is_nearly_solved for name in self.task_names)

    @property
    def has_teacher(self) -> bool:
        """Says whether a teacher grades the tokens, so that a flat group teaches something too."""
        return "teacher_kl" in self._last

    @property
    def _last(self) -> Line:
        return self.latest(1)[0]


class MixSubject(History):
    """Holds a task's part of each step of a mix in which it had a group, with the series `due` and `shortfall`.

    Both count groups, over all steps since the line before. So a task that comes rarely is judged by as many groups.
    """

    def __init__(self, name: str, run: RunSubject) -> None:
        super().__init__(name)
        self._run = run
        self._counted = run.trained_in_the_mix  # the groups of which its share has been due so far

    def add(self, own: Line) -> None:
        if not own["groups"] and not own["dropped_groups"]:
            return
        due = own["share"] * (self._run.trained_in_the_mix - self._counted)
        self._counted = self._run.trained_in_the_mix
        self.append(own | {"due": due, "shortfall": _LEAST_OF_ITS_DUE * due - own["groups"]})

    @property
    def trained(self) -> float:
        return self._total("groups")

    @property
    def dropped(self) -> float:
        return self._total("dropped_groups")

    @property
    def due(self) -> float:
        return self._total("due")

    @property
    def flat_share(self) -> float:
        return mean(line["flat_share"] for line in self.latest(RECENT)) or 0.0

    @property
    def has_enough_groups(self) -> bool:
        return self._run.count >= LONG and self.trained + self.dropped >= 10

    @property
    def is_mostly_dropped(self) -> bool:
        return self.has_enough_groups and self.dropped > self.trained

    @property
    def needs_a_signal(self) -> bool:
        """Says whether flat groups are a loss for this task."""
        return not self._run.has_teacher and not self._run.tasks[self.name].is_nearly_solved

    def _total(self, series: str) -> float:
        return math.fsum(line[series] for line in self.latest(RECENT))
