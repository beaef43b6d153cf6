"""Keeps a streamed completion whole when its server fails: a token that the listener has had can't be taken back."""

from collections.abc import Callable
from dataclasses import replace

from grpo.generator.protocol import Request
from grpo.media import ModelInput
from grpo.types import Completion, hashed_seed


class Diverged(Exception):
    """A reply that was sampled again differs from what the listener has had."""


class Stream:
    """Gathers one completion's pieces, over any number of tries, and gives the listener each token once.

    A later try goes on after the tokens so far. But vLLM can't begin in the middle of a grammar, so a constrained
    reply is sampled again from its start, with the same seed. If that gives other tokens, it ends as a cut reply.
    """

    def __init__(self, request: Request, index: int, on_tokens: Callable[[int, list[int]], None]) -> None:
        self._request = replace(request, samples=1, seed=request.seed + index)  # as vLLM seeds a request's samples
        self._index = index
        self._on_tokens = on_tokens
        self._so_far = Completion(request.prompt_ids, [], [], "length", policy_version=0, media=request.media)
        self._to_repeat: list[int] = []  # the tokens that this try must give before any new one

    @property
    def completion(self) -> Completion:
        return self._so_far

    @property
    def is_over(self) -> bool:
        return self._so_far.finish_reason == "stop" or len(self._so_far.token_ids) >= self._request.max_new_tokens

    def next_try(self) -> Request:
        request = self._request
        given = list(self._so_far.token_ids)
        if request.grammar is not None or not given:
            self._to_repeat = given
            return request
        return replace(
            request.with_prompt(request.prompt + ModelInput(given)),
            max_new_tokens=request.max_new_tokens - len(given),
            seed=hashed_seed(request.seed, len(given)),  # the same seed would draw the first tokens' numbers again
        )

    def take(self, piece: Completion) -> None:
        repeated = min(len(self._to_repeat), len(piece.token_ids))
        if piece.token_ids[:repeated] != self._to_repeat[:repeated]:
            raise Diverged
        del self._to_repeat[:repeated]

        so_far = self._so_far
        policy_version = so_far.policy_version if so_far.token_ids else piece.policy_version
        new_tokens = piece.token_ids[repeated:]
        so_far.token_ids.extend(new_tokens)
        so_far.logprobs.extend(piece.logprobs[repeated:])
        for name, values in piece.arrays.items():
            so_far.arrays.setdefault(name, []).extend(values[repeated:])
        so_far.input_arrays.update(piece.input_arrays)  # the last piece has them, for all tokens of all tries
        self._so_far = replace(so_far, finish_reason=piece.finish_reason, policy_version=policy_version)
        if new_tokens:
            self._on_tokens(self._index, new_tokens)
