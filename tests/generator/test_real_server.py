"""What only a real vLLM can show: that its plug-in tells the truth, and that its doors are shut."""

import asyncio
import ipaddress
import itertools
import re

import aiohttp
import psutil
import pytest
import torch
from safetensors.torch import save_file

from grpo import RunError
from grpo.generator.vllm import gathering
from grpo.generator.vllm.client import Client, is_torn
from grpo.generator.vllm.plugin import grpo_wire
from grpo.model.weights import WeightStream
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.learner.test_gradient import make_groups, make_learner
from tests.support import naive, real_vllm, tiny

pytestmark = real_vllm.MARKS


@pytest.fixture
async def client(real_server):
    async with Client(real_server.url, real_server.token) as client:
        yield client


def write_weights(weights, folder):
    """Returns their checksum."""
    checksum = grpo_wire.Checksum()
    save_file(dict(checksum.passing(weights.items())), folder / "model.safetensors")
    return str(checksum)


async def assert_a_whole_load_mends_it(client, folder):
    model = tiny.model(seed=4)
    await client.load_files(folder, write_weights(dict(WeightStream.of(model).as_saved()), folder))
    assert naive.gap(model, REQUEST.prompt_ids, await client.complete(REQUEST, folder.name, 0)) < ROUNDING


@pytest.mark.parametrize(
    ("flaw", "message"),
    [("checksum", "not wrong"), ("gone", "no weights"), ("alien", "loading raised")],
)
async def test_a_reload_that_answers_200_is_not_trusted(client, tmp_path, flaw, message):
    model = tiny.model()
    weights = model.state_dict()
    if flaw == "alien":
        weights["model.layers.1.alien"] = torch.ones(2)
    model.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(RunError, match=message):
        await client.load_files(tmp_path / "gone" if flaw == "gone" else tmp_path, "wrong")
    await assert_a_whole_load_mends_it(client, tmp_path)


@pytest.mark.parametrize(
    "withheld", [name for name, _ in WeightStream.of(tiny.model()).as_saved() if "layers.0" not in name]
)
async def test_a_tensor_that_is_withheld_is_named(client, tmp_path, withheld):
    """The checksum is that of what was sent, so only the load's effect can show the gap."""
    weights = {name: tensor for name, tensor in WeightStream.of(tiny.model()).as_saved() if name != withheld}
    with pytest.raises(RunError, match=rf": {re.escape(withheld)} got no new value"):
        await client.load_files(tmp_path, write_weights(weights, tmp_path))
    await assert_a_whole_load_mends_it(client, tmp_path)


async def test_a_broadcast_that_breaks_off_is_not_served_from_and_the_next_run_mends_it(
    attach, supervisor, real_url, client, monkeypatch
):
    def half(model, unconverted, whole=WeightStream.as_saved):
        yield from itertools.islice(whole(model, unconverted), 13)  # ends within the second layer's attention
        raise torch.OutOfMemoryError("the learner's end")

    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(WeightStream, "as_saved", half)
        await supervisor.run(
            "load",
            (await attach(real_url, weight_sync="broadcast")).sync_weights(WeightStream.of(tiny.model(seed=2)), 0),
        )
    assert isinstance(supervisor.failure.error, torch.OutOfMemoryError)
    await attach.end_run()
    assert is_torn(await client.label())
    waiting = asyncio.ensure_future(client.complete(REQUEST, "torn", 0))
    assert not (await asyncio.wait([waiting], timeout=1))[0]

    model = tiny.model(seed=3)
    await (await attach(real_url, weight_sync="broadcast")).sync_weights(WeightStream.of(model), 0)
    assert naive.gap(model, REQUEST.prompt_ids, await waiting) < ROUNDING


async def test_the_server_merges_each_new_adapter_into_the_base(attach, real_url, tiny_model):
    generator = await attach(real_url, weight_sync="files")
    learner = make_learner(tiny_model, lora={}, lr=0.01)
    model = naive.load(tiny_model)
    start = naive.load(tiny_model)
    for version in range(3):
        await generator.sync_weights(learner.policy.weights, version)
        model.load_state_dict(dict(learner.policy.weights))
        completions = await generator.generate(REQUEST)
        assert naive.gap(model, REQUEST.prompt_ids, completions) < ROUNDING
        learner.backward(make_groups(start))
        learner.update()
    assert naive.gap(start, REQUEST.prompt_ids, completions) > 0.1


async def test_every_route_but_health_needs_the_token(real_server, client):
    right = f"Bearer {real_server.token}"
    async with aiohttp.ClientSession(real_server.url) as session:

        async def status(method, route, authorization=None):
            headers = {"Authorization": authorization} if authorization else {}
            async with session.request(method, route, headers=headers) as reply:
                return reply.status

        async with session.get("/openapi.json", headers={"Authorization": right}) as reply:
            listed = {(method, route) for route, uses in (await reply.json())["paths"].items() for method in uses}
        assert {("post", "/collective_rpc"), ("post", "/update_weights"), ("post", "/v1/completions")} < listed
        unlisted = {("get", "/openapi.json"), ("options", "/pause"), ("post", "/health"), ("get", "/health/x")}
        assert [use for use in listed | unlisted if await status(*use) != 401] == [("get", "/health")]
        for wrong in ("Bearer ", right[:-1], right + "x", real_server.token, "Bearer é"):
            assert await status("get", "/weight_info", wrong) == 401
        assert await status("get", "/weight_info", right) == 200
    assert not await client.answers_without_token()


async def test_it_listens_on_loopback_only_and_shows_its_token_nowhere(attach, real_server, real_url):
    await (await attach(real_url, weight_sync="broadcast")).sync_weights(WeightStream.of(tiny.model()), 0)
    family = [psutil.Process(), *psutil.Process(real_server.child._keeper.pid).children(recursive=True)]
    listening = [c.laddr for member in family for c in member.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listening) >= 4  # the API, the store, and both ends of the broadcast
    assert [address for address in listening if not ipaddress.ip_address(address.ip).is_loopback] == []
    shown = [word for member in family for word in member.cmdline()] + [real_server.child.log_file.read_text()]
    assert not any(real_server.token in text for text in shown)
