"""Sets up what needs torch: the model's tokenizer, the tasks, the devices, the generator and the learner.

`grpo eval` and `grpo check` use it too, without a learner.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import torch

from grpo.config import DataConfig
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.data.gold_replies import GoldReplies
from grpo.data.prompts import Prompts
from grpo.envs.reasoning import thinks_first
from grpo.errors import InputError
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Generator
from grpo.generator.vllm.generator import VllmGenerator
from grpo.generator.vllm.server import VllmSettings, flags_in, generator_kind, warn_of_rounding
from grpo.learner.distillation import open_teacher
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.model import hardware
from grpo.model.chat_template import end_of_reply
from grpo.model.placement import Devices, Kind, Placement, check_shared_memory, place, visible_gpus
from grpo.model.shape import is_hybrid, longrope_threshold
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.orchestrator.tasks import Inputs, TaskParts, demonstration_settings
from grpo.orchestrator.warm_start import UNWARMED, Batches
from grpo.rollout.evaluation import Evaluation
from grpo.rollout.own_advantage import OwnAdvantage
from grpo.rollout.served_teacher import ServedTeacher
from grpo.rollout.task import Task
from grpo.storage.paths import RunPaths
from grpo.storage.scratch import SHARED_MEMORY
from grpo.supervisor import Gate, Supervisor, Thread
from grpo.supervisor.process import release_freed_memory, torchrun_rank

log = logging.getLogger(__name__)


class Setup:
    def __init__(
        self,
        config: Config,
        supervisor: Supervisor,
        parts: list[TaskParts],
        inputs: Inputs,
        advantage: OwnAdvantage | None,
        learners: int,
    ) -> None:
        """Finds all that can be known without the weights. `learners` counts the learner's ranks on this node."""
        self._config, self._supervisor = config, supervisor
        self.kind = generator_kind(config.generator)
        self.placement = find_placement(config, self.kind, learners)
        self.dtype = hardware.compute_dtype(config.model.dtype, torch.device(self.placement.learner.device))
        self.source = source = Source.of(config.model)
        if inputs.has_images or config.model.vision:
            source.expect_images()
        source.vision.must_be_expected = self.kind != "embedded" or torchrun_rank() is not None
        if source.vision.is_expected and config.teacher and config.teacher.url:
            raise InputError("teacher.url: a served teacher is not shown images. Set teacher.name in its place.")
        for part in parts:
            part.prepare(source, advantage)
        self._parts, self.tasks = parts, [part.task for part in parts]
        self.context = max(
            p.config.context(p.config.data.max_prompt_tokens or p.longest_prompt, source.context) for p in parts
        )
        rows, of_tasks = inputs.demonstrations, [part.data_settings for part in parts]
        self.warm_start_batches = warm_start_batches(config, rows, source, of_tasks) if rows else None
        if learners and config.warm_start and config.warm_start.from_answers:
            self.warm_start_batches = gold_batches(config, self.tasks[0].prompts, source)
        longest = max(self.context, self.warm_start_batches.longest if self.warm_start_batches else 0)
        source.check_context(longest)
        self._learner_settings = learner_settings(config, longest, source if learners else None)
        # On a CPU the embedded generator runs only while the learner waits. Each then has all of the cores, and
        # several steps' groups are sampled in one batch.
        self.generator_may_run = Gate(is_open=bool(self.placement.learner.gpus) or not learners)

    def evaluation(self, generator: Generator) -> Evaluation:
        config, at_once = self._config, self._config.evaluation_episodes_in_flight
        tasks, is_mix = [task for part in self._parts for task in part.eval_tasks], bool(config.tasks)
        return Evaluation(tasks, generator, config.eval, at_once, config.run.save_tokens, self._supervisor, is_mix)

    def evaluation_tasks(self, task: str) -> list[Task]:
        return next(part.eval_tasks for part in self._parts if part.task.name == task)

    async def start_served_teacher(self, stack: AsyncExitStack) -> None:
        """Has the teacher at teacher.url, if there is one, grade the episodes of every task."""
        if (config := self._config.teacher) and config.url:
            await (teacher := ServedTeacher(config, self._supervisor)).start(stack, self.source.tokenizer, self.context)
            for task in self.tasks:
                task.teacher = teacher

    async def start_generator(self, stack: AsyncExitStack, thread: Thread) -> Generator:
        """Starts a generator with the starting model's weights, for a command that has no learner."""
        generator = await self._open_generator(stack, thread)
        await generator.sync_weights(WeightStream.of(await thread.call(self.source.load, self.dtype)), 0)
        return generator

    async def start_learner_and_generator(
        self, stack: AsyncExitStack, thread: Thread, ranks: Ranks | None, restore: Callable[[Learner], int]
    ) -> tuple[Learner, Generator]:
        """Loads both. `restore` gives the learner any saved weights, and returns their policy version."""
        devices, lora, ranks = self.placement.learner, self._config.model.lora, ranks or Ranks()
        where = f"{ranks.size} ranks ({torch.device(devices.device).type})" if ranks.size > 1 else devices.device
        adapters = f", with LoRA of rank {lora.rank}" if lora else ""
        log.info(
            "Learner: %s on %s, in %s%s.", self._config.model.name, where, hardware.dtype_name(self.dtype), adapters
        )
        # A server loads beside the learner, unless they share a GPU: it measures the free memory as it starts.
        if not self.placement.shares_a_gpu:
            generator = await self._open_generator(stack, thread)
        stack.callback(torch.set_num_threads, await thread.call(torch.get_num_threads))
        settings = self._learner_settings
        learner = await thread.call(ranks.all, learner_loader(ranks), self.source, settings, devices, self.dtype)
        version = await thread.call(restore, learner)
        if self.placement.shares_a_gpu:
            generator = await self._open_generator(stack, thread)
        await generator.sync_weights(learner.policy.weights, version)
        return learner, generator

    async def _open_generator(self, stack: AsyncExitStack, torch_thread: Thread) -> Generator:
        config, supervisor, placed = self._config, self._supervisor, self.placement.generators
        urls, names = ", ".join(config.generator.urls), ", ".join(devices.device for devices in placed)
        described = {
            "embedded": f"transformers on {names}" + " (vLLM is not installed)" * (config.generator.backend == "auto"),
            "owned": f"vLLM on {names}",
            "attached": f"vLLM at {urls}" if urls else "vLLM, from `grpo generator`",
        }
        log.info("Generator: %s.", described[self.kind])
        if self.kind != "embedded":
            settings = vllm_settings(config, self.source, self.dtype, self.context)
            return await stack.enter_async_context(
                VllmGenerator.open(supervisor, settings, placed, learner=self.placement.learner)
            )
        # On a CPU, a second thread would bring a second OpenMP team. With more of its threads than cores,
        # OpenMP sleeps between operations where it would spin, and everything takes half as long again.
        thread = await stack.enter_async_context(Thread("generator")) if placed[0].gpus else torch_thread
        parts, sizes = self._parts, [(task.environment, task.settings.group_size) for task in self.tasks]
        new = max(min(part.config.rollout.max_new_tokens, part.config.max_episode_tokens) for part in parts)
        context = max(part.config.context(part.longest_prompt, self.source.context) for part in parts)
        requests = config.max_groups_in_flight * max(environment.max_requests(size) for environment, size in sizes)
        samples = max(environment.usual_samples(size) for environment, size in sizes)
        # A task with short completions may have the longest prompts.
        prompt = context - new if len(parts) == 1 else context
        # A synchronous run must give the same weights whether or not it was resumed.
        capacity = Capacity(max(prompt, 0), new, samples, requests, reuses_prefixes=config.rollout.max_staleness > 0)
        return await stack.enter_async_context(
            EmbeddedGenerator.open(
                supervisor, thread, self.generator_may_run, self.source, self.dtype, placed[0], capacity
            )
        )


