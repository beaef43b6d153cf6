"""The prefix tree holds shared tokens once, stays within its budget, and gives back what it was given."""

import random

import numpy as np
import torch

from grpo.generator.embedded.prefix_tree import PrefixTree, Tokens
from grpo.generator.protocol import Session

OPEN = Session()


def entries(ids):
    """Returns [1, tokens, 1], where each entry depends on all of the tokens up to it."""
    return torch.tensor([hash(tuple(ids[: end + 1])) for end in range(len(ids))]).view(1, -1, 1)


def add(tree, ids, session=OPEN):
    tokens = Tokens(np.array(ids), [bytes([token]) for token in ids])
    tree.add(tokens, session, lambda cut: [entries(ids)[:, cut].clone()])


def held(tree, ids):
    stretches = tree.find(np.array(ids))
    length = sum(len(stretch.tokens) for stretch in stretches)
    assert [one for s in stretches for one in s.parts[0].flatten().tolist()] == entries(ids[:length]).flatten().tolist()
    assert b"".join(entry for stretch in stretches for entry in stretch.tokens.experts) == bytes(ids[:length])
    return length


def test_what_histories_begin_with_is_held_once():
    tree = PrefixTree(100)
    for ids in ([1, 2, 3, 4, 5], [1, 2, 3, 6], [1, 2], [1, 2, 3, 4, 5, 7]):
        add(tree, ids)
    assert tree.size == 7
    assert [held(tree, ids) for ids in ([1, 2, 3, 4, 5, 7, 8], [1, 2, 3, 4, 9], [1, 3], [2])] == [6, 4, 1, 0]


def test_the_longest_unused_goes_first_and_a_shared_start_last():
    tree = PrefixTree(8)
    first, second, third, fourth = ([1, 2, token, token] for token in (3, 4, 5, 6))
    for ids in (first, second, third):
        add(tree, ids)
    held(tree, first)
    add(tree, fourth)
    assert [held(tree, ids) for ids in (first, second, third, fourth)] == [4, 2, 4, 4]


def test_of_a_history_beyond_the_budget_the_start_is_kept():
    tree = PrefixTree(5)
    add(tree, [9, 9])
    add(tree, list(range(8)))
    assert (tree.size, held(tree, list(range(8)))) == (5, 5)


def test_what_only_an_ended_session_has_added_is_dropped():
    tree = PrefixTree(100)
    with Session() as session:
        add(tree, [1, 2, 3, 4], session)
        add(tree, [1, 2, 5])
        tree.drop_ended()
        assert tree.size == 5
    tree.drop_ended()
    assert (tree.size, held(tree, [1, 2, 3, 4]), held(tree, [1, 2, 5])) == (3, 2, 3)


def test_random_histories_come_back_rightly_and_their_memory_stays_within_the_budget():
    chance = random.Random(0)
    tree = PrefixTree(40)
    sessions = [Session() for _ in range(3)]
    histories = [[0]]
    for _ in range(300):
        earlier = chance.choice(histories[-8:])
        ids = earlier[: chance.randint(0, 20)] + chance.choices(range(3), k=chance.randint(1, 6))
        histories.append(ids)
        add(tree, ids, chance.choice(sessions))
        assert held(tree, ids) == len(ids)
        if chance.random() < 0.1:
            sessions.pop(0).is_over = True
            sessions.append(Session())
            tree.drop_ended()
        held(tree, earlier)
        stored = sum(node.stretch.parts[0].untyped_storage().nbytes() for node in tree._by_use)
        assert stored == 8 * tree.size <= 8 * 40
