"""Sends a run's metrics files to TensorBoard or W&B, from where the last start left off. It runs in a child process."""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from grpo.service.history import columns, nest_by_set
from grpo.storage import disk
from grpo.storage.lines import Line, Tail
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import read_status

Write = Callable[[list[Line]], None]

_POLL_SECONDS = 1.0


def _scalars(line: Line) -> dict[str, float]:
    return {name: values[0] for name, values in columns([line])}


@contextlib.contextmanager
def _tensorboard(paths: RunPaths, first_step: int, _: dict[str, Any]) -> Iterator[Write]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def write(lines: list[Line]) -> None:
        for line in lines:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in _scalars(line).items()]
            writer.add_event(Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values)))
        writer.flush()

    with contextlib.closing(EventFileWriter(str(paths.sink_progress("tensorboard").parent))) as writer:
        # TensorBoard then forgets what earlier files have from this step on.
        writer.add_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))
        yield write


@contextlib.contextmanager
def _wandb(paths: RunPaths, _: int, spec: dict[str, Any]) -> Iterator[Write]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def write(lines: list[Line]) -> None:
        for line in lines:
            run.log({"step": line["step"], **_scalars(line)})

    id_file = paths.sink_run_id("wandb")
    if not id_file.exists():
        disk.replace_file(id_file, secrets.token_hex(6))
    with wandb.init(
        project=spec["project"],
        name=os.environ.get("WANDB_NAME") or paths.root.name,
        id=id_file.read_text(),
        resume="allow",
        dir=paths.root,
        config=spec["settings"],
        settings=wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True),
    ) as run:
        # W&B's own step can't go back, and would drop the steps that a resume takes again.
        run.define_metric("*", step_metric="step")
        yield write


_SINKS = {"tensorboard": _tensorboard, "wandb": _wandb}


class _Feed:
    """Reads the lines that a sink has not had yet, and keeps in a file how far the sink has got."""

    def __init__(self, paths: RunPaths, sink: str, start_step: int) -> None:
        self._progress_file = paths.sink_progress(sink)
        self._progress_file.parent.mkdir(exist_ok=True)
        self.sent_step = 0
        if self._progress_file.exists():
            self.sent_step = min(int(self._progress_file.read_text()), start_step)
        # Send the last step again, since its evaluation may have been written after it was sent.
        self._metrics = Tail(paths.metrics, self.sent_step)
        self._evaluations = Tail(paths.eval_scores, self.sent_step)
        disk.replace_file(self._progress_file, str(self.sent_step))

    def send_up_to(self, step: int, write: Write, channel: socket.socket) -> None:
        """Sends the new lines a chunk at a time, with a heartbeat to the run for each chunk."""
        while True:
            lines = self._metrics.read(step)
            if lines:
                self.sent_step = lines[-1]["step"]
            lines += [nest_by_set(line) for line in self._evaluations.read(self.sent_step)]
            with contextlib.suppress(BlockingIOError):  # the socket is full of unread heartbeats
                channel.send(b".", socket.MSG_DONTWAIT)
            if not lines:
                return
            write(sorted(lines, key=lambda line: line["step"]))
            disk.replace_file(self._progress_file, str(self.sent_step), durable=False)


def follow_run(channel: socket.socket, sink: str, spec_json: str) -> None:
    """Is the process's main function. When the run closes the channel, it sends what is left and returns."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process; the run says when to finish
    spec = json.loads(spec_json)
    paths = RunPaths(spec["run_dir"])
    feed = _Feed(paths, sink, spec["step"])
    with _SINKS[sink](paths, feed.sent_step, spec) as write:
        while True:
            closed, _, _ = select.select([channel], [], [], _POLL_SECONDS)
            feed.send_up_to(read_status(paths.root)["step"], write, channel)
            if closed:
                return
