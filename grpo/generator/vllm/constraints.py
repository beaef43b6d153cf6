"""Finds the tokens that vLLM chose among at each place, and says what a server needs for that.

A grammar's follow from the sampled tokens, with the library that the server uses. Those of top-k and top-p depend on
weights that will be gone, so the server names them: they are its top log-probabilities that are finite.
"""

import math
import re
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import msgspec

from grpo.errors import BadGrammar, RunError
from grpo.generator.grammars import Grammars, Matcher
from grpo.generator.protocol import Request
from grpo.generator.vllm.completions import ALTERNATIVES
from grpo.http_client import Unavailable
from grpo.model import token_sets
from grpo.model.token_sets import ALLOWED, TokenSet
from grpo.types import Completion

# Without `enable_in_reasoning`, a server with a reasoning parser leaves the thinking free.
GRAMMAR_FLAGS = {
    "--structured-outputs-config": '{"backend":"guidance","enable_in_reasoning":true}',
    "--tokenizer-mode": "hf",  # as the learner's
}
NUCLEUS_NEEDS_A_BOUND = (
    "rollout.top_p: the learner must know the tokens that were kept, and vLLM can name only a bounded number of them. "
    "Set rollout.top_k too, such as 50, or set generator.backend=transformers."
)
# All that vLLM says when its engine has ended one request. An engine that has died gives another message.
_ENDED_BY_THE_ENGINE = re.compile(r'"message": ?"Internal server error"|ended a request with .error.')
_IMPOSSIBLE = -9999.0  # vLLM's log-probability for -inf
_ROOM_FOR_TIES = 16  # top-k keeps every token that ties with the kth, and in bfloat16 several do


class _Alternative(msgspec.Struct):
    token: str
    logprob: float


_decode_alternatives = msgspec.json.Decoder(dict[str, float] | list[_Alternative]).decode  # by the route


def alternatives_for(top_k: int | None, vocabulary: int) -> int:
    """Returns how many top log-probabilities to ask for, with each token that is trained on."""
    return min(top_k + _ROOM_FOR_TIES, vocabulary) if top_k else 0


def unfit_for_top_k(server: dict[str, Any], top_k: int | None) -> str | None:
    """Says why a server can't name the tokens that top-k keeps, and in a second sentence how to mend that."""
    needed = alternatives_for(top_k, server["vocabulary"])
    most = server["max_logprobs"]
    if 0 <= most < needed:
        return f"names at most {most} of the tokens that rollout.top_k keeps. Start it with --max-logprobs {needed}"
    return None


def unfit_for_grammars(server: dict[str, Any]) -> str | None:
    """Says why a server may allow other tokens than we would, and in a second sentence how to mend that."""
    flags = " ".join(f"{flag} '{value}'" for flag, value in GRAMMAR_FLAGS.items())
    cure = f"Start it with {flags}, and without --skip-tokenizer-init"
    if not server["has_tokenizer"]:
        return f"has no tokenizer, which constrained replies need. {cure}"
    if server["grammar_backend"] != "guidance":
        return f"constrains replies with the backend {server['grammar_backend']}, and not with llguidance. {cure}"
    if server["leaves_reasoning_free"]:
        return f"has a reasoning parser, and constrains only what follows the thinking. {cure}"
    ours = version("llguidance")
    if str(server["llguidance"]).split(".")[:2] != ours.split(".")[:2]:
        return (
            f"has llguidance {server['llguidance']}, which may allow other tokens than the learner's. "
            f"Install llguidance=={ours} beside it"
        )
    return None


def raise_if_the_grammar_is_to_blame(request: Request, error: Unavailable) -> None:
    """Tells a grammar that has outgrown llguidance's limits from a failure of the server, which a retry could mend."""
    if request.grammar is not None and _ENDED_BY_THE_ENGINE.search(str(error)):
        raise BadGrammar(
            "vLLM could not follow a reply's grammar to its end, and its log says why. Simplify the schema, such as by "
            "giving an object fewer optional properties, or an `anyOf` fewer alternatives."
        ) from error


def with_allowed_tokens(completion: Completion, request: Request, grammars: Grammars, vocabulary: int) -> Completion:
    """Gives a completion of a narrowed request the array `allowed`, if it is trained on. It blocks."""
    allowed: list[TokenSet] = []
    if request.grammar is not None:
        allowed = _allowed_by_the_grammar(completion.token_ids, grammars.start(request))
        if len(allowed) < len(completion.token_ids):  # llguidance gave up, and then the server ends the reply
            completion = replace(completion.first(len(allowed)), finish_reason="length")
    if ALTERNATIVES in completion.arrays:
        count = alternatives_for(request.top_k, vocabulary)
        places = zip(completion.token_ids, completion.logprobs, completion.arrays[ALTERNATIVES], strict=True)
        kept = [_kept(token, logprob, _logprobs_in(text), count, vocabulary) for token, logprob, text in places]
        allowed = [tokens for tokens, _ in kept]
        completion = replace(completion, logprobs=[logprob for _, logprob in kept])
    return replace(completion, arrays={ALLOWED: allowed} if request.is_trained else {})


def _allowed_by_the_grammar(token_ids: list[int], matcher: Matcher) -> list[TokenSet]:
    allowed = []
    for place, token in enumerate(token_ids):
        if place:
            matcher.take(token_ids[place - 1])
        if matcher.has_given_up:
            break
        if not matcher.allows(token):
            raise RunError(
                f"vLLM sampled the token {token} at place {place} of a reply, where its grammar does not allow that "
                "token. Check that the server has the tokenizer of model.name, and the learner's llguidance."
            )
        allowed.append(matcher.allowed)
    return allowed


def _logprobs_in(alternatives: msgspec.Raw) -> dict[int, float]:
    try:
        found = _decode_alternatives(alternatives)
        pairs = found.items() if isinstance(found, dict) else [(one.token, one.logprob) for one in found]
        return {int(name.removeprefix("token_id:")): logprob for name, logprob in pairs}
    except (ValueError, msgspec.DecodeError) as error:
        raise RunError(f"vLLM sent malformed top log-probabilities: {error}. Check its version.") from error


def _kept(token: int, logprob: float, top: dict[int, float], count: int, vocabulary: int) -> tuple[TokenSet, float]:
    """Returns the tokens that were kept at one place, and the sampled token's log-probability among them.

    If more tokens tie than there was room for, the set is that of the tokens above the tie. Given that the sampled
    token is one of those, it is an exact sample of them. If it is not, the place counts as forced.
    """
    if len(top) < count:
        raise RunError(f"vLLM sent {len(top)} top log-probabilities, for a request of {count}. Check its version.")
    # One of the reply's entries is the sampled token's, however unlikely, so only the first `count - 1` are certain.
    floor = _IMPOSSIBLE if count == vocabulary else sorted(top.values(), reverse=True)[count - 2]
    above = {other: value for other, value in top.items() if value > floor}
    if token not in above:
        return token_sets.of_ids([token]), 0.0
    if floor > _IMPOSSIBLE:
        logprob -= math.log(math.fsum(map(math.exp, above.values())))
    return token_sets.of_ids(list(above)), logprob
