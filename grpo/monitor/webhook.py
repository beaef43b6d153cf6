"""Tells a URL of the run's end, its warnings and its rollbacks. No answer or silence of it can hold the run up."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

from grpo.config.secrets import PLACEHOLDER
from grpo.errors import InputError, shorten
from grpo.http_client import HttpClient, HttpError, retrying
from grpo.supervisor.masking import masked
from grpo.supervisor.thread import Detached

log = logging.getLogger(__name__)

_MOST_OPEN = 16
_REPLY_SECONDS = 10.0
_RETRY_SECONDS = 7
_LONGEST_REPLY = 1 << 20
_LAST_SECONDS = 3.0  # that the run's end waits for the open posts


def _url_of(setting: str) -> str | None:
    if unsaved := PLACEHOLDER.search(setting):
        log.warning("No webhook is called, as a run does not save its URL. Put that in the variable %s.", unsaved[1])
        return None
    url = setting if "://" in setting else os.environ.get(setting, "").strip()
    if not url.startswith(("http://", "https://")):
        raise InputError("service.webhook: is no URL, and names no variable that holds one. Give either.")
    return url


class Webhook:
    """Posts a run's events as JSON, each in a thread of its own."""

    def __init__(self, setting: str | None, run_dir: Path) -> None:
        """Takes a URL or the name of the variable that holds one. With None, it sends nothing."""
        self._url = _url_of(setting) if setting else None
        self._run_dir = run_dir
        self._posts = Detached("webhook")
        self._has_warned = False

    def send(self, event: str, step: int, text: str, **more: Any) -> None:
        """Starts to post the event, and returns at once."""
        url = self._url
        if not url:
            return
        if self._posts.running >= _MOST_OPEN and event in ("warning", "rollback"):
            self._warn("it has not taken the earlier events")
            return
        text = shorten(masked(f"{self._run_dir.name}: {text}"), 3000)
        body = masked({"event": event, "text": text, "run_dir": str(self._run_dir), "step": step, **more})
        # Each post has an event loop of its own, as it may have to tell that the run's loop is blocked.
        self._posts.start(lambda: asyncio.run(self._post(url, body)))

    async def flush(self) -> None:
        if not await self._posts.wait(_LAST_SECONDS):
            self._warn(f"it had not answered {_LAST_SECONDS:g} s after the run's end")

    def join(self) -> None:
        """Blocks until the events are sent, but only for a few seconds. It is for a hard exit."""
        self._posts.join(_LAST_SECONDS)

    async def _post(self, url: str, body: dict[str, Any]) -> None:
        try:
            async with HttpClient(most_bytes=_LONGEST_REPLY) as http:
                await retrying(_RETRY_SECONDS)(http.call, "POST", url, name="it", seconds=_REPLY_SECONDS, json=body)
        except HttpError as error:
            # The text of a reply is left out, as it may quote the URL's path, which is a secret.
            self._warn(f"it answered {error.status}" if error.status else str(error))

    def _warn(self, problem: str) -> None:
        level = logging.DEBUG if self._has_warned else logging.WARNING
        self._has_warned = True
        log.log(level, "The webhook has missed an event: %s. Check service.webhook.", problem)
