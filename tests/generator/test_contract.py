"""What every generator must do: the embedded one on both of its paths, real vLLM, and the scripted server."""

import asyncio
import json
import math
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers

from grpo.errors import BadGrammar
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.embedded.padded import PaddedBatch
from grpo.generator.embedded.sampling import Sequence
from grpo.generator.protocol import Request
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.model.tower import Tower
from grpo.model.vision import Vision
from grpo.model.weights import WeightStream
from grpo.supervisor import Gate, Thread
from grpo.types import PromptRef
from tests.support import families, naive, real_vllm, tiny
from tests.support.narrowed import CHOICES, SCHEMA, STOPS, after_a_choice, allowed_sets, text_of

REQUEST = Request([tiny.BOS, 40, 41, 42], samples=4, max_new_tokens=12, temperature=1.0, stop_ids=frozenset(), seed=7)
ROUNDING = 2e-3
OTHERS = {"padded": "llama4_text", "hybrid": "lfm2", "windowed": "gemma2"}
KINDS = [
    "continuous",
    "padded",
    "windowed",
    "hybrid",
    "scripted",
    pytest.param("vllm", marks=real_vllm.MARKS),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
# Only loading differs.
BY_BROADCAST_TOO = pytest.mark.parametrize(
    "served", [*KINDS, "scripted broadcast", pytest.param("vllm broadcast", marks=real_vllm.MARKS)], indirect=True
)


@pytest.fixture
def url(request, scripted):
    return request.getfixturevalue("real_url") if request.node.get_closest_marker("vllm") else scripted.url


@pytest.fixture(params=KINDS)
async def served(request, supervisor, attach, url, tiny_model, tmp_path):
    """A generator that has loaded version 0 of a model, and that model."""
    folder = families.save(tmp_path / "other", OTHERS[request.param]) if request.param in OTHERS else tiny_model
    model = naive.load(folder)
    if request.param.startswith(("scripted", "vllm")):
        generator = await attach(url, weight_sync="broadcast" if "broadcast" in request.param else "files")
        await generator.sync_weights(WeightStream.of(model), 0)
        yield generator, model
    else:
        devices = Devices(("0",), "cuda:0", 0.3) if request.param == "cuda" else Devices()
        setting = Source.open(str(folder)), torch.float32, devices, Capacity(100, 400, 8, 3)
        async with (
            Thread("generator") as thread,
            EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), *setting) as generator,
        ):
            await generator.sync_weights(WeightStream.of(model), 0)
            yield generator, model
    assert supervisor.failure is None


@pytest.mark.parametrize("temperature", [1.0, 0.6])
async def test_logprobs_are_those_of_the_sampled_distribution(served, temperature):
    generator, model = served
    reply = await generator.generate(replace(REQUEST, temperature=temperature))
    found = [(completion.prompt_ids, len(completion.token_ids), completion.finish_reason) for completion in reply]
    assert found == [(REQUEST.prompt_ids, 12, "length")] * 4
    assert naive.gap(model, REQUEST.prompt_ids, reply, temperature) < ROUNDING
    assert reply[0].policy_version == 0


async def test_prompts_may_begin_like_each_other_and_like_earlier_ones(served):
    generator, model = served
    system = [tiny.BOS, *range(50, 70)]
    rounds = [[[*system, 7, 8], [*system, 9], system], [[*system, 7, 8]], [[*system[:9], 5], [6, 7]], [system[:1]]]
    for prompts in rounds:
        replies = await asyncio.gather(*(generator.generate(replace(REQUEST, prompt_ids=ids)) for ids in prompts))
        assert max(naive.gap(model, ids, reply) for ids, reply in zip(prompts, replies, strict=True)) < ROUNDING


async def test_tokens_follow_the_runs_distribution_not_the_models_defaults(served):
    generator, model = served
    reply = await generator.generate(replace(REQUEST, samples=300, max_new_tokens=1, temperature=0.4))
    counts = Counter(completion.token_ids[0] for completion in reply)
    probabilities = naive.distributions(model, REQUEST.prompt_ids, [0], 0.4)[0].exp()
    order = probabilities.argsort(descending=True)
    for part in (order[:2], order[2:10], order[10:50], order[50:]):
        share = probabilities[part].sum().item()
        drawn = sum(counts[token] for token in part.tolist())
        assert abs(drawn - 300 * share) < 4 * math.sqrt(300 * share * (1 - share))


async def test_every_stop_id_stops_and_is_kept(served):
    generator, model = served
    stops = frozenset(range(0, tiny.VOCABULARY, 3))
    completions = await generator.generate(replace(REQUEST, samples=40, max_new_tokens=3, stop_ids=stops))
    for completion in completions:
        assert stops.isdisjoint(completion.token_ids[:-1])
        assert completion.finish_reason == ("stop" if completion.token_ids[-1] in stops else "length")
    endings = {(len(completion.token_ids), completion.finish_reason) for completion in completions}
    assert endings == {(1, "stop"), (2, "stop"), (3, "stop"), (3, "length")}
    assert naive.gap(model, REQUEST.prompt_ids, completions) < ROUNDING


