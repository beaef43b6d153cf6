"""The HTTP routes. Each reply is bounded, and no request names a file."""

import asyncio
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from grpo.errors import InputError, did_you_mean, shorten
from grpo.service import page
from grpo.service.guard import Refusal
from grpo.service.live import Live
from grpo.storage import episodes
from grpo.storage.lines import Tail
from grpo.types import Fate

_LARGEST = 10**12
_WAIT_SECONDS = 2.0


class Routes:
    def __init__(self, live: Live) -> None:
        self._live = live

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._page),
            web.get("/healthz", self._health),
            web.get("/metrics", self._prometheus),
            web.get("/api/status", self._status),
            web.get("/api/metrics", self._metrics),
            web.get("/api/episodes", self._episodes),
            web.get("/view", self._view),
            *(web.post(f"/api/{name}", self._command) for name in self._live.commands),
        ]

    async def _page(self, _: web.Request) -> web.Response:
        return page.response(200)

    async def _health(self, _: web.Request) -> web.Response:
        status = self._live.status()
        health = {key: status[key] for key in ("healthy", "state", "step", "quiet_seconds")}
        return web.json_response(health, status=200 if status["healthy"] else 503)

    async def _prometheus(self, _: web.Request) -> web.Response:
        text = await self._live.prometheus()
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _status(self, _: web.Request) -> web.Response:
        return web.json_response(self._live.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        query = _query(request, after=_whole(0, _LARGEST), limit=_whole(1, 1000))
        folder = self._live.folder
        tail, step = Tail(folder.paths.metrics, query.get("after", 0) + 1), folder.status["step"]

        def read() -> bytes:
            lines = tail.read(min(step, query.get("after", 0) + query.get("limit", 200)))
            more = lines and lines[-1]["step"] < step
            return msgspec.json.encode({"metrics": lines, "next": {"after": lines[-1]["step"]} if more else None})

        return _encoded(await self._live.read(read))

    async def _episodes(self, request: web.Request) -> web.Response:
        whole = _whole(0, _LARGEST)
        place = {"step": whole, "offset": whole, "limit": _whole(1, 100)}
        query = _query(request, **place, fate=_fate, min_reward=_number, max_reward=_number, prompt_id=whole)
        folder = self._live.folder
        step = min(query.pop("step", _LARGEST), folder.status["step"])
        offset, limit, wanted = query.pop("offset", 0), query.pop("limit", 10), episodes.Filter(**query)
        found = await self._live.read(
            lambda: json.dumps(episodes.find(folder.paths, wanted, step, offset, limit)).encode()
        )
        return _encoded(found)

    async def _view(self, request: web.Request) -> web.Response:
        """The page's own. It waits here between its updates, so that it is told when the run ends."""
        known = _query(
            request, **dict.fromkeys(("wait", "step", "width", "eval_step", "eval_width"), _whole(0, _LARGEST))
        )
        if known.get("wait"):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    await self._live.closed.wait()
        return web.json_response(await self._live.view(known))

    async def _command(self, request: web.Request) -> web.Response:
        _query(request)
        try:
            self._live.commands[request.path.removeprefix("/api/")]()
        except InputError as error:
            raise Refusal(409, str(error)) from None
        return web.json_response(self._live.status())


def _encoded(body: bytes) -> web.Response:
    """Large replies are encoded on the readers' thread."""
    return web.Response(body=body, content_type="application/json")


def _query(request: web.Request, **readers: Callable[[str], Any]) -> dict[str, Any]:
    values = {}
    for key, text in request.query.items():
        if key not in readers:
            advice = did_you_mean(key, readers) if readers else "This route takes none."
            raise Refusal(400, f"{shorten(key, 40)}: is no parameter. {advice}")
        try:
            values[key] = readers[key](text)
        except ValueError as error:
            raise Refusal(400, f"{key}: {error}") from None
    return values


def _whole(low: int, high: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.isascii() and text.isdecimal() and len(text) < 20 and low <= int(text) <= high:
            return int(text)
        raise ValueError(f"should be a whole number from {low} to {high:,}.")

    return read


def _number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError("should be a number.")


def _fate(text: str) -> str:
    if text not in list(Fate):
        raise ValueError(f"is no fate. {did_you_mean(text, Fate)}")
    return text
