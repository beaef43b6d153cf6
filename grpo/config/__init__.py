"""Declares every setting, by section, with its type, its default and the description that the manual shows."""

from grpo.config.agent import AgentConfig
from grpo.config.data import DataConfig, EvalSet, named_sets
from grpo.config.environment import EnvironmentConfig
from grpo.config.fields import Count, Seconds, Section, Share, Text, Trait, Words, section_in, traits_of
from grpo.config.generator import GeneratorConfig
from grpo.config.learner import LearnerConfig, TeacherConfig, WarmStartConfig, objective_defaults
from grpo.config.model import LoraConfig, ModelConfig, VisionConfig
from grpo.config.rollout import RolloutConfig
from grpo.config.run import (
    CheckpointConfig,
    EvalConfig,
    RunConfig,
    SandboxConfig,
    ServiceConfig,
    SupervisorConfig,
    WorkersConfig,
)
from grpo.config.task import RewardConfig, TaskConfig
from grpo.config.task_settings import TaskSettings

__all__ = [
    "AgentConfig",
    "CheckpointConfig",
    "Count",
    "DataConfig",
    "EnvironmentConfig",
    "EvalConfig",
    "EvalSet",
    "GeneratorConfig",
    "LearnerConfig",
    "LoraConfig",
    "ModelConfig",
    "RewardConfig",
    "RolloutConfig",
    "RunConfig",
    "SandboxConfig",
    "Seconds",
    "Section",
    "ServiceConfig",
    "Share",
    "SupervisorConfig",
    "TaskConfig",
    "TaskSettings",
    "TeacherConfig",
    "Text",
    "Trait",
    "VisionConfig",
    "WarmStartConfig",
    "Words",
    "WorkersConfig",
    "named_sets",
    "objective_defaults",
    "section_in",
    "traits_of",
]
