"""Remembers an episode's calls, so that a call which continues an earlier one goes on from the sampled tokens.

The messages of all calls form a tree. Looking a call up walks it once, however many calls there have been.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from grpo.envs.agents.api import Json, RawPrompt, message_key
from grpo.media import ModelInput
from grpo.types import Chat, Completion, shared_length


@dataclass(eq=False)
class Turn:
    """Holds one answer of the model, and all that it was sampled from."""

    parent: "Turn | None"  # the turn whose tokens its context begins with
    completion: Completion  # its `prompt_ids` are only those that follow the parent's tokens
    messages: Chat  # of the call, and then the answer
    text: str
    is_whole: bool  # the answer has all that was sampled, so that a later call may go on from those tokens
    prompt: RawPrompt | None = None  # of a call that had no messages

    def whole(self) -> ModelInput:
        """Returns its context and what was sampled."""
        oldest_first = reversed(list(self.ancestry()))
        return ModelInput.joined(turn.completion.whole for turn in oldest_first)

    def ancestry(self) -> Iterator["Turn"]:
        turn: Turn | None = self
        while turn:
            yield turn
            turn = turn.parent


@dataclass
class _Node:
    message: Json
    children: dict[Any, "_Node"] = field(default_factory=dict)
    turn: Turn | None = None  # the one that answered with this message


class History:
    """Holds the turns of one episode, and finds the turn that a new call goes on from."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._roots: dict[str, _Node] = {}  # by the tools and the template's arguments

    def continued_by(self, setting: str, messages: Chat) -> tuple[Turn | None, Chat]:
        """Returns the turn that the messages go on from and those that follow it, or else None and all of them."""
        # Only messages of the user and of tools can be added to a turn's tokens.
        places = (index for index, message in enumerate(messages) if message["role"] in ("assistant", "system"))
        last = max(places, default=0)
        node = self._roots.get(setting)
        for message in messages[: last + 1]:
            node = node and node.children.get(message_key(message))
        rest = messages[last + 1 :]
        if node and node.turn and rest:
            return node.turn, rest
        return None, messages

    def add(self, setting: str, turn: Turn, place: int | None = None) -> None:
        """Adds the turn as the last one, unless it is given its `place` among the turns."""
        node = self._roots.setdefault(setting, _Node({}))
        for index, message in enumerate(turn.messages):
            node = node.children.setdefault(message_key(message), _Node(message))
            if message == node.message:  # so that a long history is held once, and not for each call
                turn.messages[index] = node.message
        if turn.is_whole:
            node.turn = turn
        self.turns.insert(len(self.turns) if place is None else place, turn)

    def completions(self) -> list[Completion]:
        """Returns each turn once, row by row. The last row is the last conversation.

        Where the history branches, one branch extends the row. The others begin rows that repeat it without a loss.
        """
        rows = []
        placed: set[Turn] = set()
        for leaf in reversed(self.turns):
            unplaced = [turn for turn in leaf.ancestry() if turn not in placed]
            if unplaced:
                placed.update(unplaced)
                rows.append(_as_a_row(unplaced[::-1]))
        return [completion for row in reversed(rows) for completion in row]

    def transcript(self) -> list[Json]:
        """Returns every call for the record, without the messages that it has in common with the one before."""
        calls = []
        last: Chat = []
        for turn in self.turns:
            sent = turn.messages[:-1]
            kept = shared_length(last, sent)  # most are the very same objects, which need no keys
            kept += shared_length(list(map(message_key, last[kept:])), list(map(message_key, sent[kept:])))
            parent = self.turns.index(turn.parent) if turn.parent else None
            calls.append({"continues": parent, "kept": kept, "messages": turn.messages[kept:]})
            last = turn.messages
        return calls


def _as_a_row(turns: list[Turn]) -> list[Completion]:
    """Returns the completions of turns that continue each other. The first one gets its whole context."""
    first, *later = turns
    _, *newest_first = first.ancestry()
    opening = first.completion.following([turn.completion for turn in reversed(newest_first)])
    return [opening, *(replace(turn.completion, continues=True) for turn in later)]
