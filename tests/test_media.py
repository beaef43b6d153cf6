"""Tokens and their media are cut, joined and compared together."""

import pytest

from grpo.media import Attachment, ModelInput
from grpo.types import Completion, Episode

PLACEHOLDER = 9


def showing(digest):
    return ModelInput([1, PLACEHOLDER, PLACEHOLDER, 2], (Attachment(digest, (1, 2), None),))


def places(holder):
    return [attachment.places for attachment in holder.media]


def test_inputs_share_a_start_only_as_far_as_their_media_agree():
    sampled_placeholders = ModelInput(showing(0).token_ids)
    assert ModelInput.shared_start([showing(0), showing(0) + ModelInput([3])]) == showing(0)
    assert ModelInput.shared_start([showing(0), showing(1)]) == ModelInput([1])
    assert ModelInput.shared_start([showing(PLACEHOLDER), sampled_placeholders]) == ModelInput([1])


def test_media_keep_their_places_when_tokens_are_joined_and_cut():
    both = showing(0) + showing(1)
    assert places(both) == [(1, 2), (5, 6)]
    assert both[:4] == showing(0)
    assert both[4:] == showing(1)
    with pytest.raises(AssertionError, match="through an attachment"):
        both[2:]


def test_a_training_sample_has_the_media_of_each_turn_in_its_row():
    reply = Completion([], [PLACEHOLDER], [-1.0], "stop", 0)
    turns = [reply.with_context(showing(0)), reply.with_context(showing(1), continues=True)]
    continued, alone = Episode([*turns, reply.with_context(showing(2))]).training_samples()
    assert places(continued) == [(1, 2), (6, 7)]
    assert places(continued.after(4)) == [(2, 3)]
    assert places(alone) == [(1, 2)]
