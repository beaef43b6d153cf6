"""A run from its start to its last word, as a command or as a library call."""

import asyncio
import errno
import importlib
import logging
import os
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpo.config.files import load_config
from grpo.config.root import Config
from grpo.data.rows import read_data
from grpo.errors import InputError, RunError
from grpo.monitor.console import Console
from grpo.orchestrator.loop import Run
from grpo.orchestrator.resume import find_start
from grpo.orchestrator.setup import Groundwork
from grpo.rollout.scorer import Scorer
from grpo.service.controls import Controls
from grpo.service.live import RunInfo
from grpo.service.server import serving
from grpo.service.sinks import require_extras
from grpo.service.summary import telling_settings
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.run_folder import HEARTBEAT_SECONDS, RunFolder
from grpo.supervisor import Failure, Stop, Supervisor, Thread
from grpo.supervisor.process import run_to_completion, stopping_on_signals, torchrun_rank

log = logging.getLogger(__name__)

_TIME_LIMIT = Stop("time_limit", 75)
_CLOSING_SECONDS = 5.0


@dataclass(frozen=True)
class Result:
    """How a run ended, if it did not fail."""

    state: Literal["finished", "stopped"]
    stop_reason: str
    step: int
    run_dir: Path
    model_dir: Path | None  # None unless it finished


def train(config: Config | str | os.PathLike[str], overrides: Sequence[str] = ()) -> Result:
    """Trains, or resumes, and raises whatever made a background task fail. It works in a notebook too.

    On the main thread, SIGINT and SIGTERM save and stop the run; their handlers are put back afterwards.
    """
    session = Session(_as_config(config, overrides))
    with stopping_on_signals(session.supervisor):
        run_to_completion(session.run())
    return session.result()


async def train_async(config: Config | str | os.PathLike[str], overrides: Sequence[str] = ()) -> Result:
    """`train` on the caller's event loop. It leaves signals alone; cancelling it saves and stops the run."""
    session = Session(_as_config(config, overrides))
    await session.supervisor.stopping_on_cancel(session.run())
    return session.result()


def _as_config(config: Config | str | os.PathLike[str], overrides: Sequence[str]) -> Config:
    if torchrun_rank() is not None:
        raise InputError("Under torchrun, start the command: torchrun ... -m grpo.main --config FILE.")
    if not isinstance(config, Config):
        return load_config(config, overrides)
    if overrides:
        raise InputError("Overrides apply to a config file. Pass them to load_config instead.")
    return config


