"""Defines the value in which media travel beside a list of tokens. Only data/, the generator and the model look inside.

Among the tokens, every attachment is a run of the model's one placeholder, so the ids alone don't tell two apart.
Whoever compares tokens, to share a prefix, must compare `ModelInput.comparable`.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

_ABOVE_ANY_TOKEN = 1 << 32


class BadMedia(Exception):
    """Says why the model can't be shown an attachment, and the cure, as a sentence without its capital and stop."""


@dataclass(frozen=True)
class Attachment:
    """Holds one thing that the model reads which is not text, and says where it stands among the tokens."""

    digest: int  # of the content
    places: tuple[int, ...]  # of the placeholders that its features fill; a sampled placeholder is an ordinary token
    content: Any = field(compare=False)

    def moved(self, by: int) -> "Attachment":
        return replace(self, places=tuple(place + by for place in self.places))


Media = tuple[Attachment, ...]  # in the order of their places


@dataclass(frozen=True)
class ModelInput:
    """Holds tokens with their media, so that the two are cut, joined and compared together."""

    token_ids: list[int]
    media: Media = ()

    @classmethod
    def joined(cls, parts: Iterable["ModelInput"]) -> "ModelInput":
        token_ids: list[int] = []
        media: list[Attachment] = []
        for part in parts:
            media += [attachment.moved(len(token_ids)) for attachment in part.media]
            token_ids += part.token_ids
        return cls(token_ids, tuple(media))

    @classmethod
    def shared_start(cls, inputs: Sequence["ModelInput"]) -> "ModelInput":
        """Returns what all of the inputs begin with."""
        if not inputs:
            return cls([])
        shared = os.path.commonprefix([one.comparable for one in inputs])
        return inputs[0][: len(shared)]

    @property
    def comparable(self) -> list[int]:
        """Returns the tokens, with a number that only the same content has in each place of an attachment."""
        if not self.media:
            return self.token_ids
        numbers = list(self.token_ids)
        for attachment in self.media:
            number = _ABOVE_ANY_TOKEN + attachment.digest
            for place in attachment.places:
                numbers[place] = number
        return numbers

    def __len__(self) -> int:
        return len(self.token_ids)

    def __add__(self, other: "ModelInput") -> "ModelInput":
        return ModelInput.joined([self, other])

    def __getitem__(self, cut: slice) -> "ModelInput":
        start, stop, _ = cut.indices(len(self))
        media = []
        for attachment in self.media:
            has_first = start <= attachment.places[0] < stop
            has_last = start <= attachment.places[-1] < stop
            assert has_first == has_last, "the cut goes through an attachment"
            if has_first:
                media.append(attachment.moved(-start))
        return ModelInput(self.token_ids[cut], tuple(media))
