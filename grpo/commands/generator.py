"""Runs `grpo generator`, which serves vLLM on a node of its own for as long as the run has a learner."""

import asyncio
import itertools
import logging
import secrets
import socket
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from grpo.config.root import Config
from grpo.errors import InputError, RunError
from grpo.generator.vllm import health, nodes
from grpo.generator.vllm.client import Client, on_loopback
from grpo.generator.vllm.memory import check_tensor_parallel
from grpo.generator.vllm.server import VllmSettings, find_program, log_tail, new_server, no_program
from grpo.http_client import Unavailable
from grpo.model import hardware
from grpo.model.placement import Devices
from grpo.model.source import Source
from grpo.monitor.console import Console
from grpo.orchestrator.model_setup import find_placement, vllm_settings
from grpo.orchestrator.resume import has_finished
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import is_alive, read_status
from grpo.storage.scratch import Scratch, local_scratch
from grpo.storage.secret import run_token
from grpo.supervisor import Child, Heartbeat, Supervisor, Thread, Wait

log = logging.getLogger(__name__)

_READING = Wait("run.dir has not answered for {seconds} s", "This node may be cut off from its file system.")


async def serve(config: Config, supervisor: Supervisor, stack: AsyncExitStack) -> None:
    status = _prepare(config)
    await _Node(config, supervisor).run(stack, status)


def _prepare(config: Config) -> dict[str, Any]:
    """Checks the settings, makes the folders that a node writes to, and returns the run's status."""
    settings = config.generator
    if not settings.nodes:
        raise InputError(
            "generator.nodes: is 0, so the learner would not use these servers. "
            "Set it, for the learner too, to the number of `grpo generator` commands."
        )
    if not find_program(settings):
        raise no_program(settings, "command")
    run_dir = Path(config.run.dir).absolute()
    paths = RunPaths(run_dir)
    try:
        status = read_status(run_dir)
        for folder in (paths.logs, paths.generator_nodes):
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"run.dir: can't use {run_dir}: {error.strerror}. Set another run.dir.") from None
    return status


