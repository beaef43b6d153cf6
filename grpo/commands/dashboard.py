"""Implements `grpo dashboard`, which serves the page of one or several runs from their folders, live or ended."""

import asyncio
import logging
import secrets
import signal
import socket
from pathlib import Path
from typing import Any

from grpo.errors import InputError
from grpo.service import guard
from grpo.service.listener import answering, listen, url_of
from grpo.service.reads import Reads
from grpo.service.routes import PageRoutes
from grpo.service.summary import status_of
from grpo.service.view import CATCH_UP_SECONDS, Known, RunView, views_of
from grpo.storage.secret import link_query, link_to, own_token
from grpo.supervisor import Thread

_USUAL_PORT = 8642
_CANT_LISTEN = "grpo dashboard {}. Give --host an address of this machine, and --port a free port, or 0."


class _Stored:
    """Gives the page what it needs of a run, from the run's folder alone."""

    def __init__(self, view: RunView, read: Reads) -> None:
        self._view = view
        self.paths = view.paths
        self.read = read
        self.closed = asyncio.Event()  # it is never set, since the page outlasts the run

    def last_step(self) -> int:
        return int(status_of(self.paths.root)["step"])

    async def view(self, known: Known) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            view = self._view.catch_up(known, CATCH_UP_SECONDS)
            return view | {"link": link_to(self.paths.root, view["status"].get("url"))}

        return await self.read(read)


def serve(run_dirs: list[Path], host: str, port: int) -> None:
    """Serves until it is interrupted. It writes nothing, so the folders may be read-only."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port: {port} is no port. Give one up to 65535, or 0 for a free one.")
    views = views_of(run_dirs)
    for view in views:
        view.catch_up({}, seconds=0)  # so that a damaged folder is refused here, and not on the page
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts with it ignored
    with listen(host, port, _USUAL_PORT, _CANT_LISTEN) as listener:
        token = own_token(run_dirs[0]) or secrets.token_urlsafe()
        print(f"The dashboard is at {url_of(host, listener)}{link_query(token)}\nCtrl-C ends it.", flush=True)
        guard.log.addHandler(logging.StreamHandler())  # a failed request's traceback has no run.log to go to
        guard.log.setLevel(logging.DEBUG)
        asyncio.run(_answer(views, listener, host, token))


async def _answer(views: list[RunView], listener: socket.socket, host: str, token: str) -> None:
    async with Thread("dashboard") as thread:
        read = Reads(thread, core_share=1)
        routes = PageRoutes([_Stored(view, read) for view in views])
        async with answering(routes.table(), listener, host, token):
            await asyncio.Event().wait()
