"""Tells a URL of the run's end, its warnings and its rollbacks. No answer or silence of it can hold the run up."""

import http.client
import json
import logging
import os
import time
import urllib.request
from functools import partial
from pathlib import Path
from typing import Any

from grpo.errors import InputError, shorten
from grpo.supervisor.masking import masked
from grpo.supervisor.thread import Detached

log = logging.getLogger(__name__)

_MOST_OPEN = 16
_REPLY_SECONDS = 10.0
_RETRY_SECONDS = (0.5, 5.0)
_LAST_SECONDS = 3.0  # that the run's end waits for the open posts


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """Makes a redirect an error. Following it would send a GET without the event, and look like success."""


def _url_of(setting: str) -> str:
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
        if not self._url:
            return
        if self._posts.running >= _MOST_OPEN and event in ("warning", "rollback"):
            self._warn("it has not taken the earlier events")
            return
        text = shorten(masked(f"{self._run_dir.name}: {text}"), 3000)
        body = masked({"event": event, "text": text, "run_dir": str(self._run_dir), "step": step, **more})
        self._posts.start(partial(self._post, self._url, json.dumps(body).encode()))

    async def flush(self) -> None:
        if not await self._posts.wait(_LAST_SECONDS):
            self._warn(f"it had not answered {_LAST_SECONDS:g} s after the run's end")

    def join(self) -> None:
        """Blocks until the events are sent, but only for a few seconds. It is for a hard exit."""
        self._posts.join(_LAST_SECONDS)

    def _post(self, url: str, body: bytes) -> None:
        for pause in (0, *_RETRY_SECONDS):
            time.sleep(pause)
            try:
                request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
                urllib.request.build_opener(_NoRedirects).open(request, timeout=_REPLY_SECONDS).close()
                return
            except (ValueError, http.client.InvalidURL):  # these quote the URL, which is a secret
                self._warn("its URL is malformed")
                return
            except (OSError, http.client.HTTPException) as error:
                problem = str(error)
                status = getattr(error, "code", 500)
            if status < 500 and status != 429:
                break
        self._warn(problem)

    def _warn(self, problem: str) -> None:
        level = logging.DEBUG if self._has_warned else logging.WARNING
        self._has_warned = True
        log.log(level, "The webhook has missed an event: %s. Check service.webhook.", problem)
