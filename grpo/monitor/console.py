"""Writes the log to the console and to logs/run.log, and on a terminal shows a progress display below it."""

import asyncio
import contextlib
import logging
import math
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from grpo.images import as_words
from grpo.monitor.timing import RECENT_STEPS, seconds_per_step
from grpo.supervisor.masking import masked
from grpo.types import Fate, Group

log = logging.getLogger("grpo")

# Control characters and text-direction overrides, with which a completion could drive the terminal.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_error(problem: str) -> None:
    if problem:
        print(f"Error: {printable(masked(problem))}", file=sys.stderr, flush=True)


def _progress(metrics: dict[str, Any]) -> str:
    figures = {"reward": metrics["reward"], "teacher KL": metrics.get("teacher_kl")}
    return "  ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.label = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        # This changes the record, so that later handlers, such as the dashboard's, don't see a secret either.
        record.msg, record.args = masked(record.getMessage()), None
        return printable(masked(super().format(record)))


class _LogFile(logging.FileHandler):
    """Writes the log file. On a full disk it warns once, in place of a traceback for every line."""

    _reported = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._reported:
            self._reported = True
            print(f"Warning: can't write {self.baseFilename}: {sys.exception()}", file=sys.stderr)

    def close(self) -> None:
        try:
            super().close()
        except OSError:
            self.handleError(logging.makeLogRecord({}))


class Console(logging.Handler):
    """Prints the package's log inside `showing_log`, except for errors, which the caller reports."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(_Printable("%(label)s%(message)s"))
        self._terminal = rich.console.Console(force_jupyter=False)
        self._live: Live | None = None
        self._steps = 0  # of the whole run, as of the last step that was shown
        self._sample: tuple[str, str, float | None] | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._step_ended = time.monotonic()

    @contextlib.contextmanager
    def showing_log(self) -> Iterator[None]:
        level, propagate = log.level, log.propagate
        log.setLevel(logging.DEBUG)
        log.propagate = False
        log.addHandler(self)
        try:
            yield
        finally:
            log.removeHandler(self)
            log.setLevel(level)
            log.propagate = propagate

    @contextlib.contextmanager
    def writing_log(self, path: Path) -> Iterator[None]:
        with contextlib.closing(_LogFile(path, encoding="utf-8")) as handler:
            handler.setFormatter(_Printable("%(asctime)s %(label)s%(message)s", "%Y-%m-%d %H:%M:%S"))
            log.addHandler(handler)
            try:
                yield
            finally:
                log.removeHandler(handler)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            return
        warning, line = record.levelno == logging.WARNING, self.format(record)
        # The reader or the terminal has gone, or can't show this text. The log file has every line.
        with contextlib.suppress(OSError, UnicodeEncodeError):
            if self._live:
                self._terminal.print(Text(line, "bold yellow" if warning else ""), soft_wrap=True)
            else:
                print(line, file=sys.stderr if warning else sys.stdout, flush=True)

    def show_step(self, metrics: dict[str, Any], groups: list[Group], steps: int) -> None:
        self._steps = steps
        self._step_ended = time.monotonic()
        self._recent.append(metrics)
        group = next(group for group in groups if group.trainable)
        content, episode = group.prompt.content, group.trainable[0]
        prompt = content if isinstance(content, str) else str(as_words(content)[-1]["content"])
        self._sample = prompt, episode.text, episode.reward
        tasks = metrics["tasks"] if len(metrics.get("tasks", ())) > 1 else {}
        gap = "skipped" if metrics.get("skipped") else f"gap {metrics.get('logprob_gap', math.nan):.3f}"
        dropped = [f"{n} {fate}" for fate, n in metrics["fates"].items() if n and fate != Fate.TRAINED]
        log.info(
            f"step {metrics['step']:>{len(str(self._steps))}}/{self._steps}  {_progress(metrics)}  "
            f"length {metrics['completion_tokens']:.0f}  {gap}  "
            f"{self._rate():,.0f} tokens/s  {self._time_left()} left"
            + "".join(f"  {name} {task['reward']:.2f}" for name, task in tasks.items() if task["reward"] is not None)
            + (f"  dropped: {', '.join(dropped)}" if dropped else "")
        )

    async def show_progress(self) -> None:
        """Updates the progress display on a terminal. With or without one, it runs until it is cancelled."""
        try:
            if self._terminal.is_interactive:
                with Live(console=self._terminal, auto_refresh=False, transient=True) as self._live:
                    while True:
                        self._live.update(self._display(), refresh=True)
                        await asyncio.sleep(0.5)
        except OSError as error:
            log.debug("The terminal has gone: %s", error)
        finally:
            self._live = None
        if not (task := asyncio.current_task()) or not task.cancelling():
            await asyncio.Event().wait()

    def _rate(self) -> float:
        return fmean(metrics["trained_tokens"] for metrics in self._recent) / seconds_per_step(self._recent)

    def _time_left(self) -> timedelta:
        a_step = seconds_per_step(self._recent)
        done = min(time.monotonic() - self._step_ended, a_step)  # so that it stands still in a pause
        return timedelta(seconds=round(max((self._steps - self._recent[-1]["step"]) * a_step - done, 0)))

    def _display(self) -> rich.console.RenderableType:
        if not self._sample:
            return Text(f"Working on the first step ({time.monotonic() - self._step_ended:.0f} s)", "dim")
        last, (prompt, completion, reward) = self._recent[-1], self._sample
        bar = Table.grid(padding=(0, 1))
        figures = f"{_progress(last)}  {self._rate():,.0f} tokens/s  {self._time_left()} left"
        bar.add_row(f"step {last['step']}/{self._steps}", ProgressBar(self._steps, last["step"], width=20), figures)
        sample = Table.grid(padding=(0, 1))
        sample.add_column(style="dim", no_wrap=True)
        for label, text in (("prompt", prompt), ("reply" if reward is None else f"reply ({reward:.3g})", completion)):
            line = Text(printable(" ".join(text.split())))
            line.truncate(2 * max(self._terminal.width - 16, 20), overflow="ellipsis")
            sample.add_row(label, line)
        return rich.console.Group(Text(), bar, sample)
