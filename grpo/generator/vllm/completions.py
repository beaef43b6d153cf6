"""Says in vLLM's terms what to sample, and reads the completions in its replies. A malformed one raises ValueError."""

from typing import Any, cast

import msgspec

from grpo.generator.grammars import with_ending
from grpo.generator.protocol import Request
from grpo.generator.vllm import experts
from grpo.http_client import Unavailable
from grpo.model.expert_choices import EXPERTS
from grpo.types import Arrays, Completion, FinishReason, InputArrays

# An array that is only on its way to constraints.py: each token's likeliest alternatives, still as JSON.
ALTERNATIVES = "alternatives"
_MOST_STOPS = 4  # that vLLM takes; the environment cuts at the others afterwards


# Decoding into these checks the types, and skips the rest of a reply, which is most of it.
class _Token(msgspec.Struct):
    logprob: float | None
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] = []
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")  # most requests have no use for it
    content: list[_Token] = []  # the route for images gives this in place of the other two


class Choice(msgspec.Struct):
    """Holds one completion of a reply, or in a stream its newest tokens."""

    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str | None = None
    routed_experts: bytes | None = None  # in JSON, as base64


class Choices(msgspec.Struct):
    """Holds a whole reply, or one event of a stream."""

    choices: list[Choice] = []
    prompt_token_ids: list[int] | None = None  # from the route for images
    error: msgspec.Raw = msgspec.Raw()  # in a stream, whose status has gone out before


def sampling_settings(request: Request) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "n": request.samples,
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "seed": request.seed,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,  # so that no token but those stops a sample
        # A setting that is left out would come from the model's generation config.
        "top_p": request.top_p,
        "top_k": request.top_k or 0,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
    }
    if request.stop:
        settings |= {"stop": request.stop[:_MOST_STOPS], "skip_special_tokens": False}
    if request.grammar is not None:
        settings["structured_outputs"] = {"grammar": with_ending(request)}
    if request.routing:
        settings["routed_experts_prompt_start"] = experts.first_wanted(request)
    return settings


def piece_of(choice: Choice, request: Request, policy_version: int, with_alternatives: bool) -> Completion:
    """Returns the choice's tokens as a completion. Its finish reason is `length` unless it has stopped."""
    found = choice.logprobs
    given = found.token_logprobs or [token.logprob for token in found.content]
    token_ids = choice.token_ids
    if choice.finish_reason in ("abort", "error"):
        raise Unavailable(f"the server ended a request with {choice.finish_reason!r}")
    if not len(token_ids) == len(given) <= request.max_new_tokens:
        raise ValueError(f"{len(token_ids)} tokens with {len(given)} log-probabilities")
    if _has_a_null(given):  # JSON has no other way to say NaN
        raise ValueError("a null or non-finite log-probability, as when the model's logits are NaN")
    arrays: Arrays = {}
    if with_alternatives:
        listed = msgspec.json.decode(found.top_logprobs, type=list[msgspec.Raw])
        arrays[ALTERNATIVES] = listed or [token.top_logprobs for token in found.content]
        if len(arrays[ALTERNATIVES]) != len(token_ids):
            raise ValueError(f"{len(token_ids)} tokens without the top log-probabilities of each")
    at_stop_string = bool(request.stop) and choice.finish_reason == "stop"
    stopped = at_stop_string or not request.stop_ids.isdisjoint(token_ids[-1:])
    reason: FinishReason = "stop" if stopped else "length"
    return Completion(
        prompt_ids=request.prompt_ids,
        token_ids=token_ids,
        logprobs=cast(list[float], given),
        finish_reason=reason,
        policy_version=policy_version,
        arrays=arrays,
        media=request.media,
        input_arrays=_input_arrays(choice, request),
    )


def _has_a_null(numbers: list[Any]) -> bool:
    try:
        sum(numbers)  # which is many times as fast as comparing each with None
    except TypeError:
        return True
    return False


def _input_arrays(choice: Choice, request: Request) -> InputArrays:
    """Returns the arrays of the whole completion, also if the choice has only a stream's last tokens."""
    if not request.routing or choice.routed_experts is None:
        return {}
    return {EXPERTS: experts.entries_in(choice.routed_experts, request)}


def check_input_arrays(completion: Completion, sampled: int) -> None:
    """Checks that the arrays of a completion of so many tokens, or of its last piece, fit those tokens."""
    tokens = len(completion.prompt_ids) + sampled
    for entries in completion.input_arrays.values():
        if len(entries) != tokens:
            raise ValueError(f"routed experts for {len(entries) - 1} tokens, where the model has read {tokens - 1}")


def check_ending(length: int, reason: FinishReason, request: Request) -> None:
    """Checks that a completion has ended where it should."""
    if not 0 < length <= request.max_new_tokens:
        raise ValueError(f"{length} tokens, for a request of up to {request.max_new_tokens}")
    if reason != "stop" and length < request.max_new_tokens:
        raise ValueError(f"a completion that ends after {length} tokens, with no stop token")
