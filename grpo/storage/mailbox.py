"""Carries commands through the run folder, for a login node that can't reach the job's port.

A request is a file. Its proof is a keyed hash that needs the token, and holds only for one start of the run.
Whoever removes the file has it: the run, which then replies, or the sender, who has given up. All of it blocks.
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
    def __init__(self, paths: RunPaths, token: str, start_id: str) -> None:
        self._folder, self._token, self._start_id = paths.mailbox, token, start_id

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)  # what stays has a proof for an earlier start
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def take(self) -> list[tuple[str, str | None]]:
        """The waiting requests, oldest first, each as its name and its command, or None if its proof is wrong."""
        taken: list[tuple[str, str | None]] = []
        for path in sorted(self._folder.glob("[0-9]*.request"))[:_AT_ONCE]:
            if not path.is_file():
                continue
            with contextlib.suppress(FileNotFoundError):  # its sender has given up
                with path.open("rb") as file:
                    command, _, proof = file.read(_REQUEST_BYTES).decode("ascii", "ignore").partition(" ")
                path.unlink()
                taken.append((path.stem, command if hmac.compare_digest(proof, self._proof(path, command)) else None))
        return taken

    def reply(self, name: str, reply: dict[str, Any]) -> None:
        disk.replace_file(self._folder / f"{name}.reply", json.dumps(reply), durable=False)

    @contextlib.contextmanager
    def sending(self, command: str) -> Iterator[Callable[[], dict[str, Any] | None]]:
        """Gives a function that looks for the reply. A request that the run has not taken is withdrawn."""
        request = self._folder / f"{time.time_ns()}-{secrets.token_hex(4)}.request"
        reply = request.with_suffix(".reply")
        disk.replace_file(request, f"{command} {self._proof(request, command)}")
        try:
            # A listing, since NFS remembers for a while that a name was not there.
            yield lambda: json.loads(reply.read_bytes()) if reply in self._folder.glob("*.reply") else None
        finally:
            request.unlink(missing_ok=True)
            reply.unlink(missing_ok=True)

    def _proof(self, request: Path, command: str) -> str:
        message = f"{self._start_id} {request.stem} {command}"
        return hmac.digest(self._token.encode(), message.encode(), "sha256").hex()
