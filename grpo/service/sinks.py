"""Feeds TensorBoard and Weights & Biases from a child process each, so that neither can block or end the training."""

import asyncio
import contextlib
import importlib.util
import json
import logging
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from grpo.config import ServiceConfig
from grpo.errors import InputError, shorten
from grpo.service.sink_process import follow_run
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Child, Heartbeat, Supervisor

log = logging.getLogger(__name__)

_SILENT_SECONDS = 120.0
_FLUSH_SECONDS = 10.0
_HURRIED_FLUSH_SECONDS = 1.5  # after a failure, a signal or the time limit
_CATCHES_UP = "The run's own files have everything, and a later start sends what is missing."


def require_extras(config: ServiceConfig) -> None:
    for name in _enabled(config):
        # A plain folder of that name in the working directory is found too, but has no origin.
        found = importlib.util.find_spec(name)
        if not found or not found.origin:
            raise InputError(f"service.{name}: {name} is not installed. Run `pip install {name}`, or remove the key.")


def _enabled(config: ServiceConfig) -> list[str]:
    return [name for name in ("tensorboard", "wandb") if getattr(config, name)]


@contextlib.asynccontextmanager
async def feeding_sinks(
    config: ServiceConfig, settings: dict[str, Any], supervisor: Supervisor, folder: RunFolder
) -> AsyncIterator[None]:
    spec = {
        "run_dir": str(folder.path),
        "step": folder.status["step"],
        "rollbacks": len(folder.status["rollbacks"]),
        "project": config.wandb,
        "settings": settings,
    }
    ending = asyncio.Event()
    feeds = [supervisor.spawn(name, _feed(name, spec, folder.paths.log_of(name), ending)) for name in _enabled(config)]
    try:
        yield
    finally:
        ending.set()
        try:
            if feeds and not supervisor.aborted:
                await _flush(feeds, supervisor)
        finally:
            await supervisor.cancel(*feeds)


async def _flush(feeds: list[asyncio.Task[None]], supervisor: Supervisor) -> None:
    was_interrupted = supervisor.stop and supervisor.stop.exit_code  # by a signal or the time limit
    hurried = supervisor.failure or was_interrupted
    with supervisor.saving("Flushing the sinks"):
        _, late = await asyncio.wait(feeds, timeout=_HURRIED_FLUSH_SECONDS if hurried else _FLUSH_SECONDS)
    for feed in late:
        log.warning("The sink %s did not finish in time. %s", feed.get_name(), _CATCHES_UP)


async def _feed(name: str, spec: dict[str, Any], log_file: Path, ending: asyncio.Event) -> None:
    """Runs one sink, and warns if it fails. Closing its socket tells it to finish."""
    try:
        async with Child.calling(follow_run, log_file, os.environ, name, json.dumps(spec)) as (child, channel):
            await _watch_heartbeat(name, child, channel, ending)
            channel.shutdown(socket.SHUT_WR)
            await child.wait()
            if child.exit_code:
                lines = child.log_lines()
                cause = shorten(lines[-1], 300) if lines else "It gave no reason."
                log.warning("The sink %s %s: %s See %s. %s", name, child.how_it_ended(), cause, log_file, _CATCHES_UP)
    except OSError as error:
        log.warning("The sink %s could not run: %s. %s", name, error, _CATCHES_UP)


async def _watch_heartbeat(name: str, child: Child, channel: socket.socket, ending: asyncio.Event) -> None:
    """Warns once of each long silence, until the sink exits or the run ends."""
    channel.setblocking(False)
    heartbeat = Heartbeat(longest_gap=2)
    while child.exit_code is None and not ending.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await ending.wait()
        was_hung = heartbeat.silent_seconds > _SILENT_SECONDS
        heartbeat.note(heard=_has_written(channel))
        if heartbeat.silent_seconds > _SILENT_SECONDS and not was_hung:
            log.warning("The sink %s has hung for %g s; see %s.", name, _SILENT_SECONDS, child.log_file)


def _has_written(channel: socket.socket) -> bool:
    try:
        return bool(channel.recv(4096))
    except BlockingIOError:
        return False
