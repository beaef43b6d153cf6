"""The tokens between the model's turns, as its chat template has them.

An episode is never rendered as a whole: that would encode the model's text again, and some templates rewrite
earlier turns. A short conversation stands in for it, and only what follows its assistant's turn is taken.
"""

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from grpo.errors import InputError, RunError
from grpo.types import Chat, Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STAND_IN = "grpo0stand0in"
_BREAK = "\ufdd0"  # a noncharacter, where text is cut before it is encoded
_SPACE_AND_TAGS = re.compile(r"(?:\s|<[^<>]*>)*")


def shared_length(*rows: Sequence[object]) -> int:
    """Of the start that they have in common."""
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", arguments: dict[str, Any], stop_ids: frozenset[int]):
        self._tokenizer, self._arguments = tokenizer, arguments
        self._stops = re.compile("|".join(re.escape(self.decode([token])) for token in stop_ids))
        source = str(tokenizer.chat_template)
        markup = [
            re.escape(token.content)
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content in source and token.content.startswith(("<", "[")))
        ]
        self._markup = re.compile(f"(?={'|'.join(markup) or '(?!)'})(.)", re.DOTALL)

    def decode(self, token_ids: list[int]) -> str:
        """With the special tokens."""
        decoder = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        return str(decoder.decode(token_ids, skip_special_tokens=False))

    def render(self, chat: Chat, **changes: Any) -> str:
        arguments = self._arguments | changes
        try:
            return str(
                self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **arguments)
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"environment: the model's chat template refuses the roles {', '.join(m['role'] for m in chat)}: "
                f"{error}. Set model.name to a model whose template takes them."
            ) from error

    def opened(self, prompt: Prompt, observation: str) -> list[int]:
        """The prompt, with the environment's first observation at the end of its last message."""
        if isinstance(prompt.content, str) or not isinstance(prompt.content[-1]["content"], str):
            raise RunError(
                "The environment's `reset` returned text, but the prompt has no message of text to add it to. "
                "Give the prompts as plain text or messages, not rendered already."
            )
        *earlier, last = prompt.content
        ids = self._encode(
            self.render([*earlier, last | {"content": f"{last['content']}\n\n{self._inert(observation)}"}])
        )
        bos = self._tokenizer.bos_token_id
        return prompt.token_ids[:1] + ids if prompt.token_ids[0] == bos != ids[0] else ids

    def between(self, last_token: int, turn: dict[str, Any], observations: Chat) -> list[int]:
        """From the stop token that the model sampled to the start of its next turn."""
        inert = [message | {"content": self._inert(message["content"])} for message in observations]
        if calls := turn.get("tool_calls"):
            stand_in: dict[str, Any] = {"content": "", "tool_calls": [_with_stand_in(call) for call in calls]}
        else:
            stand_in = {"content": STAND_IN}
        text = self.render([{"role": "user", "content": "a"}, {"role": "assistant"} | stand_in, *inert])
        rest = text.rpartition(STAND_IN)[2] if STAND_IN in text else ""
        # What stands before the template's stop token is the end of a call, or space and tags: the model's to write.
        if (stop := self._stops.search(rest)) and (calls or _SPACE_AND_TAGS.fullmatch(rest[: stop.start()])):
            rest = rest[stop.start() :]
        ids = self._encode(rest)
        # After another stop token than the template's, the turn is still closed as the template closes it.
        return ids[1:] if ids[:1] == [last_token] else ids

    def turn_in(self, chat: Chat, prefix: str) -> str:
        """The stand-in turn of this conversation, as the model would write it after the prefix."""
        text = self.render(chat)
        stop = self._stops.search(text, text.index(STAND_IN))
        shared = re.sub(r"<[^<>]*\Z", "", text[: shared_length(text, prefix)])  # <think> and <tool_call> begin alike
        return text[len(shared) : stop and stop.start()]

    def check(self, turn: dict[str, Any], role: dict[str, Any]) -> None:
        """Refuses a template whose turns can't be joined in this way."""
        word = "grpo0observation"
        text = self.decode(self.between(-1, turn, [role | {"content": word}]))
        if word not in text or (turn.get("tool_calls") and not self._stops.match(text)):
            raise InputError(
                f"environment: the model's chat template has no place for a {role['role']}'s message after the "
                "model's turn and its stop token. Set model.name to a model whose template has."
            )

    def _inert(self, text: str) -> str:
        """An observation that spells a special token stays text: it can't end its turn, or forge another."""
        return self._markup.sub(rf"\1{_BREAK}", text).replace(STAND_IN, f"{STAND_IN[0]}{_BREAK}{STAND_IN[1:]}")

    def _encode(self, text: str) -> list[int]:
        pieces = self._tokenizer(text.split(_BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]


def _with_stand_in(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": {"a": STAND_IN}}}
