"""What the rollout loop needs of a generator. tests/generator/test_contract.py holds each one to it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from grpo.supervisor import Wait
from grpo.types import Episode

if TYPE_CHECKING:
    from transformers import PreTrainedModel

REQUESTS_OPEN = Wait(
    "the generator has had {count} requests open for {seconds} s",
    "Look at its log; if it is only slow, raise supervisor.stall_timeout or lower rollout.max_new_tokens.",
)


@dataclass(frozen=True)
class Request:
    """All of the sampling settings: none comes from the model's own generation config."""

    prompt_ids: list[int]
    samples: int
    max_new_tokens: int
    temperature: float
    stop_ids: frozenset[int]  # a stop token is part of its completion
    seed: int


@dataclass(frozen=True)
class Reply:
    episodes: list[Episode]
    version: int  # no token was sampled from older weights


class Generator(Protocol):
    async def load(self, model: "PreTrainedModel", version: int) -> None:
        """Returns when the weights are proved to be in use. Requests in flight go on with them.

        It is called once before the first request, and the model stays unchanged until it returns.
        """

    async def generate(self, request: Request) -> Reply:
        """Samples from the whole distribution, at the request's temperature."""
