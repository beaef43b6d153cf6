"""Explains a run whose groups were all dropped: the task is mastered, or a setting needs to change."""

from collections import Counter
from collections.abc import Sequence

from grpo.config import RolloutConfig
from grpo.envs.environment import MAX_NEW_TOKENS
from grpo.monitor.mastery import Outcome, is_mastered, same_reward
from grpo.rollout.baselines import states_the_gold_value
from grpo.types import Episode, Fate, Group, gold_texts

_FLAT_CURE = (
    "Completions of one prompt must differ in reward: check `rewards` against what the model wrote, give partial "
    "credit, or raise rollout.temperature, rollout.group_size or rollout.max_dropped_groups."
)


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


def explain(groups: Sequence[Group], rollout: RolloutConfig) -> str:
    """Returns a sentence on why these groups were dropped, then the cure and the counts by fate."""
    episodes = [episode for group in groups for episode in group.episodes]
    fates = Counter(episode.fate for episode in episodes)
    cut = sum(episode.finish_reason == "length" for episode in episodes)
    commonest, count = fates.most_common(1)[0]
    errors = [episode.error for episode in episodes if episode.error]
    counts = ", ".join(f"{fates[fate]} {fate}" for fate in Fate if fates[fate])

    if len(errors) > len(episodes) / 2:
        cause = f"{len(errors)} of the last {len(episodes)} episodes failed. Episodes by fate: {counts}"
        return f"{cause}. The last error:\n{errors[-1]}"
    if commonest is Fate.FAILED:
        cause = f"{count} of the last {len(episodes)} episodes got no score: their rewards gave None or failed"
        cure = "Make at least one of `rewards` return a number for them."
    elif commonest is Fate.STALE:
        cause = f"{count} of the last {len(episodes)} episodes were too stale to train on"
        cure = "Raise rollout.max_staleness, or set rollout.on_stale=keep."
    elif commonest is Fate.TRUNCATED or cut > len(episodes) / 2:
        cause, cure = _cause_and_cure_of_cuts(groups, episodes, rollout)
    else:
        cause = _flat(groups)
        cure = f"{_FLAT_CURE} If no reward could be higher, `grpo export` gives the model."
    for_a_cold_start = _cure_of_a_cold_start(groups) if commonest is Fate.FLAT else None
    if for_a_cold_start:
        cure = f"{for_a_cold_start} {cure}"
    return f"{cause}. {cure} Episodes by fate: {counts}."


def _cause_and_cure_of_cuts(
    groups: Sequence[Group], episodes: list[Episode], rollout: RolloutConfig
) -> tuple[str, str]:
    limits = Counter(episode.cut_by for episode in episodes if episode.cut_by)
    [(limit, _)] = limits.most_common(1)
    cut = limits.total()
    which = "every completion was" if cut == len(episodes) else f"{cut} of {len(episodes)} completions were"
    how = f"cut at {rollout.max_new_tokens} tokens" if limit == MAX_NEW_TOKENS else "cut short"
    if rollout.truncated == "keep":
        return f"{_flat(groups)}, and {which} {how}", f"Raise {limit}. {_FLAT_CURE}"
    return f"{which} {how}", f"Raise {limit}, or set rollout.truncated=keep."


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
    low = round(min(rewards), 4)
    high = round(max(rewards), 4)
    level = f"reward {low}" if low == high else f"rewards from {low} to {high}"
    how_many = "all" if len(rewards) == len(episodes) else "most"
    return f"{how_many} of the last {len(groups)} groups were flat, with {level}"
