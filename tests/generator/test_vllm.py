"""The vLLM generator's handling of servers. The traps in loading and sampling are in test_contract.py."""

import asyncio
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from grpo import InputError, RunError, train_async
from grpo.generator.protocol import Session
from grpo.generator.vllm.client import Client
from grpo.generator.vllm.plugin.grpo_wire import Checksum
from grpo.generator.vllm.server import generator_kind, new_server
from grpo.model.placement import Devices
from grpo.model.weights import WeightStream
from grpo.orchestrator.model_setup import find_placement
from grpo.storage.scratch import Scratch
from grpo.storage.secret import run_token
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.support import families, naive, scripted_server, tiny
from tests.support.real_vllm import settings_of
from tests.support.scripted_server import COMPLETE, LOAD, Fault, ScriptedServer


@pytest.mark.parametrize("action", ["429", "503", "disconnect", "abort"])
async def test_passing_faults_are_tried_again(attach, scripted, action):
    scripted.faults += [Fault(COMPLETE, action, times=2), Fault(LOAD, "503", times=1)]
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(tiny.model()), 0)
    assert len(await generator.generate(REQUEST)) == 4
    assert scripted.calls[COMPLETE] == 3


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("html", "JSON is malformed"),
        ("no ids", "missing required field `token_ids`"),
        ("too few", "3 completions"),
        ("404", "docs/reference/vllm.md"),
    ],
)
async def test_a_bad_reply_is_an_error_at_once(attach, scripted, action, message):
    scripted.faults.append(Fault(COMPLETE, action))
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(tiny.model()), 0)
    with pytest.raises(RunError, match=message):
        await generator.generate(REQUEST)
    assert scripted.calls[COMPLETE] == 1


@pytest.mark.parametrize(("unseen", "sync"), [(False, "files"), (True, "files"), (True, "broadcast")])
async def test_a_server_that_comes_back_gets_the_weights_before_any_request(attach, tiny_model, unseen, sync):
    server = ScriptedServer(tiny_model)
    model = tiny.model(seed=1)
    with server.running():
        generator = await attach(server.url, weight_sync=sync)
        await generator.sync_weights(WeightStream.of(model), 3)
    server.forget()
    reply = asyncio.ensure_future(generator.generate(REQUEST))
    if not unseen:
        await asyncio.sleep(1)
    with server.running():
        assert naive.gap(model, REQUEST.prompt_ids, await reply) < ROUNDING
    assert [request["label"][-2:] for request in server.requests] == ["-3"]


async def test_replicas_share_the_load_with_distinct_samples_and_cover_for_each_other(attach, scripted, tiny_model):
    with ScriptedServer(tiny_model).running() as second:
        generator = await attach(scripted.url, second.url)
        await generator.sync_weights(WeightStream.of(tiny.model()), 0)
        replies = await asyncio.gather(*(generator.generate(replace(REQUEST, seed=100 * n)) for n in range(6)))
    assert scripted.calls[COMPLETE] == second.calls[COMPLETE] == 3
    assert len({tuple(episode.token_ids) for reply in replies for episode in reply}) == 24
    await generator.sync_weights(WeightStream.of(tiny.model(seed=1)), 1)
    replies = await asyncio.gather(*map(generator.generate, [REQUEST] * 2))
    assert [reply[0].policy_version for reply in replies] == [1, 1]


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
    await supervisor.run("start-up", (await attach(scripted.url)).sync_weights(WeightStream.of(tiny.model()), 0))
    assert isinstance(supervisor.failure.error, InputError)
    assert cure in str(supervisor.failure.error)


@pytest.mark.parametrize("missing", [["/resume"], ["/weight_info", "/update_weight_version"]])
async def test_a_server_that_lacks_a_route_is_refused_before_any_is_paused(
    attach, scripted, supervisor, tiny_model, missing
):
    with ScriptedServer(tiny_model).running() as old:
        for route in missing:
            del old.routes[route]
        await supervisor.run(
            "start-up", (await attach(scripted.url, old.url)).sync_weights(WeightStream.of(tiny.model()), 0)
        )
    assert isinstance(supervisor.failure.error, RunError)
    assert f"{old.url} lacks {', '.join(missing)}. It must be vLLM 0.31 to 0.35" in str(supervisor.failure.error)
    assert old.calls["/pause"] == scripted.calls["/pause"] == 0


