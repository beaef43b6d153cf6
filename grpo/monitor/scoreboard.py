"""Compares a run's evaluations, to tell which step is the best and whether the scores have stopped rising."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

from grpo.config import EvalConfig
from grpo.storage.lines import Line


@dataclass(frozen=True)
class Scoreboard:
    """Holds the lines of eval.jsonl. Those from before a change of a set's rows or of the rewards don't count."""

    config: EvalConfig
    fingerprints: dict[str, str]  # of each current set's rows
    scoring: str  # a hash of the current rewards
    lines: list[Line] = field(default_factory=list)

    def adding(self, step: int, lines: list[Line]) -> Self:
        """Returns the scoreboard with a new evaluation, in place of any earlier one of that step."""
        of_other_steps = [line for line in self.lines if line["step"] != step]
        return replace(self, lines=of_other_steps + self.stamped(lines))

    def stamped(self, lines: list[Line]) -> list[Line]:
        """Returns a new evaluation's lines with the rows and the rewards that they are of."""
        return [line | {"fingerprint": self.fingerprints[line["set"]], "scoring": self.scoring} for line in lines]

    @property
    def comparable(self) -> list[Line]:
        """Returns the lines that are of a current set's rows, under the current rewards."""
        current = self.fingerprints.items()
        return [
            line
            for line in self.lines
            if (line["set"], line["fingerprint"]) in current and line["scoring"] == self.scoring
        ]

    def has_evaluated(self, step: int) -> bool:
        evaluated = {line["set"] for line in self.comparable if line["step"] == step}
        return evaluated.issuperset(self.fingerprints)

    @property
    def best_step(self) -> int | None:
        """Returns the first of the best trained steps."""
        scores = self._scores()
        trained_steps = [step for step in scores if step != 0]
        return max(trained_steps, key=lambda step: scores[step], default=None)

    @property
    def has_stopped_improving(self) -> bool:
        """Says whether eval.patience evaluations have followed the best one, which may be that before training."""
        scores = self._scores()
        best = max(scores, key=lambda step: scores[step], default=0)
        evaluations_since = sum(step > best for step in scores)
        return evaluations_since >= (self.config.patience or math.inf)

    def _scores(self) -> dict[int, float]:
        """Returns the mean score of each step that was scored on all of the current sets."""
        rewards: dict[int, list[float]] = {}
        latest = {line["set"]: line for line in self.comparable}
        for line in self.comparable:
            own = rescored(line, like=latest[line["set"]])["score"]
            score = line["rewards"].get(self.config.metric, own)  # in a mix, not every task has that reward
            if score is not None:
                rewards.setdefault(line["step"], []).append(score)
        return {step: fmean(scores) for step, scores in rewards.items() if len(scores) == len(self.fingerprints)}


def rescored(line: Line, like: Line) -> Line:
    """Returns the line, scored by the same rewards as another. They differ after a change of eval.metric."""
    names = like["scored_by"]
    if line["scored_by"] == names:
        return line
    if names:
        weights = like.get("score_weights") or dict.fromkeys(names, 1)
        means = {name: line["rewards"][name] for name in names if line["rewards"].get(name) is not None}
        score = fmean(means.values(), [weights[name] for name in means]) if means else None
        error = line["rewards_stderr"].get(names[0]) if len(names) == 1 else None
    else:
        score = line["reward"]
        error = line["reward_stderr"]
    controls = {"lenient_score": None, "commonest_score": None}  # which were measured by the other rewards
    return line | controls | {"scored_by": names, "score": score, "score_stderr": error}
