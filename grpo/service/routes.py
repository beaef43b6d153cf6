"""Defines the HTTP routes. Every reply has a bounded size, and no request can name a file but a thumbnail."""

import asyncio
import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from grpo.errors import InputError, did_you_mean, shorten
from grpo.service import page
from grpo.service.controls import COMMANDS
from grpo.service.live import Live
from grpo.service.reads import Reads
from grpo.service.view import Known
from grpo.storage import episodes
from grpo.storage.lines import Tail
from grpo.storage.paths import RunPaths

_LARGEST = 10**12
_WAIT_SECONDS = 2.0
_Whole = Annotated[int, Field(ge=0, le=_LARGEST)]
_Query = TypeVar("_Query", bound=BaseModel)


class _MetricsQuery(BaseModel):
    after: _Whole = 0
    limit: int = Field(200, ge=1, le=1000)


class _RunQuery(BaseModel):
    run: _Whole = 0  # its place among those of `grpo dashboard`


class _EpisodesQuery(episodes.Filter, _RunQuery):
    prompt_id: _Whole | None = None
    step: _Whole = _LARGEST
    offset: _Whole = 0
    limit: int = Field(10, ge=1, le=100)


class _ViewQuery(_RunQuery):
    wait: _Whole = 0
    step: _Whole = 0
    width: _Whole = 0
    eval_step: _Whole = 0
    eval_width: _Whole = 0
    warm_step: _Whole = 0
    warm_width: _Whole = 0


class Shown(Protocol):
    """Gives the page one run: the one that serves it, or one from its folder."""

    paths: RunPaths
    read: Reads
    closed: asyncio.Event

    def last_step(self) -> int:
        """Returns the last step that is whole on the disk. It may block."""

    async def view(self, known: Known) -> dict[str, Any]:
        """Returns what the page draws, less the points that it has."""


class PageRoutes:
    """Serves the page, and all that it reads."""

    def __init__(self, runs: Sequence[Shown]) -> None:
        self._runs = runs

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._page),
            web.get("/view", self._view),
            web.get("/api/episodes", self._episodes),
            web.get("/images/{name}", self._image),
        ]

    def _run_of(self, query: _RunQuery) -> Shown:
        if query.run >= len(self._runs):
            raise web.HTTPBadRequest(text=f"run: counts from 0, and must be under {len(self._runs)}.")
        return self._runs[query.run]

    async def _page(self, _: web.Request) -> web.Response:
        """Serves the dashboard."""
        return page.response(200)

    async def _view(self, request: web.Request) -> web.Response:
        """Answers the page's poll. It waits here between updates, so that it hears when the run ends."""
        query = _parse_query(request, _ViewQuery)
        run = self._run_of(query)
        if query.wait:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    await run.closed.wait()
        known = {
            "training": (query.step, query.width),
            "evaluation": (query.eval_step, query.eval_width),
            "warm_start": (query.warm_step, query.warm_width),
        }
        view = await run.view(known)
        return web.json_response(view | {"runs": len(self._runs)})

    async def _episodes(self, request: web.Request) -> web.Response:
        """Gives `{groups, next}`: groups with their `episodes`, newest step first.

        It takes `step` (the newest wanted), `first_step`, `task`, `fate`, `finish_reason`, `min_reward`, `max_reward`,
        `prompt_id`, `group_id`, `text` and `limit` (10, at most 100). `flat=true` gives the flat groups, dropped or
        not, and `penalized=true` those with a penalised episode. `set=NAME` reads an evaluation set, and
        `unfinished=true` what was dropped after the last step. `order=worst` or `best` sorts within each page.
        """
        query = _parse_query(request, _EpisodesQuery)
        run = self._run_of(query)

        def read() -> bytes:
            step = min(query.step, run.last_step())
            return json.dumps(episodes.find(run.paths, query, step, query.offset, query.limit)).encode()

        return web.json_response(body=await run.read(read))

    async def _image(self, request: web.Request) -> web.Response:
        """Gives a thumbnail that an episode names."""
        run = self._run_of(_parse_query(request, _RunQuery))
        name = request.path.removeprefix("/")
        image = await run.read(lambda: episodes.read_image(run.paths, name))
        if not image:
            raise web.HTTPNotFound(text="The run folder has no such image.")
        return web.Response(body=image, content_type="image/jpeg")


class Routes:
    """Serves a live run: its page, its state for programs, and its commands."""

    def __init__(self, live: Live) -> None:
        self._live = live

    def table(self) -> list[web.RouteDef]:
        return [
            *PageRoutes([self._live]).table(),
            web.get("/healthz", self._health),
            web.get("/metrics", self._prometheus),
            web.get("/api/status", self._status),
            web.get("/api/metrics", self._metrics),
            *(web.post(f"/api/{name}", self._command) for name in COMMANDS),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        """Answers 200, or 503 once the run has failed or has made no progress for half of the stall timeout."""
        status = self._live.status()
        health = {key: status[key] for key in ("healthy", "state", "step", "quiet_seconds")}
        return web.json_response(health, status=200 if status["healthy"] else 503)

    async def _prometheus(self, _: web.Request) -> web.Response:
        """Gives Prometheus the last step's figures and counters, such as `grpo_reward`, each with its help."""
        text = await self._live.prometheus()
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _status(self, _: web.Request) -> web.Response:
        """Gives status.json, with the last step's `metrics`, `alive`, `seconds_left` and the state of the moment.

        That is `healthy`, `quiet_seconds`, `evaluating`, `pipeline`, and the commands that are `pending`.
        """
        return web.json_response(self._live.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        """Gives `{metrics, next}`: the lines after the step `after`, up to `limit` (200, at most 1,000)."""
        query = _parse_query(request, _MetricsQuery)
        tail = Tail(self._live.paths.metrics, first_step=query.after + 1)
        step = self._live.last_step()

        def read() -> bytes:  # it encodes too, to keep large replies off the event loop
            lines = tail.read(min(step, query.after + query.limit))
            has_more = lines and lines[-1]["step"] < step
            next_query = {"after": lines[-1]["step"]} if has_more else None
            return msgspec.json.encode({"metrics": lines, "next": next_query})

        return web.json_response(body=await self._live.read(read))

    async def _command(self, request: web.Request) -> web.Response:
        """Passes on the command, and gives the status at once. `eval` is 409 for a run with no set."""
        if request.query:
            raise web.HTTPBadRequest(text=f"{shorten(min(request.query), 40)}: is no parameter. This route takes none.")
        try:
            self._live.controls.request(request.path.removeprefix("/api/"))
        except InputError as error:
            raise web.HTTPConflict(text=str(error)) from None
        return web.json_response(self._live.status())


def _parse_query(request: web.Request, model: type[_Query]) -> _Query:
    query = {key: value for key, value in request.query.items() if key != "token"}  # that is the guard's
    if unknown := [key for key in query if key not in model.model_fields]:
        advice = did_you_mean(unknown[0], model.model_fields)
        raise web.HTTPBadRequest(text=f"{shorten(unknown[0], 40)}: is no parameter. {advice}")
    try:
        return model.model_validate(query)
    except ValidationError as error:
        problem = error.errors()[0]
        raise web.HTTPBadRequest(text=f"{problem['loc'][0]}: {problem['msg']}.") from None