async def test_an_owned_server_is_private_and_gets_its_gpus(project, tmp_path, monkeypatch):
    for name in ("RANK", "VLLM_ALLOW_INSECURE_SERIALIZATION", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "1")
    project.run_dir.mkdir(parents=True)
    token = run_token(project.run_dir)
    show = "import os, sys; print(*sys.argv[1:], '', sep=' '); print(*map('='.join, os.environ.items()), sep='\\n')"
    config = project.config({"generator.command": [sys.executable, "-c", show], "generator.args": ["--seed", 3]})
    devices = Devices(("GPU-a", "3"), "cuda:1", 0.3)
    server, url = new_server(settings_of(config), devices, Scratch(tmp_path, tmp_path), tmp_path / "log")
    async with server:
        await server.wait()
    flags, *environment = server.log_lines()
    assert f"--host 127.0.0.1 --port {url.rpartition(':')[2]} --dtype float32 " in flags
    assert "--tensor-parallel-size 2 --gpu-memory-utilization 0.3 " in flags
    assert flags.endswith("--seed 3 ")
    assert {"CUDA_VISIBLE_DEVICES=GPU-a,3", "VLLM_NO_USAGE_STATS=1", "GLOO_SOCKET_IFNAME=lo"} <= set(environment)
    assert {"RANK=1", "VLLM_ALLOW_INSECURE_SERIALIZATION=1"}.isdisjoint(environment)
    assert any(line.startswith(f"PATH={Path(sys.executable).parent}:") for line in environment)
    assert token not in server.log_file.read_text()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["24"]),
        ({"generator.replicas": 5}, ["5"]),
        ({"data.holdout": 2}, ["256"]),
        ({"learner.groups_per_step": 512}, ["1024"]),
        ({"generator.args": ["--max_num_seqs", 7]}, []),
        ({"generator.args": ["--max-num-batched-tokens=16"]}, []),
    ],
)
async def test_a_server_takes_as_many_sequences_as_the_run_has_in_flight(project, tmp_path, settings, expected):
    config = project.config(settings | {"generator.command": ["echo"]})
    server, _ = new_server(settings_of(config), Devices(), Scratch(tmp_path, tmp_path), tmp_path / "log")
    async with server:
        await server.wait()
    assert re.findall(r"--max-num-seqs (\d+)", server.log_lines()[0]) == expected


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--quantization", "fp8"], "--quantization fp8"),
        (["--seed", "1", "-q", "fp8", "--kv_cache_dtype=fp8_e5m2"], "-q fp8 and --kv-cache-dtype fp8_e5m2"),
        (["--kv-cache-dtype", "auto", "--enforce-eager"], None),
    ],
)
def test_flags_that_round_the_policy_are_noticed(project, caplog, args, named):
    find_placement(project.config({"generator.backend": "vllm", "generator.args": args}), "owned", learners=1)
    if named:
        assert f"generator.args has {named}, so" in caplog.text
    else:
        assert not caplog.text


async def test_someones_server_that_rounds_the_policy_is_noticed(attach, scripted, caplog):
    scripted.description |= {"quantization": None, "kv_cache_dtype": "fp8"}
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(tiny.model()), 0)
    assert f"{scripted.url} has --kv-cache-dtype fp8, so" in caplog.text


async def test_a_server_whose_extension_does_not_match_is_refused(project, scripted):
    del scripted.description["kv_cache_dtype"]
    with pytest.raises(RunError, match="another grpo's worker extension"):
        await train_async(project.config({"generator.urls": [scripted.url]}))


def test_a_server_that_stores_its_own_weights_otherwise_when_it_reloads_them_is_refused(project):
    with pytest.raises(RunError, match=r"started with.*other values in experts"):
        project.train({"generator.command": scripted_server.command(Fault(LOAD, "scramble"))})


def test_with_a_warm_start_only_the_weights_from_before_it_must_come_out_as_they_were(project):
    (project.folder / "demos.jsonl").write_text('{"prompt": "Hi", "completion": "Ho"}')
    project.settings |= {"warm_start": {"data": "demos.jsonl", "steps": 1}, "learner.steps": 1}
    with pytest.raises(RunError, match="the weights that it started with"):
        project.train({"generator.command": scripted_server.command(Fault(LOAD, "scramble", times=1))})
    assert project.train({"generator.command": scripted_server.command(Fault(LOAD, "scramble", first=2))}).step == 1


def test_a_longrope_server_with_a_context_past_the_threshold_is_refused(project, scripted):
    folder = families.save(project.folder / "phi", "phi3", **families.LONGROPE)
    with pytest.raises(InputError, match=r"LongRoPE's long factors.* --max-model-len 48"):
        project.train({"model.name": str(folder), "generator.urls": [scripted.url]})


def test_servers_that_start_together_get_different_ports(project, tmp_path):
    setting = settings_of(project.config()), Devices(), Scratch(tmp_path, tmp_path), tmp_path / "log"
    assert len({new_server(*setting)[1] for _ in range(256)}) == 256


def test_asking_for_a_vllm_that_is_not_there(project):
    with pytest.raises(InputError, match="there is no program /no/vllm"):
        generator_kind(project.config({"generator.command": ["/no/vllm"]}).generator)


def test_the_checksum_sees_one_bit_and_swapped_tensors():
    def checksum(**tensors):
        made = Checksum()
        list(made.passing(tensors.items()))
        return str(made)

    a = torch.randn(3, 5).bfloat16()
    b = torch.randn(3, 5).bfloat16()
    nudged = a.clone()
    nudged.view(torch.int16)[2, 4] ^= 1
    assert checksum(a=a, b=b) == checksum(b=b, a=a)
    assert len({checksum(a=a, b=b), checksum(a=nudged, b=b), checksum(a=b, b=a), checksum(a=a)}) == 4


