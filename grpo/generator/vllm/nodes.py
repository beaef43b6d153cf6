"""Lets a learner find the servers of `grpo generator` commands, through the run folder that they share.

A command rewrites its announcement every moment. One counts only while the learner sees it change, so neither what
a killed job left behind nor a clock that is off can mislead it.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from grpo.errors import InputError, RunError
from grpo.generator.vllm.client import on_loopback
from grpo.storage import disk
from grpo.storage.paths import RunPaths
from grpo.supervisor import Condition, Heartbeat, Supervisor, Thread, Wait
from grpo.supervisor.masking import masked

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
_SILENT_SECONDS = 15


class _Announcement(msgspec.Struct):
    host: str
    urls: list[str]
    beat: int


async def keep_announcing(file: Path, urls: Callable[[], list[str]], thread: Thread) -> None:
    """Rewrites a command's announcement for as long as the command runs."""
    for beat in itertools.count():
        announcement = _Announcement(socket.gethostname(), urls(), beat)
        text = msgspec.json.encode(announcement).decode()
        await thread.call(disk.replace_file, file, text, durable=False)
        await asyncio.sleep(_BEAT_SECONDS)


def announce_failure(paths: RunPaths, message: str) -> None:
    disk.replace_file(paths.generator_failure, f"`grpo generator` failed on {socket.gethostname()}: {masked(message)}")


class Nodes:
    """Follows the announcements. Each replica has a slot, which passes to a new server when its own is gone."""

    def __init__(self, paths: RunPaths, wanted: int, thread: Thread) -> None:
        self.all_needed = True  # until each server has served, the run can't do without any
        self._paths = paths
        self._wanted = wanted
        self._thread = thread
        self._last: dict[str, _Announcement] = {}  # by the name of the command's folder
        self._heartbeats: dict[str, Heartbeat] = {}  # of the announcements that have been seen to change
        self._slots: list[str] = []  # the URL of each replica's server
        self._changed = Condition()

    async def find(self, supervisor: Supervisor) -> int:
        """Waits for all of the commands, and returns the number of slots."""
        log.info(
            "Waiting for `grpo generator` (generator.nodes: %d) to appear in %s.",
            self._wanted,
            self._paths.generator_nodes,
        )
        wait = Wait(
            f"fewer than generator.nodes ({self._wanted}) commands have announced servers in {{seconds}} s",
            "Start `grpo generator` with the same config, on nodes that share run.dir.",
        )
        with supervisor.starting("Waiting for generators"), supervisor.watch.waiting(wait):
            await self._changed.until(lambda: len(self._live()) >= self._wanted)
        for announcement in self._live():
            if announcement.host != socket.gethostname() and any(map(on_loopback, announcement.urls)):
                raise InputError(
                    f"generator.host: the servers on {announcement.host} listen on loopback, out of this machine's "
                    "reach. Start `grpo generator` with generator.host=0.0.0.0."
                )
            log.info(
                "Found vLLM at %s, on %s; waiting until it is ready.", ", ".join(announcement.urls), announcement.host
            )
            self._slots += announcement.urls
        return len(self._slots)

    def url(self, slot: int) -> str:
        """Returns the address of the slot's server, or of its replacement. Ask only while that server is down."""
        announced = [url for announcement in self._live() for url in announcement.urls]
        unclaimed = [url for url in announced if url not in self._slots]
        if self._slots[slot] not in announced and unclaimed:
            self._slots[slot] = unclaimed[0]
        return self._slots[slot]

    async def keep_listening(self) -> None:
        for look in itertools.count():
            found, failure = await self._thread.call(self._read)
            self._note_changes(found)
            if failure:
                self._report(failure, is_from_earlier=look == 0)
            self._changed.notify()
            await asyncio.sleep(_BEAT_SECONDS)

    def _note_changes(self, found: dict[str, _Announcement]) -> None:
        self._heartbeats = {name: heartbeat for name, heartbeat in self._heartbeats.items() if name in found}
        for name in found.keys() & self._last.keys():
            has_changed = found[name] != self._last[name]
            if name in self._heartbeats:
                self._heartbeats[name].note(heard=has_changed)
            elif has_changed:
                self._heartbeats[name] = Heartbeat(longest_gap=_SILENT_SECONDS / 5)
        self._last = found

    def _report(self, failure: str, is_from_earlier: bool) -> None:
        """Ends the run for a command's failure, unless that came before this start, or other commands carry on."""
        if is_from_earlier:
            log.warning("Earlier, %s", failure)
        elif self.all_needed or not self._live():
            raise RunError(failure)
        else:
            log.warning("%s", failure)

    def _live(self) -> list[_Announcement]:
        heartbeats = self._heartbeats.items()
        return [self._last[name] for name, heartbeat in heartbeats if heartbeat.silent_seconds < _SILENT_SECONDS]

    def _read(self) -> tuple[dict[str, _Announcement], str | None]:
        """Returns the announcements, and the message of a command that has failed since the last look."""
        found = {}
        failure = None
        with contextlib.suppress(FileNotFoundError):
            failure = self._paths.generator_failure.read_text(encoding="utf-8", errors="replace")
            self._paths.generator_failure.unlink()
        for file in self._paths.announcements():
            try:
                found[file.parent.name] = msgspec.json.decode(file.read_bytes(), type=_Announcement)
            except (OSError, msgspec.DecodeError):  # replaced just now, over NFS; or cut short by a power cut
                if last := self._last.get(file.parent.name):
                    found[file.parent.name] = last
        return found, failure
