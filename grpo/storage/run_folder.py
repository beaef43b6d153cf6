"""Holds the run folder's lock, keeps its status, and writes its records in an order that survives a kill."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import psutil

from grpo import migrations
from grpo.errors import InputError, RunError
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoint
from grpo.storage.episode_writer import EpisodeWriter
from grpo.storage.lines import Line, all_lines, as_text, parse_line
from grpo.storage.paths import RunPaths
from grpo.supervisor.masking import masked
from grpo.types import Group

log = logging.getLogger(__name__)

_RESERVE_BYTES = 1 << 16
LIVE = ("starting", "running", "paused")
HEARTBEAT_SECONDS = 5
_SILENT_SECONDS = 60  # a shared file system may show a write half a minute late


class RunFolder:
    """Holds the folder's lock while it is entered. Entering reads the last status, and changes nothing."""

    def __init__(self, path: Path, save_tokens: bool) -> None:
        self.path = path
        self.paths = RunPaths(path)
        self.previous_status: dict[str, Any] = {}
        self.status: dict[str, Any] = {}
        self.loss: RunError | None = None  # once it is known that the folder is gone
        self._episode_writer = EpisodeWriter(self.paths, save_tokens)
        self._released = False
        self._has_metrics = False
        self._writing_status = threading.Lock()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            try:
                self.previous_status = self._read_status()  # first, to leave a folder that is no run's untouched
                self.paths.logs.mkdir(parents=True, exist_ok=True)
                self._lock(stack)
                self.previous_status = self._read_status()
            except OSError as error:
                raise InputError(f"run.dir: can't use {self.path}: {error.strerror}. Set another run.dir.") from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._released = True
        with self._stack:
            self.paths.reserved_space.unlink(missing_ok=True)

    def check_still_ours(self) -> None:
        """Raises once the lock is released, or the folder is gone. Either way a write could meet another run."""
        if self._released:
            raise RunError(f"The run has let go of {self.path}.")
        if self.is_gone():
            raise RunError(str(self.loss))

    def is_gone(self) -> bool:
        """Says whether the folder was deleted or moved, even if another has taken its place."""
        if self.loss or self._released:
            return bool(self.loss)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat(self.paths.lock.stat(), os.fstat(self._lock_file.fileno())):
                return False
        self.loss = RunError(
            f"{self.path} was deleted or moved while the run used it, so nothing more can be saved. "
            "If it was moved, set run.dir to where it is now."
        )
        return True

    def begin(self, step: int, steps: int, epochs: float | None = None, resumes: bool = False) -> None:
        earlier = self.previous_status
        self.status = {
            "format": migrations.FORMAT,
            "state": "starting",
            "step": step,
            "steps": steps,
            "epochs": epochs,
            "rollbacks": earlier["rollbacks"] if resumes and earlier else [],
            "lr_before_rollbacks": earlier["lr_before_rollbacks"] if resumes and earlier else None,
            "checkpoint_step": step or None,
            "stop_reason": None,
            "url": None,
            "best_step": earlier.get("best_step") if step else None,
            "warnings": warnings_up_to(step, earlier) if resumes and earlier else [],
            "recent_warnings": earlier["recent_warnings"] if resumes and earlier else [],
        }
        self.update_status(host=socket.gethostname(), pid=os.getpid(), process_space=_process_space())
        self.paths.reserved_space.write_bytes(os.urandom(_RESERVE_BYTES))

    def update_status(self, **changes: Any) -> None:
        with self._writing_status:
            if self.status["state"] not in LIVE:
                return  # a write that was stuck must not undo the final status
            if self.is_gone():
                raise RunError(str(self.loss))
            for key in ("warnings", "recent_warnings"):
                if key in changes:
                    changes[key] = masked(changes[key])
            self.status |= {**changes, "updated": datetime.now(UTC).isoformat(timespec="seconds")}
            if self.status["state"] not in LIVE:
                self.paths.reserved_space.unlink(missing_ok=True)  # so that even a full disk takes the final status
            disk.replace_file(self.paths.status, json.dumps(self.status, indent=1) + "\n")

    def rewind(self, step: int, config: str, checkpoint: Checkpoint | None = None) -> list[dict[str, Any]]:
        """Forgets the steps after this one, which the run will take again, and saves its config.

        Returns the evaluations that are kept. At step 0 none is, as the config may be a new one.
        """
        disk.replace_file(self.paths.config, config)
        self.paths.episodes.mkdir(exist_ok=True)
        last_kept = step or -1
        for file in self.paths.episodes_after(last_kept):
            file.unlink()
        rescued_line = self._restore_rescued(step, checkpoint) if checkpoint else b""
        self._rewind_metrics(step, rescued_line)
        return self._rewind_evaluations(last_kept, checkpoint)

    def _restore_rescued(self, step: int, checkpoint: Checkpoint) -> bytes:
        """Puts back the episodes that `rescue_step` kept in the checkpoint, and returns its line of metrics, if any."""
        metrics_file, episodes_file = self.paths.rescued_in(checkpoint.folder)
        line = metrics_file.read_bytes() if metrics_file.exists() else b""
        if line and episodes_file.exists():
            shutil.copyfile(episodes_file, self.paths.episodes_of(step))
        return line

    def _rewind_metrics(self, step: int, rescued_line: bytes) -> None:
        last_kept = step - 1 if rescued_line else step
        with self.paths.metrics.open("a+b") as metrics:
            metrics.seek(0)
            kept_bytes = 0
            for text in metrics:
                line = parse_line(text)
                if line and line["step"] <= last_kept:
                    kept_bytes += len(text)
            metrics.truncate(kept_bytes)
            metrics.write(rescued_line)
        self._has_metrics = True

    def _rewind_evaluations(self, last_kept: int, checkpoint: Checkpoint | None) -> list[Line]:
        kept = [line for line in all_lines(self.paths.eval_scores) if line["step"] <= last_kept]
        if checkpoint:
            scoring = checkpoint.manifest.scoring
            kept = [migrations.evaluation_before_a_checkpoint(line, scoring) for line in kept]
        if self.paths.eval_scores.exists():
            self.write_eval_scores(kept)
        return kept

    def write_eval_scores(self, lines: list[Line]) -> None:
        disk.replace_file(self.paths.eval_scores, as_text(lines))

    def write_eval_episodes(self, number: int, groups_by_set: dict[str, list[Group]], in_training: bool) -> None:
        self.paths.eval_episodes.mkdir(exist_ok=True)
        for name, groups in groups_by_set.items():
            self.write_episodes(self.paths.eval_episodes_of(number, name, in_training), groups)

    def write_untouched_evaluation(self, lines: list[Line], groups_by_set: dict[str, list[Group]]) -> None:
        self.paths.eval_episodes.mkdir(exist_ok=True)
        for name, groups in groups_by_set.items():
            self.write_episodes(self.paths.untouched_episodes_of(name), groups)
        disk.replace_file(self.paths.untouched_scores, as_text(lines))

    def write_step(self, metrics: dict[str, Any], groups: list[Group]) -> None:
        """Returns when the step is on the disk, so that no checkpoint can be ahead of the metrics and episodes."""
        self.check_still_ours()
        if self._has_metrics and not self.paths.metrics.exists():
            raise RunError(f"{self.paths.metrics} was deleted or moved while the run used it. If you can, put it back.")
        step = metrics["step"]
        episodes_file = self.paths.episodes_of(step)
        try:
            self.write_episodes(episodes_file, groups, step)
        except OSError:
            if episodes_file.is_file():
                episodes_file.unlink()  # half of a step would mislead, and takes room that the checkpoint needs
            raise
        with self.paths.metrics.open("a", encoding="utf-8") as file:
            file.write(as_text([metrics]))
        disk.sync(self.paths.metrics)
        disk.sync(self.paths.episodes)
        self.update_status(step=step)

    def rescue_step(self, checkpoint: Path, metrics: dict[str, Any], groups: list[Group]) -> None:
        """Keeps a step that `write_step` failed on inside its checkpoint, from where `rewind` puts it in place."""
        metrics_file, episodes_file = self.paths.rescued_in(checkpoint)
        metrics_file.write_text(as_text([metrics]), encoding="utf-8")
        try:
            self.write_episodes(episodes_file, groups, metrics["step"])
        except OSError as error:  # the weights are worth more
            episodes_file.unlink(missing_ok=True)
            log.warning("The episodes of step %d are lost: %s.", metrics["step"], error.strerror)

    def write_episodes(self, path: Path, groups: Iterable[Group], step: int | None = None) -> None:
        self._episode_writer.write(path, groups, step)

    def _lock(self, stack: contextlib.ExitStack) -> None:
        self._lock_file = stack.enter_context(self.paths.lock.open("a"))
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it however we die
        except BlockingIOError:
            raise self._in_use() from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            if is_alive(self.previous_status) or is_suspended(self.previous_status):
                raise self._in_use() from None
            log.warning("%s is on a file system without locks: start no second run in it at the same time.", self.path)

    def _in_use(self) -> InputError:
        status = self.previous_status
        owner = f"process {status['pid']} on {status['host']}" if "pid" in status else "another process"
        return InputError(f"run.dir: {self.path} is in use by {owner}. Stop that run, or set another run.dir.")

    def _read_status(self) -> dict[str, Any]:
        if status := read_status(self.path):
            return status
        paths = self.paths
        for path in (paths.config, paths.metrics, paths.episodes, paths.checkpoints, paths.model, paths.adapter):
            if path.exists():
                raise InputError(
                    f"run.dir: {self.path} has no status.json, so it is no run's folder, and a run would "
                    f"overwrite its {path.name}. Set another run.dir."
                )
        return {}


