"""Exports the built-in rewards: functions in TRL's convention, which a config names and users' code may import."""

from grpo.rewards.answers import exact_match, last_number, math_answer
from grpo.rewards.classifier import reward_model
from grpo.rewards.form import length_penalty, matches_format
from grpo.rewards.gym import reasoning_gym
from grpo.rewards.json_values import json_fields, json_match
from grpo.rewards.judge import llm_judge
from grpo.rewards.programs import python_tests
from grpo.rewards.prose import stated_answer
from grpo.rewards.ranking import group_judge

__all__ = [
    "exact_match",
    "group_judge",
    "json_fields",
    "json_match",
    "last_number",
    "length_penalty",
    "llm_judge",
    "matches_format",
    "math_answer",
    "python_tests",
    "reasoning_gym",
    "reward_model",
    "stated_answer",
]
