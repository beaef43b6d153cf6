"""Sends a run's metrics files to TensorBoard or W&B, from where the last start left off. It runs in a child process.

After a resume or a rollback, a run takes some steps again. TensorBoard forgets those, and gets the new ones. W&B can't
forget, so it keeps the ones that it has, and no step goes to it twice.
"""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import time
from pathlib import Path
from typing import Any

from grpo.service.history import columns, nest_by_set
from grpo.storage import disk
from grpo.storage.lines import Line, Tail
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import read_status

_POLL_SECONDS = 1.0
_NOTHING = -1  # as the last step that was sent, since an evaluation may be of step 0


def _scalars(line: Line) -> dict[str, float]:
    return {name: values[0] for name, values in columns([line])}


def _step_in(file: Path, default: int) -> int:
    return int(file.read_text()) if file.exists() else default


class _TensorBoard:
    """Writes event files."""

    def __init__(self, paths: RunPaths, _: dict[str, Any]) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(paths.sink_progress("tensorboard").parent))

    def go_back(self, kept_step: int, sent_step: int) -> int:
        """Learns that the run has kept no step after `kept_step`. Returns the last step that it needs no more."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        last = min(kept_step, sent_step)
        # TensorBoard then forgets what it has from this event's step on.
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=last + 1, session_log=start))
        return last

    def write(self, lines: list[Line]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for line in lines:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in _scalars(line).items()]
            self._writer.add_event(Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values)))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WandB:
    """Logs to one W&B run, for as long as the training goes on from a checkpoint."""

    def __init__(self, paths: RunPaths, spec: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = paths.sink_run_id("wandb")
        progress_file = paths.sink_progress("wandb")
        # From step 0 it is another training, maybe with another config.
        starts_over = not spec["step"] and _step_in(progress_file, _NOTHING) != _NOTHING
        if starts_over or not id_file.exists():
            disk.replace_file(progress_file, str(_NOTHING))
            disk.replace_file(id_file, secrets.token_hex(6))
        self._run = wandb.init(
            project=spec["project"],
            name=os.environ.get("WANDB_NAME") or paths.root.name,
            id=id_file.read_text(),
            resume="allow",
            dir=paths.root,
            config=spec["settings"],
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, x_disable_meta=True),
        )
        # An evaluation may end after the next step, and W&B's own step can't go back.
        self._run.define_metric("*", step_metric="step")
        # A kill may have cut off the upload of the last steps. Only the server knows, and it sends its summary.
        summary: Any = self._run.summary if self._run.resumed else {}
        self._arrived_step = summary.get("step")

    def go_back(self, _: int, sent_step: int) -> int:
        if self._arrived_step is not None:
            sent_step = min(sent_step, int(self._arrived_step))
            self._arrived_step = None
        return sent_step

    def write(self, lines: list[Line]) -> None:
        for line in lines:
            self._run.log({"step": line["step"], **_scalars(line)})

    def close(self) -> None:
        self._run.finish()


_SINKS: dict[str, type[_TensorBoard | _WandB]] = {"tensorboard": _TensorBoard, "wandb": _WandB}


class _Feed:
    """Gives a sink the lines that it has not had yet, and keeps in files how far it has got."""

    def __init__(self, paths: RunPaths, name: str, sink: _TensorBoard | _WandB, start_step: int) -> None:
        self._paths = paths
        self._sink = sink
        self._step_file = paths.sink_progress(name)
        self._evaluation_file = paths.sink_evaluation_progress(name)
        self._sent_step = _step_in(self._step_file, _NOTHING)
        # An evaluation is written after its step, so it is counted apart.
        self._sent_evaluation = _step_in(self._evaluation_file, self._sent_step)
        self.go_back(start_step)

    def go_back(self, step: int) -> None:
        """Follows the run to this step, as it starts and after a rollback."""
        kept_step = step or _NOTHING  # at step 0 the run keeps no evaluation either
        self._sent_step = self._sink.go_back(kept_step, self._sent_step)
        self._sent_evaluation = min(self._sent_evaluation, self._sent_step)
        self._metrics = Tail(self._paths.metrics, self._sent_step + 1)
        self._evaluations = Tail(self._paths.eval_scores, self._sent_evaluation + 1)
        self._save_progress()

    def send_up_to(self, step: int, is_running: bool, channel: socket.socket) -> None:
        """Sends the new lines a chunk at a time, with a heartbeat to the run for each chunk."""
        while True:
            steps = [line for line in self._metrics.read(step) if line["step"] > self._sent_step]
            self._sent_step = steps[-1]["step"] if steps else max(self._sent_step, 0)
            # At step 0 the folder may still hold an earlier start's evaluation, which the run is about to remove.
            evaluations = self._new_evaluations(min(step, self._sent_step)) if step or is_running else []
            with contextlib.suppress(BlockingIOError):  # the socket is full of unread heartbeats
                channel.send(b".", socket.MSG_DONTWAIT)
            if not steps and not evaluations:
                return
            self._sink.write(sorted(steps + evaluations, key=lambda line: line["step"]))
            self._save_progress()

    def _new_evaluations(self, last_step: int) -> list[Line]:
        new = []
        while lines := self._evaluations.read(last_step):
            new += [nest_by_set(line) for line in lines if line["step"] > self._sent_evaluation]
        if new:
            self._sent_evaluation = new[-1]["step"]
        return new

    def _save_progress(self) -> None:
        disk.replace_file(self._evaluation_file, str(self._sent_evaluation), durable=False)
        disk.replace_file(self._step_file, str(self._sent_step), durable=False)


def follow_run(channel: socket.socket, name: str, spec_json: str) -> None:
    """Is the process's main function. When the run closes the channel, it sends what is left and returns."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process; the run says when to finish
    spec = json.loads(spec_json)
    paths = RunPaths(spec["run_dir"])
    paths.sink_progress(name).parent.mkdir(exist_ok=True)
    rollbacks_seen = spec["rollbacks"]
    with contextlib.closing(_SINKS[name](paths, spec)) as sink:
        feed = _Feed(paths, name, sink, spec["step"])
        while True:
            closed, _, _ = select.select([channel], [], [], _POLL_SECONDS)
            status = read_status(paths.root)
            for rollback in status["rollbacks"][rollbacks_seen:]:
                feed.go_back(rollback["to_step"])
            rollbacks_seen = len(status["rollbacks"])
            feed.send_up_to(status["step"], status["state"] != "starting", channel)
            if closed:
                return
