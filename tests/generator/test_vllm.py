"""The vLLM generator's handling of servers. The traps in loading and sampling are in test_contract.py."""

import asyncio
import sys
from dataclasses import replace

import pytest
import torch

from grpo import InputError, RunError
from grpo.generator.vllm.client import Client, new_session
from grpo.generator.vllm.plugin.grpo_vllm import Checksum
from grpo.generator.vllm.server import generator_kind, new_server
from grpo.placement import Seat
from tests.generator.conftest import SERVING
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.support import naive, tiny
from tests.support.scripted_server import COMPLETE, LOAD, Fault, ScriptedServer


@pytest.mark.parametrize("action", ["429", "503", "disconnect", "abort"])
async def test_passing_faults_are_tried_again(attach, scripted, action):
    scripted.faults += [Fault(COMPLETE, action, times=2), Fault(LOAD, "503", times=1)]
    generator = await attach(scripted.url)
    await generator.load(tiny.model(), 0)
    assert len((await generator.generate(REQUEST)).episodes) == 4
    assert scripted.calls[COMPLETE] == 3


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("html", "JSON is malformed"),
        ("no ids", "missing required field `token_ids`"),
        ("too few", "3 completions"),
        ("404", "docs/vllm.md"),
    ],
)
async def test_a_bad_reply_is_an_error_at_once(attach, scripted, action, message):
    scripted.faults.append(Fault(COMPLETE, action))
    generator = await attach(scripted.url)
    await generator.load(tiny.model(), 0)
    with pytest.raises(RunError, match=message):
        await generator.generate(REQUEST)
    assert scripted.calls[COMPLETE] == 1


@pytest.mark.parametrize("unseen", [False, True])
async def test_a_server_that_comes_back_gets_the_weights_before_any_request(attach, tiny_model, unseen):
    server, model = ScriptedServer(tiny_model), tiny.model(seed=1)
    with server.running():
        generator = await attach(server.url)
        await generator.load(model, 3)
    server.forget()
    reply = asyncio.ensure_future(generator.generate(REQUEST))
    if not unseen:
        await asyncio.sleep(1)
    with server.running():
        assert naive.gap(model, REQUEST.prompt_ids, (await reply).episodes) < ROUNDING
    assert [request["label"][-2:] for request in server.requests] == ["-3"]


async def test_replicas_share_the_load_with_distinct_samples_and_cover_for_each_other(attach, scripted, tiny_model):
    with ScriptedServer(tiny_model).running() as second:
        generator = await attach(scripted.url, second.url)
        await generator.load(tiny.model(), 0)
        replies = await asyncio.gather(*(generator.generate(replace(REQUEST, seed=100 * n)) for n in range(6)))
    assert scripted.calls[COMPLETE] == second.calls[COMPLETE] == 3
    assert len({tuple(episode.token_ids) for reply in replies for episode in reply.episodes}) == 24
    await generator.load(tiny.model(seed=1), 1)
    assert [reply.version for reply in await asyncio.gather(*map(generator.generate, [REQUEST] * 2))] == [1, 1]


@pytest.mark.parametrize(
    ("found", "cure"),
    [
        ({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"),
        ({"dtype": "float16"}, "--dtype"),
        ({"context": 100}, "--max-model-len 512"),
        ({"vocabulary": 5}, "another model"),
    ],
)
async def test_a_server_with_the_wrong_settings_is_refused(attach, scripted, supervisor, found, cure):
    scripted.description |= found
    await supervisor.run("start-up", (await attach(scripted.url)).load(tiny.model(), 0))
    assert isinstance(supervisor.failure.error, InputError)
    assert cure in str(supervisor.failure.error)


async def test_an_owned_server_is_private_and_gets_its_gpus(project, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    show = "import os, sys; print(*sys.argv[1:], '', sep=' '); print(*map('='.join, os.environ.items()), sep='\\n')"
    config = project.config({"generator.command": [sys.executable, "-c", show], "generator.args": ["--seed", 3]})
    server, url = new_server(config, SERVING, Seat(("GPU-a", "3"), "cuda:1", 0.3), tmp_path, tmp_path / "log")
    async with server:
        await server.wait()
    flags, *environment = server.log_lines()
    assert f"--host 127.0.0.1 --port {url.rpartition(':')[2]} --dtype float32 " in flags
    assert "--tensor-parallel-size 2 --gpu-memory-utilization 0.3 " in flags
    assert flags.endswith("--seed 3 ")
    assert {"CUDA_VISIBLE_DEVICES=GPU-a,3", "VLLM_NO_USAGE_STATS=1"} <= set(environment)
    assert "RANK=0" not in environment


def test_asking_for_a_vllm_that_is_not_there(project):
    with pytest.raises(InputError, match="there is no program /no/vllm"):
        generator_kind(project.config({"generator.command": ["/no/vllm"]}).generator)


def test_the_checksum_sees_one_bit_and_swapped_tensors():
    def checksum(**tensors):
        list((made := Checksum()).passing(tensors.items()))
        return str(made)

    a, b = torch.randn(3, 5).bfloat16(), torch.randn(3, 5).bfloat16()
    nudged = a.clone()
    nudged.view(torch.int16)[2, 4] ^= 1
    assert checksum(a=a, b=b) == checksum(b=b, a=a)
    assert len({checksum(a=a, b=b), checksum(a=nudged, b=b), checksum(a=b, b=a), checksum(a=a)}) == 4


async def test_a_connection_is_not_reused_when_vllm_is_about_to_close_it(scripted):
    async with new_session() as session:
        client = Client(session, scripted.url)
        for pause in (0, 0, 4):  # vLLM closes it after 5 s
            await asyncio.sleep(pause)
            await client.check_health()
    first, second, third = scripted.peers
    assert first == second != third


@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("flaw", "message"),
    [("checksum", "not wrong"), ("gone", "no weights"), ("part", "no new value"), ("alien", "loading raised")],
)
async def test_a_reload_that_answers_200_is_not_trusted(real_server, tmp_path, flaw, message):
    model = tiny.model()
    weights = {name: tensor for name, tensor in model.state_dict().items() if flaw != "part" or "o_proj" not in name}
    model.save_pretrained(
        tmp_path, state_dict=weights | ({"model.layers.1.alien": torch.ones(2)} if flaw == "alien" else {})
    )
    async with new_session() as session:
        client = Client(session, real_server)
        label = await client.label()
        with pytest.raises(RunError, match=message):
            await client.load(str(tmp_path / "gone" if flaw == "gone" else tmp_path), "wrong", "new")
        assert await client.label() == label
        assert len(await client.complete(REQUEST, flaw)) == 4
