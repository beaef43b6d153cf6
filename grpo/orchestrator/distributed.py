"""Keeps the ranks under torchrun together: rank 0 leads, the others follow, and one that fails or stops ends them all.

Each rank renews a short entry in the rendezvous store twice a second. That is its heartbeat, and also how it reports
an error or a signal, and that it is leaving.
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
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from grpo.config import SupervisorConfig
from grpo.config.root import Config
from grpo.errors import InputError, RunError, shorten
from grpo.learner.distributed.ranks import Channel, Guard, Ranks
from grpo.orchestrator.engines import learner_loader
from grpo.storage.paths import RunPaths
from grpo.supervisor import Heartbeat, Stop, Supervisor, Thread, clock
from grpo.supervisor.thread import Detached

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.5
_MOST_SILENT_SECONDS = 120  # or half of the stall time-out
_SUSPECT_SECONDS = 2.0  # once something has gone wrong, this much silence tells whose fault it is
_SIGNALLED_SECONDS = 10.0  # torchrun signals all ranks when one has died
# Between nodes, a cut of 10 s can silence TCP for 21 s, as its pauses double. torchrun kills 30 s after its signal.
_SIGNALLED_SECONDS_BETWEEN_NODES = 25.0


class _Heartbeats:
    """Joins the other ranks, publishes this one's state, and follows theirs. Every call blocks on the store."""

    def __init__(self, limits: SupervisorConfig, guard: Guard = contextlib.nullcontext) -> None:
        self._patience = max(min(limits.stall_timeout / 2, _MOST_SILENT_SECONDS), _SUSPECT_SECONDS)
        # Joining does not time out by itself before the run's own bounds have named the cause.
        longest_limit = max(limits.model_dump().values())
        self.ranks, self._store = Ranks.join(longest_limit + 60, guard)
        self._spans_nodes = self.ranks.on_this_node < self.ranks.size
        self.own: dict[str, Any] = {"who": f"Rank {self.ranks.rank} (process {os.getpid()} on {socket.gethostname()})"}
        self.states: dict[int, dict[str, Any]] = {}  # what the other ranks have published as their `own`
        self._others = range(1, self.ranks.size) if self.ranks.rank == 0 else [0]  # a follower hears only rank 0
        self._heard = {rank: Heartbeat(longest_gap=_BEAT_SECONDS) for rank in self._others}
        self._beats = itertools.count()
        self.publish()
        self.ranks.gather(None)  # now everyone has a state to read

    def publish(self) -> None:
        state = self.own | {"beat": next(self._beats)}
        self._store.set(f"state/{self.ranks.rank}", json.dumps(state))

    def beat(self) -> None:
        try:
            self.publish()
            states = self._store.multi_get([f"state/{rank}" for rank in self._others])
        except torch.distributed.DistError as error:
            cause = str(error).partition("\n")[0]
            raise RunError(f"The ranks' store is gone, as when torchrun is killed or its node lost: {cause}") from error
        for rank, state in zip(self._others, map(json.loads, states), strict=True):
            self._heard[rank].note(heard=state != self.states.get(rank))
            self.states[rank] = state

    @property
    def others_have_left(self) -> bool:
        return bool(self.states) and all(state.get("left") for state in self.states.values())

    @property
    def others_have_left_or_are_silent(self) -> bool:
        silent = {rank for rank, heartbeat in self._heard.items() if heartbeat.silent_seconds >= _SUSPECT_SECONDS}
        return bool(self.states) and all(state.get("left") or rank in silent for rank, state in self.states.items())

    def patience(self, is_stopping: bool) -> float:
        """Returns the seconds for which another rank may be silent."""
        if not is_stopping:
            return self._patience
        return _SIGNALLED_SECONDS_BETWEEN_NODES if self._spans_nodes else _SIGNALLED_SECONDS

    def silent_for(self, seconds: float) -> RunError | None:
        """Returns an error that names a rank which has been silent for so long without having left, if any has."""
        for rank, heartbeat in self._heard.items():
            if heartbeat.silent_seconds >= seconds and not self.states[rank].get("left"):
                fate = "has died, is stopped or is cut off" if self._spans_nodes else "has died or is stopped"
                return RunError(
                    f"{self.states[rank]['who']} {fate}. Look at torchrun's output, and on that "
                    "node for a kill by the kernel, as when memory runs out."
                )
        return None


