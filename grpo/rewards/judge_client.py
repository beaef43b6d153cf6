"""Asks a judge, which is a model behind any OpenAI-compatible endpoint, and reads its replies."""

import asyncio
import json
import os
import re
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import Any, Self, TypeVar

from grpo.errors import InputError, shorten
from grpo.rewards.thinking import after_thinking

_URL = re.compile(r"https?://[^\s/@?]+(/[^\s?]*)?")  # with no password or query, which could hold a secret
# Servers have no common code for a prompt that does not fit.
_TOO_LONG = re.compile(
    r"context[ _](?:length|window|size)|maximum model length|too long|too many (?:\w+ )?tokens|input token count"
    r"|at most \d+ image",
    re.IGNORECASE,
)
_LAST_CODE_BLOCK = re.compile(r"^```(?:json)?\s*+(\{(?:(?!^```).)*\})\s*+```\Z", re.DOTALL | re.MULTILINE)
_RETRY_SECONDS = 3
_BUSY_SECONDS = 60  # a hosted judge's rate limit is usually by the minute
_BUSY = (429, 503)
_AT_ONCE = 100  # requests
_LONGEST_REPLY = 1 << 20
_LONGEST_REASON = 400  # characters; without a limit, a small judge may never come to its score

Result = TypeVar("Result")
Content = str | list[dict[str, Any]]  # of a message: text, or parts


class JudgeError(Exception):
    """Reports that the judge gave no grade."""


class Refused(JudgeError):
    """The server took the request for a bad one."""


class TooLong(JudgeError):
    """The request does not fit the judge's context."""


class BadReply(JudgeError):
    """The judge has answered, but not in the form that it was asked for."""


class CutShort(BadReply):
    """The judge ran out of tokens before the end of its reply."""


class Judge:
    """Holds a reward's settings for its judge, and sends requests while it is entered."""

    def __init__(self, url: str, model: str, api_key_env: str | None, request: dict[str, Any] | None) -> None:
        from grpo.http_client import HttpClient  # it takes 0.2 s to import, and other rewards don't need it

        if not isinstance(request, dict | None):
            raise InputError("`request` holds more fields for the endpoint. Write it like {temperature: 0.5}.")
        self._endpoint = _endpoint(url)
        self._settings = {"model": model, "temperature": 0}
        self._request = request or {}
        self._http = HttpClient(most_bytes=_LONGEST_REPLY, key=api_key(api_key_env), at_once=_AT_ONCE)

    async def __aenter__(self) -> Self:
        await self._http.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def ask(self, instructions: str, data: Content, **fields: Any) -> str:
        """Returns the text of the judge's reply."""
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": data}]
        body = self._settings | fields | self._request | {"messages": messages}
        reply = await self._post({name: value for name, value in body.items() if value is not None})
        try:
            choice = json.loads(reply)["choices"][0]
            text = str(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError):
            sent = shorten(reply, 300)
            raise JudgeError(f"{self._endpoint} sent no chat completion, but {sent!r}. Check `url`.") from None
        if choice.get("finish_reason") == "length":
            raise CutShort(f"the judge ran out of tokens, after {text[-200:]!r}")
        return text

    async def ask_for_json(self, instructions: str, data: Content, schema: dict[str, Any]) -> Any:
        """Returns the reply's JSON. Some servers refuse the schema and others ignore it, so the caller checks it."""
        form = {"type": "json_schema", "json_schema": {"name": "grades", "strict": True, "schema": schema}}
        try:
            text = await self.ask(instructions, data, response_format=form)
        except Refused:
            text = await self.ask(instructions, data)
        return _json_in(text)

    async def _post(self, body: dict[str, Any]) -> str:
        from grpo.http_client import HttpError, retrying

        # The reward's own time-out bounds the request.
        once = partial(self._http.call, "POST", self._endpoint, name=self._endpoint, seconds=None, json=body)
        briefly = retrying(_RETRY_SECONDS, lambda error: error.status not in _BUSY)
        while_busy = retrying(_BUSY_SECONDS, lambda error: error.status in _BUSY)
        try:
            data: bytes = await while_busy(briefly, once)
        except HttpError as error:
            is_refused = error.status in (400, 422)
            if error.status == 413 or (is_refused and _TOO_LONG.search(str(error))):
                raise TooLong(str(error)) from None
            raise (Refused if is_refused else JudgeError)(str(error)) from None
        return data.decode(errors="replace")


async def all_of(calls: Iterable[Awaitable[Result]]) -> list[Result]:
    """Returns the calls' results. It raises the first error only once all have ended, so that none is left running."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def grade_schema(best: int) -> dict[str, Any]:
    reason = {"type": "string", "maxLength": _LONGEST_REASON}
    return object_schema({"reason": reason, "score": {"type": "integer", "minimum": 0, "maximum": best}})


def read_grade(grade: Any, best: int) -> tuple[float, str]:
    """Returns the score, from 0 to 1, and the reason of an object that should fit `grade_schema`."""
    score: Any = grade.get("score") if isinstance(grade, dict) else None
    if type(score) not in (int, float) or not 0 <= score <= best:
        raise BadReply(f"the judge's grade has no `score` from 0 to {best}: {shorten(repr(grade), 300)}")
    return score / best, str(grade.get("reason", ""))


def api_key(variable: str | None) -> str | None:
    """Returns the key that this environment variable holds, or None if no variable is named."""
    if not variable:
        return None
    key = os.environ.get(str(variable), "").strip()
    if not key:  # the message leaves the name out, in case the name is the key itself
        raise InputError("`api_key_env` names no environment variable that is set. Export the key, and give its name.")
    return key


def _endpoint(url: str) -> str:
    if not _URL.fullmatch(str(url)):
        raise InputError("`url` is no server's address, or holds a secret. Write it like http://127.0.0.1:8000/v1.")
    root = url.rstrip("/").removesuffix("/chat/completions")
    has_path = root.count("/") != 2
    if not has_path:
        root += "/v1"
    return f"{root}/chat/completions"


def _json_in(reply: str) -> Any:
    """Takes the whole reply after any thinking, or the code block that ends it. JSON elsewhere may be a quote."""
    text = reply.strip()
    if not text.startswith("{"):
        text = (after_thinking(text) or "").strip()
    if block := _LAST_CODE_BLOCK.search(text):
        text = block[1]
    try:
        # It is not strict, as grammars let a string with a limit on its length hold a tab.
        return json.loads(text, strict=False, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise BadReply(f"the judge's reply is no JSON: {shorten(reply, 300)!r}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise BadReply(f"the judge's reply repeats a key: {shorten(', '.join(key for key, _ in pairs), 300)}")
    return found
