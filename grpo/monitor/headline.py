"""Gives a mix one reward for each step that does not depend on which tasks the step happened to hold."""

from collections.abc import Iterable
from statistics import fmean

from grpo.storage.lines import Line

_SUM = None  # stands for the weighted sum, beside the rewards' names


class Headline:
    """Weighs the tasks' mean rewards by their shares. A task that a step lacks counts with its latest mean."""

    def __init__(self, shares: dict[str, float], earlier: Iterable[Line] = ()) -> None:
        """Takes each task's share, and the metrics of the steps so far."""
        self._shares = shares
        self._latest: dict[str, dict[str | None, float]] = {}  # by task, and then by reward
        for line in earlier:
            self._remember(line["tasks"])

    def weighed(self, line: Line) -> Line:
        """Returns the step's metrics, with `reward` and `rewards` as means over the tasks."""
        if len(self._shares) == 1:
            return line
        self._remember(line["tasks"])
        rewards = {name: self._mean(name) for name in line["rewards"]}
        return line | {"reward": self._mean(_SUM), "rewards": rewards}

    def _remember(self, tasks: dict[str, Line]) -> None:
        for name, task in tasks.items():
            means = {_SUM: task["reward"], **task["rewards"]}
            known = {reward: mean for reward, mean in means.items() if mean is not None}
            self._latest.setdefault(name, {}).update(known)

    def _mean(self, reward: str | None) -> float | None:
        shares = self._shares
        tasks = [name for name in shares if reward in self._latest.get(name, ())]
        if not tasks:
            return None
        return fmean([self._latest[name][reward] for name in tasks], weights=[shares[name] for name in tasks])
