"""Reads a label or a short value out of a reply in prose, and refuses a reply that offers more than one."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from grpo.errors import InputError
from grpo.rewards.answers import last_number
from grpo.rewards.final import Completions, final_answers
from grpo.rewards.last_numbers import NUMBER
from grpo.types import Chat, gold_texts

_MAX_CHARACTERS = 4000  # a longer final answer states nothing
_MAX_OTHER_WORDS = 30  # beside a value that is no label, as a long text holds many values by chance
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")  # inside a name such as AddToPlaylist
# A word's letters are all that is no space or punctuation, since \w leaves out the vowel marks of many scripts.
_LETTER = r"[^\s!-/:-@\[-`{-~\u2010-\u2027\u3001\u3002\u300c\u300d\xab\xbb]"
_SIGN = rf"(?<!\S)-(?=\d)|(?<={_LETTER})-(?!{_LETTER})"  # as in -1 and A-, but no hyphen
# A token is "n't", the "is" before it, any other word, a sign, or a stop or symbol that can carry meaning.
_TOKEN = re.compile(rf"n't\b|{_LETTER}{{1,9}}?(?=n't\b)|{_LETTER}+|{_SIGN}|[.:,;/|+#<>=\n]")

# These match text as `_words` gives it.
_DENIAL = re.compile(
    r"(?:^| )(?:not|n't|non|never|neither|nor|rather than|instead of)"
    r"(?: be| (?:think|believe|say)(?: \w+){1,3})?(?: an?| the)? $"  # as in "n't think it is a "
)
_DOUBT = re.compile(r"(?:^| )(?:or|either|maybe|perhaps|possibly|alternatively|otherwise|might|could be)(?: |$)")
# It matches what comes before an asserted value: nothing, or words such as "is the" and "sure ,".
_INTRODUCES = re.compile(r"(?:^|(?:^| )(?:is|are|was|were|be|s|as|means?|meant|:|=|>|sure ,)(?: \n| an?| the)* )$")
_CLOSES = re.compile(
    r"(?: \.)?$"  # the reply ends
    r"|(?: ,)? (?:which|who|because|since|(?:is|was) (?!not|n't|wrong))"  # the sentence goes on about the value
    r"| \.(?: \n)*(?: \w+){4}"  # a whole sentence follows, and not the next guess
)
_ANOTHER_WORD = re.compile(r" \w")


def stated_answer(
    completions: Completions, answer: Sequence[Any], *, labels: Sequence[Any] = (), **_: Any
) -> list[float | None]:
    """Gives 1 if the final answer states the gold value in any words, and offers no other, such as another label."""
    if not isinstance(labels, list | tuple):
        raise InputError(f"`labels` is {labels!r}. Make it a list, as in [billing, support].")
    known = tuple(text for label in labels for text in gold_texts(label))
    return [states(completion, gold, known) for completion, gold in zip(completions, answer, strict=True)]


def states(completion: str | Chat, answer: Any, labels: tuple[str, ...] = (), anywhere: bool = False) -> float | None:
    """Scores one completion as `stated_answer` does. `anywhere` is for a control, which no model is trained to game."""
    golds = gold_texts(answer)
    if not golds:
        return None
    if not labels and all(map(NUMBER.fullmatch, golds)):
        return max(last_number([completion], [gold])[0] or 0.0 for gold in golds)
    texts = final_answers(completion)
    if len(texts) != 1 or len(texts[0]) > _MAX_CHARACTERS:
        return 0.0
    reply = texts[0].strip()
    if reply in golds or reply in labels:  # also a label that has no words, such as an emoji
        return float(reply in golds)
    if labels:
        return float(_names_only(_words(reply), golds, labels))
    return float(any(_states_value(_words(reply), gold, anywhere) for gold in golds))


def _words(text: str) -> str:
    """Returns the words, signs and stops with one space between each two. Only a lone letter keeps its case."""
    tokens = _TOKEN.findall(text.replace("\u2019", "'"))
    return " ".join(token.casefold() if len(token) > 1 else token for token in tokens)


def _key(text: str) -> str:
    """Returns what all spellings of a value have in common."""
    return _words(text.rstrip(".")).replace(" ", "").casefold()


def _spellings(value: str) -> str:
    """Returns a pattern for the value, with or without spaces between its parts."""
    parts = _words(_WORD_START.sub(" ", value.rstrip("."))).split(" ")
    pattern = " ?".join(map(re.escape, parts))
    return pattern if len(_key(value)) == 1 else f"(?i:{pattern})"


@functools.lru_cache(maxsize=64)
def _any_of(values: tuple[str, ...]) -> re.Pattern[str]:
    """Returns a pattern for whole values. The longest come first, so that "not spam" is not read as "spam"."""
    longest_first = sorted(filter(_key, values), key=lambda value: -len(_key(value)))
    any_value = "|".join(map(_spellings, longest_first)) or "(?!)"
    return re.compile(rf"(?<![^ ])(?<!- )(?:{any_value})(?![^ ])")


def _is_denied(mention: re.Match[str]) -> bool:
    before = mention.string[max(mention.start() - 50, 0) : mention.start()]
    return bool(_DENIAL.search(before))


def _is_a_plain_word(mention: re.Match[str]) -> bool:
    """Says whether a label is only a word of its sentence, as in "I have no idea" or "A tough one"."""
    return mention[0] in ("no", "A", "a", "I") and bool(_ANOTHER_WORD.match(mention.string, mention.end()))


@functools.lru_cache(maxsize=16)
def _spelt_alike(labels: tuple[str, ...]) -> set[str]:
    """Returns the keys that several labels share. Prose can't tell such labels apart."""
    counts = Counter(map(_key, set(labels)))
    return {key for key, count in counts.items() if count > 1}


def _names_only(reply: str, golds: list[str], labels: tuple[str, ...]) -> bool:
    mentions = _any_of(labels).finditer(reply)
    meant = [mention[0] for mention in mentions if not (_is_denied(mention) or _is_a_plain_word(mention))]
    named = {words.replace(" ", "").casefold() for words in meant}
    wanted = set(map(_key, golds)) - _spelt_alike(labels)
    return bool(named) and named <= wanted


def _states_value(reply: str, gold: str, anywhere: bool) -> bool:
    """With no list of rivals, the value must be what a sentence asserts, and no word of doubt may stand beside it."""
    pattern = _any_of((gold,))
    rest = pattern.sub("", reply)
    if _DOUBT.search(rest) or len(rest.split()) > _MAX_OTHER_WORDS:
        return False

    def is_asserted(mention: re.Match[str]) -> bool:
        return bool(_INTRODUCES.search(reply[: mention.start()]) and _CLOSES.match(reply, mention.end()))

    return any((anywhere or is_asserted(mention)) and not _is_denied(mention) for mention in pattern.finditer(reply))
