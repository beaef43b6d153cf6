"""Grammars, top-k and streams through a vLLM server that fails, lacks something, or has ties among its logits."""

import json
from dataclasses import replace

import pytest
import torch

from grpo import InputError, RunError
from grpo.generator.vllm.server import new_server
from grpo.model.placement import Devices
from grpo.model.weights import WeightStream
from grpo.storage.scratch import Scratch
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.support import naive, tiny
from tests.support.narrowed import CHOICES, SCHEMA, STOPS, allowed_sets, text_of
from tests.support.real_vllm import settings_of
from tests.support.scripted_server import COMPLETE, Fault


@pytest.fixture
async def generator(attach, scripted):
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(tiny.model()), 0)
    return generator


async def streamed(generator, request, on_each=lambda heard: None):
    """The one completion, which must be what its listener heard."""
    heard = []

    def on_tokens(_, tokens):
        heard.extend(tokens)
        on_each(heard)

    [completion] = await generator.generate(replace(request, samples=1, on_tokens=on_tokens))
    assert heard == completion.token_ids
    return completion


@pytest.mark.parametrize("action", ["break off", "error event", "end early"])
async def test_a_stream_that_fails_goes_on_after_the_tokens_that_were_heard(generator, scripted, action):
    scripted.faults.append(Fault(COMPLETE, action, times=1))
    completion = await streamed(generator, replace(REQUEST, top_k=20))
    assert (len(completion.token_ids), completion.prompt_ids) == (12, REQUEST.prompt_ids)
    assert scripted.requests[1]["prompt"] == REQUEST.prompt_ids + completion.token_ids[:3]
    expected = naive.logprobs_among(tiny.model(), REQUEST.prompt_ids, completion.token_ids, allowed_sets(completion))
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=ROUNDING)


async def test_a_constrained_stream_that_fails_is_sampled_again_and_still_fits(generator, scripted):
    scripted.faults.append(Fault(COMPLETE, "error event", times=1))
    completion = await streamed(generator, replace(REQUEST, grammar=SCHEMA, stop_ids=STOPS))
    assert scripted.calls[COMPLETE] == 2
    assert json.loads(text_of(completion))["n"] in range(20)
    assert len(allowed_sets(completion)) == len(completion.token_ids)


async def test_a_constrained_stream_that_cannot_be_sampled_alike_again_is_cut(generator, scripted):
    def change_the_weights(heard):
        if len(heard) == 3:
            scripted.model.weights["model.norm.weight"].mul_(-10)

    scripted.faults.append(Fault(COMPLETE, "error event", times=1))
    request = replace(REQUEST, grammar="start: /[a-z]{8}/", stop_ids=STOPS)
    completion = await streamed(generator, request, change_the_weights)
    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


async def test_only_a_request_with_a_listener_is_streamed(generator, scripted):
    await generator.generate(REQUEST)
    assert "stream" not in scripted.requests[0]


@pytest.mark.parametrize("tied", [10, 40])
async def test_tokens_that_tie_with_the_kth_are_kept_or_else_conditioned_away(generator, scripted, tied):
    logits = torch.full((tiny.VOCABULARY,), -1.0)
    logits[10:12] = torch.tensor([3.0, 2.0])
    logits[12 : 12 + tied] = 0
    scripted.model.next_logits = lambda tokens, _: logits.repeat(len(tokens), 1)
    found = set()
    for completion in await generator.generate(replace(REQUEST, top_k=3)):
        for token, logprob, kept in zip(
            completion.token_ids, completion.logprobs, allowed_sets(completion), strict=True
        ):
            assert logprob == pytest.approx((logits[token] - logits[sorted(kept)].logsumexp(0)).item(), abs=1e-5)
            found.add(len(kept))
    assert found == ({12} if tied == 10 else {1, 2})


async def test_a_server_that_ignores_a_grammar_is_found_out(generator, scripted):
    sample = scripted.sample
    scripted.sample = lambda body: sample(body | {"structured_outputs": {}})
    with pytest.raises(RunError, match="grammar does not allow"):
        await generator.generate(replace(REQUEST, grammar=CHOICES, stop_ids=STOPS))


@pytest.mark.parametrize(
    ("rollout", "found", "cure"),
    [
        ({"choices": ["a", "b"]}, {"has_tokenizer": False}, "without --skip-tokenizer-init"),
        ({"choices": ["a", "b"]}, {"grammar_backend": "auto"}, '"backend":"guidance"'),
        ({"choices": ["a", "b"]}, {"leaves_reasoning_free": True}, "enable_in_reasoning"),
        ({"json_schema": {"type": "object"}}, {"llguidance": "0.7.30"}, "Install llguidance=="),
        ({"top_k": 50}, {"max_logprobs": 20}, "--max-logprobs 66"),
    ],
)
async def test_a_server_that_lacks_what_exactness_needs_is_refused_at_the_start(
    project, attach, scripted, supervisor, rollout, found, cure
):
    project.settings |= {f"rollout.{key}": value for key, value in rollout.items()}
    scripted.description |= found
    await supervisor.run("start-up", (await attach(scripted.url)).sync_weights(WeightStream.of(tiny.model()), 0))
    assert isinstance(supervisor.failure.error, InputError)
    assert cure in str(supervisor.failure.error)


async def test_such_a_server_serves_free_requests_and_refuses_an_agents_grammar(attach, scripted):
    scripted.description |= {"grammar_backend": "xgrammar"}
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(tiny.model()), 0)
    assert len(await generator.generate(REQUEST)) == 4
    with pytest.raises(RunError, match="guidance"):
        await generator.generate(replace(REQUEST, grammar=CHOICES, stop_ids=STOPS))


@pytest.mark.parametrize(
    ("settings", "takes_grammars"),
    [({}, False), ({"rollout.choices": ["a", "b"]}, True), ({"agent": {"command": ["true"]}}, True)],
)
def test_an_owned_server_gets_a_tokenizer_and_llguidance_if_grammars_may_come(
    project, tmp_path, monkeypatch, settings, takes_grammars
):
    monkeypatch.setattr("grpo.generator.vllm.server.Child.running", lambda command, *_: " ".join(command))
    command, _ = new_server(settings_of(project.config(settings)), Devices(), Scratch(tmp_path, tmp_path), tmp_path)
    assert ("guidance" in command) == takes_grammars
    assert ("--skip-tokenizer-init" in command) != takes_grammars
