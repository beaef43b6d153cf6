"""Notices a reward that was written for strings, and gets lists of messages.

Most such rewards raise. But `"yes" in completion`, `completion == gold` and `len(completion)` go on silently, and give
every completion the same score.
"""

from collections.abc import Iterator
from typing import Any

from grpo.types import Chat

CURE = 'Read completion[-1]["content"], or set `as_text: true` for this reward.'


class Messages(list[dict[str, Any]]):
    """Behaves as the plain list, and notes how it is used."""

    _compared_with_text = False
    _measured = False
    _opened = False

    @property
    def taken_for_text(self) -> bool:
        if self._opened:
            return False
        measured_one_message = self._measured and super().__len__() == 1
        return self._compared_with_text or measured_one_message

    def __contains__(self, item: object) -> bool:
        self._compared_with_text |= isinstance(item, str)
        return super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        self._compared_with_text |= isinstance(other, str)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def count(self, item: Any) -> int:
        self._compared_with_text |= isinstance(item, str)
        return super().count(item)

    def __len__(self) -> int:
        self._measured = True
        return super().__len__()

    def __bool__(self) -> bool:
        return super().__len__() > 0

    def __getitem__(self, index: Any) -> Any:
        self._opened = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._opened = True
        return super().__iter__()


def as_text(messages: str | Chat, role: str) -> str:
    """Returns the text of the messages that have this role, a line apart."""
    if isinstance(messages, str):
        return messages
    return "\n".join(message["content"] for message in messages if message["role"] == role)
