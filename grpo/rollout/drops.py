"""Explains a run whose groups were all dropped: the task is mastered, or a setting needs to change."""

from collections import Counter
from collections.abc import Sequence

from grpo.config import RolloutConfig
from grpo.envs.environment import MAX_NEW_TOKENS
from grpo.rollout.advantages import same_reward
from grpo.rollout.baselines import states_the_gold_value
from grpo.types import Episode, Fate, Group, gold_texts

_MASTERED_SHARE = 0.75
_FLAT_CURE = (
    "Completions of one prompt must differ in reward: check `rewards` against what the model wrote, give partial "
    "credit, or raise rollout.temperature, rollout.group_size or rollout.max_dropped_groups."
)


def mastered(groups: Sequence[Group], best: float | None, worst: float | None, weights: dict[str, float]) -> bool:
    """Says whether most groups were flat at the best reward so far. `weights` are those of rewards above 0."""
    if best is None or worst is None:
        return False
    # With nothing to compare with, only full marks from every reward count as the top.
    full_marks = sum(weights.values())
    if same_reward(best, worst) and not (full_marks and same_reward(best, full_marks)):
        return False
    at_the_top = 0
    for group in groups:
        flat = [e for e in group.episodes if e.fate is Fate.FLAT and _looks_solved(e, weights)]
        at_the_top += len(flat) > 1 and same_reward(flat[0].reward or 0, best)
    return at_the_top >= _MASTERED_SHARE * len(groups)


def _looks_solved(episode: Episode, weights: dict[str, float]) -> bool:
    """Requires full marks from one reward and 0 from none, as the best so far may be a score for the format alone."""
    scores = [score for name in weights if (score := episode.rewards.get(name)) is not None]
    return all(scores) and max(scores, default=0) > 1 - 1e-6


def explain(groups: Sequence[Group], rollout: RolloutConfig) -> str:
    """Returns a sentence on why these groups were dropped, then the cure and the counts by fate."""
    episodes = [episode for group in groups for episode in group.episodes]
    fates = Counter(episode.fate for episode in episodes)
    cut = sum(episode.finish_reason == "length" for episode in episodes)
    commonest, count = fates.most_common(1)[0]

    if commonest is Fate.FAILED:
        cause = f"{count} of the last {len(episodes)} episodes got no score: their rewards gave None or failed"
        cure = "Make at least one of `rewards` return a number for them."
    elif commonest is Fate.STALE:
        cause = f"{count} of the last {len(episodes)} episodes were too stale to train on"
        cure = "Raise rollout.max_staleness, or set rollout.on_stale=keep."
    elif commonest is Fate.TRUNCATED or cut > len(episodes) / 2:
        which = "every completion was" if cut == len(episodes) else f"{cut} of {len(episodes)} completions were"
        [(limit, _)] = Counter(episode.cut_by for episode in episodes if episode.cut_by).most_common(1)
        cause = f"{which} cut at {rollout.max_new_tokens} tokens" if limit == MAX_NEW_TOKENS else f"{which} cut short"
        cure = f"Raise {limit}, or set rollout.truncated=keep."
        if rollout.truncated == "keep":
            cause = f"{_flat(groups)}, and {cause}"
            cure = f"Raise {limit}. {_FLAT_CURE}"
    else:
        cause, cure = _flat(groups), f"{_FLAT_CURE} If no reward could be higher, `grpo export` gives the model."
    if commonest is Fate.FLAT and (for_a_cold_start := _cure_of_a_cold_start(groups)):
        cure = f"{for_a_cold_start} {cure}"
    counts = ", ".join(f"{fates[fate]} {fate}" for fate in Fate if fates[fate])
    return f"{cause}. {cure} Episodes by fate: {counts}."


def _cure_of_a_cold_start(groups: Sequence[Group]) -> str | None:
    """Says how to get a first signal, if the rows have gold values and no episode has earned anything."""
    pairs = [(group, episode) for group in groups for episode in group.episodes]
    has_gold = any(gold_texts(group.prompt.columns.get("answer")) for group in groups)
    if not has_gold or any((episode.reward or 0) > 0 for _, episode in pairs):
        return None
    warm_start = "If a reply should be just the gold value, set warm_start.from_answers=true."
    if right := sum(states_the_gold_value(group, episode) for group, episode in pairs):
        return f"{right} completions give the gold value in another form: add the reward stated_answer. {warm_start}"
    return f"No completion gives the gold value in any form. {warm_start} Else take easier prompts or a larger model."


def _flat(groups: Sequence[Group]) -> str:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.reward or 0.0 for episode in episodes if episode.fate is Fate.FLAT]
    low, high = round(min(rewards), 4), round(max(rewards), 4)
    level = f"reward {low}" if low == high else f"rewards from {low} to {high}"
    return (
        f"{'all' if len(rewards) == len(episodes) else 'most'} of the last {len(groups)} groups were flat, with {level}"
    )
