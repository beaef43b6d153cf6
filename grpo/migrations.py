"""Turns what an earlier release has stored into today's format. No other module knows of older formats.

Each record is upgraded as it is read, and no file is rewritten for that. So a migration can't be interrupted half way,
and a folder opens also if it is read-only, or if an earlier release is still writing it.

Format 2 differs from format 1 in its checkpoints:
- Every task's place in the data and its settings are stored under its name. Format 1 had `train` at the top level.
- The manifest holds the `scoring` that evaluations are stamped with.
- A multimodal model's tensors have their own names. Format 1 gave them those of the text-only class.
- With LoRA, stacked experts have adapters too.

Format 1 also gained keys over time, in its status and in its lines. Those that a record lacks are filled in here.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

Record = dict[str, Any]

FORMAT = 2
REMOVED_SETTINGS = {
    "eval.timeout": "an evaluation now takes as long as it needs, and supervisor.stall_timeout ends one that is stuck",
    "generator.max_retries": "a request that fails is now tried again for half a minute",
    "checkpoint.keep_best": "the checkpoint of the best evaluation is now always kept",
}

_FIRST_TASK = "train"  # the task of a config without `tasks`
_TASK_SECTIONS = ("data", "rollout", "rewards", "environment", "agent")
_SCORING_KEYS = ("rewards.", "environment", "agent", "rollout.truncated")
_OF_STACKED_EXPERTS = re.compile(r"\.experts(\.base_layer)*\.lora_[AB]\.")
# What a checkpoint that lacks these keys was trained with:
_RUN_SETTINGS: Record = {"teacher": None, "warm_start": None, "model.vision": None}
_TASK_SETTINGS: Record = {
    "agent": None,
    "rollout.stop": [],
    "rollout.choices": None,
    "rollout.json_schema": None,
    "rollout.top_p": 1.0,
    "rollout.top_k": None,
    "data.images": None,
    "data.json_answers": False,
}
_WARM_START: Record = {"from_answers": False, "warmup_steps": 0, "schedule": "constant", "data": None}
# How a run behaved whose config.yaml lacks these keys:
_BEFORE_THE_SETTING: dict[str, Record] = {
    "model": {"chat_template": None, "head_dtype": "model", "vision": None},
    "data": {
        "json_answers": False,
        "images": None,
        "fetch_images": False,
        "continue_final_message": None,
        "ignore_columns": [],
    },
    "rollout": {
        "max_inflight": None,
        "stop": [],
        "curriculum": False,
        "choices": None,
        "json_schema": None,
        "top_p": 1.0,
        "top_k": None,
    },
    "learner": {
        "epochs": None,
        "updates_per_step": 1,
        "max_rollbacks": 0,
        "dual_clip": None,
        "advantage": None,
        "importance_mask": None,
        "offload_optimizer": False,
        "replay_experts": False,
        "context_parallel": 1,
        "offload_activations": False,
    },
    "eval": {"patience": None, "top_p": 1.0, "top_k": None, "metric": None},
}
# The figures of a task in a line of metrics:
_OF_A_TASK = ("reward", "rewards", "flat_share", "completion_tokens", "truncated_share")
_UNKNOWN_OF_A_TASK = ("groups", "dropped_groups", "empty_share", "repeating_share", "reward_max")


def status(stored: Record) -> Record:
    added: Record = {"epochs": None, "patience": None, "rollbacks": [], "lr_before_rollbacks": None}
    warnings = [_warning(warning) for warning in stored.get("warnings", [])]
    return added | {"recent_warnings": []} | stored | {"warnings": warnings}


def config(stored: Record) -> Record:
    """Takes the tree of a run's config.yaml."""
    upgraded = dict(stored)
    for removed in REMOVED_SETTINGS:
        section, key = removed.split(".")
        if isinstance(stored.get(section), dict):
            upgraded[section] = {name: value for name, value in upgraded[section].items() if name != key}
    return upgraded


def config_as_trained(stored: Record) -> Record:
    """Takes the tree of a run's config.yaml, and adds the later settings, so that runs can be compared by them."""
    upgraded = config(stored)
    for player in ("agent", "environment"):
        if upgraded.get(player):
            upgraded[player] = {"on_error": "drop"} | upgraded[player]
    if upgraded.get("warm_start"):
        upgraded["warm_start"] = _WARM_START | upgraded["warm_start"]
    upgraded["rewards"] = [
        {"as_text": False} | reward if isinstance(reward, dict) else reward for reward in upgraded.get("rewards", [])
    ]
    return upgraded | {section: before | upgraded[section] for section, before in _BEFORE_THE_SETTING.items()}