class Session:
    def __init__(self, config: Config, age: float = 0) -> None:
        """`age` is how much of the time limit has been used already."""
        self.supervisor = Supervisor(config.supervisor)
        self._config, self._began = config, time.monotonic() - age
        self._folder = RunFolder(Path(config.run.dir).absolute(), config.run.save_tokens)
        self._console = Console(config.learner.steps)
        self._run: Run | None = None
        self._finish_reason: str | None = None

    async def run(self) -> None:
        """Leaves any failure with the supervisor."""
        supervisor = self.supervisor
        try:
            with (
                self._console.showing_log(),
                self._folder,
                self._console.writing_log(self._folder.paths.run_log),
            ):
                supervisor.watch.stacks_file, supervisor.watch.exit_stacks_file = (
                    self._folder.paths.stacks,
                    self._folder.paths.stacks_at_exit,
                )
                async with supervisor:
                    await self._train_and_close()
                    self.write_last_status()
                    self._log_ending()
        except Exception as error:  # noqa: BLE001 (`result` raises it)
            supervisor.fail("run folder", error)

    @property
    def failure(self) -> Failure | None:
        """With a full disk named as such, whichever library met it."""
        failure = self.supervisor.failure
        if failure and _disk_is_full(failure.error):
            error = RunError(
                f"The disk is full. Free space for {self._folder.path}, or lower checkpoint.keep; "
                "then the same command resumes."
            )
            error.__cause__ = failure.error
            return Failure(failure.task, error)
        return failure

    @property
    def exit_code(self) -> int:
        if failure := self.failure:
            return failure.exit_code
        return 0 if self._finish_reason else self._stop.exit_code

    def result(self) -> Result:
        if failure := self.failure:
            failure.error.add_note(f"It ended the run in grpo's task {failure.task!r}.")
            raise failure.error
        folder = self._folder
        step = (folder.status or folder.previous_status).get("step", 0)
        if self._finish_reason:
            return Result("finished", self._finish_reason, step, folder.path, folder.paths.model)
        return Result("stopped", self._stop.reason, step, folder.path, None)

    def write_last_status(self) -> None:
        if not self._folder.status:  # this start was refused, and the folder still tells of the last one
            return
        if failure := self.failure:
            self._folder.update_status(state="failed", error=failure.summary)
        else:
            result = self.result()
            self._folder.update_status(state=result.state, stop_reason=result.stop_reason)

    def failure_report(self) -> str:
        return failure.report() if (failure := self.failure) else ""

    @property
    def _stop(self) -> Stop:
        return self.supervisor.stop or Stop("aborted", 1)

    async def _train_and_close(self) -> None:
        supervisor = self.supervisor
        try:
            async with AsyncExitStack() as stack:
                if limit := self._config.run.time_limit:
                    await stack.enter_async_context(supervisor.service("time limit", self._stop_at_time_limit(limit)))
                self._run = await supervisor.run("start-up", self._start(stack))
                if self._run:
                    await stack.enter_async_context(supervisor.service("console", self._console.show_progress()))
                    self._finish_reason = await self._run.train()
                supervisor.only_closing_is_left()
        except Exception as error:  # noqa: BLE001 (`result` raises it)
            supervisor.fail("closing", error)

    async def _start(self, stack: AsyncExitStack) -> Run | None:
        config, folder, supervisor, enter = self._config, self._folder, self.supervisor, stack.enter_async_context
        with supervisor.starting("Start-up"):
            thread, ranks = await enter(Thread("disk")), None
            if torchrun_rank() is not None:  # first, so that the others hear of any end
                team: Any = await thread.call(importlib.import_module, "grpo.orchestrator.distributed")
                ranks = await enter(team.leading(config, supervisor))
            await thread.call(require_extras, config.service)
            data = await thread.call(read_data, config.data)
            checkpoints = Checkpoints(folder.paths.checkpoints, config.checkpoint.keep, folder.check_still_ours)
            start = await thread.call(find_start, config, data.train.fingerprint, folder, checkpoints)
            if start.finished:
                self._finish_reason = folder.previous_status["stop_reason"]
                return None
            if start.checkpoint:
                log.info("Resuming from %s.", start.checkpoint)
            await thread.call(folder.begin, start.position.step, config.learner.steps)
            await enter(supervisor.service("heartbeat", self._keep_status_fresh(await enter(Thread("heartbeat")))))
            controls = Controls(supervisor, can_evaluate=bool(data.evals))
            await enter(serving(config.service, run_info(config), supervisor, folder, controls))
            scorer = Scorer(config.rewards, data.columns, supervisor, folder.paths, config.environment)
            await scorer.start(stack)
            # It brings torch, which takes seconds: meanwhile the loop hears signals, and rewards load.
            startup: Any = await thread.call(importlib.import_module, "grpo.orchestrator.build")
            ground = Groundwork(
                config, supervisor, folder, self._console, thread, checkpoints, data, scorer, start, controls, ranks
            )
            run: Run = await startup.build_run(stack, ground)
            return run

    async def _keep_status_fresh(self, thread: Thread) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await thread.call(self._folder.update_status)

    async def _stop_at_time_limit(self, limit: float) -> None:
        while True:
            reserve = _CLOSING_SECONDS + (2 * self._run.recorder.save_seconds if self._run else 0)
            if time.monotonic() - self._began > limit - min(reserve, limit / 2):
                self.supervisor.request_stop(_TIME_LIMIT)
            await asyncio.sleep(0.2)

    def _log_ending(self) -> None:
        folder = self._folder
        saved = (folder.status or folder.previous_status).get("checkpoint_step")
        resumes = f"The same command resumes from step {saved}." if saved else "No step was saved."
        if self.failure:
            log.error("%s", self.failure_report())
            log.debug("Its traceback:", exc_info=self.failure.error)
            if saved:
                log.info("%s", resumes)
            return
        result = self.result()
        if self._run and (
            summary := self._run.recorder.totals.summary(self._config.rollout.max_staleness, self._run.uses_vllm)
        ):
            log.info("%s", summary)
        if result.state == "stopped":
            why = {"time_limit": "for run.time_limit", "request": "on request"}.get(reason := result.stop_reason)
            log.info(
                "%s %s after step %d. %s",
                "Aborted" if self.supervisor.aborted else "Stopped",
                why or f"by {reason}",
                result.step,
                resumes,
            )
            return
        if not self._run:
            log.info("This run has finished already, at step %d. Raise learner.steps to continue it.", result.step)
        elif result.stop_reason == "mastered":
            best = self._run.rollout.buffer.best_reward
            log.info(
                "Finished at step %d: nearly every group now gets %g throughout, the best reward seen, so "
                "the task is mastered. If that is too good to be true, check the rewards.",
                *(result.step, best),
            )
        else:
            log.info(
                "Finished %d step%s in %.0f s.", result.step, "s" * (result.step > 1), time.monotonic() - self._began
            )
        if (best := folder.status.get("best_step")) and best != result.step:
            log.info("Step %d evaluated best: `grpo export %s --step best` makes a model of it.", best, folder.path)
        log.info("The model is in %s", folder.paths.model)


def run_info(config: Config) -> RunInfo:
    limits = config.supervisor
    longest = limits.startup_timeout + limits.stall_timeout + config.eval.timeout + 2 * limits.save_timeout
    return RunInfo(telling_settings(config.model_dump(mode="json")), limits.stall_timeout, longest)


def _disk_is_full(error: BaseException | None) -> bool:
    """torch and safetensors wrap the system's error in their own."""
    for _ in range(10):
        if error is None or isinstance(error, RunError):
            break
        if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
            return True
        error = error.__cause__ or error.__context__
    return False
