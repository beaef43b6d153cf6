"""Weights by broadcast, over gloo. Deaths of processes are in tests/system/test_pool.py."""

import asyncio
import logging
import socket

import pytest
import torch
from safetensors.torch import load_file

from grpo import InputError, RunError
from grpo.generator.vllm import gathering
from grpo.generator.vllm.client import is_torn
from grpo.generator.vllm.plugin import grpo_wire
from grpo.model.weights import WeightStream
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.generator.test_gathering import new_gatherer, send, two_ends
from tests.support import naive, tiny
from tests.support.scripted_server import COMPLETE, JOIN, LOAD, RECEIVE, Fault, ScriptedServer


def holds(server, model):
    return all(torch.equal(server.model.weights[name], tensor) for name, tensor in model.state_dict().items())


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False}),
        ("mixtral", {"num_local_experts": 3}),  # transformers fuses its experts, and renames them
        ("gpt_neox", {"tie_word_embeddings": False}),
    ],
)
def test_the_tensors_are_those_that_a_saved_model_has(tmp_path, kind, changes):
    model = naive.load(tiny.save(tmp_path / "start", kind, **changes))
    model.save_pretrained(tmp_path / "saved")
    sent = list(WeightStream.of(model).as_saved())
    assert len(sent) == len(dict(sent))
    torch.testing.assert_close(dict(sent), load_file(tmp_path / "saved" / "model.safetensors"), rtol=0, atol=0)


async def test_buckets_carry_any_type_shape_and_layout(monkeypatch):
    monkeypatch.setattr(gathering, "_BUCKET_BYTES", 100)
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "scalar": torch.tensor(7),
        "transposed": torch.randn(2, 3).T,
        "larger than a bucket": torch.randn(50, 3),
        "empty": torch.empty(0, 4),
        "flags": torch.tensor([True, False, True]),
    }
    checksum = grpo_wire.Checksum()
    async with new_gatherer() as gatherer, two_ends() as (sender, receiver):
        with pytest.raises(ConnectionRefusedError):  # once the members are in, nobody else gets in
            socket.create_connection(("127.0.0.1", sender.rendezvous.port))
        sending = asyncio.to_thread(send, gatherer, sender, tensors.items())
        sent, received = await asyncio.gather(sending, asyncio.to_thread(dict, checksum.passing(receiver.receive())))
        sender.close()
        with pytest.raises(grpo_wire.Interrupted):
            next(receiver.receive())
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)
    assert sent == str(checksum)
    assert len({tensor.untyped_storage().data_ptr() for tensor in received.values()}) == 3


async def test_all_workers_of_all_replicas_get_it_at_once_in_a_group_that_is_kept(attach, scripted, tiny_model):
    with ScriptedServer(tiny_model, workers=2).running() as wide:
        generator = await attach(wide.url, scripted.url, weight_sync="broadcast")
        for version in range(3):
            model = tiny.model(seed=version + 1)
            await generator.sync_weights(WeightStream.of(model), version)
            assert [holds(server, model) and not server.paused for server in (wide, scripted)] == [True, True]
    for server in (wide, scripted):
        assert (server.calls[JOIN], server.calls[RECEIVE], server.calls[LOAD]) == (1, 3, 0)


async def test_each_worker_proves_what_it_got(attach, supervisor, tiny_model):
    with ScriptedServer(tiny_model, [Fault(RECEIVE, "corrupt")], workers=2).running() as server:
        await supervisor.run(
            "load", (await attach(server.url, weight_sync="broadcast")).sync_weights(WeightStream.of(tiny.model()), 0)
        )
        await attach.end_run()
    assert "it has the checksum" in str(supervisor.failure.error)
    assert server.paused
    assert is_torn(server.label)


@pytest.mark.timeout(60)  # less than a group would wait for a silent member
@pytest.mark.parametrize("action", ["503", "unreachable"])
async def test_a_member_that_stays_out_of_a_round_holds_up_nobody(attach, scripted, tiny_model, action):
    with ScriptedServer(tiny_model, [Fault(RECEIVE, action, 2, times=2)]).running() as flaky:
        generator = await attach(flaky.url, scripted.url, weight_sync="broadcast")
        await generator.sync_weights(WeightStream.of(tiny.model()), 0)
        model = tiny.model(seed=1)
        await generator.sync_weights(WeightStream.of(model), 1)
    assert holds(flaky, model)
    assert holds(scripted, model)


