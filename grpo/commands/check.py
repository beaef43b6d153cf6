"""Runs `grpo check`. Each part is tried on its own, so that one's problem hides no other's."""

import contextlib
import itertools
import logging
import math
import random
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil
import torch

from grpo.commands.forecast import forecast, number, sampling_here
from grpo.config import RewardConfig, TaskSettings, TeacherConfig
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.data.prompts import Prompts
from grpo.data.rows import Data, read_data
from grpo.envs.kinds import environment_jobs
from grpo.errors import InputError, RunError, shorten
from grpo.generator.embedded import generator as embedded
from grpo.generator.vllm.server import generator_kind
from grpo.images import ImageToken
from grpo.learner import objective
from grpo.learner.memory import Memory
from grpo.model import hardware
from grpo.model.placement import Devices, Kind, Placement
from grpo.model.source import Source
from grpo.monitor.console import Console
from grpo.orchestrator.inputs import Inputs, can_see, read_demonstrations
from grpo.orchestrator.model_setup import find_placement, learner_settings
from grpo.orchestrator.tasks import open_environments, read_prompts
from grpo.orchestrator.warm_start_batches import Batches, demonstration_batches, gold_batches
from grpo.rollout.own_advantage import advantage_jobs
from grpo.rollout.scorer import Scorer, reward_jobs
from grpo.rollout.served_teacher import ServedTeacher
from grpo.service.sinks import require_extras
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor, Thread
from grpo.types import Completion, Episode, Group, Prompt, PromptRef, TrainingSample, gold_texts
from grpo.workers.executor import Executor
from grpo.workers.job import Job

T = TypeVar("T")
log = logging.getLogger(__name__)

_ROWS_TRIED, _ROWS_MEASURED, _IMAGE_ROWS_MEASURED = 4, 2000, 20
_WRONG_REPLY = "I don't know."
_GOLD, _EMPTY = "the gold value", "an empty reply"
_GOLD_FORMS = ("GOLD", "The answer is \\boxed{GOLD}.", "<think>\nSo.\n</think>\n<answer>GOLD</answer>", "#### GOLD")
_RANKS = (1, 2, 4, 8)
_ON_THE_CPU = Placement(Devices(), ())


async def check(config: Config, supervisor: Supervisor, stack: AsyncExitStack, sample: bool) -> None:
    stack.enter_context(Console().showing_log())
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grpo-check-")))
    (paths := RunPaths(folder)).logs.mkdir()
    thread, trials = await stack.enter_async_context(Thread("learner")), []
    for name, task in config.by_task.items():
        if task.is_listed:
            log.info("\nThe task %s:", name)
        trials.append(trial := _Trial(config, supervisor, thread, paths, task))
        with supervisor.starting("Checking"):
            await trial.try_its_task(task)
    trials.append(whole := _Trial(config, supervisor, thread, paths, None))
    with supervisor.starting("Checking"):
        await whole.try_the_rest(trials[:-1])
    if problems := list(dict.fromkeys(problem for trial in trials for problem in trial.problems)):
        listed = "".join(f"\n{number}. {problem}" for number, problem in enumerate(problems, start=1))
        raise InputError(f"{len(problems)} problem{'s' * (len(problems) > 1)}:{listed}")
    if sample:
        rows = {name: trial.data for name, trial in zip(config.by_task, trials, strict=False) if trial.data}
        log.info("")
        here, inputs = sampling_here(config).beside_the_run(str(folder)), Inputs(rows, {}, whole.demonstrations)
        await forecast(here, supervisor, stack, thread, inputs, whole.can_train)
    more = "" if sample else " With --sample, it also says whether the model will learn, and how long that takes."
    if not sample and any(task.agent or task.environment for task in config.by_task.values()):
        log.info("\nNo episode was played, so the agent or environment was only loaded. --sample plays some.")
    log.info("\nNothing stops the run from starting, but read any warning above.%s", more)


