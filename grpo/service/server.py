"""Starts and stops the services of a live run: the HTTP server, the command mailbox and the metric sinks."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from grpo.config import ServiceConfig
from grpo.errors import InputError
from grpo.service import page
from grpo.service.controls import COMMANDS, Controls
from grpo.service.guard import BODY_BYTES, guard
from grpo.service.live import Live, RunInfo
from grpo.service.routes import Routes
from grpo.service.sinks import feeding_sinks
from grpo.storage.mailbox import POLL_SECONDS, Mailbox
from grpo.storage.run_folder import RunFolder
from grpo.storage.secret import is_loopback, run_token
from grpo.supervisor import Supervisor, Thread

log = logging.getLogger(__name__)

_CONNECTIONS = 128
_CLOSING_SECONDS = 0.5
# aiohttp answers a malformed request with 400. It would also log the request's bytes, a token among them.
_SILENT_LOGGER = logging.Logger("http", logging.CRITICAL)


@contextlib.asynccontextmanager
async def serving(
    config: ServiceConfig, info: RunInfo, supervisor: Supervisor, folder: RunFolder, controls: Controls
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        # Two threads, so that no reader can delay a command.
        reading, mail = [await stack.enter_async_context(Thread(name)) for name in ("dashboard", "mailbox")]
        live = Live(info, supervisor, folder, controls, reading)
        logging.getLogger("grpo").addHandler(live.warnings)
        stack.callback(logging.getLogger("grpo").removeHandler, live.warnings)
        await stack.enter_async_context(feeding_sinks(config, info.settings, supervisor, folder))

        token, start_id = await mail.call(run_token, folder.path), secrets.token_hex(8)
        listener = stack.enter_context(await mail.call(_listen, config))
        await mail.call(page.dashboard)
        on_loopback = is_loopback(listener.getsockname()[0])
        app = web.Application(middlewares=[guard(token, config.host, on_loopback)], client_max_size=BODY_BYTES)
        app.add_routes(Routes(live).table())
        await stack.enter_async_context(_http_server(app, listener))
        stack.callback(live.closed.set)

        mailbox, url = Mailbox(folder.paths, token, start_id), _url(config, listener)
        await mail.call(mailbox.clear)
        await mail.call(folder.update_status, url=url, start_id=start_id)
        await stack.enter_async_context(
            supervisor.service("service", live.follow(), _poll_mailbox(info, live, mailbox, mail))
        )
        log.info("The dashboard is at %s%s", url, "" if on_loopback else f" and asks for {folder.paths.token}")
        yield


def _listen(config: ServiceConfig) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"service: can't listen on {config.host}, port {config.port}: {cause.partition(' (')[0]}. "
            "Set service.host to an address of this machine, and service.port to a free port, or to 0."
        ) from None


def _url(config: ServiceConfig, listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    host = socket.gethostname() if address in ("0.0.0.0", "::") else config.host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def _http_server(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    options: dict[str, Any] = {"access_log": None, "logger": _SILENT_LOGGER, "auto_decompress": False}
    runner = web.AppRunner(app, shutdown_timeout=_CLOSING_SECONDS, **options)
    await runner.setup()
    server = runner.server
    assert server

    def transports() -> list[asyncio.Transport]:
        return [connection.transport for connection in server.connections if connection.transport]

    def accept() -> asyncio.Protocol:
        # Drop the oldest, so that idle clients can neither use up file descriptors nor lock out a health probe.
        for transport in transports()[:-_CONNECTIONS]:
            transport.abort()
        return server()

    accepting = await asyncio.get_running_loop().create_server(accept, sock=listener)
    try:
        yield
    finally:
        accepting.close()
        still_open = transports()
        await runner.cleanup()
        for transport in still_open:  # closing would wait for a client that doesn't read
            transport.abort()


async def _poll_mailbox(info: RunInfo, live: Live, mailbox: Mailbox, thread: Thread) -> None:
    """Answers commands from the mailbox and copies recent warnings to status.json, for the command line."""
    warned = False
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            for name, command in await thread.call(mailbox.take):
                reply: dict[str, Any] = {"error": "it began again, or its token has changed. Try again."}
                if command in COMMANDS and command != "eval":
                    live.controls.request(command)
                    reply = {"step": live.folder.status["step"], "seconds": info.longest_command_seconds}
                await thread.call(mailbox.reply, name, reply)
            if live.warnings.last != live.folder.status.get("recent_warnings", []):
                await thread.call(live.folder.update_status, recent_warnings=live.warnings.last)
        except OSError as error:
            if not warned:
                log.warning("Commands such as `grpo stop` may not reach this run: %s", error)
            warned = True
