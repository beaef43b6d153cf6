"""The embedded generator computes each token of an episode once, and samples as a plain forward pass would."""

import asyncio
import contextlib
import copy
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from grpo.generator.embedded import budget, continuous, decoding
from grpo.generator.embedded.budget import Capacity
from grpo.generator.embedded.continuous import ContinuousBatch
from grpo.generator.embedded.generator import EmbeddedGenerator
from grpo.generator.embedded.kv_cache import KVCache
from grpo.generator.embedded.sampling import Sequence
from grpo.generator.protocol import Request, Session
from grpo.model.expert_choices import EXPERTS, RoutingShape
from grpo.model.packs import use_packed_attention
from grpo.model.placement import Devices
from grpo.model.routing import open_routers
from grpo.model.source import Source
from grpo.model.tower import Tower
from grpo.model.vision import Vision
from grpo.model.weights import WeightStream
from grpo.supervisor import Gate, Thread
from tests.generator.test_experts import own_entries
from tests.support import families, naive, tiny

ROUNDING = 1e-4
SYSTEM = [tiny.BOS, *range(50, 89)]
REPLY = 4
REQUEST = Request(SYSTEM, 1, REPLY, 1.0, frozenset(), 0)


def counting_tokens(model):
    """Returns a list that gets the number of tokens in each of the model's passes."""
    passes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
    return passes


class Bench:
    """Drives a batch by hand, and compares each completion with transformers' own forward pass."""

    def __init__(self, family="llama", slots=4, kept_tokens=1000, reuses_prefixes=True, length=200, device="cpu"):
        self.plain = families.model(family)
        self.plain.set_attn_implementation("eager")
        self.model = copy.deepcopy(self.plain).to(device)
        self.routing = RoutingShape.of(self.model.config)
        assert not (self.routing and open_routers(self.model, self.routing))
        assert not use_packed_attention(self.model, length)
        tower = Tower(SimpleNamespace(vision=Vision(family, self.model.config, None, None)), self.model)
        self.cache = KVCache(slots, length, kept_tokens, self.model.device)
        self.batch = ContinuousBatch(self.model, tower, self.cache, reuses_prefixes, self.routing)
        self.session = Session()
        self.passes = counting_tokens(self.model)
        self.chance = random.Random(0)

    def group(self, prompt, **changes):
        request = replace(REQUEST, prompt_ids=prompt, **{"session": self.session} | changes)
        return [Sequence(request, random.Random(self.chance.random()), str) for _ in range(request.samples)]

    @torch.inference_mode()
    def advance(self, *joining):
        self.batch.advance(list(joining))

    def finish(self):
        while self.batch.busy:
            self.advance()

    def checked(self, sequence):
        """Returns the sequence's prompt and reply."""
        completion = sequence.completion(0)
        whole = completion.whole.token_ids
        assert naive.gap(self.plain, completion.prompt_ids, [completion]) < ROUNDING
        assert not self.routing or completion.input_arrays[EXPERTS] == own_entries(self.plain, whole)
        return whole

    def call(self, *prompts, **changes):
        """Samples the prompts together. Returns how many tokens their prefill has computed, and the histories."""
        groups = [self.group(prompt, **changes) for prompt in prompts]
        self.advance(*groups)
        computed = self.passes[-1]
        self.finish()
        return computed, [self.checked(sequence) for group in groups for sequence in group]


def test_an_episodes_call_computes_its_new_tokens_and_copies_none(monkeypatch):
    bench = Bench(slots=2)
    placements = []
    place = bench.cache.place
    monkeypatch.setattr(bench.cache, "place", lambda group: placements.append(place(group)) or placements[-1])
    computed, histories = bench.call([*SYSTEM, 5], [*SYSTEM, 6])
    assert computed == len(SYSTEM) + 2
    for _ in range(10):
        computed, histories = bench.call(*([*history, 7, 8] for history in reversed(histories)))
        assert computed == 2 * (1 + 2)  # the model has not read its reply's last token
    assert all(placement.in_place == placement.known for placement in placements[2:])
    assert not bench.cache.tree.size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_more_episodes_than_slots_take_turns_and_their_system_prompt_is_held_once(device):
    bench = Bench(slots=1, device=device)
    histories = [bench.call([*SYSTEM, token])[1][0] for token in (5, 6, 7)]
    for index in [0, 1, 2] * 3:
        computed, [histories[index]] = bench.call([*histories[index], 8])
        assert computed == 2
    assert bench.cache.tree.size <= len(SYSTEM) + sum(len(history) - len(SYSTEM) for history in histories)


