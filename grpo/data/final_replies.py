"""Tells what a table's final assistant's messages are: starts for the model to continue, or reference answers."""

import re
from enum import Enum, auto
from typing import Any

from grpo.types import gold_texts

_BREAKS_OFF = re.compile(r"(?:[:=({\[]|<[a-z_]+>)\s*\Z")
_STOPS_IN_A_SENTENCE = re.compile(r"\A[^\n]{0,200}(?: [a-z]+|[, ])\Z|\s(?:return|is|the|,) ?\Z")
_NEARLY_ALL = 0.9


class FinalReplies(Enum):
    """Names what the messages are."""

    STARTS = auto()
    REFERENCES = auto()
    UNCLEAR = auto()


def kind_of(replies: list[tuple[str, Any]], has_gold_column: bool) -> FinalReplies:
    """Takes some rows' replies, each with its gold value. To continue a reference would give the answer away."""
    if not replies:
        return FinalReplies.REFERENCES
    broken_off = sum(_breaks_off(reply) for reply, _ in replies) / len(replies)
    if broken_off >= _NEARLY_ALL:
        return FinalReplies.STARTS
    if not has_gold_column:
        return FinalReplies.UNCLEAR if broken_off > 0.5 else FinalReplies.REFERENCES
    if sum(_states(reply, gold) for reply, gold in replies) > len(replies) / 2:
        return FinalReplies.REFERENCES
    unfinished = sum(_breaks_off(reply) or bool(_STOPS_IN_A_SENTENCE.search(reply)) for reply, _ in replies)
    are_all_alike = len({reply for reply, _ in replies}) == 1  # such as "Let's think step by step."
    return FinalReplies.STARTS if are_all_alike or unfinished >= _NEARLY_ALL * len(replies) else FinalReplies.UNCLEAR


def _breaks_off(reply: str) -> bool:
    is_in_a_block = reply.count("```") % 2 == 1 or ("<think>" in reply and "</think>" not in reply)
    return is_in_a_block or bool(_BREAKS_OFF.search(reply))


def _states(reply: str, gold: Any) -> bool:
    wholes = (rf"(?<!\w){re.escape(text)}(?!\w)" for text in gold_texts(gold))
    return any(re.search(whole, reply, re.ASCII | re.IGNORECASE) for whole in wholes)