class _Node:
    """Keeps this node's servers running, and announces them to the learner through the run folder."""

    def __init__(self, config: Config, supervisor: Supervisor) -> None:
        self._config = config
        self._supervisor = supervisor
        self._run_dir = Path(config.run.dir).absolute()
        self._paths = RunPaths(self._run_dir)
        self._token = run_token(self._run_dir)
        self._name = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self._urls: dict[int, str] = {}  # by the server's index
        self._learner_is_starting = False

    async def run(self, stack: AsyncExitStack, status: dict[str, Any]) -> None:
        supervisor = self._supervisor
        console = Console()
        stack.enter_context(console.showing_log())
        stack.enter_context(console.writing_log(self._paths.log_of(f"generator-{self._name}")))
        try:
            log.info("%s", await self._serve(stack, status))
        except Exception as error:  # noqa: BLE001 (the command reports it)
            supervisor.fail("generator", error)
        finally:  # also when a server's failure or a signal cancels this
            if failure := supervisor.failure:
                log.error("%s", failure.report())
                nodes.announce_failure(self._paths, str(failure.error))
            elif supervisor.stop:
                log.info("Stopped by %s.", supervisor.stop.reason)

    async def _serve(self, stack: AsyncExitStack, status: dict[str, Any]) -> str:
        """Serves until the learner is done or gone, and returns a sentence that says which."""
        if has_finished(status, self._config):
            return "This run has finished already. Raise learner.steps to continue it."
        thread = await stack.enter_async_context(Thread("disk"))
        with self._supervisor.starting("Start-up"):
            vllm, servers = await thread.call(_settings_and_devices, self._config)
        scratch = await stack.enter_async_context(local_scratch(self._run_dir, locked=False))
        announcement = self._paths.announcement(self._name)
        await stack.enter_async_context(Child.removing(announcement.parent, self._paths.run_log))
        announcement.parent.mkdir()
        # The servers' tasks run first, and each has a URL before it first waits: so no announcement lacks one.
        serving_each = [self._keep_serving(index, vllm, devices, scratch) for index, devices in enumerate(servers)]
        announcing = nodes.keep_announcing(announcement, lambda: list(self._urls.values()), thread)
        await stack.enter_async_context(self._supervisor.service("generator", *serving_each, announcing))
        return await self._wait_for_the_learners_end(status, thread)

    async def _keep_serving(self, index: int, vllm: VllmSettings, devices: Devices, scratch: Scratch) -> None:
        settings = self._config.generator
        log_file = self._paths.log_of(f"vllm-{self._name}-{index}")
        for deaths in itertools.count(1):
            server, url = new_server(vllm, devices, scratch, log_file, settings.host)
            self._urls[index] = url
            async with server, Client(url, self._token) as client:
                try:
                    await self._come_up(server, client, again=deaths > 1)
                    cause = await self._until_lost(server, client)
                except Unavailable as error:
                    if deaths == 1:
                        raise RunError(f"vLLM was lost as it started ({error}). {log_tail(server)}") from error
                    cause = str(error)
                await asyncio.sleep(0.5)  # a signal to the whole job may have reached it first
                lost = f"The server at {client.url} was lost ({cause})"
                if deaths > settings.max_restarts:
                    limit = f"more often than generator.max_restarts ({settings.max_restarts}) allows"
                    raise RunError(f"{lost}, {limit}. {log_tail(server)}")
                log.warning("%s. Starting it again (%d of %d).", lost, deaths, settings.max_restarts)

    async def _come_up(self, server: Child, client: Client, again: bool) -> None:
        wait = Wait(f"the server at {client.url} has not been healthy for {{seconds}} s", f"Look at {server.log_file}.")
        with self._supervisor.starting("Waiting for vLLM"), self._supervisor.watch.waiting(wait):
            await health.wait_until_started(client, server, again)
            unguarded = not on_loopback(client.url) and await client.answers_without_token()
        if unguarded:
            raise RunError(
                f"The server at {client.url} answers without the run's token. "
                "See that generator.command passes --middleware on to vLLM."
            )
        log.info("The server at %s is ready.", client.url)

    async def _until_lost(self, server: Child, client: Client) -> str:
        spawn = partial(self._supervisor.spawn, "generator")
        exited = spawn(server.wait())
        limits = self._config.supervisor
        watches = [spawn(watch()) for watch in health.watches(client, limits, lambda: self._learner_is_starting)]
        try:
            done, _ = await asyncio.wait([exited, *watches], return_when=asyncio.FIRST_COMPLETED)
            return f"it {server.how_it_ended()}" if exited.done() else str(done.pop().result())
        finally:
            await self._supervisor.cancel(exited, *watches)

    async def _wait_for_the_learners_end(self, status: dict[str, Any], thread: Thread) -> str:
        """Watches the run's status. Only a change shows a learner, as the first status may be an earlier job's."""
        linger = self._config.generator.linger
        startup_timeout = self._config.supervisor.startup_timeout
        learner = Heartbeat(longest_gap=2)
        came = False
        present = False
        while learner.silent_seconds < (linger if came else startup_timeout):
            await asyncio.sleep(0.25)
            last = status
            try:
                status = await self._read_status(thread)
            except OSError as error:  # over NFS, when it is replaced just now
                log.debug("Could not read the status: %s", error)
                learner.note(heard=False)
                continue
            self._supervisor.watch.progress()
            came = came or status != last
            if came and status.get("state") == "finished":
                return "The run has finished."
            was_present = present
            present = came and is_alive(status)
            self._learner_is_starting = present and status["state"] == "starting"
            learner.note(heard=present or status != last)
            if present and not was_present:
                log.info("Serving the learner on %s.", status["host"])
            elif was_present and not present:
                log.info("The learner has gone. Waiting %g s for it to come back (generator.linger).", linger)
        if came:
            return f"The learner did not come back within {linger:g} s. {_how_it_went(status)}"
        raise RunError(
            f"No learner came to {self._run_dir} within {startup_timeout:g} s. Start one with the same config, "
            "on a node that shares that folder; if it is only slow, raise supervisor.startup_timeout."
        )

    async def _read_status(self, thread: Thread) -> dict[str, Any]:
        """Reads it within a time limit, since a network file system that is cut off blocks and raises nothing."""
        watch = self._supervisor.watch
        seconds = max(self._config.generator.linger, self._config.supervisor.stall_timeout / 4)
        with watch.phase("Reading the run's status", "generator.linger", seconds), watch.waiting(_READING):
            return await thread.call(read_status, self._run_dir)


def _how_it_went(status: dict[str, Any]) -> str:
    """Says what the status knows of a learner that has gone."""
    if not status:
        return "Its status is gone."
    if status.get("error"):
        return f"It had failed: {status['error']['message']}"
    if status["state"] == "stopped":
        return f"It had stopped: {status['stop_reason']}."
    return f"It was last heard at {status['updated']}, so its node, {status['host']}, is lost or cut off."


def _settings_and_devices(config: Config) -> tuple[VllmSettings, tuple[Devices, ...]]:
    servers = find_placement(config, "owned", learners=0).generators
    dtype = hardware.compute_dtype(config.model.dtype, torch.device(servers[0].device))
    source = Source.of(config.model)
    check_tensor_parallel(source.config, config.generator.tensor_parallel)
    tasks = config.by_task.values()
    context = 0  # this node reads no data, so only the settings can tell how long a prompt is
    if all(task.data.max_prompt_tokens or task.agent for task in tasks):
        context = max(task.context(task.data.max_prompt_tokens or 0, source.context) for task in tasks)
    return vllm_settings(config, source, dtype, context), servers