def read_status(run_dir: Path) -> dict[str, Any]:
    """Returns the status, or an empty dict if the folder has none."""
    file = RunPaths(run_dir).status
    try:
        status: dict[str, Any] = json.loads(file.read_bytes())
        later = status["format"] > migrations.FORMAT
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError):
        least = json.dumps({"format": migrations.FORMAT})
        cure = f"Set another run.dir, or if this is a run, write {least} there"
        raise InputError(f"{file}: is no run's status. {cure}.") from None
    if later:
        raise InputError(f"{file}: has format {status['format']}, from a later grpo. Upgrade grpo.")
    return migrations.status(status)


def warnings_up_to(step: int, status: dict[str, Any]) -> list[Line]:
    """Returns the status's warnings that are known to have begun by this step, and so outlast going back to it."""
    return [warning for warning in status["warnings"] if warning["step"] is not None and warning["step"] <= step]


def is_alive(status: dict[str, Any]) -> bool:
    """Says whether the run still goes on. A killed one leaves a live state, but no process and no heartbeat.

    A command such as `grpo status` looks only once, so it can't follow a `Heartbeat`, and goes by the time of day.
    """
    if status.get("state") not in LIVE:
        return False
    if _process_state(status) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
        return False
    silence = datetime.now(UTC) - datetime.fromisoformat(status["updated"])
    return silence.total_seconds() < _SILENT_SECONDS


def is_suspended(status: dict[str, Any]) -> bool:
    """Says whether the run's process is stopped, as by Ctrl-Z. That shows only on its own machine."""
    return status.get("state") in LIVE and _process_state(status) == psutil.STATUS_STOPPED


def _process_state(status: dict[str, Any]) -> str | None:
    """Returns None for a process on another machine, or one that we may not look at."""
    if status["process_space"] != _process_space():
        return None
    try:
        return psutil.Process(status["pid"]).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    except psutil.AccessDenied:
        return None


def _process_space() -> str:
    """Names the namespace of this process's id. Containers may share a host's name, but not its ids."""
    space = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {space.readlink() if space.exists() else ''}"