async def test_rounds_that_keep_failing_end_the_run(attach, supervisor, scripted):
    scripted.faults.append(Fault(RECEIVE, "unreachable"))
    await supervisor.run(
        "load", (await attach(scripted.url, weight_sync="broadcast")).sync_weights(WeightStream.of(tiny.model()), 0)
    )
    assert "failed 3 times" in str(supervisor.failure.error)
    assert "no route to the learner" in str(supervisor.failure.error)


async def test_a_replica_that_returns_to_a_model_that_has_moved_on_waits_for_the_next_weights(
    attach, scripted, tiny_model
):
    model = tiny.model()
    returning = ScriptedServer(tiny_model)
    with returning.running():
        generator = await attach(returning.url, scripted.url, weight_sync="broadcast")
        await generator.sync_weights(WeightStream.of(model), 0)
    await generator.sync_weights(WeightStream.of(model), 1)
    model.load_state_dict(tiny.model(seed=1).state_dict())  # the learner's update
    returning.forget()
    with returning.running():
        await until(lambda: holds(returning, model))
        replies = await asyncio.gather(*map(generator.generate, [REQUEST] * 3))
        assert naive.gap(tiny.model(), REQUEST.prompt_ids, replies[0]) < ROUNDING
        assert (returning.paused, is_torn(returning.label), returning.calls[COMPLETE]) == (True, True, 0)
        await generator.sync_weights(WeightStream.of(model), 2)
        await asyncio.gather(*map(generator.generate, [REQUEST] * 2))
        assert [request["label"][-2:] for request in returning.requests] == ["-2"]


async def test_a_run_with_files_does_not_resume_what_a_broadcast_left_torn(attach, supervisor, scripted):
    scripted.label = "earlier-torn"
    scripted.paused = True
    scripted.faults.append(Fault(LOAD, "400"))
    await supervisor.run(
        "load", (await attach(scripted.url, weight_sync="files")).sync_weights(WeightStream.of(tiny.model()), 0)
    )
    await attach.end_run()
    assert scripted.paused


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        (None, {"gpu": "b"}, "as files, since not every side"),
        ("a", {"gpu": None}, "as files, since not every side"),
        ("a", {"gpu": "a"}, "as files, since they share a GPU"),
        ("a", {"gpu": "b", "broadcast": False}, "can't take a broadcast"),
        ("a", {"gpu": "b"}, "as files, since the servers could not join"),
    ],
)
async def test_auto_takes_files_where_a_broadcast_cannot_work(
    attach, scripted, monkeypatch, caplog, ours, theirs, said
):
    monkeypatch.setattr("grpo.generator.vllm.generator.gpu_of", lambda _: ours)
    caplog.set_level(logging.INFO)
    scripted.description |= theirs
    scripted.faults.append(Fault(JOIN, "unreachable"))
    model = tiny.model(seed=1)
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(model), 0)
    assert said in caplog.text
    assert holds(scripted, model)


async def test_a_data_parallel_server_gets_files_though_its_workers_could_take_a_broadcast(
    attach, scripted, monkeypatch
):
    monkeypatch.setattr("grpo.generator.vllm.generator.gpu_of", lambda _: "a")
    scripted.description["gpu"] = "b"
    scripted.engines = 2
    model = tiny.model(seed=1)
    generator = await attach(scripted.url)
    await generator.sync_weights(WeightStream.of(model), 0)
    assert holds(scripted, model)
    assert not scripted.calls[JOIN]
    with pytest.raises(InputError, match="as it is data-parallel"):
        await (await attach(scripted.url, weight_sync="broadcast")).sync_weights(WeightStream.of(model), 0)


async def test_a_broadcast_that_was_asked_for_is_not_replaced(attach, scripted):
    scripted.faults.append(Fault(JOIN, "unreachable"))
    with pytest.raises(RunError, match=r"could not join.*weight_sync=files"):
        await (await attach(scripted.url, weight_sync="broadcast")).sync_weights(WeightStream.of(tiny.model()), 0)
    scripted.description["broadcast"] = False
    with pytest.raises(InputError, match="can't take a broadcast"):
        await (await attach(scripted.url, weight_sync="broadcast")).sync_weights(WeightStream.of(tiny.model()), 0)
    assert not scripted.paused
