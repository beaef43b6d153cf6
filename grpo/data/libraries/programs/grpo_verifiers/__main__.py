"""Lists the environment's tasks (`list`), or plays its episodes until the run closes standard input (`play`)."""

import asyncio
import importlib
import importlib.metadata
import importlib.util
import json
import os
import re
import socket
import sys
import traceback
from typing import Any

from grpo_listing import Refusal, list_rows

from .adapter import Adapter, Failed
from .rows import rows_of

_MOST_BYTES = 64 << 20  # of a task
_FIRST_CURRENT_VERSION = (0, 4)  # which has only tasksets; the versions before it have `load_environment`
_FIRST_CLASSIC_VERSION = (0, 1, 14)
_NO_JUDGE = "off://give-the-judge-a-base_url"


def load(job: dict[str, Any]) -> Adapter:
    if not importlib.util.find_spec("verifiers"):
        raise Refusal(f"{sys.executable} has no `verifiers`. Install the environment's package with that Python.")
    if "PRIME_API_KEY" not in os.environ:  # a judge without an address would send the episodes to Prime Intellect
        os.environ.setdefault("PRIME_INFERENCE_URL", _NO_JUDGE)
    installed = importlib.metadata.version("verifiers")
    version = tuple(map(int, re.findall(r"\d+", installed)[:3]))
    if version < _FIRST_CLASSIC_VERSION:
        raise Refusal(f"verifiers {installed} is too old. Install 0.3.1 for an environment with `load_environment`.")
    name = job["name"].rpartition("/")[2].partition("@")[0]  # as the library reads a name on its hub
    module = name.replace("-", "_").lower()
    if version >= _FIRST_CURRENT_VERSION:
        from .current import Current

        return Current(job, module)
    from .classic import Classic

    return Classic(job, module)


class Player:
    """Plays an episode for each connection that it is handed."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    async def serve(self, control: socket.socket) -> None:
        readable = asyncio.Event()
        control.setblocking(False)
        asyncio.get_running_loop().add_reader(control, readable.set)
        async with self._adapter.serving(), asyncio.TaskGroup() as episodes:
            control.send(b"ready")
            while await readable.wait():
                readable.clear()
                try:
                    _, handed, _, _ = socket.recv_fds(control, 1, 1)
                except BlockingIOError:
                    continue
                if not handed:  # the run has ended, and with it every episode's connection
                    break
                episodes.create_task(self._answer(socket.socket(fileno=handed[0])))
            asyncio.get_running_loop().remove_reader(control)

    async def _answer(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        reader, writer = await asyncio.open_connection(sock=connection, limit=_MOST_BYTES)
        try:
            request = await reader.readline()
            writer.write(b"\n")
            async with asyncio.TaskGroup() as tasks:
                playing = tasks.create_task(self._play(request, writer))
                await reader.read()  # until the other side has its reply, or gives the episode up
                playing.cancel()
        except* ConnectionError:  # the episode was given up
            pass
        finally:
            writer.close()

    async def _play(self, request: bytes, writer: asyncio.StreamWriter) -> None:
        reply: dict[str, Any]
        try:
            reply = {"scores": await self._adapter.play(**json.loads(request))}
        except Failed as error:
            reply = {"error": str(error)}
        except Exception:  # noqa: BLE001 (reported to the run)
            reply = {"error": traceback.format_exc()}
        writer.write(json.dumps(reply).encode() + b"\n")


def play() -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        adapter = load(json.loads(control.recv(1 << 20)))
        asyncio.run(Player(adapter).serve(control))
    except Exception:
        control.send(traceback.format_exc()[-4000:].encode(errors="replace"))
        raise


if sys.argv[1] == "list":
    list_rows(lambda job: rows_of(list(load(job).tasks(job))))
else:
    play()