def test_each_reply_of_a_group_is_kept_for_its_own_episode():
    bench = Bench()
    _, histories = bench.call(SYSTEM, samples=3)
    computed, _ = bench.call(*([*history, 7] for history in histories))
    assert computed == 3 * 2


# Four sequences' random numbers. The first ends early, and leaves its branch to the second. The last two part later.
PARTING = [[0.5, 0.5, 0.5], [0.5] * 6, [0.5, 0.2, 0.2, 0.1, 0.5, 0.5], [0.5, 0.2, 0.2, 0.9, 0.5, 0.5]]
BRANCHES_IN_EACH_STEP = [1, 2, 2, 3, 3]


def parting_group(prompt, session=None):
    group = []
    for draws in PARTING:
        request = replace(REQUEST, prompt_ids=prompt, max_new_tokens=len(draws), session=session)
        group.append(Sequence(request, SimpleNamespace(random=iter(draws).__next__), str))
    return group


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_sequences_are_computed_once_until_they_part(family, device):
    bench = Bench(family, device=device)
    groups = [parting_group([*SYSTEM, token], bench.session) for token in (5, 6)]
    bench.advance(*groups)
    bench.finish()
    assert bench.passes[1:] == [2 * branches for branches in BRANCHES_IN_EACH_STEP]
    histories = [bench.checked(sequence) for group in groups for sequence in group]
    assert bench.call(*([*history, 7] for history in histories[1:4]))[0] == 3 * 2


def test_sequences_that_end_in_the_same_token_after_different_ones_stay_apart():
    bench = Bench()
    group = bench.group(SYSTEM, samples=2)
    bench.advance(group)
    bench.advance()
    assert group[0].token_ids[0] != group[1].token_ids[0]
    group[1].token_ids[-1] = group[0].token_ids[-1]
    bench.finish()
    assert bench.passes[1:] == [2, 2, 2]


def test_a_rewritten_history_is_computed_from_where_it_differs_and_the_old_one_is_kept():
    bench = Bench(slots=1)
    _, [history] = bench.call([*SYSTEM, *range(10, 30)])
    assert bench.call([*history[:45], 5, *history[46:]])[0] == len(history) - 45
    assert bench.call([*history, 5])[0] == 2


def test_what_was_evicted_is_computed_again():
    bench = Bench(slots=1, kept_tokens=len(SYSTEM) + 15)
    first, second, _ = (bench.call([*SYSTEM, *[token] * 10])[1][0] for token in (5, 6, 7))
    assert bench.cache.tree.size == len(second) - 1
    assert bench.call([*first, 8])[0] == len(first) + 1 - len(SYSTEM)


def test_single_turns_and_ended_episodes_leave_nothing_in_the_tree():
    bench = Bench(slots=1)
    with bench.session:
        bench.call([*SYSTEM, 5], samples=2)
        assert bench.cache.tree.size
    for token in (6, 7):
        assert bench.call([*SYSTEM, token], samples=2, session=None)[0] == 1
        assert not bench.cache.tree.size


def test_without_reuse_only_prompts_that_join_together_share():
    bench = Bench(reuses_prefixes=False)
    for _ in range(2):
        assert bench.call([*SYSTEM, 5], [*SYSTEM, 6], samples=2)[0] == len(SYSTEM) + 2


@pytest.mark.parametrize("samples", [1, 2])
def test_nothing_of_older_weights_is_used_nor_of_a_sequence_that_was_in_flight_across_the_change(samples):
    bench = Bench(slots=2)
    _, [kept, _] = bench.call([*SYSTEM, 5], samples=2)
    flying = bench.group([*SYSTEM, 6], samples=samples, max_new_tokens=12)
    bench.advance(flying)
    bench.advance()
    for model in (bench.plain, bench.model):
        model.load_state_dict(families.model("llama", seed=1).state_dict())
    bench.cache.forget()
    assert bench.call([*kept, 7])[0] == len(kept) + 1  # it joins beside the one in flight, which ends meanwhile
    mixed = flying[0].completion(0).whole.token_ids
    assert bench.call([*mixed, 7])[0] == len(mixed) + 1 - len(SYSTEM)


