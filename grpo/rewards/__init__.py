"""The built-in rewards: functions in TRL's convention, which a config names and users' code may import."""

from grpo.rewards.answers import exact_match, last_number, math_answer

__all__ = ["exact_match", "last_number", "math_answer"]
