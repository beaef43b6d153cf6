"""Reads the hardware that `--gpus` names."""

import re
from dataclasses import dataclass, replace
from typing import Self

from grpo.errors import InputError, shorten
from grpo.model.cards import CARDS, Card, card_named, name_and_size

_USUAL_NODE = 8  # GPUs
_LARGEST_NODE = 16
_MOST_GPUS = 4096
# A card that is known only by its size is taken to be as fast as the one of these that is nearest in size.
_TYPICAL = ("L4", "A100 40GB", "L40S", "H100", "H200", "B200")
_TIMES = r"\s*[xX\u00d7*]\s*"
_SPELLINGS = (
    r"(?P<card>.+)",
    rf"(?P<nodes>\d{{1,9}}){_TIMES}(?P<gpus>\d{{1,9}}){_TIMES}(?P<card>.+)",
    rf"(?P<gpus>\d{{1,9}})(?:{_TIMES}|[ :_-]+)(?P<card>.+)",
    rf"(?:gpu:)?(?P<card>.+?)(?:{_TIMES}|:)(?P<gpus>\d{{1,9}})",
)
_EXAMPLES = "Write it like 16xH100, 8xA100-40GB or 16x80GB, or like 4x4xH200 for 4 nodes of 4 GPUs."


@dataclass(frozen=True)
class Cluster:
    """Describes some nodes that are alike."""

    nodes: int
    per_node: int  # GPUs
    card: Card
    is_card_known: bool = True  # else only its memory is

    @classmethod
    def named(cls, text: str) -> Self:
        for spelling in _SPELLINGS:
            match = re.fullmatch(spelling, text.strip())
            if not match:
                continue
            known = card_named(match["card"])
            card = known or _card_of_size(match["card"])
            if card:
                nodes, per_node = _nodes_and_their_gpus(match.groupdict(), text)
                return cls(nodes, per_node, card, is_card_known=bool(known))
        names = ", ".join(dict.fromkeys(card.name for card in CARDS))
        raise InputError(
            f"--gpus: {shorten(text, 60)!r} names no card. {_EXAMPLES} "
            f"The known cards are {names}. Give any other by its memory."
        )

    @property
    def gpus(self) -> int:
        return self.nodes * self.per_node

    @property
    def spelling(self) -> str:
        """Returns the value of --gpus that stands for it."""
        size = f"{self.card.gigabytes:.3g}GB"
        card = self.card.name.replace(" ", "-")
        if not self.is_card_known:
            card = size
        elif card_named(card) != self.card:
            card = f"{card}-{size}"
        is_usual = self.per_node == _usual_node(self.gpus)
        return f"{self.gpus}x{card}" if is_usual else f"{self.nodes}x{self.per_node}x{card}"

    def larger(self) -> list[Self]:
        """Returns clusters of the same card, from the next larger one up to 128 nodes."""
        per_node = self.per_node if self.nodes > 1 else max(self.per_node, _USUAL_NODE)
        one_node = [replace(self, nodes=1, per_node=gpus) for gpus in (2, 4, per_node) if gpus <= per_node]
        counts = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128)
        several = [replace(self, nodes=nodes, per_node=per_node) for nodes in counts]
        return [cluster for cluster in (*one_node, *several) if cluster.gpus > self.gpus]


def _card_of_size(text: str) -> Card | None:
    name, gigabytes = name_and_size(text)
    if name or not gigabytes:
        return None
    typical = filter(None, map(card_named, _TYPICAL))
    nearest = min(typical, key=lambda card: abs(card.gigabytes - gigabytes))
    return replace(nearest, gigabytes=gigabytes)


def _nodes_and_their_gpus(parts: dict[str, str], text: str) -> tuple[int, int]:
    nodes = int(parts.get("nodes", 1))
    gpus = int(parts.get("gpus", 1))
    if not 1 <= nodes * gpus <= _MOST_GPUS:
        raise InputError(f"--gpus: {text!r} are {nodes * gpus:,} GPUs. Give from 1 to {_MOST_GPUS:,}.")
    if "nodes" not in parts:
        return gpus // _usual_node(gpus), _usual_node(gpus)
    if gpus > _LARGEST_NODE:
        raise InputError(f"--gpus: {text!r} has {gpus} GPUs in a node, and {_LARGEST_NODE} are the most. {_EXAMPLES}")
    return nodes, gpus


def _usual_node(gpus: int) -> int:
    return max(size for size in range(1, _USUAL_NODE + 1) if gpus % size == 0)
