"""Listens for HTTP requests, for a live run and for `grpo dashboard`."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from grpo.errors import InputError
from grpo.service.guard import BODY_BYTES, guard
from grpo.storage.secret import is_loopback

log = logging.getLogger(__name__)

_CONNECTIONS = 128
_CLOSING_SECONDS = 0.5
# aiohttp answers a malformed request with 400. It would also log the request's bytes, a token among them.
_SILENT_LOGGER = logging.Logger("http", logging.CRITICAL)


def listen(host: str, port: int, usual_port: int | None, cure: str) -> socket.socket:
    """Opens the port. For port 0 it tries `usual_port` first, so that open pages and tunnels go on working.

    `cure` is the message of the error, with {} where the problem goes.
    """
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if usual_port and not port:
            try:
                return socket.create_server((address[0], usual_port, *address[2:]), family=family)
            except OSError as error:
                log.debug("Port %d is not to be had: %s", usual_port, error)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause.partition(" (")[0]  # the rest repeats the address
        raise InputError(cure.format(f"can't listen on {host}, port {port}: {cause}")) from None


def is_local(listener: socket.socket) -> bool:
    return is_loopback(listener.getsockname()[0])


def url_of(host: str, listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    host = socket.gethostname() if address in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextlib.asynccontextmanager
async def answering(routes: list[web.RouteDef], listener: socket.socket, host: str, token: str) -> AsyncIterator[None]:
    app = web.Application(middlewares=[guard(token, host, is_local(listener))], client_max_size=BODY_BYTES)
    app.add_routes(routes)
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