class _Trial:
    def __init__(
        self, config: Config, supervisor: Supervisor, thread: Thread, paths: RunPaths, task: TaskSettings | None
    ) -> None:
        self._task = task
        self.problems: list[str] = []
        self.demonstrations: Demonstrations | None = None
        self.can_train = False
        self._config, self._supervisor, self._thread, self._paths = config, supervisor, thread, paths

    async def try_its_task(self, task: TaskSettings) -> None:
        config, prompts = self._config, None
        data = self.data = await self._attempt(read_data, task.data, partial(can_see, config))
        source = self.source = await self._attempt(Source.of, config.model)
        if source and (config.model.vision or (data and data.has_images)):
            source = self.source = await self._attempt(_expecting_images, source)
        for rows in (data.train, *data.evals.values()) if data else ():
            await self._attempt(rows.check_every_image)
        self.data_settings = task.data
        columns = data.columns if data else ["answer"]
        environment = None
        async with self._isolated(data) as (inner, stack):
            executor = await self._load(environment_jobs(task, columns), inner, stack)
            if data and source and not inner.failure:
                environments = await open_environments([task], source, executor, inner, stack)
                environment = await self._attempt(environments.of, task)
                self.data_settings = environment.data_settings if environment else task.data
                read = partial(self._attempt, read_prompts, task, source, self.data_settings)
                prompts, *_ = [await read(rows) for rows in (data.train, *data.evals.values())]
        self.prompts = prompts
        if prompts and source and task.data.train:
            await self._thread.call(self._show_prompts, task, prompts, source)
        can_make_up_episodes = task.data.train and not (environment and environment.shows_state)
        for reward, job in zip(task.rewards, reward_jobs(task, columns), strict=True):
            async with self._isolated(data) as (inner, stack):
                executor = await self._load([job], inner, stack)
                if prompts and source and not inner.failure and can_make_up_episodes:
                    scorer = Scorer(replace(task, rewards=[reward], environment=None), executor, inner)
                    await inner.run("trial", _try_reward(reward, scorer, prompts, source))
        longest = task.data.max_prompt_tokens or (prompts.longest if prompts else 0)
        self.context = task.context(longest, source.context if source else None)

    async def try_the_rest(self, tasks: list["_Trial"]) -> None:
        """Tries what the tasks have in common."""
        config, source, context = self._config, tasks[0].source, max(task.context for task in tasks)
        if (batches := await self._try_the_warm_start(tasks)) and source:
            log.info("\nA demonstration, with ⟦ ⟧ around what is learned:\n%s\n", _marked(batches(1)[0], source))
            context = max(context, batches.longest)
        if config.teacher and config.teacher.url and source:
            async with self._isolated(tasks[0].data) as (inner, stack):
                await inner.run("teacher", _try_teacher(config.teacher, inner, stack, source, context))
        if config.learner.advantage:
            async with self._isolated(tasks[0].data) as (inner, stack):
                await self._load(advantage_jobs(config.learner), inner, stack)
        await self._attempt(objective.find, config.learner.loss)
        await self._attempt(require_extras, config.service)
        kind, placement = await self._attempt(self._place) or ("embedded", _ON_THE_CPU)
        if source:
            await self._attempt(source.check_context, context)
            self.can_train = bool(await self._attempt(_show_memory, config, source, context, kind, placement))

    async def _attempt(self, function: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return await self._thread.call(function, *arguments)
        except InputError as error:
            self._note(str(error))
            return None

    async def _load(self, jobs: list[Job], supervisor: Supervisor, stack: AsyncExitStack) -> Executor:
        """Loads the users' code. The supervisor has any failure."""
        executor = await stack.enter_async_context(Executor(jobs, supervisor, self._paths))
        await supervisor.run("loading", executor.ready())
        return executor

    def _note(self, problem: str) -> None:
        is_named_already = problem.startswith(("model.", "tasks."))
        self.problems.append(self._task.about(problem) if self._task and not is_named_already else problem)

    @contextlib.asynccontextmanager
    async def _isolated(self, data: Data | None) -> AsyncIterator[tuple[Supervisor, AsyncExitStack]]:
        """Gives users' code a supervisor of its own, since a worker's failure ends all that its supervisor runs."""
        async with Supervisor(self._config.supervisor) as inner, AsyncExitStack() as stack:
            yield inner, stack
        if failure := inner.failure:
            if not isinstance(failure.error, InputError | RunError):
                raise failure.error
            if data or "it needs `" not in str(failure.error):  # without the data, its columns are not known
                self._note(str(failure.error))

    async def _try_the_warm_start(self, tasks: list["_Trial"]) -> Batches | None:
        config, source, prompts = self._config, tasks[0].source, tasks[0].prompts
        if not config.warm_start:
            return None
        if config.warm_start.from_answers:
            return await self._attempt(gold_batches, config, prompts, source) if prompts and source else None
        self.demonstrations = await self._attempt(read_demonstrations, config)
        if not (self.demonstrations and source):
            return None
        of_tasks = [task.data_settings for task in tasks]
        return await self._attempt(demonstration_batches, config, self.demonstrations, source, of_tasks)

    def _show_prompts(self, task: TaskSettings, prompts: Prompts, source: Source) -> None:
        first, count, learner = prompts.usable_ids[0], len(prompts.usable_ids), self._config.learner
        text = _readable(prompts[first].token_ids, source)
        if task.agent:
            log.info(
                "\nThe agent gets row %d as the prompt %s\n", first, shorten(repr(prompts[first].as_in_the_row), 2000)
            )
        else:
            log.info("\nThe model reads row %d as:\n%s\n", first, shorten(str(text), 2000))
        measured = min(count, _IMAGE_ROWS_MEASURED if source.vision.is_expected else _ROWS_MEASURED)
        lengths = [len(prompts[row].token_ids) for row in sorted(random.Random(0).sample(prompts.usable_ids, measured))]
        epochs = learner.epochs or learner.steps * learner.groups_per_step / count
        log.info(
            f"{count:,} prompts of {min(lengths):,} to {prompts.longest:,} tokens (median {median(lengths):,.0f})."
            + f" The run trains on {epochs:,.2f} epochs of them." * (not task.is_listed)
        )

    def _place(self) -> tuple[Kind, Placement]:
        try:
            kind = generator_kind(self._config.generator)
            return kind, find_placement(self._config, kind, learners=1)
        except InputError as error:
            if hardware.gpu_count():
                raise
            log.warning("It could not train on this machine, which has no GPU. %s", error)
            return "owned", _ON_THE_CPU  # only vLLM can be missing, or lack a place


async def _try_reward(reward: RewardConfig, scorer: Scorer, prompts: Prompts, source: Source) -> None:
    """Scores made-up replies: the gold value in the usual forms, of which the best counts, a wrong one, and none."""
    seen: dict[str, list[float | None]] = {}
    for row in prompts.usable_ids[:_ROWS_TRIED]:
        answer = (prompt := prompts[row]).columns.get("answer")
        texts = gold_texts(answer)[:1]
        golds = [form.replace("GOLD", gold) for form in _GOLD_FORMS for gold in texts]
        episodes = [_episode(prompt, text, source) for text in (_WRONG_REPLY, "", *golds)]
        await scorer.score(Group(row, PromptRef(0, row), prompt, 0, episodes), seed=0)
        wrong, empty, *right = (episode.rewards[reward.name] for episode in episodes)
        best = {_GOLD: max((score for score in right if score is not None), default=None)} if golds else {}
        for kind, score in (best | {repr(_WRONG_REPLY): wrong, _EMPTY: empty}).items():
            seen.setdefault(kind, []).append(score)
    if failures := scorer.pop_metrics()["reward_failures"]:
        raise RunError(f"rewards.{reward.name}: {failures} calls on made-up replies failed, as the warnings say.")
    listed = "; ".join(f"{' '.join(map(number, scores))} for {kind}" for kind, scores in seen.items())
    log.info("On the first rows, %s gives %s.", reward.name, listed)
    earns_more = (
        a is not None and (b is None or a > b) for a, b in zip(seen.get(_GOLD, []), seen[_EMPTY], strict=False)
    )
    if _GOLD in seen and reward.weight > 0 and reward.use != "length_penalty" and not any(earns_more):
        log.warning(
            "%s gives the gold value no more than an empty reply. Unless it is meant to judge something else, it may "
            "never fire: check what it compares, and data.answer.",
            reward.name,
        )


async def _try_teacher(
    config: TeacherConfig, supervisor: Supervisor, stack: AsyncExitStack, source: Source, context: int
) -> None:
    teacher = await stack.enter_async_context(ServedTeacher(config, supervisor))
    await teacher.check(source.tokenizer, context)


def _expecting_images(source: Source) -> Source:
    source.expect_images()
    return source


def _readable(token_ids: list[int], source: Source) -> str:
    runs = (
        (is_image, list(run)) for is_image, run in itertools.groupby(token_ids, lambda t: isinstance(t, ImageToken))
    )
    return "".join(
        f"[{len(ids)} image tokens]" if is_image else str(source.tokenizer.decode(ids)) for is_image, ids in runs
    )


def _marked(sample: TrainingSample, source: Source) -> str:
    runs = itertools.groupby(zip(sample.token_ids, sample.loss_mask, strict=True), key=lambda pair: pair[1])
    texts = ((has_loss, _readable([token for token, _ in run], source)) for has_loss, run in runs)
    return shorten("".join(f"⟦{text}⟧" if has_loss else str(text) for has_loss, text in texts), 3000)


def _show_memory(config: Config, source: Source, context: int, kind: Kind, placement: Placement) -> bool:
    """Returns whether one rank fits this machine."""
    devices, device = placement.learner, torch.device(placement.learner.device)
    gpu_dtype = torch.float32 if config.model.dtype == "float32" else torch.bfloat16
    estimate = partial(Memory, source, learner_settings(config, context, source), max(config.group_sizes))
    here = on_gpus = estimate(gpu_dtype)
    if (dtype := hardware.compute_dtype(config.model.dtype, device)) != gpu_dtype:
        here = estimate(dtype)
    try:
        ranks = ", ".join(f"{_gigabytes(on_gpus.learner(count))} on {count}" for count in _RANKS)
    except RuntimeError as error:
        log.warning("This model can't run without its weights, so its memory is not estimated: %s", error)
        return False
    host = f"; and {_gigabytes(on_gpus.offloaded)} of the host's memory in all" * bool(on_gpus.offloaded)
    log.info(
        f"\nEstimated memory, for {here.parameters / 1e6:,.0f} million parameters:\n"
        f"  the learner, on each GPU: {ranks}{host}\n"
        f"  a generator: {_gigabytes(on_gpus.weights)}, and {_gigabytes(1000 * on_gpus.cache_per_token * context)} of "
        f"KV cache for 1,000 episodes of {context:,} tokens"
    )
    of_any_length = any(task.agent and not task.agent.max_context for task in config.by_task.values())
    if of_any_length:
        log.info(f"  That is for calls of {context:,} tokens. If the agent's are shorter, set agent.max_context.")
    needed, generator = here.learner(1), (here.weights, here.cache_per_token * context, config.max_episodes_in_flight)
    if devices.gpus:
        room = devices.memory * torch.cuda.get_device_properties(device).total_memory  # less a server's share
        if kind == "embedded" and placement.shares_a_gpu:
            needed += embedded.memory(placement.generators[0], *generator)
    else:
        room = psutil.virtual_memory().total
        needed += here.offloaded + embedded.memory(devices, *generator)
    fit = f"on {devices.device} here it needs about {_gigabytes(needed)}, and has {_gigabytes(room)}"
    enough = [count for count in range(2, len(devices.gpus) + len(placement.idle) + 1) if here.learner(count) <= room]
    if needed <= room:
        log.info("  %s", fit)
    elif enough:
        log.info("  With one rank %s. It fits on %d of this node's GPUs: set GRPO_RANKS for launch/.", fit, enough[0])
    else:
        log.warning(
            "With one rank %s. Use %smore GPUs (launch/torchrun.sh), learner.offload_optimizer, model.lora, "
            "learner.activation_checkpointing, or a lower learner.micro_batch_tokens.",
            fit,
            "a lower agent.max_context, " * of_any_length,
        )
    return bool(needed <= room)


def _episode(prompt: Prompt, text: str, source: Source) -> Episode:
    ids = [*source.tokenizer.encode(text, add_special_tokens=False), *sorted(source.stop_ids)[:1]]
    return Episode([Completion(prompt.token_ids, ids, [0.0] * len(ids), "stop", 0)], text)


def _gigabytes(count: float) -> str:
    return f"{math.ceil(count / 1e8) / 10:,.1f} GB"