def find_placement(config: Config, kind: Kind, learners: int) -> Placement:
    gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), hardware.gpu_count())
    if gpus and kind == "owned" and {"--data-parallel-size", "-dp"} & flags_in(config.generator.args).keys():
        raise InputError(
            "generator.args: a server gets only the GPUs of generator.tensor_parallel, so it can't be data-parallel. "
            "Remove that flag, and set generator.replicas."
        )
    warn_of_rounding("generator.args", config.generator.args)
    cores = len(os.sched_getaffinity(0)) if config.rollout.max_staleness or not learners else None
    placement = place(gpus, config.generator, kind, learners, cores)
    if SHARED_MEMORY.exists():
        check_shared_memory(placement, kind, shutil.disk_usage(SHARED_MEMORY).total)
    if placement.idle and kind != "attached":
        log.warning("These GPUs stay idle: %s. With vLLM, generator.replicas uses more.", ", ".join(placement.idle))
    return placement


def vllm_settings(config: Config, source: Source, dtype: torch.dtype, context: int) -> VllmSettings:
    return VllmSettings(
        config=config.generator,
        limits=config.supervisor,
        paths=RunPaths(Path(config.run.dir).absolute()),
        model=source.name,
        starting_version=None if source.adapter else UNWARMED if config.warm_start else 0,
        dtype=hardware.dtype_name(dtype),
        context=context,
        episodes_in_flight=config.max_episodes_in_flight,
        vocabulary=source.config.get_text_config().vocab_size,
        longrope_threshold=longrope_threshold(source.config),
        has_stop_strings=any(task.rollout.stop for task in config.by_task.values()),
        is_hybrid=is_hybrid(source.config),
        vision=source.vision if source.vision.is_expected else None,
        head_dtype=source.head_dtype,
    )


