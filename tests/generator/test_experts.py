"""Each generator reports the experts that it chose, and they stay with their tokens through an episode's turns."""

import asyncio
import base64
import contextlib
import io
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from aiohttp import web

from grpo import RunError
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Request
from grpo.generator.vllm import experts
from grpo.generator.vllm.generator import VllmGenerator
from grpo.generator.vllm.server import new_server
from grpo.media import ModelInput
from grpo.model.expert_choices import EXPERTS, RoutingShape
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.storage.scratch import Scratch
from grpo.supervisor import Gate, Thread
from grpo.types import Episode
from tests.support import families, naive, routed, tiny
from tests.support.real_vllm import settings_of
from tests.support.scripted_server import ScriptedServer

REQUEST = Request([tiny.BOS, 40, 41, 42], 3, 6, temperature=1.0, stop_ids=frozenset(range(40)), seed=7)
SHAPE = RoutingShape(layers=2, used=2, experts=7)
GENERATE = "/inference/v1/generate"


def own_entries(model, token_ids):
    """Returns the experts that a plain model chooses. A dense layer has zeros."""
    shape = RoutingShape.of(model.config)
    with routed.forced(model, []) as own:
        model(torch.tensor([token_ids[:-1]]))
    by_layer = [own.get(layer, [[0] * shape.used] * (len(token_ids) - 1)) for layer in range(shape.layers)]
    return [b"", *map(routed.entry, zip(*by_layer, strict=True))]


@pytest.mark.parametrize(
    ("name", "changes", "devices"),
    [
        ("glm4_moe", routed.GROUPED, Devices()),
        ("llama4_text", {}, Devices()),  # it samples in padded batches
        pytest.param("qwen3_moe", {}, Devices(("0",), "cuda:0", 0.3), marks=pytest.mark.cuda),
    ],
)
async def test_the_embedded_generator_reports_the_models_own_choice(supervisor, tmp_path, name, changes, devices):
    model = naive.load(families.save(tmp_path, name, **changes))
    setting = Source.open(str(tmp_path)), torch.float32, devices, Capacity(100, 400, 8, 3)
    system = [tiny.BOS, *range(50, 60)]
    rounds = [[[*system, 7, 8], [*system, 9], system], [[*system, 7, 8, 6]], [[*system[:4], 5], [6]]]
    async with (
        Thread("generator") as thread,
        EmbeddedGenerator.open(supervisor, thread, Gate(is_open=True), *setting) as generator,
    ):
        for prompts in rounds:  # they begin like each other, and like earlier ones
            replies = await asyncio.gather(*(generator.generate(replace(REQUEST, prompt_ids=ids)) for ids in prompts))
            for completion in itertools.chain(*replies):
                assert completion.input_arrays == {EXPERTS: own_entries(model, completion.whole.token_ids)}
        [evaluated, *_] = await generator.generate(replace(REQUEST, is_trained=False))
    assert not evaluated.input_arrays


def made_up(token_ids):
    """Returns [tokens, layers, used], which follows from each token and its place."""
    return np.array([[[token % 3, 3 + place % 4], [token % 6, 6]] for place, token in enumerate(token_ids)], np.uint8)


def made_up_entries(token_ids):
    return [b"", *map(routed.entry, made_up(token_ids[:-1]).tolist())]


class ServerWithExperts(ScriptedServer):
    """Reports experts in vLLM's format, which vLLM's CPU build can't. It also has the route whose streams do so."""

    def __init__(self, folder):
        super().__init__(folder)
        self.routes[GENERATE] = "POST"
        self.spoil = lambda chosen: chosen

    async def sample(self, body):
        choices = await super().sample(body)
        for choice in choices:
            chosen = made_up(body["prompt"] + choice["token_ids"][:-1])[body.get("routed_experts_prompt_start", 0) :]
            file = io.BytesIO()
            np.save(file, self.spoil(chosen))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return choices

    async def _handle(self, request):
        if (request.method, request.path) != ("POST", GENERATE):
            return await super()._handle(request)
        body = await request.json()
        [whole] = await self.sample(body["sampling_params"] | {"prompt": body["token_ids"]})
        logprobs = [{"content": [{"logprob": one}]} for one in whole["logprobs"]["token_logprobs"]]
        pieces = [{"token_ids": [t], "logprobs": p} for t, p in zip(whole["token_ids"], logprobs, strict=True)]
        pieces[-1] = whole | pieces[-1]
        return web.Response(text="".join(f"data: {json.dumps({'choices': [piece]})}\n\n" for piece in pieces))