async def test_samples_repeat_with_their_seed_and_differ_between_neighbouring_draws(served):
    generator, _ = served
    refs = [PromptRef(0, 0), PromptRef(0, 1), PromptRef(1, 0), PromptRef(0, 0, attempt=1)]
    seeds = [ref.seed(0) for ref in refs] + [PromptRef(0, 0).seed(1), PromptRef(0, 0).seed(0)]
    replies = await asyncio.gather(*(generator.generate(replace(REQUEST, seed=seed)) for seed in seeds))
    samples = [[tuple(completion.token_ids) for completion in reply] for reply in replies]
    assert samples[-1] == samples[0]
    assert len({sample for group in samples[:-1] for sample in group}) == 5 * 4


async def test_groups_that_come_and_go_do_not_disturb_each_other(served):
    generator, model = served
    stops = frozenset(range(20))
    requests = [
        Request(list(range(30, 31 + index * 11 % 70)), 2 + index % 7, 40 - 4 * index, 1.0, stops, index * 100)
        for index in range(9)
    ]
    for request, reply in zip(requests, await asyncio.gather(*map(generator.generate, requests)), strict=True):
        assert len(reply) == request.samples
        assert naive.gap(model, request.prompt_ids, reply) < ROUNDING


async def test_more_prompt_tokens_than_one_prefill_takes(served):
    generator, model = served
    requests = [replace(REQUEST, prompt_ids=[n + 4] * 97, samples=2, max_new_tokens=2) for n in range(80)]
    replies = await asyncio.gather(*map(generator.generate, requests))
    assert naive.gap(model, requests[-1].prompt_ids, replies[-1]) < ROUNDING


@BY_BROADCAST_TOO
async def test_new_weights_reach_every_layer_and_no_cached_prompt_outlives_its_own(served):
    generator, model = served
    request = replace(REQUEST, prompt_ids=list(range(10, 106)))  # long enough to be cached
    before = await generator.generate(request)
    model.load_state_dict(families.model(model.config.model_type, seed=1).state_dict())
    # What follows would fail if loading did nothing:
    assert naive.gap(model, request.prompt_ids, before) > 0.3
    await generator.sync_weights(WeightStream.of(model), 1)
    after = await generator.generate(request)
    assert after[0].policy_version == 1
    assert naive.gap(model, request.prompt_ids, after) < ROUNDING


@BY_BROADCAST_TOO
async def test_a_request_in_flight_goes_on_through_a_load(served):
    generator, model = served
    flying = asyncio.ensure_future(generator.generate(replace(REQUEST, max_new_tokens=400)))
    await generator.generate(replace(REQUEST, max_new_tokens=1))
    await generator.sync_weights(WeightStream.of(model), 1)
    reply = await flying
    assert reply[0].policy_version == 0
    assert [len(completion.token_ids) for completion in reply] == [400] * 4
    assert naive.gap(model, REQUEST.prompt_ids, reply) < ROUNDING


async def test_a_cancelled_request_leaves_it_working(served):
    generator, model = served
    flying = asyncio.ensure_future(generator.generate(replace(REQUEST, max_new_tokens=400)))
    await asyncio.sleep(0.02)
    flying.cancel()
    assert naive.gap(model, REQUEST.prompt_ids, await generator.generate(REQUEST)) < ROUNDING


async def test_a_grammar_leaves_the_tokens_that_fit_beside_requests_with_none_or_another(served):
    generator, model = served
    request = replace(REQUEST, samples=12, max_new_tokens=30, stop_ids=STOPS, temperature=0.8)
    requests = [replace(request, grammar=CHOICES), replace(request, grammar=SCHEMA), request]
    chosen, written, free = await asyncio.gather(*map(generator.generate, requests))

    assert {text_of(completion) for completion in chosen} <= {"up", "upper", "é"}
    assert {completion.token_ids[-1] for completion in chosen + written} == STOPS
    for completion in chosen:
        tokens = completion.token_ids
        assert allowed_sets(completion) == [after_a_choice(tokens[:place]) for place in range(len(tokens))]
    for completion in written:
        assert json.loads(text_of(completion)) in [{"n": number} for number in range(20)]
    for completion in chosen + written:
        expected = naive.logprobs_among(model, REQUEST.prompt_ids, completion.token_ids, allowed_sets(completion), 0.8)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=ROUNDING)
    assert not free[0].arrays
    assert naive.gap(model, REQUEST.prompt_ids, free, 0.8) < ROUNDING


async def test_a_stop_token_that_is_text_does_not_end_a_reply_before_it_fits(served):
    generator, _ = served
    stops = frozenset({tiny.END_OF_TURN, *after_a_choice([])})
    for completion in await generator.generate(replace(REQUEST, stop_ids=stops, grammar=CHOICES)):
        assert text_of(completion) in ("up", "upper", "é")
        assert completion.token_ids[-1] == tiny.END_OF_TURN


