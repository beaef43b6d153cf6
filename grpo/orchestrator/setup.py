"""Sets up what needs torch: the model's tokenizer, the tasks, the devices, the generator and the learner.

`grpo eval` and `grpo check` use it too, without a learner.
"""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from grpo.config import DataConfig
from grpo.config.root import Config
from grpo.data.prompts import Prompts
from grpo.data.rows import Data, Rows
from grpo.envs.environment import Environment
from grpo.errors import InputError
from grpo.generator.embedded.generator import Capacity, EmbeddedGenerator
from grpo.generator.protocol import Generator
from grpo.generator.vllm.generator import VllmGenerator
from grpo.generator.vllm.server import VllmSettings, flags_in, generator_kind, warn_of_rounding
from grpo.learner.distributed.ranks import Ranks
from grpo.learner.learner import Learner
from grpo.learner.policy import LearnerSettings
from grpo.model import hardware
from grpo.model.placement import Devices, Kind, Placement, check_shared_memory, place, visible_gpus
from grpo.model.shape import is_hybrid, longrope_threshold
from grpo.model.source import Source
from grpo.model.weights import WeightStream
from grpo.rollout.evaluation import Evaluation
from grpo.rollout.own_advantage import OwnAdvantage
from grpo.rollout.scorer import Scorer
from grpo.rollout.task import Task
from grpo.storage.paths import RunPaths
from grpo.storage.scratch import SHARED_MEMORY
from grpo.supervisor import Gate, Supervisor, Thread
from grpo.supervisor.process import release_freed_memory

log = logging.getLogger(__name__)


class Setup:
    def __init__(
        self,
        config: Config,
        supervisor: Supervisor,
        data: Data,
        environment: Environment,
        scorer: Scorer,
        advantage: OwnAdvantage | None,
        learners: int,
    ) -> None:
        """Finds all that can be known without the weights. `learners` counts the learner's ranks on this node."""
        self._config, self._supervisor = config, supervisor
        self.kind = generator_kind(config.generator)
        self.placement = find_placement(config, self.kind, learners)
        self.dtype = hardware.compute_dtype(config.model.dtype, torch.device(self.placement.learner.device))
        self.source = source = Source.open(config.model.name, config.model.chat_template)
        data_settings = environment.prepare_for_model(source.tokenizer, source.stop_ids, config.data, source.context)
        read = partial(read_prompts, config, source, data_settings)
        scaled, seed = config.learner.advantage_scaling == "std", config.run.seed
        self.task = Task("train", read(data.train), environment, scorer, config.rollout, seed, scaled, advantage)
        temperature = config.eval.temperature or config.rollout.temperature
        sampling = config.rollout.model_copy(update={"group_size": config.eval.samples, "temperature": temperature})
        self._eval_tasks = [
            replace(self.task, name=name, prompts=read(rows), settings=sampling) for name, rows in data.evals.items()
        ]
        self._longest_prompt = max(task.prompts.longest for task in (self.task, *self._eval_tasks))
        self._context = config.context(config.data.max_prompt_tokens or self._longest_prompt, source.context)
        source.check_context(self._context)
        # On a CPU the embedded generator runs only while the learner waits. Each then has all of the cores, and
        # several steps' groups are sampled in one batch.
        self.generator_may_run = Gate(is_open=bool(self.placement.learner.gpus) or not learners)

    def evaluation(self, generator: Generator) -> Evaluation:
        config, at_once = self._config, self._config.evaluation_episodes_in_flight
        return Evaluation(self._eval_tasks, generator, config.eval, at_once, config.run.save_tokens, self._supervisor)

    async def start_generator(self, stack: AsyncExitStack, thread: Thread) -> Generator:
        """Starts a generator with the starting model's weights, for a command that has no learner."""
        generator = await self._open_generator(stack, thread)
        await generator.sync_weights(WeightStream.of(await thread.call(self.source.load, self.dtype)), 0)
        return generator

    async def start_learner_and_generator(
        self, stack: AsyncExitStack, thread: Thread, ranks: Ranks | None, checkpoint: Path | None, step: int
    ) -> tuple[Learner, Generator]:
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
        settings = learner_settings(self._config, self._context)
        learner = await thread.call(ranks.all, learner_loader(ranks), self.source, settings, devices, self.dtype)
        if checkpoint:
            await thread.call(learner.restore, checkpoint, step)
        if self.placement.shares_a_gpu:
            generator = await self._open_generator(stack, thread)
        await generator.sync_weights(learner.policy.weights, learner.step)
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
            settings = vllm_settings(config, self.source, self.dtype, self._context)
            return await stack.enter_async_context(
                VllmGenerator.open(supervisor, settings, placed, learner=self.placement.learner)
            )
        # On a CPU, a second thread would bring a second OpenMP team. With more of its threads than cores,
        # OpenMP sleeps between operations where it would spin, and everything takes half as long again.
        thread = await stack.enter_async_context(Thread("generator")) if placed[0].gpus else torch_thread
        size, new = config.rollout.group_size, min(config.rollout.max_new_tokens, config.max_episode_tokens)
        requests = config.max_groups_in_flight * self.task.environment.max_requests(size)
        context = config.context(self._longest_prompt, self.source.context)
        capacity = Capacity(max(context - new, 0), new, self.task.environment.usual_samples(size), requests)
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


def read_prompts(config: Config, source: Source, settings: DataConfig, rows: Rows) -> Prompts:
    """Prepares the rows whose prompts fit the model's context beside a whole episode."""
    context = source.context
    room = context - config.max_episode_tokens if context else None
    if room is not None and room < (settings.max_prompt_tokens or 1):
        raise InputError(
            f"{config.max_episode_tokens_key}: {config.max_episode_tokens} tokens and a prompt "
            f"(data.max_prompt_tokens: {settings.max_prompt_tokens}) don't fit the model's context "
            f"of {context}. Lower one of them."
        )
    return Prompts(rows, settings, source.tokenizer, source.stop_ids, room)


def vllm_settings(config: Config, source: Source, dtype: torch.dtype, context: int) -> VllmSettings:
    return VllmSettings(
        config=config.generator,
        limits=config.supervisor,
        paths=RunPaths(Path(config.run.dir).absolute()),
        model=source.name,
        has_adapter=source.adapter is not None,
        dtype=hardware.dtype_name(dtype),
        context=context,
        episodes_in_flight=config.max_episodes_in_flight,
        vocabulary=source.config.get_text_config().vocab_size,
        longrope_threshold=longrope_threshold(source.config),
        is_hybrid=is_hybrid(source.config),
    )


def learner_settings(config: Config, context: int) -> LearnerSettings:
    run, temperature = config.run, config.rollout.temperature
    trace = (run.profile_step, RunPaths(run.dir).trace(run.profile_step)) if run.profile_step else None
    return LearnerSettings(
        config.learner, context, config.max_episode_tokens, temperature, config.model.lora, run.seed, trace
    )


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
