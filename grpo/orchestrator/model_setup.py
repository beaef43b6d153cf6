"""Finds what can be known of the model without its weights: its tokenizer, its compute type, and its devices."""

import logging
import os
import shutil
from pathlib import Path

import torch

from grpo.config import RolloutConfig
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.generator.grammars import Grammars
from grpo.generator.vllm.constraints import NUCLEUS_NEEDS_A_BOUND
from grpo.generator.vllm.server import VllmSettings, flags_in, generator_kind, warn_of_rounding
from grpo.learner.distillation import open_teacher
from grpo.learner.policy import LearnerSettings
from grpo.model import hardware
from grpo.model.expert_choices import RoutingShape
from grpo.model.placement import Kind, Placement, check_shared_memory, place, visible_gpus
from grpo.model.shape import is_hybrid, longrope_threshold
from grpo.model.source import Source
from grpo.orchestrator.inputs import Inputs
from grpo.storage.paths import RunPaths
from grpo.storage.scratch import SHARED_MEMORY
from grpo.supervisor.process import torchrun_rank
from grpo.types import UNWARMED

log = logging.getLogger(__name__)


class ModelSetup:
    """Says which model runs where."""

    def __init__(self, config: Config, inputs: Inputs, learners: int) -> None:
        """Takes in `learners` the number of the learner's ranks on this node, or 0 for a command that only samples."""
        self.generator_kind = generator_kind(config.generator)
        _refuse_inexact_sampling(config, self.generator_kind)
        self.placement = find_placement(config, self.generator_kind, learners)
        self.dtype = hardware.compute_dtype(config.model.dtype, torch.device(self.placement.learner.device))
        self.source = Source.of(config.model)
        if inputs.has_images or config.model.vision:
            self.source.expect_images()
        self.source.vision.must_be_expected = self.generator_kind != "embedded" or torchrun_rank() is not None
        if self.source.vision.is_expected and config.teacher and config.teacher.url:
            raise InputError("teacher.url: a served teacher is not shown images. Set teacher.name in its place.")


def _refuse_inexact_sampling(config: Config, kind: Kind) -> None:
    """Refuses narrowed sampling where a server could not supply what it takes to train on that exactly."""
    for task in config.by_task.values():
        rollout = task.rollout
        if kind != "embedded" and rollout.top_p < 1 and not rollout.top_k:
            raise InputError(task.about(NUCLEUS_NEEDS_A_BOUND))
        is_narrowed = _has_grammar(rollout) or rollout.top_p < 1 or rollout.top_k
        if is_narrowed and config.teacher and config.teacher.url:
            raise InputError(
                "teacher.url: a served teacher can't score a token among those that rollout.choices, json_schema, "
                "top_p or top_k allowed. Set teacher.name in its place, or remove those settings."
            )


def _has_grammar(rollout: RolloutConfig) -> bool:
    return rollout.choices is not None or rollout.json_schema is not None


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
    tasks = config.by_task.values()
    return VllmSettings(
        config=config.generator,
        limits=config.supervisor,
        paths=RunPaths(Path(config.run.dir).absolute()),
        model=source.name,
        starting_version=None if source.adapter else UNWARMED if config.warm_start else 0,
        dtype=hardware.dtype_name(dtype),
        context=context,
        episodes_in_flight=config.max_episodes_in_flight,
        vocabulary=source.vocabulary,
        longrope_threshold=longrope_threshold(source.config),
        grammars=Grammars(source.tokenizer, source.vocabulary),
        has_stop_strings=any(task.rollout.stop for task in tasks),
        has_grammars=any(_has_grammar(task.rollout) for task in tasks),
        has_agents=any(task.agent for task in tasks),
        top_k=max(task.rollout.top_k or 0 for task in tasks) or None,
        is_hybrid=is_hybrid(source.config),
        vision=source.vision if source.vision.is_expected else None,
        head_dtype=source.head_dtype,
        config_changes=source.config_changes,
        tokenizer=source.tokenizer.name_or_path,
        routing=RoutingShape.of(source.config) if config.learner.replay_experts else None,
    )


def learner_settings(config: Config, context: int, policy: Source | None = None) -> LearnerSettings:
    """Returns the settings. Given the policy's source, they have that of any local teacher, which is checked."""
    run = config.run
    teacher = config.teacher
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
