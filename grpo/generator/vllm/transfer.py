"""Defines how weights reach vLLM. files.py and broadcast.py are the two ways."""

from dataclasses import dataclass
from typing import Protocol

from grpo.generator.vllm.client import Client
from grpo.model.weights import WeightStream


@dataclass(frozen=True)
class WeightsVersion:
    number: int
    run: str  # unique to this start of this run

    @property
    def label(self) -> str:
        """Returns the name under which a server reports these weights. It also salts the prefix cache."""
        return f"{self.run}-{self.number}"

    @property
    def torn_label(self) -> str:
        """Returns the label of a server whose weights may be partly old and partly new."""
        return f"{self.run}-torn"


def is_torn(label: str) -> bool:
    return label.endswith("-torn")


class Transfer(Protocol):
    async def stage(self, weights: WeightStream, version: WeightsVersion) -> None:
        """Makes these the weights to deliver."""

    async def deliver(self, client: Client) -> WeightsVersion:
        """Loads the weights into a paused server, and returns their version once each worker has proved it."""

    async def drop_older(self) -> None:
        """Frees all versions but the newest. No server is loading those any more."""
