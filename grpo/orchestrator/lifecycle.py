"""Takes a run from its start to its final status, for the command and for `grpo.train` alike."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpo.config.files import config_from, load_config
from grpo.config.root import Config
from grpo.config.secrets import secrets_in
from grpo.errors import InputError, RunError
from grpo.monitor.console import Console
from grpo.monitor.webhook import Webhook
from grpo.orchestrator.build import Training, build
from grpo.orchestrator.context import Jobs, OnStep, RunContext
from grpo.service.controls import Controls
from grpo.storage import disk
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import Failure, Stop, Supervisor, Thread, clock, masking
from grpo.supervisor.process import run_to_completion, stopping_on_signals, torchrun_rank
from grpo.supervisor.witnessed import witnessed

log = logging.getLogger(__name__)

_TIME_LIMIT = Stop("time_limit", 75)
_CLOSING_SECONDS = 5.0

Settings = Config | dict[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """Says how a run ended, if it did not fail."""

    state: Literal["finished", "stopped"]
    stop_reason: str
    step: int
    run_dir: Path
    model_dir: Path | None  # None unless it finished


def train(config: Settings, overrides: Sequence[str] = (), *, on_step: OnStep | None = None) -> Result:
    """Trains, or resumes, and raises whatever made the run fail. It works in a notebook too.

    The config is a file, or a dict, which may hold rows and functions themselves. `on_step` gets each step's metrics.
    On the main thread, SIGINT and SIGTERM save and stop the run; their handlers are put back afterwards.
    """
    run = Run(_as_config(config, overrides), on_step=on_step)
    with stopping_on_signals(run.supervisor):
        run_to_completion(run.execute())
    return run.result()


async def train_async(config: Settings, overrides: Sequence[str] = (), *, on_step: OnStep | None = None) -> Result:
    """Trains like `train`, on the caller's event loop. It leaves signals alone; cancelling it saves and stops."""
    run = Run(_as_config(config, overrides), on_step=on_step)
    await run.supervisor.stopping_on_cancel(run.execute())
    return run.result()


def _as_config(config: Settings, overrides: Sequence[str]) -> Config:
    if torchrun_rank() is not None:
        raise InputError("Under torchrun, start the command: torchrun ... -m grpo.main --config FILE.")
    if isinstance(config, dict):
        return config_from(config, overrides, lambda run_dir: RunPaths(run_dir).inputs)
    if not isinstance(config, Config):
        return load_config(config, overrides)
    if overrides:
        raise InputError("Overrides apply to a config file. Pass them to load_config instead.")
    return config


