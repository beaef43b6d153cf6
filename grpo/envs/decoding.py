"""Turns a completion's tokens into the text that rewards, environments and people read."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from grpo.envs.token_bytes import TokenBytes, is_byte_level
from grpo.rewards.thinking import MARKERS
from grpo.types import Completion, Tokenizer

_KEPT = [marker for pair in MARKERS for marker in pair] + ["<answer>", "</answer>"]
TAIL_TOKENS = 24  # of a context: enough for any opening marker, even as a token for each byte
_QUICK_TOKENS = 8192  # which a table decodes in about half a millisecond
_LONGEST_CHARACTER = 4  # bytes
_BAD_BYTES = "\N{REPLACEMENT CHARACTER}"  # what half of a character is decoded as


class Decoder:
    """Decodes completions without their special tokens.

    Those that mark thinking are kept: without them, the thinking would pass for the answer.
    """

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        # transformers' wrapper is slow on small inputs, loops over ids in Python, and may tidy a completion's spaces.
        backend: Any = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._decode: Callable[[list[int]], str] = partial(backend.decode, skip_special_tokens=False)
        self._has_a_table = is_byte_level(backend)
        if self._has_a_table:
            self._decode = TokenBytes(backend).decode
        self._stop_ids = stop_ids
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {number: text for number, text in special.items() if not any(text in kept for kept in _KEPT)}
        self._hidden_ids = frozenset(self._hidden)

    def __call__(self, completion: Completion, reply_start: str = "") -> str:
        """Returns the whole reply, with its `reply_start`, or with the marker if the prompt opened the thinking."""
        token_ids = self.shown(completion.token_ids)
        if not reply_start:
            return self.opened_thinking(completion.prompt_ids) + self._decode(token_ids)
        if not self._tail(completion.prompt_ids).endswith(reply_start[-1]):  # the template has trimmed its end
            reply_start = reply_start.rstrip()
        return reply_start + self.after(completion.prompt_ids, token_ids)

    def is_quick_for(self, completions: list[Completion]) -> bool:
        """Says whether decoding these costs the event loop no more than handing them to a thread."""
        return self._has_a_table and sum(len(completion.token_ids) for completion in completions) <= _QUICK_TOKENS

    def shown(self, token_ids: list[int]) -> list[int]:
        """Returns the sampled tokens that are part of the text."""
        if token_ids[-1] in self._stop_ids:  # not every stop token is marked as special
            token_ids = token_ids[:-1]
        if self._hidden_ids.isdisjoint(token_ids):  # as is usual
            return token_ids.copy()
        return [token for token in token_ids if token not in self._hidden_ids]

    def after(self, context_ids: list[int], token_ids: list[int]) -> str:
        """Returns the text that the tokens add to a context. Decoded alone, SentencePiece would drop a first space."""
        tail_ids = self._tail_ids(context_ids)
        return self._decode(tail_ids + token_ids)[len(self._decode(tail_ids)) :]

    def without_hidden(self, spelled: str, token_ids: list[int]) -> str:
        """Takes the special tokens that `shown` leaves out of these tokens out of a text."""
        for token in self._hidden.keys() & token_ids:
            spelled = spelled.replace(self._hidden[token], "")
        return spelled

    def opened_thinking(self, prompt_ids: list[int]) -> str:
        """Returns the marker that opens the thinking and the space after it, if the prompt ends with such a marker."""
        tail = self._tail(prompt_ids)
        for opening, _ in MARKERS:
            if tail.rstrip().endswith(opening):
                return tail[tail.rindex(opening) :]
        return ""

    def up_to_a_stop(self, completion: Completion, stops: Sequence[str]) -> Completion:
        """Drops the tokens after the one that completes a stop string, as if the sampling had ended there."""
        return up_to_a_stop(completion, stops, self._decode)

    def _tail(self, context_ids: list[int]) -> str:
        return self._decode(context_ids[-TAIL_TOKENS:])

    def _tail_ids(self, context_ids: list[int]) -> list[int]:
        """Returns the context's last tokens, from a whole character on: a stray byte could spoil those after it."""
        tail_ids = context_ids[-TAIL_TOKENS:]
        for start in range(_LONGEST_CHARACTER):
            if not self._decode(tail_ids[start:]).startswith(_BAD_BYTES):
                return tail_ids[start:]
        return tail_ids


class GrowingText:
    """Decodes tokens as they are sampled, without decoding the earlier ones again."""

    def __init__(self, decoder: Decoder, context_ids: list[int]) -> None:
        self._decoder = decoder
        self._context_ids = context_ids
        self._waiting_ids: list[int] = []  # they end in the middle of a character
        self._text = ""

    def extend(self, token_ids: list[int]) -> str:
        """Returns all of the text so far, up to a whole character."""
        self._waiting_ids += token_ids
        piece = self._decoder.after(self._context_ids, self._waiting_ids)
        if piece and not piece.endswith(_BAD_BYTES):
            self._text += piece
            self._context_ids = self._waiting_ids
            self._waiting_ids = []
        return self._text


def up_to_a_stop(completion: Completion, stops: Sequence[str], text_of: Callable[[list[int]], str]) -> Completion:
    """Ends the completion with the first token up to which its text has a stop string, if there is one."""

    def has_stopped(count: int) -> bool:
        text = text_of(completion.token_ids[:count])
        return any(stop in text for stop in stops)

    length = len(completion.token_ids)
    if not has_stopped(length):
        return completion
    count = bisect.bisect(range(1, length), False, key=has_stopped) + 1
    return replace(completion.first(count), finish_reason="stop")
