"""Turns a completion's tokens into the text that rewards, environments and people read."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from grpo.rewards.thinking import MARKERS
from grpo.types import Completion, Tokenizer

_KEPT = [marker for pair in MARKERS for marker in pair] + ["<answer>", "</answer>"]
_TAIL_TOKENS = 24  # of a context: enough for any opening marker, even as a token for each byte


class Decoder:
    """Leaves out special tokens, but not those that mark thinking: without them, it would pass for the answer."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        # transformers' wrapper is slow on small inputs, loops over ids in Python, and may tidy a completion's spaces.
        self._backend, self._stop_ids = getattr(tokenizer, "backend_tokenizer", tokenizer), stop_ids
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = {number for number, text in special.items() if not any(text in marker for marker in _KEPT)}

    def __call__(self, completion: Completion, reply_start: str = "") -> str:
        """Returns the whole reply, with its `reply_start`, or with the marker if the prompt opened the thinking."""
        token_ids = completion.token_ids
        if token_ids[-1] in self._stop_ids:  # not every stop token is marked as special
            token_ids = token_ids[:-1]
        token_ids = [token for token in token_ids if token not in self._hidden]
        tail = self._decode(tail_ids := completion.prompt_ids[-_TAIL_TOKENS:])
        if reply_start:  # a template may have trimmed its end
            text = self._decode(tail_ids + token_ids)[len(tail) :]  # SentencePiece drops a text's first space
            return (reply_start if tail.endswith(reply_start[-1]) else reply_start.rstrip()) + text
        opened = (tail[tail.rindex(opening) :] for opening, _ in MARKERS if tail.rstrip().endswith(opening))
        return next(opened, "") + self._decode(token_ids)

    def up_to_a_stop(self, completion: Completion, stops: Sequence[str]) -> Completion:
        """Drops the tokens after the one that completes a stop string, as if the sampling had ended there."""

        def has_stopped(count: int) -> bool:
            text = self._decode(completion.token_ids[:count])
            return any(stop in text for stop in stops)

        if not has_stopped(length := len(completion.token_ids)):
            return completion
        count = bisect.bisect(range(length), False, key=has_stopped)
        return replace(completion.first(count), finish_reason="stop")

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))
