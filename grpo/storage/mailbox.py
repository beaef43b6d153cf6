"""Carries commands through the run folder, for a login node that can't reach the job's port.

A request is a file, signed with an HMAC that needs the run's token and is valid for only one start of the run.
Whoever deletes the file owns the request: the run, which then replies, or a sender who gives up. Every call blocks.
"""

import contextlib
import hmac
import json
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from grpo.storage import disk
from grpo.storage.paths import RunPaths

POLL_SECONDS = 0.25
_REQUEST_BYTES = 1000
_AT_ONCE = 20


class Mailbox:
    """Sends and takes the signed commands of one start of a run."""

    def __init__(self, paths: RunPaths, token: str, start_id: str) -> None:
        self._folder = paths.mailbox
        self._token = token
        self._start_id = start_id

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)  # any request that survives is signed for an earlier start
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def take(self) -> list[tuple[str, str | None]]:
        """Removes and returns waiting requests, oldest first, as (name, command). A bad signature gives no command."""
        taken: list[tuple[str, str | None]] = []
        for path in sorted(self._folder.glob("[0-9]*.request"))[:_AT_ONCE]:
            if not path.is_file():
                continue
            with contextlib.suppress(FileNotFoundError):  # its sender has given up
                with path.open("rb") as file:
                    text = file.read(_REQUEST_BYTES).decode("ascii", "ignore")
                path.unlink()
                command, _, signature = text.partition(" ")
                is_signed = hmac.compare_digest(signature, self._sign(path, command))
                taken.append((path.stem, command if is_signed else None))
        return taken

    def reply(self, name: str, reply: dict[str, Any]) -> None:
        disk.replace_file(self._folder / f"{name}.reply", json.dumps(reply), durable=False)

    @contextlib.contextmanager
    def sending(self, command: str) -> Iterator[Callable[[], dict[str, Any] | None]]:
        """Sends the command and yields a function that polls for the reply. Leaving withdraws an untaken request."""
        request = self._folder / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
        reply = request.with_suffix(".reply")

        def poll() -> Any:
            # List the folder, since NFS caches for a while that a name does not exist.
            has_come = reply in self._folder.glob("*.reply")
            return json.loads(reply.read_bytes()) if has_come else None

        disk.replace_file(request, f"{command} {self._sign(request, command)}")
        try:
            yield poll
        finally:
            request.unlink(missing_ok=True)
            reply.unlink(missing_ok=True)

    def _sign(self, request: Path, command: str) -> str:
        message = f"{self._start_id} {request.stem} {command}"
        return hmac.digest(self._token.encode(), message.encode(), "sha256").hex()
