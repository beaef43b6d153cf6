"""Keeps the keys and values of histories that have no slot, until their episodes call again. It is a radix tree."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from grpo.generator.protocol import Session
from grpo.media import ModelInput

# The first layer's keys, its values, the second layer's keys, and so on. Each is [heads, tokens, size].
Parts = list[Tensor]


@dataclass(frozen=True, eq=False)
class Tokens:
    """Says what some entries of the KV cache were computed from."""

    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # an image's tokens have its hash
    experts: list[bytes] = field(default_factory=list)  # for each token, if they are recorded

    @classmethod
    def of(cls, prompt: ModelInput) -> "Tokens":
        # A token's hash is its id, and an image's digest is cut to 61 bits.
        return cls(np.fromiter(map(hash, prompt.comparable), np.int64, len(prompt)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, cut: slice) -> "Tokens":
        return Tokens(self.ids[cut], self.experts[cut])

    def shared_with(self, ids: np.ndarray) -> int:
        """Returns how many tokens the two have in common at their start."""
        length = min(len(self.ids), len(ids))
        if not length:
            return 0
        differs = self.ids[:length] != ids[:length]
        first = int(differs.argmax())
        return first if differs[first] else length


@dataclass(frozen=True)
class Stretch:
    """Holds the keys and values of some tokens that follow each other."""

    tokens: Tokens
    parts: Parts

    def __getitem__(self, cut: slice) -> "Stretch":
        """Returns a view, which keeps the memory of the whole."""
        if cut.indices(len(self.tokens)) == (0, len(self.tokens), 1):
            return self
        return Stretch(self.tokens[cut], [part[:, cut] for part in self.parts])

    def copy(self) -> "Stretch":
        return Stretch(Tokens(self.tokens.ids.copy(), self.tokens.experts), [part.clone() for part in self.parts])


@dataclass(eq=False)
class _Node:
    stretch: Stretch
    siblings: dict[int, "_Node"]  # its parent's children, with itself
    sessions: set[Session] = field(default_factory=set)  # that may ask for it again
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first tokens

    @property
    def first_token(self) -> int:
        return int(self.stretch.tokens.ids[0])

    def __len__(self) -> int:
        return len(self.stretch.tokens)


class PrefixTree:
    """Holds at most `budget` tokens. What histories begin with is held once, and the longest unused goes first."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._roots: dict[int, _Node] = {}
        # The longest unused comes first. A node comes after its children, so the first is always a leaf.
        self._by_use: OrderedDict[_Node, None] = OrderedDict()
        self._sessions: set[Session] = set()
        self.size = 0  # in tokens

    def find(self, ids: np.ndarray) -> list[Stretch]:
        """Returns the stretches that make up the longest start of these tokens that it holds."""
        path = self._path(ids)
        self._note_use([node for node, _ in path])
        return [node.stretch[:shared] for node, shared in path]

    def add(self, tokens: Tokens, session: Session, read: Callable[[slice], Parts]) -> None:
        """Keeps as much of a history as fits. `read` copies the keys and values of those tokens that it lacks."""
        nodes = [self._split(node, shared) if shared < len(node) else node for node, shared in self._path(tokens.ids)]
        self._note_use(nodes)
        held = sum(map(len, nodes))
        missing = slice(held, min(len(tokens), self._budget))
        if missing.start < missing.stop:
            self.size += missing.stop - missing.start
            while self.size > self._budget:
                self._remove(next(iter(self._by_use)))
            own = Tokens(tokens.ids[missing].copy(), tokens.experts[missing])
            leaf = _Node(Stretch(own, read(missing)), nodes[-1].children if nodes else self._roots)
            leaf.siblings[leaf.first_token] = leaf
            nodes.append(leaf)
            self._note_use(nodes)
        self._sessions.add(session)
        for node in nodes:
            node.sessions.add(session)

    def drop_ended(self) -> None:
        """Drops what only sessions that are over have added."""
        ended = {session for session in self._sessions if session.is_over}
        if not ended:
            return
        self._sessions -= ended
        for node in list(self._by_use):
            node.sessions -= ended
            if not node.sessions:
                self._remove(node)

    def clear(self) -> None:
        for node in list(self._by_use):  # one by one, or their cycles would wait for the garbage collector
            self._remove(node)
        self._sessions.clear()

    def _path(self, ids: np.ndarray) -> list[tuple[_Node, int]]:
        """Returns the nodes that the tokens go through, and how many tokens of each they share."""
        path = []
        children = self._roots
        while len(ids) and int(ids[0]) in children:
            node = children[int(ids[0])]
            shared = node.stretch.tokens.shared_with(ids)
            path.append((node, shared))
            if shared < len(node):
                break
            children = node.children
            ids = ids[shared:]
        return path

    def _split(self, node: _Node, length: int) -> _Node:
        """Moves a node's first tokens into a new parent, and returns that. Each gets memory of its own, to free."""
        parent = _Node(node.stretch[:length].copy(), node.siblings, set(node.sessions))
        parent.siblings[parent.first_token] = parent
        node.stretch = node.stretch[length:].copy()
        node.siblings = parent.children
        node.siblings[node.first_token] = node
        return parent

    def _note_use(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._by_use[node] = None
            self._by_use.move_to_end(node)

    def _remove(self, leaf: _Node) -> None:
        del self._by_use[leaf]
        del leaf.siblings[leaf.first_token]
        self.size -= len(leaf)
