"""Tells from a chat template whether the model thinks before it replies."""

from typing import Any

from grpo.data.rendering import render
from grpo.rewards.thinking import MARKERS
from grpo.types import Tokenizer

_QUESTION = [{"role": "user", "content": "Why?"}]
_ANALYSIS_CHANNEL = "<|channel|>analysis"  # gpt-oss opens it by itself, so no prompt shows it


def thinks_first(tokenizer: Tokenizer, template_args: dict[str, Any]) -> bool:
    """Says whether the template, with these arguments, opens the thinking, asks for it, or leaves it switched on."""
    if not tokenizer.chat_template:
        return False
    prompt = render(tokenizer, _QUESTION, template_args)
    if prompt.rstrip().endswith(tuple(closing for _, closing in MARKERS)):
        return False
    if any(opening in prompt for opening, _ in MARKERS) or _ANALYSIS_CHANNEL in str(tokenizer.chat_template):
        return True
    return prompt != render(tokenizer, _QUESTION, template_args | {"enable_thinking": False})
