"""Reads what a recipe depends on from the model's config and tokenizer, without its weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jinja2

from grpo.config import DataConfig, ModelConfig
from grpo.data.rendering import render, with_system
from grpo.envs.reasoning import thinks_first
from grpo.errors import InputError
from grpo.types import Tokenizer

log = logging.getLogger(__name__)

_MARK = "grpo0system"


def _tokens_at_most(text: str) -> int:
    return len(text.encode()) // 2 + 1


@dataclass(frozen=True)
class ModelFacts:
    """Describes the model. The defaults are those of a chat model of 7B, whose low learning rates harm no other."""

    width: int = 4096  # of its hidden states
    context: int | None = None
    is_chat: bool = True
    takes_system_prompt: bool = True
    thinks: bool = False
    count_tokens: Callable[[str], int] = _tokens_at_most

    @classmethod
    def of(cls, model: ModelConfig, data: DataConfig) -> Self:
        from grpo.model.source import Source  # it takes seconds, so errors in the data come first

        try:
            source = Source.of(model)
        except InputError as error:  # as on a login node without a network; `grpo check` fails if the fault stays
            log.warning("%s\nThe settings are for a large chat model. Run `grpo init` again once it loads.", error)
            return cls()
        tokenizer = source.tokenizer
        is_chat = bool(tokenizer.chat_template and data.use_chat_template)
        return cls(
            width=getattr(source.config.get_text_config(), "hidden_size", cls.width),
            context=source.context,
            is_chat=is_chat,
            takes_system_prompt=not is_chat or _shows_a_system_prompt(tokenizer),
            thinks=is_chat and thinks_first(tokenizer, data.chat_template_args),
            count_tokens=lambda text: len(tokenizer.encode(text, add_special_tokens=False, verbose=False)),
        )


def _shows_a_system_prompt(tokenizer: Tokenizer) -> bool:
    try:
        return _MARK in render(tokenizer, with_system([{"role": "user", "content": "Hi"}], _MARK), {})
    except jinja2.TemplateError:  # Gemma 2's refuses the role
        return False
