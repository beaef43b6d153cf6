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


@contextlib.contextmanager
def _tensorboard(paths: RunPaths, first_step: int, _: dict[str, Any]) -> Iterator[Write]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def write(lines: list[Line]) -> None:
        for line in lines:
            values = [Summary.Value(tag=name, simple_value=value) for name, (value,) in columns([line])]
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
            run.log({"step": line["step"], **{name: value for name, (value,) in columns([line])}})

    if not (id_file := paths.sink_run_id("wandb")).exists():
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


def follow_run(channel: socket.socket, sink: str, spec_json: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process; the run says when to finish
    spec = json.loads(spec_json)
    paths = RunPaths(spec["run_dir"])
    (progress_file := paths.sink_progress(sink)).parent.mkdir(exist_ok=True)
    sent = min(int(progress_file.read_text()), spec["step"]) if progress_file.exists() else 0
    # Send the last step again, since its evaluation may have been written after it was sent.
    metrics, evaluations = Tail(paths.metrics, sent), Tail(paths.eval_scores, sent)
    disk.replace_file(progress_file, str(sent))
    with {"tensorboard": _tensorboard, "wandb": _wandb}[sink](paths, sent, spec) as write:
        while True:
            ending = bool(select.select([channel], [], [], _POLL_SECONDS)[0])
            step = read_status(paths.root)["step"]
            while True:
                if lines := metrics.read(step):
                    sent = lines[-1]["step"]
                lines += map(nest_by_set, evaluations.read(sent))
                with contextlib.suppress(BlockingIOError):  # the socket is full of unread heartbeats
                    channel.send(b".", socket.MSG_DONTWAIT)
                if not lines:
                    break
                write(sorted(lines, key=lambda line: line["step"]))
                disk.replace_file(progress_file, str(sent), durable=False)
            if ending:
                return
