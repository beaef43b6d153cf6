"""Tells which runs' scores on an evaluation set measure the same thing."""

import json
from dataclasses import dataclass
from typing import Any

from grpo.commands.status.evaluation import SetScores
from grpo.storage.checkpoints import Manifest

_BOUNDS_OF_A_REPLY = ("max_new_tokens", "stop", "choices", "json_schema")


@dataclass(frozen=True)
class Measurement:
    """Holds a run's scores on one set, and what the run says of how it got them."""

    run: str
    scores: SetScores
    settings: dict[str, Any]  # of its config; empty if that is missing
    manifest: Manifest | None  # of its newest checkpoint


@dataclass(frozen=True)
class Comparability:
    """Sorts runs into groups, so that scores compare within a group, and not between two."""

    groups: dict[str, int]  # by run, counted from 1
    causes: list[str]  # what differs between the groups; empty if there is one


def comparability(measurements: list[Measurement]) -> Comparability:
    """Takes several runs' measurements on sets of one name."""
    aspects: dict[str, list[Any]] = {
        "evaluation prompts": [(one.scores.fingerprint, one.scores.prompts) for one in measurements],
        "rewards or environment": _graders(measurements),
        "sampling in evaluations": list(map(_sampling, measurements)),
    }
    conditions = list(zip(*aspects.values(), strict=True))
    distinct = list(dict.fromkeys(conditions))
    groups = {one.run: distinct.index(own) + 1 for one, own in zip(measurements, conditions, strict=True)}
    return Comparability(groups, [name for name, values in aspects.items() if len(set(values)) > 1])


def _graders(measurements: list[Measurement]) -> list[str]:
    """Returns a text for each run, which is the same for two runs only if they are known to score alike.

    The hash in an evaluation covers all rewards of all tasks, so it also differs after a change that leaves this set's
    score alone. Checkpoints have the settings one by one, and are asked where every run has one.
    """
    by_hash = [json.dumps([one.scores.scoring or one.run, one.scores.scored_by]) for one in measurements]
    by_settings = list(map(_deciding_settings, measurements))
    if len(set(by_hash)) == 1 or not all(by_settings):
        return by_hash
    return [json.dumps(settings, sort_keys=True) for settings in by_settings]


def _deciding_settings(measurement: Measurement) -> dict[str, Any] | None:
    """Returns the settings, with hashes of the code, that decide this set's score. Returns None if they are unknown."""
    scores = measurement.scores
    manifest = measurement.manifest
    if not manifest or manifest.scoring != scores.scoring:
        return None
    task = f"tasks.{scores.task}."
    own = {key.removeprefix(task): value for key, value in manifest.settings.items() if key.startswith(task)}
    rewards = [f"rewards.{name}." for name in scores.scored_by] or ["rewards."]
    prefixes = ("environment", "agent", *rewards)
    deciding = {key: value for key, value in own.items() if key.startswith(prefixes) and value is not None}
    if len(scores.scored_by) == 1:
        deciding.pop(f"{rewards[0]}weight", None)  # a weighted mean of one reward is that reward
    if own.get("rollout.truncated") == "penalize":
        deciding["rollout.truncated_reward"] = own["rollout.truncated_reward"]
    return deciding | {"scored_by": scores.scored_by}


def _sampling(measurement: Measurement) -> str:
    settings = measurement.settings
    rollout: dict[str, Any] = {}
    for section in ("rollout.", f"tasks.{measurement.scores.task}.rollout."):  # a task's own keys count
        rollout |= {key.removeprefix(section): value for key, value in settings.items() if key.startswith(section)}
    temperature = settings.get("eval.temperature") or rollout.get("temperature")
    bounds = {key: value for key, value in rollout.items() if value and key.startswith(_BOUNDS_OF_A_REPLY)}
    return json.dumps([temperature, settings.get("eval.top_p"), settings.get("eval.top_k"), bounds], sort_keys=True)
