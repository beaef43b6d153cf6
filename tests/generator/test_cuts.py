"""A network that is cut between the learner and its servers. tests/system/test_hosts.py has a whole run."""

import asyncio
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import aiohappyeyeballs
import pytest
import torch

from grpo.generator.vllm.plugin import grpo_wire
from grpo.model.weights import WeightStream
from tests.generator.test_contract import REQUEST
from tests.support import hosts, tiny
from tests.support.forked import CONTEXT
from tests.support.project import ROOT
from tests.support.scripted_server import Fault, ScriptedServer

CPU = torch.device("cpu")
KIND_OF_FAILURE = """
import asyncio, sys
from grpo import http_client
http_client._CONNECT_SECONDS = 2
async def main():
    async with http_client.HttpClient(most_bytes=100) as http:
        for address in sys.argv[1:]:
            try:
                await http.call("GET", f"http://{address}:8000", name="it", seconds=60)
            except http_client.Unavailable as error:
                print(type(error).__name__)
asyncio.run(main())
"""


def test_a_machine_that_is_cut_off_is_told_from_one_whose_server_is_dead():
    with hosts.network("learner", "silent", "unrouted") as network:
        learner, silent, unrouted = network.hosts
        silent.is_cut = True
        learner.run("ip", "route", "add", "unreachable", unrouted.address)
        addresses = [silent.address, unrouted.address, learner.address]
        asking = learner.start(sys.executable, "-c", KIND_OF_FAILURE, *addresses, cwd=ROOT, stdout=subprocess.PIPE)
        assert asking.communicate(timeout=100)[0].split() == [b"CutOff", b"CutOff", b"Unreachable"]


@pytest.fixture
def unrouted(monkeypatch):
    """Holds the ports to which a new connection fails at once, as to a machine on a LAN that does not answer ARP."""
    ports = set()
    connect = aiohappyeyeballs.start_connection

    async def connect_unless_cut(addr_infos, **options):
        if addr_infos[0][4][1] in ports:
            raise OSError(errno.EHOSTUNREACH, os.strerror(errno.EHOSTUNREACH))
        return await connect(addr_infos, **options)

    monkeypatch.setattr(aiohappyeyeballs, "start_connection", connect_unless_cut)
    monkeypatch.setattr("grpo.http_client._KEEP_ALIVE_SECONDS", 0)
    return ports


async def test_a_weight_sync_and_a_request_wait_until_the_route_is_back(attach, scripted, unrouted, caplog):
    generator = await attach(scripted.url, max_restarts=0)
    await generator.sync_weights(WeightStream.of(tiny.model()), 0)
    unrouted.add(scripted.port)
    work = asyncio.gather(generator.generate(REQUEST), generator.sync_weights(WeightStream.of(tiny.model()), 1))
    assert not (await asyncio.wait([work], timeout=1))[0]
    unrouted.clear()
    async with asyncio.timeout(60):
        completions, _ = await work
    assert (len(completions), scripted.label[-2:]) == (4, "-1")
    assert "was lost" not in caplog.text


async def test_a_run_ends_once_the_machines_of_all_servers_are_cut_off(
    attach, project, supervisor, scripted, tiny_model, unrouted, caplog
):
    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.05)

    project.configure({"supervisor.stall_timeout": 4})
    with ScriptedServer(tiny_model).running() as restarting:
        generator = await attach(scripted.url, restarting.url, linger=0.1)
        await generator.sync_weights(WeightStream.of(tiny.model()), 0)
        unrouted.add(scripted.port)
        restarting.faults.append(Fault("*", "503"))
        await until(lambda: all(f"{server.url} was lost" in caplog.text for server in (scripted, restarting)))
        await asyncio.sleep(2.5)
        assert not supervisor.failure
        unrouted.add(restarting.port)
        await until(lambda: supervisor.failure)
    assert f"cut off from them ({scripted.url}, {restarting.url})" in str(supervisor.failure.error)


def join_and_freeze(connection):
    group = grpo_wire.Group.host("127.0.0.1", 2, False, CPU)
    connection.send(group.rendezvous)
    group.join()
    connection.recv()
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_worker_gives_up_on_a_learner_that_falls_silent_in_a_broadcast(monkeypatch):
    """To the worker a frozen learner is like one that is cut off: no connection breaks, and none answers."""
    ours, theirs = multiprocessing.Pipe()
    learner = CONTEXT.Process(target=join_and_freeze, args=[theirs])
    learner.start()
    with ThreadPoolExecutor(1) as worker:
        try:
            assert ours.poll(120)
            group = grpo_wire.Group(replace(ours.recv(), rank=1), CPU)
            worker.submit(group.join).result(60)
            ours.send("joined")
            monkeypatch.setattr(grpo_wire, "_PATIENCE", timedelta(seconds=2))
            with pytest.raises(grpo_wire.Interrupted, match="silent"):
                worker.submit(lambda: list(group.receive())).result(30)
        finally:
            learner.kill()
            learner.join(10)