class Run:
    """Is one start of a run: it holds the run folder and the supervisor, and knows how the start has ended."""

    def __init__(
        self,
        config: Config,
        age: float = 0,
        on_step: OnStep | None = None,
        give_up: Callable[[], None] = lambda: None,
        owns_the_process: bool = False,
    ) -> None:
        """`age` is how much of the time limit has been used already. `give_up` is called if closing times out."""
        masking.also_mask(secrets_in(config.model_dump(mode="json")))
        self._config = config
        self._owns_the_process = owns_the_process
        self._began = time.monotonic() - age
        self._folder = RunFolder(Path(config.run.dir).absolute(), config.run.save_tokens)
        self.supervisor = Supervisor(config.supervisor, self._folder.paths, give_up)
        self._console = Console(len(config.by_task))
        self._webhook = Webhook(config.service.webhook, self._folder.path)
        self._has_sent_ending = False
        self._on_step = on_step
        self._training: Training | None = None
        self._finish_reason: str | None = None

    async def execute(self) -> None:
        """Builds the parts, trains, and closes them. It raises nothing: any failure is left with the supervisor."""
        supervisor = self.supervisor
        paths = self._folder.paths
        try:
            with self._console.showing_log(), self._folder, self._console.writing_log(paths.run_log):
                async with supervisor, witnessed(supervisor.watch, paths.status, paths.run_log, self._owns_the_process):
                    await self._train_and_close()
                    self.write_final_status()
                    self._log_ending()
        except Exception as error:  # noqa: BLE001 (`result` raises it)
            supervisor.fail("run folder", error)
        self._send_ending()
        await self._webhook.flush()

    @property
    def failure(self) -> Failure | None:
        """Returns what ended the run, with a fault of the disk named as such, whichever library met it."""
        if self._folder.loss:
            return Failure("run folder", self._folder.loss)
        failure = self.supervisor.failure
        if failure is None:
            return None
        if explanation := disk.explain(failure.error, self._folder.path):
            error = RunError(explanation)
            error.__cause__ = failure.error
            return Failure(failure.part, error)
        return failure

    @property
    def exit_code(self) -> int:
        if failure := self.failure:
            return failure.exit_code
        return 0 if self._finish_reason else self._stop.exit_code

    def result(self) -> Result:
        if failure := self.failure:
            failure.error.add_note(f"It ended the run in grpo's part {failure.part!r}.")
            raise failure.error
        folder = self._folder
        step = self._latest_status.get("step", 0)
        if self._finish_reason:
            return Result("finished", self._finish_reason, step, folder.path, folder.paths.model)
        return Result("stopped", self._stop.reason, step, folder.path, None)

    def write_final_status(self) -> None:
        # Without a status this start was refused, and the folder still tells of the last one.
        if not self._folder.status or self._folder.is_gone():
            return
        if failure := self.failure:
            self._folder.update_status(state="failed", error=failure.summary)
        else:
            result = self.result()
            patience = self._config.eval.patience  # with another one, a run that it has ended goes on
            self._folder.update_status(state=result.state, stop_reason=result.stop_reason, patience=patience)

    def send_ending_now(self) -> None:
        """Tells the webhook of the end and blocks for its answer, if closing is stuck and has not done so."""
        if not self._has_sent_ending:
            self._send_ending()
            self._webhook.join()

    def _send_ending(self) -> None:
        self._has_sent_ending = True
        step = self._folder.status.get("step", 0)
        if failure := self.failure:
            text = f"Failed after step {step}. {failure.summary['message']}"
            self._webhook.send("failed", step, text, error=failure.summary)
        elif self._folder.status:  # else it had finished before this start
            result = self.result()
            text = f"{result.state.capitalize()} after step {step} ({result.stop_reason})."
            self._webhook.send(result.state, step, text, stop_reason=result.stop_reason)

    def failure_report(self) -> str:
        failure = self.failure
        return failure.report() if failure else ""

    @property
    def _latest_status(self) -> dict[str, Any]:
        return self._folder.status or self._folder.previous_status

    @property
    def _stop(self) -> Stop:
        return self.supervisor.stop or Stop("aborted", 1)

    async def _train_and_close(self) -> None:
        supervisor = self.supervisor
        try:
            async with AsyncExitStack() as stack:
                if limit := self._config.run.time_limit:
                    await stack.enter_async_context(supervisor.service("time limit", self._stop_at_time_limit(limit)))
                self._training = await supervisor.run("start-up", self._build(stack))
                if self._training:
                    await stack.enter_async_context(supervisor.service("console", self._console.show_progress()))
                    await self._training.loop.run()
                    self._training.reinforcement.recorder.tell_held_back_warnings()
                    self._finish_reason = self._training.reinforcement.finish_reason
                supervisor.begin_shutdown()
        except Exception as error:  # noqa: BLE001 (`result` raises it)
            supervisor.fail("closing", error)

    async def _build(self, stack: AsyncExitStack) -> Training | None:
        run = RunContext(
            config=self._config,
            supervisor=self.supervisor,
            stack=stack,
            folder=self._folder,
            console=self._console,
            webhook=self._webhook,
            on_step=self._on_step,
            controls=Controls(self.supervisor, can_evaluate=self._config.has_evaluation),
            jobs=Jobs(self.supervisor),
            disk_thread=await stack.enter_async_context(Thread("disk")),
            checkpoint_thread=await stack.enter_async_context(Thread("checkpoint")),
            learner_thread=await stack.enter_async_context(Thread("learner")),
        )
        with self.supervisor.starting("Start-up"):
            training = await build(run)
        self._console.point_to_the_rest()
        if not training:
            self._finish_reason = self._folder.previous_status["stop_reason"]
        return training

    async def _stop_at_time_limit(self, limit: float) -> None:
        used = time.monotonic() - self._began
        stopwatch = clock.Stopwatch(longest_gap=_CLOSING_SECONDS)
        while True:
            save_seconds = self._training.reinforcement.saver.save_seconds if self._training else 0
            reserve = _CLOSING_SECONDS + 2 * save_seconds
            if used + stopwatch.read() > limit - min(reserve, limit / 2):
                self.supervisor.request_stop(_TIME_LIMIT)
            await asyncio.sleep(0.2)

    def _log_ending(self) -> None:
        self._console.point_to_the_rest()
        if failure := self.failure:
            self._log_failure(failure)
            return
        result = self.result()
        if self._training:
            trained = self._training.reinforcement
            if summary := trained.recorder.totals.summary(self._config.rollout, trained.engines.generator.is_vllm):
                log.info("%s", summary)
        if result.state == "stopped":
            self._log_stop(result)
        else:
            self._log_why_it_finished(result)
            self._log_results(result)

    def _log_failure(self, failure: Failure) -> None:
        log.error("%s", failure.report())
        log.debug("Its traceback:", exc_info=failure.error)
        is_saved = self._latest_status.get("checkpoint_step") and not self._folder.loss
        if is_saved and failure.exit_code == 1:  # after bad input, the same command fails again
            log.info("%s", self._how_it_resumes())

    def _log_stop(self, result: Result) -> None:
        how = "Aborted" if self.supervisor.aborted else "Stopped"
        reasons = {"time_limit": "for run.time_limit", "request": "on request"}
        why = reasons.get(result.stop_reason, f"by {result.stop_reason}")
        log.info("%s %s after step %d. %s", how, why, result.step, self._how_it_resumes())

    def _how_it_resumes(self) -> str:
        if saved := self._latest_status.get("checkpoint_step"):
            return f"The same command resumes from step {saved}."
        if self._folder.paths.warm_start.exists():
            return "The same command resumes from the warm start's last checkpoint."
        return "No step was saved."

    def _log_why_it_finished(self, result: Result) -> None:
        if result.stop_reason == "plateau":
            log.info(
                "Finished at step %d: the last %d evaluations did not beat the best. To go on, raise eval.patience.",
                result.step,
                self._config.eval.patience,
            )
        elif not self._training:
            key = "epochs" if self._config.learner.epochs else "steps"
            log.info("This run has finished already, at step %d. Raise learner.%s to continue it.", result.step, key)
        elif result.stop_reason == "mastered":
            sources = self._training.reinforcement.rollout.mix.sources.values()
            rewards = sorted({source.best_reward or 0 for source in sources})
            bests = f"{rewards[0]:g}" if len(rewards) == 1 else f"{rewards[0]:g} to {rewards[-1]:g}"
            log.info(
                "Finished at step %d: nearly every group now gets %s throughout, the best reward seen, so "
                "the task is mastered. If that is too good to be true, check the rewards.",
                result.step,
                bests,
            )
        else:
            noun = "steps" if result.step > 1 else "step"
            log.info("Finished %d %s in %.0f s.", result.step, noun, time.monotonic() - self._began)

    def _log_results(self, result: Result) -> None:
        folder = self._folder
        if self._training:
            self._training.reinforcement.recorder.log_results()
        best = folder.status.get("best_step")
        if best and best != result.step:
            log.info("Step %d evaluated best: `grpo export %s --step best` makes a model of it.", best, folder.path)
        log.info("The model is in %s", folder.paths.model)
