"""Turns an evaluation set's episodes into its figures, and those into a line for people to read.

The *reward* is what training maximises. The *score* is what evaluations are compared by: it leaves out bonuses for the
form and penalties, so that neither passes for accuracy. An episode that got no reward counts as 0 in both, or as the
set's lowest if that is lower.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from grpo.types import Episode, Group, mean

log = logging.getLogger(__name__)

_FEW_SETS = 10  # of so many, the console has every line
_LOWEST_SETS = 3

Values = Sequence[Sequence[float | None]]  # by prompt, and then by sample


@dataclass(frozen=True)
class Score:
    """Gives an episode's score: the weighted mean of some of its rewards, or with none of them its whole reward."""

    weights: dict[str, float]
    penalizes_truncation: bool = False

    def __call__(self, episode: Episode) -> float | None:
        if not self.weights or (self.penalizes_truncation and episode.cut_by and not episode.is_penalized):
            return episode.reward
        values = {name: episode.rewards.get(name) for name in self.weights}
        given = {name: value for name, value in values.items() if value is not None}
        if not given:
            return None
        return fmean(given.values(), weights=[self.weights[name] for name in given])


def pass_at(k: int, samples: int, passed: int) -> float:
    """Returns the unbiased estimate of pass@k: the chance that k of the samples hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def summarize(groups: list[Group], pass_reward: float, score: Score) -> dict[str, Any]:
    """Returns a set's figures."""
    episodes = [episode for group in groups for episode in group.episodes]
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    by_reward = {name: mean_and_error(_of_one_reward(groups, name)) for name in names}
    reward, reward_error = mean_and_error(with_the_unscored(groups, lambda episode: episode.reward))
    mean_score, score_error = mean_and_error(with_the_unscored(groups, score))
    return {
        "reward": reward,
        "reward_stderr": reward_error,
        "rewards": {name: value for name, (value, _) in by_reward.items()},
        "rewards_stderr": {name: error for name, (_, error) in by_reward.items()},
        "score": mean_score,
        "score_stderr": score_error,
        "scored_by": list(score.weights),
        "score_weights": score.weights,
        **_passes(groups, score, pass_reward),
        "passes": {name: _passes(groups, Score({name: 1.0}), pass_reward) for name in names},
        "prompts": len(groups),
        "samples": len(groups[0].episodes),
        "unscored": sum(episode.reward is None for episode in episodes),
        "penalized": sum(episode.is_penalized for episode in episodes),
    }


def with_the_unscored(groups: list[Group], value_of: Callable[[Episode], float | None]) -> Values:
    """Returns each episode's value. One that has none gets the lowest, unless no episode has any."""
    values = [list(map(value_of, group.episodes)) for group in groups]
    known = [value for of_prompt in values for value in of_prompt if value is not None]
    lowest = min(0.0, *known) if known else None
    return [[lowest if value is None else value for value in of_prompt] for of_prompt in values]


def mean_and_error(values: Values) -> tuple[float | None, float | None]:
    """Returns the mean and its standard error, which is over prompts, as one prompt's samples are alike."""
    means = [of_prompt for of_prompt in map(mean, values) if of_prompt is not None]
    error = stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
    return mean(means), error


def _of_one_reward(groups: list[Group], name: str) -> Values:
    """Leaves out the episodes that only other rewards have scored, since a reward may be for some of the rows."""

    def applies(episode: Episode) -> bool:
        return episode.rewards.get(name) is not None or episode.reward is None

    values = with_the_unscored(groups, lambda episode: episode.rewards.get(name))
    return [
        [value for value, episode in zip(of_prompt, group.episodes, strict=True) if applies(episode)]
        for of_prompt, group in zip(values, groups, strict=True)
    ]


def _passes(groups: list[Group], score: Score, pass_reward: float) -> dict[str, float]:
    def has_passed(episode: Episode) -> bool:
        value = score(episode)
        return value is not None and value >= pass_reward - 1e-9 and not episode.is_penalized

    samples = len(groups[0].episodes)
    passed = [sum(map(has_passed, group.episodes)) for group in groups]
    powers_of_two = {2**power for power in range(samples.bit_length())}
    ks = sorted(powers_of_two | {samples})
    return {f"pass@{k}": fmean(pass_at(k, samples, count) for count in passed) for k in ks}


def log_evaluation(lines: list[dict[str, Any]], start: str = "") -> None:
    """Logs a line for each set. Of many sets, only the log file gets those, and the console gets the lowest."""
    are_many = len(lines) > _FEW_SETS
    for line in lines:
        log.log(logging.DEBUG if are_many else logging.INFO, "%s%s", start, describe(line))
    if are_many:
        log.info("%s%s", start, _describe_many(lines))


def _describe_many(lines: list[dict[str, Any]]) -> str:
    score = mean(line["score"] for line in lines)
    overall = "no reward gave a score" if score is None else f"mean score {score:.3f}"
    by_score = sorted(lines, key=lambda line: -math.inf if line["score"] is None else line["score"])
    lowest = "".join(f"\n  {describe(line)}" for line in by_score[:_LOWEST_SETS])
    return f"{len(lines):,} sets: {overall}. logs/run.log has each. The lowest:{lowest}"


def describe(line: dict[str, Any]) -> str:
    """Returns an evaluation's line of figures as a line of text."""
    has_reward = line["reward"] is not None
    scores = {name: score for name, score in line["rewards"].items() if score is not None}
    passes = "".join(f"  {name}:{_describe_passes(figures)}" for name, figures in line["passes"].items())
    if not has_reward and scores:  # every reward has the weight 0
        reward = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
    else:
        reward = f"reward {line['reward']:.3f}" if has_reward else "no reward gave a score"
        # Of several rewards, the sum's pass@k is not shown: a bonus for the format alone may reach eval.pass_reward.
        if len(line["passes"]) == 1 and not line["metric"]:
            passes = _describe_passes(line)
    error = "" if line["reward_stderr"] is None else f" ± {line['reward_stderr']:.3f}"
    unscored = f"; {line['unscored']} episodes got no score" if line["unscored"] and has_reward else ""
    penalized = f"; {line['penalized']} episodes were penalised for an error" if line.get("penalized") else ""
    return f"{line['set']}: {reward}{error}{passes}  ({line['prompts']:,} prompts{unscored}{penalized})"


def _describe_passes(figures: dict[str, Any]) -> str:
    return "".join(f"  {key} {value:.3f}" for key, value in figures.items() if key.startswith("pass@"))
