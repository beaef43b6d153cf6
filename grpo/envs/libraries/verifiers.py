"""Is the agent that `agent.use: verifiers` stands for. It runs, confined, in the processes that async agents share.

Each of those starts one player: the library's Python, with the environment loaded. The player is handed a connection
for each episode, and gives the episode up when that connection closes.
"""

import asyncio
import json
import socket
import subprocess
import tempfile
from typing import Any

from grpo.config.libraries import VerifiersArgs
from grpo.data.libraries import launch
from grpo.envs.agents import neighbours
from grpo.supervisor import clock

_BLOCKED_SECONDS = 120  # after which a player that takes no new episode is replaced
_MOST_BYTES = 16 << 20  # of a reply


class EpisodeFailed(Exception):
    """Carries the error with which the library has ended an episode."""


class _Player:
    """Keeps one process of the library's Python running."""

    def __init__(self, args: VerifiersArgs) -> None:
        self._args = args
        self._starting = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None  # noqa: TID251
        self._control = socket.socket(socket.AF_UNIX)

    async def play(self, episode: dict[str, Any]) -> dict[str, Any]:
        async with self._starting:
            if not self._process or self._process.poll() is not None:
                await self._start()
        process = self._process
        assert process
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=_MOST_BYTES)
        try:
            async with clock.timeout(_BLOCKED_SECONDS):
                with theirs:
                    await self._hand_over(theirs)
                writer.write(json.dumps(episode).encode() + b"\n")
                await reader.readline()  # an empty line says that it has begun
            reply = await reader.readline()
        except TimeoutError:
            process.kill()
            raise EpisodeFailed(f"Its Python was blocked for {_BLOCKED_SECONDS} s, and is started again.") from None
        finally:
            writer.close()
        if not reply:
            raise EpisodeFailed("Its Python ended during the episode. The agent's log has what that printed.")
        result: dict[str, Any] = json.loads(reply)
        return result

    async def _hand_over(self, connection: socket.socket) -> None:
        while True:
            try:
                socket.send_fds(self._control, [b"."], [connection.fileno()])
                return
            except BlockingIOError:  # hundreds of others wait before it
                await asyncio.sleep(clock.POLL_SECONDS)

    async def _start(self) -> None:
        self._control.close()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        home = tempfile.mkdtemp(prefix="verifiers-")  # it keeps its folders there, and finds no login of the user's
        variables = launch.variables() | {"HOME": home, "TMPDIR": home}
        command = launch.command(self._args.python, "grpo_verifiers", "play")
        with theirs, neighbours.for_the_whole_process():
            process = subprocess.Popen(command, stdin=theirs.fileno(), env=variables)  # noqa: ASYNC220, TID251
        try:
            self._control.send(json.dumps(self._args.model_dump(), default=str).encode())
            self._control.setblocking(False)
            report = await asyncio.get_running_loop().sock_recv(self._control, 1 << 16)
            if report != b"ready":
                cause = report.decode(errors="replace") or "its Python ended. The agent's log has what that printed."
                raise EpisodeFailed(f"{self._args.name} does not load in the sandbox: {cause}")
        except BaseException:
            process.kill()
            process.wait()
            raise
        self._process = process


_players: dict[str, _Player] = {}


async def play(
    base_url: str, api_key: str, model: str, task_data: str, args: dict[str, Any], weighted_by_the_user: list[str]
) -> dict[str, float]:
    """Plays one of the environment's tasks, and returns the rewards that count or that agent.weights names."""
    key = json.dumps(args, sort_keys=True, default=str)
    if key not in _players:
        _players[key] = _Player(VerifiersArgs(**args))
    result = await _players[key].play({"base_url": base_url, "api_key": api_key, "model": model, "task": task_data})
    if "error" in result:
        raise EpisodeFailed(result["error"])
    rewards = {}
    for name, (score, weight) in result["scores"].items():
        if name in weighted_by_the_user:
            rewards[name] = score
        elif weight:
            rewards[name] = score * weight
    return rewards
