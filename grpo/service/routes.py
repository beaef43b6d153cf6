"""Defines the HTTP routes. Every reply has a bounded size, and no request can name a file."""

import asyncio
import contextlib
import json
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from grpo.errors import InputError, did_you_mean, shorten
from grpo.service import page
from grpo.service.controls import COMMANDS
from grpo.service.live import Live
from grpo.storage import episodes
from grpo.storage.lines import Tail

_LARGEST = 10**12
_WAIT_SECONDS = 2.0
_Whole = Annotated[int, Field(ge=0, le=_LARGEST)]
_Query = TypeVar("_Query", bound=BaseModel)


class _MetricsQuery(BaseModel):
    after: _Whole = 0
    limit: int = Field(200, ge=1, le=1000)


class _EpisodesQuery(episodes.Filter):
    prompt_id: _Whole | None = None
    step: _Whole = _LARGEST
    offset: _Whole = 0
    limit: int = Field(10, ge=1, le=100)


class _ViewQuery(BaseModel):
    wait: _Whole = 0
    step: _Whole = 0
    width: _Whole = 0
    eval_step: _Whole = 0
    eval_width: _Whole = 0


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
            *(web.post(f"/api/{name}", self._command) for name in COMMANDS),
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
        query, folder = _parse_query(request, _MetricsQuery), self._live.folder
        tail, step = Tail(folder.paths.metrics, query.after + 1), folder.status["step"]

        def read() -> bytes:  # it encodes too, to keep large replies off the event loop
            lines = tail.read(min(step, query.after + query.limit))
            more = lines and lines[-1]["step"] < step
            return msgspec.json.encode({"metrics": lines, "next": {"after": lines[-1]["step"]} if more else None})

        return web.json_response(body=await self._live.read(read))

    async def _episodes(self, request: web.Request) -> web.Response:
        query, folder = _parse_query(request, _EpisodesQuery), self._live.folder
        step = min(query.step, folder.status["step"])

        def read() -> bytes:
            return json.dumps(episodes.find(folder.paths, query, step, query.offset, query.limit)).encode()

        return web.json_response(body=await self._live.read(read))

    async def _view(self, request: web.Request) -> web.Response:
        """Answers the dashboard's poll. The page waits here between updates, so that it hears when the run ends."""
        query = _parse_query(request, _ViewQuery)
        if query.wait:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    await self._live.closed.wait()
        return web.json_response(await self._live.view((query.step, query.width), (query.eval_step, query.eval_width)))

    async def _command(self, request: web.Request) -> web.Response:
        if request.query:
            raise web.HTTPBadRequest(text=f"{shorten(min(request.query), 40)}: is no parameter. This route takes none.")
        try:
            self._live.controls.request(request.path.removeprefix("/api/"))
        except InputError as error:
            raise web.HTTPConflict(text=str(error)) from None
        return web.json_response(self._live.status())


def _parse_query(request: web.Request, model: type[_Query]) -> _Query:
    if unknown := [key for key in request.query if key not in model.model_fields]:
        advice = did_you_mean(unknown[0], model.model_fields)
        raise web.HTTPBadRequest(text=f"{shorten(unknown[0], 40)}: is no parameter. {advice}")
    try:
        return model.model_validate(dict(request.query.items()))
    except ValidationError as error:
        problem = error.errors()[0]
        raise web.HTTPBadRequest(text=f"{problem['loc'][0]}: {problem['msg']}.") from None
