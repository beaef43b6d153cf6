"""Reads the marks with which a file of demonstrations says that a message, or a whole row, is not to be learned."""

from typing import Any

from grpo.data.record import BadRow
from grpo.errors import shorten

# As in OpenAI's and Mistral's fine-tuning files, Axolotl, ms-swift, slime and Tinker.
_MEANS_LEARN = (
    *("weight", "loss_weight", "loss_scale", "loss", "has_loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "learn"),
)
_OF_SPANS = ("train_detail", "training_detail", "train_details")  # Axolotl's
_AS_TEXT = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
_CURE = "A message is learned whole, or not at all"


def is_learned(message: dict[str, Any]) -> bool:
    """Says whether an assistant's message has a loss. It refuses a mark that can't be followed."""
    for key in _OF_SPANS:
        if message.get(key):
            raise BadRow(f"has `{key}` in a message. {_CURE}: remove it, or give the message `weight` 0")
    if message.get("mask") is not None:
        raise BadRow(
            "has `mask` in a message, which tools read in opposite ways. Make it `weight`: 1 to learn, 0 not to"
        )
    says_learn = [_flag(message, key) for key in _MEANS_LEARN if message.get(key) is not None]
    is_masked = message.get("masked") is not None and _flag(message, "masked")  # as in torchtune
    return all(says_learn) and not is_masked


def check_parts(message: Any) -> None:
    """Refuses a message, as its file has it, whose content leaves out a part from the loss."""
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list) or message.get("role") != "assistant" or not is_learned(message):
        return
    if not all(is_learned(part) for part in content if isinstance(part, dict)):
        raise BadRow(f"marks a part of a message as not to be learned. {_CURE}: give the message `weight` 0 or 1")


def is_false(value: Any) -> bool:
    """Reads a mark, which a CSV file has as text."""
    return bool(_as_number(value) == 0)


def _flag(message: dict[str, Any], key: str) -> bool:
    value = _as_number(message[key])
    if value not in (0, 1):
        raise BadRow(f"has a message whose `{key}` is {shorten(repr(message[key]), 40)}. {_CURE}: make it 0 or 1")
    return bool(value)


def _as_number(value: Any) -> Any:
    return _AS_TEXT.get(value.strip().lower(), value) if isinstance(value, str) else value