# Between them: windows, capped scores, sinks, routed experts, MLA, and layers that share their keys.
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gemma4"])
def test_episodes_that_interleave_branch_and_rewrite_sample_rightly(family, monkeypatch):
    monkeypatch.setattr(decoding, "_CPU_CALL", 3000)  # so that some neighbours attend together, and some apart
    bench = Bench(family, slots=4, kept_tokens=150)
    chance = bench.chance
    histories = [SYSTEM, SYSTEM[:3]]
    sequences = []
    for _ in range(14):
        joining = []
        for _ in range(chance.randint(0, bench.batch.room)):
            history = chance.choice(histories[-6:])
            kept = len(history) if chance.random() < 0.6 else chance.randint(1, len(history))
            prompt = history[: min(kept, 100)] + chance.choices(range(4, 200), k=chance.randint(0, 20))
            stops = frozenset(range(50))
            joining.append(bench.group(prompt, samples=chance.choice([1, 1, 3]), stop_ids=stops))
        bench.advance(*joining)
        bench.advance()
        sequences += [sequence for group in joining for sequence in group]
        histories += [bench.checked(sequence) for sequence in sequences if sequence.over]
        sequences = [sequence for sequence in sequences if not sequence.over]
        assert bench.cache.tree.size <= 150
    assert len(histories) > 15


def test_a_prompt_of_several_strips_goes_on_from_a_known_start_within_its_window():
    bench = Bench("gemma2", length=500)
    _, [history] = bench.call(SYSTEM)
    assert bench.call(history + bench.chance.choices(range(4, 200), k=300))[0] == 301


@pytest.fixture
def opened(supervisor, tiny_model):
    @contextlib.asynccontextmanager
    async def opened(gate, slots):
        capacity = Capacity(200, 20, 1, slots, has_turns=True)
        setting = Source.open(str(tiny_model)), torch.float32, Devices(), capacity
        async with Thread("generator") as thread, EmbeddedGenerator.open(supervisor, thread, gate, *setting) as made:
            yield made

    return opened


async def test_a_sync_drops_the_cache(opened, tiny_model):
    request = replace(REQUEST, session=Session())
    async with opened(Gate(is_open=True), slots=2) as generator:
        [reply] = await generator.generate(request)
        newer = families.model("llama", seed=1)
        await generator.sync_weights(WeightStream.of(newer), 1)
        history = [*reply.whole.token_ids, 7]
        assert naive.gap(newer, history, await generator.generate(replace(request, prompt_ids=history))) < ROUNDING


async def test_the_memory_is_given_back_for_the_learners_turn(opened):
    gate = Gate(is_open=False)
    async with opened(gate, slots=1) as generator:
        cache = generator._batch.cache
        with gate.opened():
            for token in (5, 6):
                await generator.generate(replace(REQUEST, prompt_ids=[*SYSTEM, token], session=Session()))
            assert cache.tree.size
            assert cache._parts
        await asyncio.sleep(0)  # for the generator's task, which is woken at once
        await generator._thread.call(int)
        assert (cache.tree.size, cache._parts) == (0, [])
        with gate.opened():
            assert await generator.generate(REQUEST)


async def test_older_episodes_go_first_and_a_pass_counts_only_the_tokens_that_it_computes(opened, monkeypatch):
    monkeypatch.setattr(continuous, "PREFILL_TOKENS", len(SYSTEM))
    sessions = [Session() for _ in range(4)]
    order = []

    async def call(generator, index):
        request = replace(REQUEST, prompt_ids=[*SYSTEM, 5 + index], max_new_tokens=1, session=sessions[index])
        await generator.generate(request)
        order.append(index)

    async with opened(Gate(is_open=True), slots=4) as generator:
        passes = counting_tokens(generator._model)
        await asyncio.gather(*(call(generator, index) for index in (2, 0, 3, 1)))
    assert (order, passes) == ([0, 1, 2, 3], [len(SYSTEM) + 1, 3])


@pytest.mark.parametrize("episodes", [4, 64, 4000])
@pytest.mark.parametrize("token_bytes", [500, 50_000])
def test_the_slots_and_the_tree_together_stay_within_the_stated_memory(episodes, token_bytes):
    capacity = Capacity(1500, 500, 1, episodes, has_turns=True)
    slot_bytes = 2000 * token_bytes
    in_slots = slot_bytes * budget.slot_count(Devices(), 0, capacity, slot_bytes)
    in_the_tree = token_bytes * budget.kept_tokens(Devices(), 0, capacity, in_slots, token_bytes)
    assert 0 < in_the_tree <= budget.memory(Devices(), 0, slot_bytes, episodes, has_turns=True) - in_slots