@pytest.mark.parametrize("served", ["continuous", "padded", "scripted"], indirect=True)  # vLLM fails this request
async def test_a_reply_is_cut_where_its_grammar_outgrows_llguidances_limits(served):
    generator, _ = served
    rules = {f"r{number}": f'"c" "{number}" | "d" r{number}' for number in range(1000)}
    too_many = " | ".join(f"{name} {name}" for name in rules)
    grammar = "\n".join([f'start: ("a" | "b") ({too_many})', *map(": ".join, rules.items())])
    for completion in await generator.generate(replace(REQUEST, stop_ids=STOPS, grammar=grammar)):
        assert (len(completion.token_ids), len(allowed_sets(completion)), completion.finish_reason) == (1, 1, "length")


@pytest.mark.parametrize("served", [pytest.param("vllm", marks=real_vllm.MARKS)], indirect=True)
async def test_vllm_fails_only_the_request_whose_grammar_outgrows_llguidances_limits(served):
    generator, _ = served
    schema = {"type": "object", "properties": {f"key{number}": {"type": "integer"} for number in range(600)}}
    request = replace(REQUEST, stop_ids=STOPS, grammar=f"start: %json {json.dumps(schema)}")
    for on_tokens in (None, lambda *_: None):
        with pytest.raises(BadGrammar, match="optional properties"):
            await generator.generate(replace(request, on_tokens=on_tokens))
    assert len(await generator.generate(replace(request, grammar=CHOICES))) == REQUEST.samples


async def test_top_k_and_top_p_name_the_tokens_that_they_kept(served):
    generator, model = served
    ways = [{"top_k": 1}, {"top_k": 30}, {"top_k": 60, "top_p": 0.6}, {"top_k": 2, "grammar": CHOICES}]
    if not generator.is_vllm:
        ways += [{"top_p": 0.7}, {"top_k": 1000}]
    requests = [replace(REQUEST, max_new_tokens=6, stop_ids=STOPS, temperature=0.8, **way) for way in ways]
    for request, reply in zip(requests, await asyncio.gather(*map(generator.generate, requests)), strict=True):
        for completion in reply:
            tokens, kept = completion.token_ids, allowed_sets(completion)
            for place, row in enumerate(naive.distributions(model, REQUEST.prompt_ids, tokens, 0.8).exp().tolist()):
                among = after_a_choice(tokens[:place]) if request.grammar else range(tiny.VOCABULARY)
                assert kept[place] == naive.likeliest(row, among, request.top_k, request.top_p)
            expected = naive.logprobs_among(model, REQUEST.prompt_ids, tokens, kept, 0.8)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=ROUNDING)


async def test_an_evaluation_is_narrowed_and_keeps_no_sets(served):
    generator, model = served
    request = replace(REQUEST, max_new_tokens=3, top_p=0.001, is_trained=False)
    for completion in await generator.generate(request):
        likeliest = naive.distributions(model, REQUEST.prompt_ids, completion.token_ids).argmax(1)
        assert (completion.token_ids, completion.arrays) == (likeliest.tolist(), {})


async def test_a_bad_grammar_fails_its_own_request_alone(served):
    generator, _ = served
    requests = [replace(REQUEST, stop_ids=STOPS, grammar=grammar) for grammar in ("start: missing", CHOICES)]
    refusal, reply = await asyncio.gather(*map(generator.generate, requests), return_exceptions=True)
    assert isinstance(refusal, BadGrammar)
    assert "missing" in str(refusal)
    assert [completion.finish_reason for completion in reply] == ["stop"] * 4


@pytest.mark.parametrize("narrowing", [{}, {"grammar": SCHEMA, "top_k": 5}])
async def test_a_listener_gets_each_token_once_and_before_the_end(served, narrowing):
    generator, _ = served
    request = replace(REQUEST, samples=10, stop_ids=STOPS, **narrowing)
    pieces = [[] for _ in range(10)]
    reply = await generator.generate(replace(request, on_tokens=lambda index, tokens: pieces[index].append(tokens)))
    assert [[token for piece in own for token in piece] for own in pieces] == [one.token_ids for one in reply]
    assert max(map(len, pieces)) > 1 or generator.is_vllm  # a busy vLLM joins what it has not yet sent
    for streamed, whole in zip(reply, await generator.generate(request), strict=True):
        assert (streamed.token_ids, streamed.finish_reason) == (whole.token_ids, whole.finish_reason)
        assert streamed.logprobs == pytest.approx(whole.logprobs, abs=ROUNDING)
        assert not narrowing or allowed_sets(streamed) == allowed_sets(whole)


def test_a_recurrent_model_samples_rightly_from_prompts_of_unequal_length():
    torch.manual_seed(0)
    shape = transformers.MambaConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=16, num_hidden_layers=1, initializer_range=0.5
    )
    model = transformers.MambaForCausalLM(shape).eval()
    source = SimpleNamespace(vision=Vision("mamba", shape, tiny.tokenizer(), None))
    batch = PaddedBatch(model, Tower(source, model), slots=2)
    completions = [
        Sequence(replace(REQUEST, prompt_ids=list(range(9, end))), random.Random(0), str) for end in (11, 20)
    ]
    with torch.inference_mode():
        batch.advance([[completion] for completion in completions])
        while batch.busy:
            batch.advance([])
    assert max(naive.gap(model, c.request.prompt_ids, [c.completion(0)]) for c in completions) < ROUNDING
