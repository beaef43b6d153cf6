"""Writes the log to the console and to logs/run.log, and on a terminal shows a progress display below it."""

import asyncio
import contextlib
import logging
import math
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from grpo.images import as_words
from grpo.monitor.repeats import FEW_TASKS, Repeats
from grpo.monitor.timing import RECENT_STEPS, seconds_per_step
from grpo.supervisor.masking import masked
from grpo.types import Fate, Group

log = logging.getLogger("grpo")

ONLY_ON_THE_CONSOLE = "only_on_the_console"  # names, in a record's `extra`, an end of its line that no log file gets
_LOWEST_TASKS = 3  # that a step's line names, if it has more than a few
_QUIET_STEPS = 20  # for which a line that many tasks repeat is held back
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


def _rewards_of_tasks(tasks: dict[str, dict[str, Any]]) -> str:
    """Returns the reward of each task in a step of a mix, or of many tasks the lowest."""
    rewards = {name: task["reward"] for name, task in tasks.items() if task["share"] < 1 and task["reward"] is not None}
    if len(rewards) <= FEW_TASKS:
        return "".join(f"  {name} {reward:.2f}" for name, reward in rewards.items())
    lowest = sorted(rewards, key=rewards.__getitem__)[:_LOWEST_TASKS]
    return f"  lowest of {len(rewards)} tasks: " + ", ".join(f"{name} {rewards[name]:.2f}" for name in lowest)


def _step_suffix(metrics: dict[str, Any]) -> str:
    """Returns the end of a step's line: the tasks' rewards in a mix, and the penalised and dropped episodes."""
    parts = [_rewards_of_tasks(metrics["tasks"])]
    if metrics.get("penalized_share"):
        parts.append(f"  penalised {metrics['penalized_share']:.0%}")
    dropped = [f"{count} {fate}" for fate, count in metrics["fates"].items() if count and fate != Fate.TRAINED]
    if dropped:
        parts.append(f"  dropped: {', '.join(dropped)}")
    return "".join(parts)


class _Sample(NamedTuple):
    prompt: str
    reply: str
    reward: float | None


def _sample_of(groups: list[Group]) -> _Sample:
    """Returns the first episode that was trained on, with the last message of its prompt."""
    group = next(group for group in groups if group.trainable)
    episode = group.trainable[0]
    content = group.prompt_of(episode)
    prompt = content if isinstance(content, str) else str(as_words(content)[-1]["content"])
    return _Sample(prompt, episode.text, episode.reward)


class _Printable(logging.Formatter):
    """Formats a record without secrets, and without characters that could drive the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        record.label = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        # This changes the record, so that later handlers, such as the dashboard's, don't see a secret either.
        record.msg = masked(record.getMessage())
        record.args = None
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

    def __init__(self, tasks: int = 1) -> None:
        super().__init__(logging.INFO)
        self._repeats = Repeats()
        if tasks > FEW_TASKS:
            self.addFilter(self._repeats)
        self.setFormatter(_Printable("%(label)s%(message)s"))
        self._terminal = rich.console.Console(force_jupyter=False)
        self._live: Live | None = None
        self._steps = 0  # of the whole run, as of the last step that was shown
        self._sample: _Sample | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._step_ended = time.monotonic()

    @contextlib.contextmanager
    def showing_log(self) -> Iterator[None]:
        level = log.level
        propagate = log.propagate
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
                self.point_to_the_rest()
                log.removeHandler(handler)

    @contextlib.contextmanager
    def only_warnings(self, reworded: Callable[[str], str]) -> Iterator[None]:
        """Leaves out all other lines. `reworded` adds to a warning what those lines would have said of it."""

        def is_shown(record: logging.LogRecord) -> bool:
            record.msg = reworded(record.getMessage())
            record.args = None
            return record.levelno >= logging.WARNING

        self.addFilter(is_shown)
        try:
            yield
        finally:
            self.removeFilter(is_shown)

    def point_to_the_rest(self) -> None:
        """Says how many of the tasks' lines the console has left out since the last call."""
        held_back = self._repeats.start_again()
        if held_back[logging.INFO]:
            log.info("logs/run.log has %s more such lines, about the other tasks.", f"{held_back[logging.INFO]:,}")
        if held_back[logging.WARNING]:
            log.warning("logs/run.log has %s more warnings of the kinds above.", f"{held_back[logging.WARNING]:,}")

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            return
        is_warning = record.levelno == logging.WARNING
        line = self.format(record) + getattr(record, ONLY_ON_THE_CONSOLE, "")
        # The reader or the terminal may have gone, or be unable to show this text. The log file has every line.
        with contextlib.suppress(OSError, UnicodeEncodeError):
            if self._live:
                self._terminal.print(Text(line, "bold yellow" if is_warning else ""), soft_wrap=True)
            else:
                print(line, file=sys.stderr if is_warning else sys.stdout, flush=True)

    def show_step(self, metrics: dict[str, Any], groups: list[Group], steps: int) -> None:
        self._steps = steps
        self._step_ended = time.monotonic()
        self._recent.append(metrics)
        self._sample = _sample_of(groups)
        width = len(str(steps))
        gap = "skipped" if metrics.get("skipped") else f"gap {metrics.get('logprob_gap', math.nan):.3f}"
        log.info(
            f"step {metrics['step']:>{width}}/{steps}  {_progress(metrics)}  "
            f"length {metrics['completion_tokens']:.0f}  {gap}  "
            f"{self._rate():,.0f} tokens/s  {self._time_left()} left{_step_suffix(metrics)}"
        )
        if metrics["step"] % _QUIET_STEPS == 0:
            self.point_to_the_rest()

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
        # An error of the terminal may have taken the place of the cancellation.
        task = asyncio.current_task()
        if not task or not task.cancelling():
            await asyncio.Event().wait()

    def _rate(self) -> float:
        return fmean(metrics["trained_tokens"] for metrics in self._recent) / seconds_per_step(self._recent)

    def _time_left(self) -> timedelta:
        a_step = seconds_per_step(self._recent)
        done = min(time.monotonic() - self._step_ended, a_step)  # so that it stands still in a pause
        steps_left = self._steps - self._recent[-1]["step"]
        return timedelta(seconds=round(max(steps_left * a_step - done, 0)))

    def _display(self) -> rich.console.RenderableType:
        if not self._sample:
            return Text(f"Working on the first step ({time.monotonic() - self._step_ended:.0f} s)", "dim")
        last = self._recent[-1]
        bar = Table.grid(padding=(0, 1))
        figures = f"{_progress(last)}  {self._rate():,.0f} tokens/s  {self._time_left()} left"
        bar.add_row(f"step {last['step']}/{self._steps}", ProgressBar(self._steps, last["step"], width=20), figures)
        return rich.console.Group(Text(), bar, self._table_of(self._sample))

    def _table_of(self, sample: _Sample) -> Table:
        table = Table.grid(padding=(0, 1))
        table.add_column(style="dim", no_wrap=True)
        reply_label = "reply" if sample.reward is None else f"reply ({sample.reward:.3g})"
        two_lines = 2 * max(self._terminal.width - 16, 20)
        for label, text in (("prompt", sample.prompt), (reply_label, sample.reply)):
            line = Text(printable(" ".join(masked(text).split())))
            line.truncate(two_lines, overflow="ellipsis")
            table.add_row(label, line)
        return table