def line(stored: Record) -> Record:
    """Takes a line of metrics.jsonl, of warm_start.jsonl, or of a file of evaluations."""
    if "set" in stored and "score" not in stored:
        added: Record = {"task": _FIRST_TASK, "metric": None, "passes": {}, "rewards_stderr": {}, "scored_by": []}
        return added | {"score": stored.get("reward"), "score_stderr": stored.get("reward_stderr")} | stored
    if "fates" in stored and "tasks" not in stored:
        figures = {key: stored.get(key) for key in _OF_A_TASK} | dict.fromkeys(_UNKNOWN_OF_A_TASK)
        return stored | {"tasks": {_FIRST_TASK: figures | {"spreads": {}, "share": 1.0}}}
    return stored


def evaluation_before_a_checkpoint(stored: Record, scoring: str) -> Record:
    """Takes an evaluation's line, and the scoring of the checkpoint that its run goes on from."""
    return stored | {"scoring": stored.get("scoring", scoring)}


def episode(stored: Record) -> Record:
    return stored if "task" in stored else stored | {"task": _FIRST_TASK}


def manifest(stored: Record) -> Record:
    """Takes a checkpoint.json."""
    if stored["format"] >= FORMAT:
        return stored
    return stored | {
        "format": FORMAT,
        "position": _position(stored["position"]),
        "settings": _settings(stored["settings"]),
        "scoring": _scoring(stored["settings"]),
    }


def stored_tensor_name(name: str, stored: Collection[str]) -> str:
    """Returns the name that a checkpoint has for a weight. `stored` are the names of all its weights."""
    return name if name in stored else re.sub(r"\b(language|text)_model\.", "", name, count=1)


def added_weights(names: Iterable[str], stored: Collection[str]) -> list[str]:
    """Returns those of a model's weights that came after the release that stored a checkpoint with these."""
    added = list(filter(_OF_STACKED_EXPERTS.search, names))
    return [] if not added or any(map(_OF_STACKED_EXPERTS.search, stored)) else added


def is_drawn_at_random(added_weight: str) -> bool:
    """Says whether an added weight keeps the values that it has. The others are 0, so that they change nothing yet."""
    return ".lora_A." in added_weight


def _warning(stored: Record) -> Record:
    if "kind" in stored:
        return stored
    upgraded = {"task": None, "step": None, "time": None, "episodes": [], "kind": stored["name"]} | stored
    task = stored["name"].removeprefix("task ")
    if task == stored["name"]:
        return upgraded
    # Such a warning counted as one of the whole run, and so its episodes may be those of any task.
    of_the_dropped = re.search(r"were dropped \((\d+)% flat\)", stored["message"])
    kind = "dropped_groups" if of_the_dropped and int(of_the_dropped[1]) <= 50 else "flat_groups"
    return upgraded | {"task": task, "kind": kind, "episodes": []}


def _position(stored: Record) -> Record:
    tasks = dict(stored.get("tasks", {}))
    if stored["drawn"] or not tasks:
        tasks[_FIRST_TASK] = stored
    positions = {name: _task_position(name, of_task) for name, of_task in tasks.items()}
    return {"step": stored["step"], "next_group_id": stored["next_group_id"], "tasks": positions}


def _task_position(name: str, stored: Record) -> Record:
    return {
        "drawn": stored["drawn"],
        "unsettled": [prompt | {"task": name} for prompt in stored["unsettled"]],
        "best_reward": stored["best_reward"],
        "worst_reward": stored["worst_reward"],
        "epoch_size": stored.get("epoch_size"),
        "put_off": stored.get("put_off", {}),
        "surplus": stored.get("lead", 0.0),
    }


def _settings(stored: Record) -> Record:
    settings = dict(_RUN_SETTINGS)
    if "data.train" in stored:
        of_the_task = _TASK_SETTINGS | {"weight": 1.0}
        settings |= {f"tasks.{_FIRST_TASK}.{key}": value for key, value in of_the_task.items()}
    for key, value in stored.items():
        is_of_the_first_task = key.partition(".")[0] in _TASK_SECTIONS
        upgraded_key = f"tasks.{_FIRST_TASK}.{key}" if is_of_the_first_task else key
        if value and key == "warm_start":
            value = _WARM_START | value
        elif value and re.fullmatch(r"tasks\.[^.]+\.environment", upgraded_key):
            value = {"mcp": 0} | value
        settings[upgraded_key] = value
    return settings


def _scoring(stored: Record) -> str:
    """Returns the hash that format 1 stamped evaluations with, under these settings."""
    deciding = {
        key: value
        for key, value in stored.items()
        if value and re.sub(r"^tasks\.[^.]+\.", "", key).startswith(_SCORING_KEYS)
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]
