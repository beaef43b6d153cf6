"""The run folder: its lock, its status, and the record of each step."""

import contextlib
import errno
import fcntl
import json
import logging
import math
import os
import re
import socket
import threading
import urllib.parse
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import psutil

from grpo.errors import InputError, RunError
from grpo.storage import disk
from grpo.types import Group

log = logging.getLogger(__name__)

FORMAT = 1
_OURS = ("config.yaml", "metrics.jsonl", "episodes", "checkpoints", "model", "adapter")
_RESERVE_BYTES = 1 << 16
LIVE = ("starting", "running", "paused")
HEARTBEAT_SECONDS = 5
_SILENT_SECONDS = 60  # a shared file system may show a write half a minute late


class RunFolder:
    """Entering takes the lock and reads the last status; it changes nothing that is there."""

    def __init__(self, path: Path, save_tokens: bool) -> None:
        self.path = path
        self.logs, self.model, self.checkpoints = path / "logs", path / "model", path / "checkpoints"
        self.previous_status: dict[str, Any] = {}
        self.status: dict[str, Any] = {}
        self._save_tokens = save_tokens
        self._metrics, self._episodes = path / "metrics.jsonl", path / "episodes"
        self._evaluation_lines, self._evaluations = path / "eval.jsonl", path / "evaluations"
        self._reserve = self.logs / ".reserve"
        self._released = False
        self._writing_status = threading.Lock()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            try:
                self.previous_status = self._read_status()  # first, to leave a stranger's folder untouched
                self.logs.mkdir(parents=True, exist_ok=True)
                self._lock(stack)
                self.previous_status = self._read_status()
            except OSError as error:
                raise InputError(f"run.dir: can't use {self.path}: {error.strerror}. Set another run.dir.") from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._released = True
        with self._stack:
            self._reserve.unlink(missing_ok=True)

    def check_still_ours(self) -> None:
        """After an abort in a notebook, a write can outlast the lock, and meet the next run."""
        if self._released:
            raise RunError(f"The run has let go of {self.path}.")

    def begin(self, step: int, steps: int) -> None:
        self.status = {"format": FORMAT, "state": "starting", "step": step, "steps": steps}
        self.status |= {"checkpoint_step": step or None, "stop_reason": None, "url": None}
        self.status["best_step"] = self.previous_status.get("best_step") if step else None
        self.update_status(host=socket.gethostname(), pid=os.getpid(), process_space=_process_space())
        self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def update_status(self, **changes: Any) -> None:
        with self._writing_status:
            if self.status["state"] not in LIVE:
                return  # a write that was stuck must not undo the last word
            self.status |= {**changes, "updated": datetime.now(UTC).isoformat(timespec="seconds")}
            if self.status["state"] not in LIVE:
                self._reserve.unlink(missing_ok=True)  # so that even a full disk takes the last word
            disk.replace_file(self.path / "status.json", json.dumps(self.status, indent=1) + "\n")

    def rewind(self, step: int, config: str) -> list[dict[str, Any]]:
        """Forgets the steps after this one, which the run will take again, and saves its config.

        Returns the evaluations that stand. At step 0 none does, as the config may be a new one.
        """
        disk.replace_file(self.path / "config.yaml", config)
        self._episodes.mkdir(exist_ok=True)
        last = step or -1
        for file in (*self._episodes.glob("step-*.jsonl"), *self._evaluations.glob("step-*.jsonl")):
            if (number := re.match(r"step-(\d+)", file.name)) and int(number[1]) > last:
                file.unlink()
        with self._metrics.open("a+b") as metrics:
            metrics.seek(0)
            metrics.truncate(sum(len(line) for line in metrics if _is_of_step_up_to(line, step)))
        standing = [line for line in self.evaluation_lines() if line["step"] <= last]
        if self._evaluation_lines.exists():
            self.write_evaluation_lines(standing)
        return standing

    def evaluation_lines(self) -> list[dict[str, Any]]:
        lines = self._evaluation_lines.read_bytes().splitlines(keepends=True) if self._evaluation_lines.exists() else []
        return [json.loads(line) for line in lines if _is_of_step_up_to(line, math.inf)]

    def write_evaluation_lines(self, lines: list[dict[str, Any]]) -> None:
        disk.replace_file(self._evaluation_lines, "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines))

    def write_evaluation(self, prefix: str, groups_by_set: dict[str, list[Group]]) -> None:
        self._evaluations.mkdir(exist_ok=True)
        for name, groups in groups_by_set.items():
            self.write_episodes(self._evaluations / f"{prefix}-{urllib.parse.quote(name, '')}.jsonl", groups)

    def write_step(self, metrics: dict[str, Any], groups: list[Group]) -> None:
        """Returns when it is on the disk, so that no checkpoint can be ahead of the record."""
        self.write_episodes(self._episodes / f"step-{metrics['step']:06d}.jsonl", groups)
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
        disk.sync(self._metrics)
        disk.sync(self._episodes)
        self.update_status(step=metrics["step"])

    def write_episodes(self, path: Path, groups: Iterable[Group]) -> None:
        with path.open("w", encoding="utf-8") as file:
            for line in self._episode_lines(groups):
                file.write(json.dumps(line) + "\n")
        disk.sync(path)

    def _episode_lines(self, groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
        for group in groups:
            for episode in group.episodes:
                line: dict[str, Any] = {
                    "prompt_id": group.ref.prompt_id,
                    "epoch": group.ref.epoch,
                    "group_id": group.id,
                    "policy_version": group.policy_version,
                    "fate": episode.fate,
                    "reward": episode.reward,
                    "rewards": episode.rewards,
                    "advantage": episode.advantage,
                    "finish_reason": episode.finish_reason,
                    "prompt": group.prompt.content,
                    "completion": episode.text,
                }
                line |= {key: value for key in ("turns", "extra") if (value := getattr(episode, key))}
                if self._save_tokens:
                    line["prompt_ids"] = group.prompt.token_ids
                    line |= {"completion_ids": episode.token_ids, "logprobs": episode.logprobs}
                    line |= {"mask": episode.mask} if episode.turns else {}
                yield line

    def _lock(self, stack: contextlib.ExitStack) -> None:
        lock = stack.enter_context((self.path / ".lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it however we die
        except BlockingIOError:
            status = self.previous_status
            owner = f"process {status['pid']} on {status.get('host')}" if "pid" in status else "another process"
            raise InputError(
                f"run.dir: {self.path} is in use by {owner}. Stop that run, or set another run.dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.warning("%s is on a file system without locks: see that no other run uses it.", self.path)

    def _read_status(self) -> dict[str, Any]:
        if not (status := read_status(self.path)):  # noqa: SIM102
            if found := [name for name in _OURS if (self.path / name).exists()]:
                raise InputError(
                    f"run.dir: {self.path} has no status.json, so it is no run's folder, and a run would "
                    f"overwrite its {found[0]}. Set another run.dir."
                )
        return status


def read_status(run_dir: Path) -> dict[str, Any]:
    """Empty where there is none."""
    file = run_dir / "status.json"
    try:
        status: dict[str, Any] = json.loads(file.read_bytes())
        later = status["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f'{file}: is no run\'s status. Set another run.dir, or if this is a run, write {{"format": 1}} there.'
        ) from None
    if later:
        raise InputError(f"{file}: has format {status['format']}, from a later grpo. Upgrade grpo.")
    return status


def is_alive(status: dict[str, Any]) -> bool:
    """A run that was killed leaves a live state behind, but no process and no heartbeat."""
    if status.get("state") not in LIVE:
        return False
    if status.get("process_space") == _process_space() and not psutil.pid_exists(status["pid"]):
        return False
    return (datetime.now(UTC) - datetime.fromisoformat(status["updated"])).total_seconds() < _SILENT_SECONDS


def _process_space() -> str:
    """Where a process id means one process: containers may share a host's name, but not its ids."""
    space = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {space.readlink() if space.exists() else ''}"


def _is_of_step_up_to(line: bytes, step: float) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except ValueError:  # cut short by a kill or a full disk
        return False
