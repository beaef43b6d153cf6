"""A run under torchrun: rank 0 leads, the others follow, and one that fails, dies or stops ends them all.

Each rank keeps a short word in the rendezvous store, and renews it twice a second. That is its pulse, and also
how it reports an error or a signal, and that it is leaving.
"""

import asyncio
import contextlib
import faulthandler
import itertools
import json
import logging
import math
import os
import socket
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import torch

from grpo.config.root import Config
from grpo.errors import InputError, RunError
from grpo.learner.distributed.ranks import Channel, Ranks
from grpo.learner.learner import Learner
from grpo.orchestrator.build import load_learner
from grpo.supervisor import Stop, Supervisor, Thread

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
_MOST_SILENT_SECONDS = 120  # or half of the stall time-out
_SUSPECT_SECONDS = 2.0  # once something has gone wrong, this much silence tells whose fault it is
_SIGNALLED_SECONDS = 10.0  # torchrun signals all ranks when one has died


class _Pulses:
    """Silence is counted in our own beats, so that a job that was suspended as a whole has none."""

    def __init__(self, config: Config) -> None:
        limits = config.supervisor
        self.patience = max(min(limits.stall_timeout / 2, _MOST_SILENT_SECONDS), _SUSPECT_SECONDS)
        # No collective times out by itself before the run's own bounds have named the cause.
        self.ranks, self._store = Ranks.join(max(limits.model_dump().values()) + 60)
        self.own: dict[str, Any] = {"who": f"Rank {self.ranks.rank} (process {os.getpid()} on {socket.gethostname()})"}
        self.words: dict[int, dict[str, Any]] = {}
        self.silence: Counter[int] = Counter()  # in beats
        self._others = [0] if self.ranks.rank else range(1, self.ranks.size)
        self._beats = itertools.count()
        self.speak()
        self.ranks.gather(None)  # now everyone has a word to read

    def speak(self) -> None:
        self._store.set(f"word/{self.ranks.rank}", json.dumps(self.own | {"beat": next(self._beats)}))

    def beat(self) -> None:
        try:
            self.speak()
            words = self._store.multi_get([f"word/{rank}" for rank in self._others])
        except torch.distributed.DistError as error:
            raise RunError(f"The ranks' store is gone, as when torchrun is killed or its node lost: {error}") from error
        for rank, word in zip(self._others, map(json.loads, words), strict=True):
            self.silence[rank] = self.silence[rank] + 1 if word == self.words.get(rank) else 0
            self.words[rank] = word

    def silent_for(self, seconds: float) -> RunError | None:
        for rank, beats in self.silence.copy().items():
            if beats * _BEAT_SECONDS >= seconds and not self.words[rank].get("left"):
                return RunError(
                    f"{self.words[rank]['who']} has died or is stopped. Look at torchrun's output, and on that "
                    "node for a kill by the kernel, as when memory runs out."
                )
        return None


