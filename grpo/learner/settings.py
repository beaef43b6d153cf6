"""Gathers the settings that the learner needs, from several sections of the config."""

from dataclasses import dataclass
from pathlib import Path

from grpo.config import LearnerConfig, LoraConfig


@dataclass(frozen=True)
class LearnerSettings:
    config: LearnerConfig
    context: int  # the most tokens in a training sample
    max_episode_tokens: int  # the most of those that follow its prompt
    temperature: float = 1.0  # of sampling
    lora: LoraConfig | None = None
    seed: int = 0
    trace: tuple[int, Path] | None = None  # the step to profile, and the file to write