@pytest.fixture
async def serve(project, supervisor, tiny_model):
    async with contextlib.AsyncExitStack() as stack:

        async def serve(server):
            stack.enter_context(server.running())
            (project.run_dir / "logs").mkdir(parents=True)
            settings = replace(settings_of(project.config({"generator.urls": [server.url]})), routing=SHAPE)
            generator = await stack.enter_async_context(VllmGenerator.open(supervisor, settings, []))
            await generator.sync_weights(WeightStream.of(naive.load(tiny_model)), 0)
            return generator

        yield serve


@pytest.mark.parametrize("on_tokens", [None, lambda *_: None], ids=["whole", "streamed"])
async def test_vllms_experts_stay_with_their_tokens_through_turns_cuts_and_branches(serve, tiny_model, on_tokens):
    generator = await serve(ServerWithExperts(tiny_model))
    request = replace(REQUEST, stop_ids=frozenset(), on_tokens=on_tokens)
    *_, first = await generator.generate(request)
    first = first.first(4)
    observation = ModelInput([70, 71])
    later = replace(request.with_prompt(first.whole + observation), recorded=len(first.whole))
    *_, second = await generator.generate(later)
    assert not any(second.input_arrays[EXPERTS][: later.recorded])  # the server was spared sending those again
    second = second.with_context(observation, continues=True)
    for completions in ([first, second], [second.following([first])]):
        [sample] = Episode(completions).training_samples()
        assert len(sample.token_ids) == 4 + 4 + 2 + 6
        assert sample.input_arrays == {EXPERTS: made_up_entries(sample.token_ids)}
    [sample] = Episode([replace(first, input_arrays={}), second]).training_samples()
    assert sample.input_arrays[EXPERTS] == [b""] * 8 + made_up_entries(sample.token_ids)[8:]


@pytest.mark.parametrize(
    "spoil", [lambda chosen: chosen[1:], lambda chosen: chosen[:, :1], lambda chosen: chosen + 7, np.float32]
)
async def test_experts_that_do_not_fit_are_a_malformed_reply(serve, tiny_model, spoil):
    server = ServerWithExperts(tiny_model)
    server.spoil = spoil
    generator = await serve(server)
    with pytest.raises(RunError, match=r"malformed reply: .*routed expert"):
        await generator.generate(REQUEST)


async def test_a_server_that_reports_none_is_warned_of_once(serve, tiny_model, caplog):
    generator = await serve(ScriptedServer(tiny_model))
    await generator.generate(replace(REQUEST, is_trained=False))
    assert experts.FLAG not in caplog.text
    for request in (replace(REQUEST, on_tokens=lambda *_: None), REQUEST):
        assert not any(completion.input_arrays for completion in await generator.generate(request))
    assert caplog.text.count(experts.FLAG) == 1


@pytest.mark.parametrize(
    ("name", "changes", "gpus", "is_asked"),
    [
        ("qwen3_moe", {}, ("0",), True),
        ("qwen3_moe", {"generator.args": ["-pp", "1"]}, ("0",), True),
        ("qwen3_moe", {"generator.args": ["--no-enable-prefix-caching"]}, ("0",), False),
        ("qwen3_moe", {"learner.replay_experts": False}, ("0",), False),
        ("qwen3_moe", {}, (), False),
        ("llama", {}, ("0",), False),
    ],
)
def test_an_owned_server_is_asked_only_where_it_would_start(project, monkeypatch, name, changes, gpus, is_asked):
    model = families.save(project.folder / "start", name)
    settings = settings_of(project.config({"model.name": str(model), "generator.backend": "vllm"} | changes))
    monkeypatch.setattr("grpo.generator.vllm.server.Child.running", lambda command, *_: command)
    command, _ = new_server(settings, Devices(gpus), Scratch(project.folder, project.folder), project.folder / "log")
    assert (experts.FLAG in command) == is_asked
