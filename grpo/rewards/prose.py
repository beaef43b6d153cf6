"""Reads a label or a short value out of a reply in prose, and refuses a reply that offers more than one."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from grpo.errors import InputError
from grpo.rewards.answers import last_number
from grpo.rewards.final import Completions, final_answers
from grpo.rewards.last_numbers import NUMBER
from grpo.types import Chat, gold_texts

_MAX_CHARACTERS = 4000  # a longer final answer states nothing
_MAX_OTHER_WORDS = 40  # beside a value that is no label, as a long text holds many values by chance
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|_")  # inside a name such as AddToPlaylist or card_arrival
_TOKEN = re.compile(r"n't\b|[^\W_]+?(?=n't\b)|[^\W_]+|[,;/|+#\n]")
_DENIAL = re.compile(r"(?:^| )(?:not|n't|non|never|neither|nor|rather than|instead of)(?: be)?(?: an?| the)? $")
_DOUBT = re.compile(r"(?:^| )(?:or|either|maybe|perhaps|possibly|alternatively|otherwise|might|could be)(?: |$)")
_LIST_ITEM_BEFORE = re.compile(r"(?:[,;/|\n]|\band) (?:\d+ )?$")
_LIST_ITEM_AFTER = re.compile(r" (?:[,;/|\n]|and) (?!which|because|since|as |so |it |the )\w")


def stated_answer(
    completions: Completions, answer: Sequence[Any], *, labels: Sequence[Any] = (), **_: Any
) -> list[float | None]:
    """Gives 1 if the final answer states the gold value in any words, and offers no other, such as another label."""
    if not isinstance(labels, list | tuple):
        raise InputError(f"`labels` is {labels!r}. Make it a list, as in [billing, support].")
    known = tuple(text for label in labels for text in gold_texts(label))
    return [states(completion, gold, known) for completion, gold in zip(completions, answer, strict=True)]


def states(completion: str | Chat, answer: Any, labels: tuple[str, ...] = ()) -> float | None:
    """Scores one completion as `stated_answer` does."""
    golds = gold_texts(answer)
    if not golds:
        return None
    if not labels and all(map(NUMBER.fullmatch, golds)):
        return max(last_number([completion], [gold])[0] or 0.0 for gold in golds)
    texts = final_answers(completion)
    if len(texts) != 1 or len(texts[0]) > _MAX_CHARACTERS:
        return 0.0
    if texts[0].strip() in golds:  # also one that has no words, such as an emoji
        return 1.0
    reply = _words(texts[0])
    wanted = {_words(gold) for gold in golds} - {""}
    if labels:
        return float(_names_only(reply, wanted, labels))
    return float(any(_states_value(reply, gold) for gold in wanted))


def _words(text: str) -> str:
    """Returns the text's words in lower case and its separators of lists, with one space between each two."""
    return " ".join(_TOKEN.findall(_WORD_START.sub(" ", text.strip()).replace("\u2019", "'").casefold()))


def _any_of(phrases: set[str]) -> str:
    """Returns a pattern for whole phrases. The longest come first, so that "not spam" is not read as "spam"."""
    longest_first = sorted(phrases - {""}, key=len, reverse=True)
    return rf"(?<![^ ])(?:{'|'.join(map(re.escape, longest_first))})(?![^ ])"


@functools.lru_cache(maxsize=16)
def _label_pattern(labels: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(_any_of(set(map(_words, labels))))


def _is_denied(mention: re.Match[str]) -> bool:
    return bool(_DENIAL.search(mention.string[max(mention.start() - 30, 0) : mention.start()]))


def _names_only(reply: str, wanted: set[str], labels: tuple[str, ...]) -> bool:
    named = {mention[0] for mention in _label_pattern(labels).finditer(reply) if not _is_denied(mention)}
    return bool(named) and named <= wanted


def _states_value(reply: str, gold: str) -> bool:
    """With no list of rivals, any word of doubt or any list around the value counts as a hedge."""
    pattern = re.compile(_any_of({gold}))
    mentions = list(pattern.finditer(reply))
    rest = pattern.sub("", reply)
    if not mentions or _DOUBT.search(rest) or len(rest.split()) > _MAX_OTHER_WORDS:
        return False
    return not any(
        _is_denied(mention)
        or _LIST_ITEM_BEFORE.search(reply[: mention.start()])
        or _LIST_ITEM_AFTER.match(reply, mention.end())
        for mention in mentions
    )