def learner_settings(config: Config, context: int, policy: Source | None = None) -> LearnerSettings:
    """Returns the settings. Given the policy's source, they have that of any local teacher, which is checked."""
    run, teacher = config.run, config.teacher
    return LearnerSettings(
        config.learner,
        context,
        config.max_episode_tokens,
        config.rollout.temperature,
        config.model.lora,
        run.seed,
        trace=(run.profile_step, RunPaths(run.dir).trace(run.profile_step)) if run.profile_step else None,
        teacher=open_teacher(teacher.name, policy, context) if teacher and teacher.name and policy else None,
        teacher_weight=teacher.weight if teacher else 0.0,
        is_warm_started=bool(config.warm_start),
        system_prompt=config.shared_system_prompt,
    )


def warm_start_batches(config: Config, rows: Demonstrations, source: Source, of_tasks: list[DataConfig]) -> Batches:
    assert config.warm_start
    settings = demonstration_settings(config, of_tasks)
    samples_of = partial(
        rows.samples, tokenizer=source.tokenizer, stop_ids=source.stop_ids, config=settings, vision=source.vision
    )
    return Batches(rows, samples_of, config.warm_start, config.run.seed, source.context)


def gold_batches(config: Config, prompts: Prompts, source: Source) -> Batches:
    """Returns the batches of warm_start.from_answers."""
    assert config.warm_start
    tokenizer = source.tokenizer
    is_chat = bool(config.data.use_chat_template and tokenizer.chat_template)
    if is_chat and thinks_first(tokenizer, config.data.chat_template_args):
        raise InputError(
            f"warm_start.from_answers: {source.name} thinks before it replies, and bare gold values would teach it to "
            "skip that. Remove warm_start, and add the reward stated_answer. If the model need not think and has a "
            "switch for that, set 'data.chat_template_args={enable_thinking: false}'."
        )
    rows = GoldReplies(prompts, tokenizer, end_of_reply(tokenizer, source.stop_ids, is_chat))
    return Batches(rows, rows.samples, config.warm_start, config.run.seed, source.context)


def learner_loader(ranks: Ranks) -> Callable[..., Learner]:
    """Returns the function with which this rank loads its learner. It gets rank 0's devices, which are like its own."""

    def load_learner(source: Source, settings: LearnerSettings, devices: Devices, dtype: torch.dtype) -> Learner:
        device = torch.device("cuda", torch.cuda.current_device()) if devices.gpus else torch.device("cpu")
        if devices.memory < 1:  # else its cache of freed memory could starve a server that restarts
            torch.cuda.set_per_process_memory_fraction(devices.memory, device)
        if devices.threads:
            torch.set_num_threads(min(devices.threads, torch.get_num_threads()))
        learner = Learner(source, settings, device, dtype, ranks)
        if devices.gpus:  # the weights passed through the host's memory, which they won't need again
            release_freed_memory()
        return learner

    return load_learner
