"""Defines what the rollout loop needs of a generator. tests/generator/test_contract.py holds each one to it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, Self

from grpo.media import Media, ModelInput
from grpo.supervisor import Wait
from grpo.types import Completion

if TYPE_CHECKING:
    from grpo.model.expert_choices import RoutingShape
    from grpo.model.weights import WeightStream

REQUESTS_OPEN = Wait(
    "the generator has had {count} requests open for {seconds} s",
    "Look at its log; if it is only slow, raise supervisor.stall_timeout or lower rollout.max_new_tokens.",
)


class Session:
    """Marks requests that share a prefix, such as an episode's turns, so that they reach the same prefix cache.

    It is over when its `with` block ends. Until then a generator may keep its requests' tokens for its later ones.
    """

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over = True


@dataclass(frozen=True)
class Request:
    """Asks for completions of one prompt. No sampling setting comes from the model's own generation config."""

    prompt_ids: list[int]
    samples: int
    max_new_tokens: int
    temperature: float
    stop_ids: frozenset[int]  # a stop token is part of its completion
    seed: int
    session: Session | None = None
    stop: tuple[str, ...] = ()  # a generator may end a completion soon after one of these; the environment then cuts it
    # These three narrow the choice at each place: first the grammar, then top_k, then top_p.
    top_p: float = 1.0
    top_k: int | None = None
    grammar: str | None = None  # in llguidance's Lark, of the reply without its stop token
    is_trained: bool = True  # if so, a narrowed completion has the array `allowed`: the tokens that it chose among
    # Called in the event loop, with a completion's index and its new tokens, as they are sampled. It gets each once.
    on_tokens: Callable[[int, list[int]], None] | None = None
    media: Media = ()  # among `prompt_ids`; its completions have them too
    recorded: int = 0  # the prompt's first tokens that earlier turns hold; their input arrays' entries may be empty
    routing: "RoutingShape | None" = None  # a vLLM replica sets it, to have its server's choice of experts read

    @property
    def prompt(self) -> ModelInput:
        return ModelInput(self.prompt_ids, self.media)

    @property
    def keeps_the_likeliest(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    def with_prompt(self, prompt: ModelInput) -> Self:
        return replace(self, prompt_ids=prompt.token_ids, media=prompt.media)


class Generator(Protocol):
    """Samples completions with the weights that it was last given."""

    is_vllm: bool

    async def sync_weights(self, weights: "WeightStream", policy_version: int) -> None:
        """Returns when the weights are proved to be in use. Requests in flight go on with them.

        It is called once before the first request, and the weights stay unchanged until it returns.
        """

    async def generate(self, request: Request) -> list[Completion]:
        """Samples from the whole distribution, unless the request narrows it, at the request's temperature."""