async def test_a_connection_is_not_reused_when_vllm_is_about_to_close_it(scripted):
    async with Client(scripted.url, "token") as client:
        for pause in (0, 0, 4):  # vLLM closes it after 5 s
            await asyncio.sleep(pause)
            assert await client.health_problem() is None
    first, second, third = scripted.peers
    assert first == second != third


async def test_a_server_that_falls_silent_leaves_the_pool_and_its_groups_go_elsewhere(
    attach, project, scripted, tiny_model, monkeypatch, caplog
):
    """As when its machine is lost: no connection breaks."""
    monkeypatch.setattr("grpo.generator.vllm.client.CHECK_SECONDS", 0.5)
    project.configure({"supervisor.stall_timeout": 4})
    with ScriptedServer(tiny_model).running() as frozen:
        generator = await attach(frozen.url, scripted.url)
        await generator.sync_weights(WeightStream.of(tiny.model()), 0)
        frozen.faults.append(Fault("*", "hang"))
        assert len(await generator.generate(REQUEST)) == 4
        await generator.sync_weights(WeightStream.of(tiny.model()), 1)
        assert f"{frozen.url} was lost (it has not been healthy" in caplog.text
        assert (frozen.label[-2:], scripted.label[-2:]) == ("-0", "-1")


async def test_a_server_whose_engine_is_stuck_leaves_the_pool_though_it_says_it_is_healthy(
    attach, project, scripted, tiny_model, caplog
):
    project.configure({"supervisor.stall_timeout": 8})
    with ScriptedServer(tiny_model).running() as stuck:
        generator = await attach(stuck.url, scripted.url)
        await generator.sync_weights(WeightStream.of(tiny.model()), 0)
        stuck.faults += [Fault(call, "hang") for call in (COMPLETE, "/weight_info", "grpo_describe")]
        assert len(await generator.generate(REQUEST)) == 4
        await generator.sync_weights(WeightStream.of(tiny.model()), 1)
        assert f"{stuck.url} was lost (its engine has not answered" in caplog.text


async def test_a_server_with_another_runs_token_is_refused(attach, supervisor, tiny_model):
    with ScriptedServer(tiny_model, token="that of another run").running() as server:
        await supervisor.run("start-up", (await attach(server.url)).sync_weights(WeightStream.of(tiny.model()), 0))
    assert "`token` in run.dir" in str(supervisor.failure.error)


async def test_a_guarded_server_is_not_left_paused(attach, project, supervisor, tiny_model):
    project.run_dir.mkdir(parents=True)
    with ScriptedServer(tiny_model, [Fault(LOAD, "corrupt")], token=run_token(project.run_dir)).running() as server:
        await supervisor.run("start-up", (await attach(server.url)).sync_weights(WeightStream.of(tiny.model()), 0))
        assert server.paused
        await attach.end_run()
        assert not server.paused


async def test_an_episodes_turns_stay_on_one_server_until_it_fails(attach, scripted, tiny_model):
    with ScriptedServer(tiny_model).running() as other:
        generator = await attach(scripted.url, other.url)
        await generator.sync_weights(WeightStream.of(tiny.model()), 0)
        first, second = (replace(REQUEST, session=Session(), seed=seed) for seed in (1, 2))
        await asyncio.gather(generator.generate(first), generator.generate(second))
        assert (len(scripted.requests), len(other.requests)) == (1, 1)
        for turn in range(3):  # by load alone, each of these would go to the first server
            await generator.generate(replace(second, prompt_ids=[5 + turn]))
        assert (len(scripted.requests), len(other.requests)) == (1, 4)
        other.faults.append(Fault(COMPLETE, "429"))
        await generator.generate(second)
        assert len(scripted.requests) == 2


async def test_a_server_on_the_network_that_answers_without_the_token_is_refused(
    attach, supervisor, scripted, monkeypatch
):
    monkeypatch.setattr("grpo.generator.vllm.replica.on_loopback", lambda _: False)  # tests listen on nothing else
    generator = await attach(scripted.url)
    await supervisor.run("load", generator.sync_weights(WeightStream.of(tiny.model()), 0))
    assert "Start it with --middleware" in str(supervisor.failure.error)
    assert not scripted.calls[LOAD]


async def test_the_users_overrides_of_the_config_join_the_runs(project, tmp_path):
    settings = {"generator.command": ["echo"], "generator.args": ['--hf-overrides={"a": 1}']}
    served = replace(settings_of(project.config(settings)), head_dtype="float32")
    server, _ = new_server(served, Devices(), Scratch(tmp_path, tmp_path), tmp_path / "log")
    async with server:
        await server.wait()
    assert server.log_lines()[0].endswith('--hf-overrides {"head_dtype":"float32","a":1}')