class _Leader:
    """Listens on rank 0 to the other ranks, and ends the run when one of them fails, stops or falls silent."""

    def __init__(self, supervisor: Supervisor, limits: SupervisorConfig, thread: Thread) -> None:
        """Blocks until the other ranks have joined."""
        self._supervisor = supervisor
        self._thread = thread
        self._heartbeats = _Heartbeats(limits, self._guard)
        self.ranks = self._heartbeats.ranks

    async def listen(self) -> None:
        heartbeats = self._heartbeats
        beats_since_error = 0
        while True:
            try:
                await self._thread.call(heartbeats.beat)
            except RunError as error:
                self._abort(error)
            for state in heartbeats.states.values():
                if state.get("stop"):
                    self._supervisor.request_stop(Stop(*state["stop"]))
            failed = next((state for state in heartbeats.states.values() if state.get("error")), None)
            if failed:
                beats_since_error += 1
            patience = heartbeats.patience(is_stopping=bool(self._supervisor.stop))
            # Wait before reporting a rank's error, as it may be the result of another's death.
            if failed and beats_since_error * _BEAT_SECONDS > _SUSPECT_SECONDS:
                reported = RunError(f"{failed['who']} failed.\n{failed['error']}")
                self._abort(heartbeats.silent_for(_SUSPECT_SECONDS) or reported)
            elif silent := heartbeats.silent_for(patience):
                self._abort(silent)
            await asyncio.sleep(_BEAT_SECONDS)

    async def wait_for_all_to_leave(self) -> None:
        """Tells the other ranks to leave, and makes sure that a stop which a death caused does not look orderly."""
        heartbeats = self._heartbeats
        supervisor = self._supervisor
        failure = supervisor.failure and shorten(supervisor.failure.summary["message"], 2000)
        heartbeats.own |= {"left": True, "stalled": supervisor.stalled, "failure": failure}
        try:
            async with clock.timeout(2 * _SUSPECT_SECONDS):
                while not heartbeats.others_have_left:
                    await self._thread.call(heartbeats.beat)
                    # The store ends with this node's ranks, and the other nodes have yet to read the cause there.
                    if supervisor.failure and heartbeats.others_have_left_or_are_silent:
                        break
                    silent = heartbeats.silent_for(_SUSPECT_SECONDS)
                    if silent and supervisor.stop:
                        supervisor.fail("ranks", silent)
                    await asyncio.sleep(_BEAT_SECONDS)
        except (TimeoutError, RunError) as error:  # the store may be on a node that has left
            log.debug("Not every rank was heard to leave: %r", error)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Aborts the run on an error in the ranks' joint work, after a wait that shows whether a rank has died."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, InputError):
                time.sleep(_SUSPECT_SECONDS + 2 * _BEAT_SECONDS)
            self._abort(self._heartbeats.silent_for(_SUSPECT_SECONDS) or error)
            raise

    def _abort(self, error: Exception) -> None:
        """Ends the run unsaved: a checkpoint needs every rank's shard, and no rank waiting in a collective."""
        if not self._heartbeats.own.get("left") and not self._supervisor.aborted:
            self._supervisor.fail("ranks", error)
            self._supervisor.abort()


@contextlib.asynccontextmanager
async def leading(limits: SupervisorConfig, supervisor: Supervisor) -> AsyncIterator[Ranks]:
    async with Thread("ranks") as thread:
        leader = await thread.call(_Leader, supervisor, limits, thread)
        try:
            async with supervisor.service("ranks", leader.listen()):
                yield leader.ranks
        finally:
            await leader.wait_for_all_to_leave()


def _run_commands(heartbeats: _Heartbeats, channel: Channel) -> None:
    """Does what rank 0 commands, until an error, which it leaves for rank 0 to report."""
    try:
        while True:
            heartbeats.ranks.run_next_command(channel)
    except BaseException:  # noqa: BLE001 (reported to rank 0)
        heartbeats.own["error"] = traceback.format_exc().rstrip()[-8000:]


async def follow(config: Config, supervisor: Supervisor, stack: contextlib.AsyncExitStack) -> None:
    """Serves rank 0 until it has left. It raises only if rank 0 is lost, or to give another node the run's failure."""
    thread = await stack.enter_async_context(Thread("ranks"))
    with supervisor.starting("Joining the other ranks"):
        heartbeats = await supervisor.run("ranks", thread.call(_Heartbeats, config.supervisor))
    if not heartbeats:
        return
    transformers.logging.disable_progress_bar()  # as rank 0 does when it opens the model
    heartbeats.ranks.register(learner_loader(heartbeats.ranks))
    for channel in heartbeats.ranks.groups:  # nothing waits for these, so this rank is gone before the store is
        Detached(channel).start(partial(_run_commands, heartbeats, channel))
    with supervisor.watch.phase("Following rank 0", "", math.inf):
        await _beat_until_the_leader_leaves(heartbeats, supervisor, thread)
        if heartbeats.states[0]["stalled"]:
            await thread.call(_write_stacks, RunPaths(config.run.dir).stacks_of(heartbeats.ranks.rank))
        heartbeats.own["left"] = True
        with contextlib.suppress(torch.distributed.DistError):  # rank 0 does not wait long for this
            await thread.call(heartbeats.publish)
    leader = heartbeats.states[0]
    if leader["failure"] and _local_rank() == 0:
        raise RunError(f"{leader['who']} has ended the run. {leader['failure']}")


async def _beat_until_the_leader_leaves(heartbeats: _Heartbeats, supervisor: Supervisor, thread: Thread) -> None:
    while not heartbeats.others_have_left:
        await asyncio.sleep(_BEAT_SECONDS)
        stop = supervisor.stop
        if stop:
            heartbeats.own["stop"] = (stop.reason, stop.exit_code)
        patience = heartbeats.patience(is_stopping=bool(stop))
        is_on_node_0 = heartbeats.ranks.rank == _local_rank()
        try:
            async with clock.timeout(math.inf if is_on_node_0 else patience):  # TCP would wait for ever
                await thread.call(heartbeats.beat)
        except TimeoutError:
            raise RunError(
                f"The learner's first node, {os.environ['MASTER_ADDR']}, has not answered for {patience:g} s: "
                "it is lost, or this node is cut off from it. Start the run again on every node, and it resumes."
            ) from None
        if silent := heartbeats.silent_for(patience):
            raise silent


def _local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


def _write_stacks(path: Path) -> None:
    with path.open("w") as file:
        faulthandler.dump_traceback(file)
