"""A way for weights to reach vLLM: files.py or broadcast.py."""

from dataclasses import dataclass
from typing import Protocol

from transformers import PreTrainedModel

from grpo.generator.vllm.client import Client


@dataclass(frozen=True)
class WeightsVersion:
    version: int
    run: str  # unique to this start of this run

    @property
    def label(self) -> str:
        """Also the salt of the prefix cache."""
        return f"{self.run}-{self.version}"

    @property
    def torn_label(self) -> str:
        """What a server is labelled while it may hold a part of them."""
        return f"{self.run}-torn"


def is_torn(label: str) -> bool:
    return label.endswith("-torn")


class Transfer(Protocol):
    async def stage(self, model: PreTrainedModel, weights: WeightsVersion) -> None:
        """Makes these the weights to deliver."""

    async def deliver(self, client: Client) -> WeightsVersion:
        """To a paused server. Returns the weights that each of its workers has proved by their checksum."""

    async def drop_older(self) -> None:
        """Called when no server is loading any but the newest."""
