"""Says which tokens a grammar allows, with llguidance, set up just as vLLM's `guidance` backend sets it up."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import llguidance
import llguidance.hf

from grpo.errors import BadGrammar, InputError, shorten
from grpo.generator.protocol import Request
from grpo.model import token_sets
from grpo.model.token_sets import TokenSet
from grpo.types import Tokenizer

log = logging.getLogger(__name__)

_GRAMMARS_KEPT = 64
_SETS_KEPT = 1024  # each takes up to a quarter of a byte for each token of the vocabulary


def with_ending(request: Request) -> str:
    """Returns the request's grammar, followed by any one stop token.

    Left alone, llguidance ends with the tokenizer's one end-of-sequence token, which may not be what ends a turn.
    """
    stops = ",".join(map(str, sorted(request.stop_ids)))
    return f"start: %lark {{\n{request.grammar}\n}} <[{stops}]>"


class Matcher:
    """Follows one completion through a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, as_set: Callable[[bytes], TokenSet]) -> None:
        self._matcher = matcher
        self._as_set = as_set
        self._bits = matcher.compute_bitmask()

    @property
    def allowed(self) -> TokenSet:
        """Returns the tokens that may come next."""
        return self._as_set(self._bits)

    @property
    def has_given_up(self) -> bool:
        """Says whether the grammar has outgrown one of llguidance's limits here. The completion is then cut."""
        return self._matcher.is_error()

    def allows(self, token: int) -> bool:
        return 0 <= token < 8 * len(self._bits) and bool(self._bits[token // 8] >> token % 8 & 1)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._bits = self._matcher.compute_bitmask()
        if self.has_given_up:
            log.warning("A completion is cut, as its grammar can't be followed further: %s", _cause(self._matcher))


class Grammars:
    """Compiles grammars for one model, and keeps the latest. Its methods block, so call them on a thread."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        """Takes in `vocabulary` the rows of the model's embeddings, which may be padded."""
        self._tokenizer: Any = tokenizer
        self._vocabulary = vocabulary
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)
        self._as_set = functools.lru_cache(_SETS_KEPT)(token_sets.of_bits)

    def prepare(self, request: Request) -> Request:
        """Compiles a request's grammar, or raises BadGrammar. Returns the request as it is to be sampled.

        A stop token that is ordinary text, such as a line break, could end the reply before it fits. So only the
        special ones stop it.
        """
        special = frozenset(filter(self._tokens.is_special_token, request.stop_ids))
        prepared = replace(request, stop_ids=special or request.stop_ids)
        self._compiled(with_ending(prepared))
        return prepared

    def start(self, prepared: Request) -> Matcher:
        """Returns a matcher before the first token of one of its completions."""
        return Matcher(self._compiled(with_ending(prepared)).deep_copy(), self._as_set)

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        """Takes about a second, which a run without a grammar never spends."""
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, max(self._vocabulary, len(self._tokenizer)))
        except ValueError as error:
            raise InputError(
                f"model.name: llguidance can't read this model's tokenizer, so its replies can't be constrained: "
                f"{shorten(str(error), 300)}. Use a model with a byte-level or SentencePiece tokenizer.json."
            ) from error

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokens, llguidance.grammar_from("lark", grammar), log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise BadGrammar(f"A reply's grammar can't be compiled: {_cause(matcher)}. Simplify its schema or choices.")
        return matcher


def _cause(matcher: llguidance.LLMatcher) -> str:
    return shorten(matcher.get_error().partition("\n")[0], 300)