class _Leader:
    def __init__(self, supervisor: Supervisor, pulses: _Pulses, thread: Thread) -> None:
        self._supervisor, self._pulses, self._thread = supervisor, pulses, thread
        pulses.ranks.guard = self._guard

    async def listen(self) -> None:
        pulses, beats_since_error = self._pulses, 0
        while True:
            try:
                await self._thread.call(pulses.beat)
            except RunError as error:
                self._break_up(error)
            for word in pulses.words.values():
                if word.get("stop"):
                    self._supervisor.request_stop(Stop(*word["stop"]))
            failed = next((word for word in pulses.words.values() if word.get("error")), None)
            beats_since_error += bool(failed)
            if failed and beats_since_error * _BEAT_SECONDS > _SUSPECT_SECONDS:  # it may be the echo of a death
                own = RunError(f"{failed['who']} failed.\n{failed['error']}")
                self._break_up(pulses.silent_for(_SUSPECT_SECONDS) or own)
            elif silent := pulses.silent_for(_SIGNALLED_SECONDS if self._supervisor.stop else pulses.patience):
                self._break_up(silent)
            await asyncio.sleep(_BEAT_SECONDS)

    async def dismiss(self) -> None:
        """A stop that a rank's death brought about must not pass for an orderly one."""
        pulses, supervisor = self._pulses, self._supervisor
        pulses.own |= {"left": True, "stalled": supervisor.stalled}
        try:
            async with asyncio.timeout(2 * _SUSPECT_SECONDS):
                while not pulses.words or not all(word.get("left") for word in pulses.words.values()):
                    await self._thread.call(pulses.beat)
                    if supervisor.failure:
                        break
                    if supervisor.stop and (silent := pulses.silent_for(_SUSPECT_SECONDS)):
                        supervisor.fail("ranks", silent)
                    await asyncio.sleep(_BEAT_SECONDS)
        except (TimeoutError, RunError) as error:  # the store may be on a node that has left
            log.debug("Not every rank was heard to leave: %r", error)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, InputError):
                time.sleep(_SUSPECT_SECONDS + 2 * _BEAT_SECONDS)
            self._break_up(self._pulses.silent_for(_SUSPECT_SECONDS) or error)
            raise

    def _break_up(self, error: Exception) -> None:
        """Nothing can be saved without every rank's slice, nor while ranks wait in a collective."""
        if not self._pulses.own.get("left") and not self._supervisor.aborted:
            self._supervisor.fail("ranks", error)
            self._supervisor.abort()


@contextlib.asynccontextmanager
async def leading(config: Config, supervisor: Supervisor) -> AsyncIterator[Ranks]:
    async with Thread("ranks") as thread:
        pulses = await thread.call(_Pulses, config)
        leader = _Leader(supervisor, pulses, thread)
        try:
            async with supervisor.service("ranks", leader.listen()):
                yield pulses.ranks
        finally:
            await leader.dismiss()


class _Follower:
    def __init__(self, pulses: _Pulses) -> None:
        self._pulses = pulses
        self._learner: Learner | None = None

    def obey(self, channel: Channel) -> None:
        """Ends only by an error, which is rank 0's to report."""
        ranks = self._pulses.ranks
        try:
            while True:
                name, arguments = ranks.next_command(channel)
                if torch.cuda.is_available():  # not earlier: it is rank 0 that explains a lack of GPUs
                    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
                if name == load_learner.__name__:
                    self._learner = load_learner(ranks, *arguments)
                else:
                    getattr(self._learner, name)(*arguments)
        except Exception:  # noqa: BLE001 (reported to rank 0)
            self._pulses.own["error"] = traceback.format_exc().rstrip()[-8000:]


async def follow(config: Config, supervisor: Supervisor, stack: contextlib.AsyncExitStack) -> None:
    """Returns when rank 0 has left. It raises only if rank 0 is lost, and so can't say what happened."""
    thread, learner, disk = [await stack.enter_async_context(Thread(name)) for name in ("ranks", "learner", "disk")]
    with supervisor.starting("Meeting the other ranks"):
        pulses = await supervisor.run("ranks", thread.call(_Pulses, config))
    if not pulses:
        return
    follower = _Follower(pulses)
    supervisor.spawn("learner", learner.call(follower.obey, "learner"))
    supervisor.spawn("disk", disk.call(follower.obey, "disk"))
    with supervisor.watch.phase("Following rank 0", "", math.inf):
        while not pulses.words.get(0, {}).get("left"):
            await asyncio.sleep(_BEAT_SECONDS)
            if stop := supervisor.stop:
                pulses.own["stop"] = stop.reason, stop.exit_code
            await thread.call(pulses.beat)
            if silent := pulses.silent_for(_SIGNALLED_SECONDS if stop else pulses.patience):
                raise silent
        if pulses.words[0]["stalled"]:
            await thread.call(_write_stacks, Path(config.run.dir, "logs", f"stacks-rank-{pulses.ranks.rank}.txt"))
        pulses.own["left"] = True
        with contextlib.suppress(torch.distributed.DistError):  # after a failure, rank 0 does not wait for this
            await thread.call(pulses.speak)


def _write_stacks(path: Path) -> None:
    with path.open("w") as file:
        faulthandler.dump_traceback(file)
