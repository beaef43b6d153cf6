"""A hybrid model in the embedded generator's continuous batch, against the naive reference."""

import random

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from grpo.generator.embedded.budget import Capacity
from grpo.generator.embedded.continuous import ContinuousBatch
from grpo.generator.embedded.generator import _prepare
from grpo.generator.embedded.linear import copy_weights
from grpo.generator.embedded.sampling import Sequence
from grpo.generator.embedded.states import state_bytes
from grpo.generator.protocol import Request, Session
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from tests.generator.test_kv_cache import BRANCHES_IN_EACH_STEP, parting_group
from tests.support import families, hybrids, naive
from tests.support.hybrids import kernels  # noqa: F401

ON_THE_CPU = Devices()


class Served:
    """Drives the batch as the generator's thread does, and notes how many tokens each pass reads."""

    def __init__(self, folder, slots=3, dtype=torch.float32, devices=ON_THE_CPU, width=3):
        self.reference = naive.load(folder)
        self.model, self.batch = _prepare(Source.open(str(folder)), dtype, devices, Capacity(100, 9, width, slots))
        assert isinstance(self.batch, ContinuousBatch)
        self.read = []
        embeddings = self.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, given: self.read.append(given[0].numel()))

    @torch.inference_mode()
    def advance(self, *joining):
        self.batch.advance(list(joining))

    def finish(self, *joining):
        self.advance(*joining)
        while self.batch.busy:
            self.advance()

    def assert_right(self, *groups, tolerance=2e-4):
        for sequence in (one for group in groups for one in group):
            expected = naive.logprobs(self.reference, sequence.request.prompt_ids, sequence.token_ids)
            assert sequence.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def tokens(count):
    return random.Random(count).choices(range(4, 250), k=count)


def group(prompt, new_tokens, session=None):
    """Returns a sequence for each entry of `new_tokens`."""
    requests = [Request(prompt, 1, count, 1.0, frozenset(), seed=0, session=session) for count in new_tokens]
    return [Sequence(request, random.Random(seed), str) for seed, request in enumerate(requests)]


def next_prompt(sequence):
    return sequence.request.prompt_ids + sequence.token_ids + tokens(2)


@hybrids.WITH_AND_WITHOUT_KERNELS
def test_groups_join_and_leave_at_any_time_and_each_prompt_is_read_once(tmp_path, name, kernels):  # noqa: F811
    served = Served(hybrids.save(tmp_path, name))
    session = Session()
    first = group(tokens(70), [9, 2, 5])
    short = group(tokens(1), [3, 1])
    late = group(tokens(70)[:40], [4, 7, 6])
    turn = group(tokens(5), [3], session)
    served.advance(first, short)
    served.advance()
    served.advance(late)
    served.advance()
    late[1].abandoned = True
    served.finish(turn)
    assert served.read[:5] == [71, 4, 40, 6, 5]

    served.read.clear()
    next_turn = group(next_prompt(turn[0]), [3, 2], session)
    served.finish(group(tokens(4), [2]), next_turn)
    assert served.read[0] == 4 + 3  # the last sampled token, and the two new ones
    served.assert_right(first, short, late, turn, next_turn)


@hybrids.WITH_AND_WITHOUT_KERNELS
def test_sequences_share_a_state_until_they_part(tmp_path, name, kernels):  # noqa: F811
    served = Served(hybrids.save(tmp_path, name), width=4)
    groups = [parting_group(tokens(20)), parting_group(tokens(7))]
    served.finish(*groups)
    assert served.read[1:] == [2 * branches for branches in BRANCHES_IN_EACH_STEP]
    served.assert_right(*groups)


@pytest.mark.parametrize("change", ["an earlier token", "a shorter history", "weights", "the slot", "a group"])
def test_a_turn_starts_anew_unless_the_very_state_before_it_is_there(tmp_path, change):
    served = Served(hybrids.save(tmp_path, "qwen3_5"), slots=1)
    session = Session()
    turn = group(tokens(6), [4, 4] if change == "a group" else [4], session)
    served.finish(turn)
    prompt = next_prompt(turn[0])
    if change == "an earlier token":
        prompt[7] = 3
    if change == "a shorter history":
        del prompt[9:]
    if change == "weights":
        served.reference = hybrids.model("qwen3_5", seed=1)
        copy_weights(WeightStream.of(served.reference), served.model)
        served.batch.cache.forget()
    if change == "the slot":
        served.finish(group(tokens(9), [1], Session()))
    served.read.clear()
    next_turn = group(prompt, [3], session)
    served.finish(next_turn)
    assert served.read[0] == len(prompt)
    served.assert_right(next_turn)


def test_a_model_with_no_attention_samples_and_its_state_is_counted(tmp_path):
    served = Served(families.save(tmp_path, "granitemoehybrid", layer_types=["mamba"] * 2))
    sampled = group(tokens(6), [4, 2])
    served.finish(sampled)
    served.assert_right(sampled)
    tail = 3 * (128 + 2 * 16)
    assert state_bytes(served.model) == 2 * 4 * (tail + 4 * 32 * 16)


def test_the_memory_of_the_states_is_given_back_for_the_learners_turn(tmp_path):
    served = Served(hybrids.save(tmp_path, "qwen3_5"))
    served.finish(group(tokens(6), [3, 2]))
    cache = served.batch.cache
    storages = [StorageWeakRef(table.untyped_storage()) for table in cache._tables]
    assert storages
    cache.release()
    assert all(storage.expired() for storage in storages)


@pytest.mark.parametrize("name", hybrids.OF_EACH_KIND)
def test_in_bfloat16_an_episode_is_sampled_as_in_float32_but_for_rounding(tmp_path, name):
    served = Served(hybrids.save(tmp_path, name), dtype=torch.bfloat16)
    session = Session()
    turn = group(tokens(20), [6], session)
    served.finish(turn)
    prompt = next_prompt(turn[0])
    next_turn = group(prompt, [9, 4, 7], session)
    served.finish(next_turn)
    assert naive.gap(served.reference, prompt, next_turn) < 0.1


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qwen3_5", "falcon_h1", "lfm2"])
def test_on_a_gpu_a_forked_state_gives_the_references_logprobs(tmp_path, name):
    """It runs whichever of the models' fast kernels are installed."""
    with torch.cuda.stream(torch.cuda.current_stream()):  # the generator takes a stream of its own
        served = Served(hybrids.save(tmp_path, name), devices=Devices(("0",), "cuda:0", 0.3))
        groups = [group(tokens(70), [9, 2, 5]), group(tokens(5), [3, 7])]
        served.finish(*groups)
    served.assert_right(*groups, tolerance=0.01)
