"""Has a reward score made-up replies: the gold value in the usual forms, a wrong reply, and an empty one."""

import logging

from grpo.commands.forecast.learning import number
from grpo.config import RewardConfig
from grpo.data.prompts import Prompts
from grpo.errors import RunError
from grpo.model.source import Source
from grpo.rollout.scorer import Scorer
from grpo.types import Completion, Episode, Group, Prompt, PromptRef, gold_texts

log = logging.getLogger(__name__)

_ROWS_TRIED = 4
_WRONG_REPLY = "I don't know."
_GOLD_FORMS = ("GOLD", "The answer is \\boxed{GOLD}.", "<think>\nSo.\n</think>\n<answer>GOLD</answer>", "#### GOLD")
# The kinds of reply, as the report calls them:
_GOLD = "the gold value"
_WRONG = repr(_WRONG_REPLY)
_EMPTY = "an empty reply"


async def try_reward(reward: RewardConfig, scorer: Scorer, prompts: Prompts, source: Source) -> None:
    """Reports the reward's scores on the first rows, and warns if the gold value earns nothing."""
    by_kind: dict[str, list[float | None]] = {}
    for row in prompts.usable_ids[:_ROWS_TRIED]:
        of_row = await _score_row(reward.name, scorer, row, prompts[row], source)
        for kind, score in of_row.items():
            by_kind.setdefault(kind, []).append(score)
    if failures := scorer.pop_metrics()["reward_failures"]:
        raise RunError(f"rewards.{reward.name}: {failures} calls on made-up replies failed, as the warnings say.")

    listed = "; ".join(f"{' '.join(map(number, scores))} for {kind}" for kind, scores in by_kind.items())
    log.info("On the first rows, %s gives %s.", reward.name, listed)
    is_penalty = reward.weight <= 0 or reward.use == "length_penalty"
    if _GOLD in by_kind and not is_penalty and not any(map(_is_higher, by_kind[_GOLD], by_kind[_EMPTY])):
        log.warning(
            "%s gives the gold value no more than an empty reply. Unless it is meant to judge something else, it may "
            "never fire: check what it compares, and data.answer.",
            reward.name,
        )


async def _score_row(name: str, scorer: Scorer, row: int, prompt: Prompt, source: Source) -> dict[str, float | None]:
    """Returns the reward's score for each kind of reply. Of the gold value's forms, the best one counts."""
    golds = gold_texts(prompt.columns.get("answer"))
    right_replies = [form.replace("GOLD", golds[0]) for form in _GOLD_FORMS] if golds else []
    episodes = [_episode(prompt, text, source) for text in (_WRONG_REPLY, "", *right_replies)]
    await scorer.score(Group(row, PromptRef(0, row), prompt, 0, episodes), seed=0)
    wrong, empty, *right = (episode.rewards[name] for episode in episodes)
    if not golds:
        return {_WRONG: wrong, _EMPTY: empty}
    best = max((score for score in right if score is not None), default=None)
    return {_GOLD: best, _WRONG: wrong, _EMPTY: empty}


def _is_higher(score: float | None, other: float | None) -> bool:
    return score is not None and (other is None or score > other)


def _episode(prompt: Prompt, text: str, source: Source) -> Episode:
    stop = sorted(source.stop_ids)[:1]
    token_ids = [*source.tokenizer.encode(text, add_special_tokens=False), *stop]
    completion = Completion(prompt.token_ids, token_ids, [0.0] * len(token_ids), "stop", 0, media=prompt.media)
    return Episode([completion], text)
