"""Explains a run whose groups were all dropped: the task is mastered, or a setting needs to change."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from grpo.config import RolloutConfig, TaskSettings
from grpo.envs.environment import MAX_NEW_TOKENS
from grpo.monitor.mastery import Outcome, is_mastered, same_reward
from grpo.rollout.baselines import states_the_gold_value
from grpo.types import Episode, Fate, Group, gold_texts

_CURES_OF_FLAT_GROUPS = (
    "Check the rewards against what the model wrote: completions of one prompt must differ in reward.",
    "Give partial credit.",
    "Raise rollout.temperature, rollout.group_size or rollout.max_dropped_groups.",
)
_IF_IT_IS_SOLVED = "If no reward could be higher, take the model with `grpo export`."
_FROM_ANSWERS = "If a reply should be just the gold value, set warm_start.from_answers=true."
_FROM_DEMONSTRATIONS = "Show the model some good episodes first, with warm_start.data."


class _Finding(NamedTuple):
    """Holds why groups were dropped, and what to do about it."""

    cause: str
    cures: list[str]  # the likeliest first


def mastered(groups: Sequence[Group], best: float | None, worst: float | None, weights: dict[str, float]) -> bool:
    """Says whether most groups were flat at the best reward so far. `weights` are those of rewards above 0."""
    if best is None or worst is None:
        return False
    outcomes = [_outcome(group, weights) for group in groups]
    return is_mastered(outcomes, best, has_varied=not same_reward(best, worst), full_marks=sum(weights.values()))


def _outcome(group: Group, weights: dict[str, float]) -> Outcome:
    """Returns what the group has earned. It counts as flat only if at least two of its flat episodes look solved."""
    solved = []
    for episode in group.episodes:
        given = (episode.rewards.get(name) for name in weights)
        scores = [score for score in given if score is not None]
        outcome = Outcome(flat_share=1, reward=episode.reward or 0, scores=scores)
        if episode.fate is Fate.FLAT and outcome.looks_solved:
            solved.append(outcome)
    return solved[0] if len(solved) > 1 else Outcome(flat_share=0, reward=0, scores=[])


def explain(groups: Sequence[Group], task: TaskSettings) -> str:
    """Returns a line on why these groups were dropped, one with the counts by fate, and then one for each cure."""
    episodes = [episode for group in groups for episode in group.episodes]
    fates = Counter(episode.fate for episode in episodes)
    counts = ", ".join(f"{fates[fate]} {fate}" for fate in Fate if fates[fate])
    by_fate = f"Episodes by fate: {counts}."

    errors = [episode.error for episode in episodes if episode.error]
    if len(errors) > len(episodes) / 2:
        return f"{len(errors)} of the last {len(episodes)} episodes failed.\n{by_fate} The last error:\n{errors[-1]}"
    cause, cures = _finding(groups, episodes, task)
    listed = "".join(f"\n- {cure}" for cure in cures)
    return f"{cause}.\n{by_fate}\nWhat to try:{listed}"


def _finding(groups: Sequence[Group], episodes: list[Episode], task: TaskSettings) -> _Finding:
    [(commonest, count)] = Counter(episode.fate for episode in episodes).most_common(1)
    those = f"{count} of the last {len(episodes)} episodes"
    if commonest is Fate.FAILED:
        cause = f"{those} got no score: their rewards gave None or failed"
        return _Finding(cause, ["Make at least one of `rewards` return a number for them."])
    if commonest is Fate.STALE:
        cure = "Raise rollout.max_staleness, or set rollout.on_stale=keep."
        return _Finding(f"{those} were too stale to train on", [cure])

    cut = sum(episode.finish_reason == "length" for episode in episodes)
    cold_start = _of_a_cold_start(groups, task) if commonest is Fate.FLAT else None
    if commonest is Fate.TRUNCATED or cut > len(episodes) / 2:
        cause, cures = _of_cuts(groups, episodes, task.rollout)
    elif cold_start:
        cause, cures = _Finding(_flat(groups), [*_CURES_OF_FLAT_GROUPS])
    else:
        cause, cures = _Finding(_flat(groups), [*_CURES_OF_FLAT_GROUPS, _IF_IT_IS_SOLVED])
    if cold_start:
        return _Finding(f"{cause}.\n{cold_start.cause}", [*cold_start.cures, *cures])
    return _Finding(cause, cures)


def _of_cuts(groups: Sequence[Group], episodes: list[Episode], rollout: RolloutConfig) -> _Finding:
    limits = Counter(episode.cut_by for episode in episodes if episode.cut_by)
    [(limit, _)] = limits.most_common(1)
    cut = limits.total()
    which = "every completion was" if cut == len(episodes) else f"{cut} of {len(episodes)} completions were"
    how = f"cut at {rollout.max_new_tokens} tokens" if limit == MAX_NEW_TOKENS else "cut short"
    if rollout.truncated == "keep":
        return _Finding(f"{_flat(groups)}, and {which} {how}", [f"Raise {limit}.", *_CURES_OF_FLAT_GROUPS])
    return _Finding(f"{which} {how}", [f"Raise {limit}, or set rollout.truncated=keep."])


def _of_a_cold_start(groups: Sequence[Group], task: TaskSettings) -> _Finding | None:
    """Says how to get a first signal, if the rows have gold values and no episode has earned anything."""
    pairs = [(group, episode) for group in groups for episode in group.episodes]
    has_gold = any(gold_texts(group.prompt.columns.get("answer")) for group in groups)
    if not has_gold or any((episode.reward or 0) > 0 for _, episode in pairs):
        return None
    warm_start = _FROM_ANSWERS if task.can_start_from_answers else _FROM_DEMONSTRATIONS
    if right := sum(states_the_gold_value(group, episode) for group, episode in pairs):
        cause = f"{right} completions give the gold value in another form"
        return _Finding(cause, ["Add the reward stated_answer.", warm_start])
    cause = "No completion gives the gold value in any form"
    return _Finding(cause, [warm_start, "Take easier prompts or a larger model."])


def _flat(groups: Sequence[Group]) -> str:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.reward or 0.0 for episode in episodes if episode.fate is Fate.FLAT]
    low = round(min(rewards), 4)
    high = round(max(rewards), 4)
    level = f"reward {low}" if low == high else f"rewards from {low} to {high}"
    how_many = "all" if len(rewards) == len(episodes) else "most"
    return f"{how_many} of the last {len(groups)} groups were flat, with {level}"
