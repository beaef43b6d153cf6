"""Turns a completion's tokens into the text that rewards, environments and people read."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from grpo.rewards.thinking import MARKERS
from grpo.types import Completion, Tokenizer

_KEPT = [marker for pair in MARKERS for marker in pair] + ["<answer>", "</answer>"]
_TAIL_TOKENS = 24  # of a context: enough for any opening marker, even as a token for each byte


class Decoder:
    """Decodes completions without their special tokens.

    Those that mark thinking are kept: without them, the thinking would pass for the answer.
    """

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        # transformers' wrapper is slow on small inputs, loops over ids in Python, and may tidy a completion's spaces.
        self._backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._stop_ids = stop_ids
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {number for number, text in special.items() if not any(text in marker for marker in _KEPT)}

    def __call__(self, completion: Completion, reply_start: str = "") -> str:
        """Returns the whole reply, with its `reply_start`, or with the marker if the prompt opened the thinking."""
        token_ids = completion.token_ids
        if token_ids[-1] in self._stop_ids:  # not every stop token is marked as special
            token_ids = token_ids[:-1]
        token_ids = [token for token in token_ids if token not in self._hidden]
        tail_ids = completion.prompt_ids[-_TAIL_TOKENS:]
        tail = self._decode(tail_ids)
        if not reply_start:
            return _opened_thinking(tail) + self._decode(token_ids)
        if not tail.endswith(reply_start[-1]):  # the template has trimmed its end
            reply_start = reply_start.rstrip()
        # The reply is decoded after the prompt's tail, since SentencePiece drops a text's first space.
        return reply_start + self._decode(tail_ids + token_ids)[len(tail) :]

    def up_to_a_stop(self, completion: Completion, stops: Sequence[str]) -> Completion:
        """Drops the tokens after the one that completes a stop string, as if the sampling had ended there."""

        def has_stopped(count: int) -> bool:
            text = self._decode(completion.token_ids[:count])
            return any(stop in text for stop in stops)

        length = len(completion.token_ids)
        if not has_stopped(length):
            return completion
        count = bisect.bisect(range(length), False, key=has_stopped)
        return replace(completion.first(count), finish_reason="stop")

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))


def _opened_thinking(prompt_tail: str) -> str:
    """Returns the marker that opens the thinking and the space after it, if the prompt ends with such a marker."""
    for opening, _ in MARKERS:
        if prompt_tail.rstrip().endswith(opening):
            return prompt_tail[prompt_tail.rindex(opening) :]
    return ""
