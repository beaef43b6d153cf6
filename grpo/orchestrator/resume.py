"""Decides where a run starts: anew, from its newest checkpoint, or not at all."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from grpo.config.root import Config
from grpo.errors import InputError, shorten
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.run_folder import RunFolder
from grpo.types import DataState

log = logging.getLogger(__name__)

# If one of these changes, a position in the data's order means other rows.
_ORDER_KEYS = ("data.", "run.seed")
_SCORING_KEYS = ("rewards.", "environment", "agent", "rollout.truncated")
_FREE_TO_CHANGE = {
    "model.dtype",
    "data.eval",
    "data.ignore_columns",  # it is set to end a warning, which should not cost the run its place in the data
    "data.subset",  # the rows count by what they say
    "data.split",
    "rollout.max_dropped_groups",
    "rollout.max_inflight",
    "rollout.on_stale",
    "learner.steps",
    "learner.micro_batch_tokens",
    "learner.activation_checkpointing",
    "learner.offload_optimizer",
    "learner.compile",
    "learner.sharding",
}


@dataclass(frozen=True)
class Start:
    """Says where the run starts, and holds the settings that its checkpoints will keep."""

    settings: dict[str, Any]
    state: DataState = DataState()  # noqa: RUF009 (frozen)
    checkpoint: Path | None = None
    finished: bool = False
    earlier_scoring: str | None = None  # that of the checkpoint

    @property
    def scoring(self) -> str:
        return _scoring_of(self.settings)


def _scoring_of(settings: dict[str, Any]) -> str:
    """Returns a hash of the settings that decide an episode's score. Scores are comparable only under the same one."""
    deciding = {key: value for key, value in settings.items() if key.startswith(_SCORING_KEYS) and value}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


def find_start(config: Config, fingerprint: str, folder: RunFolder, checkpoints: Checkpoints) -> Start:
    # JSON is how a checkpoint will keep them.
    settings = json.loads(json.dumps(_result_settings(config, fingerprint), default=repr))
    for parent in (folder.path, folder.paths.checkpoints):
        disk.clear_leftovers(parent)
    status = folder.previous_status
    finished = (
        status.get("state") == "finished" and folder.paths.model.exists() and config.learner.steps <= status["steps"]
    )

    if not (checkpoint := checkpoints.newest()):
        if not folder.paths.model.exists() or not status.get("step"):
            return Start(settings)
        if finished:
            return Start(settings, DataState(status["step"]), finished=True)
        raise InputError(
            f"run.dir: {folder.path} has a trained model but no checkpoint to continue from. "
            f"Set another run.dir; to train that model further, also set model.name={folder.paths.model}."
        )
    state = checkpoint.manifest.position
    changed = _changes(checkpoint.manifest.settings, settings, config.run.allow_changes, checkpoint.folder)
    if any(key.startswith(_ORDER_KEYS) for key in changed):
        state = _from_the_first_epoch(state, "The data or its order has changed")
    if (earlier_scoring := _scoring_of(checkpoint.manifest.settings)) != _scoring_of(settings):
        log.info("The rewards have changed, so the best step and the best reward are found anew.")
        state = replace(state, best_reward=None, worst_reward=None)
    return Start(settings, state, checkpoint.folder, finished and not changed, earlier_scoring)


def in_epochs_of(size: int, state: DataState) -> DataState:
    """Starts the data again if another number of prompts fits the context, as with a longer completion."""
    if state.drawn and state.epoch_size not in (None, size):
        state = _from_the_first_epoch(state, f"{size:,} prompts now fit the context, not {state.epoch_size:,}")
    return replace(state, epoch_size=size)


def _from_the_first_epoch(state: DataState, why: str) -> DataState:
    log.warning("%s, so the data starts again from its first epoch.", why)
    return replace(state, drawn=0, unsettled=())


def _result_settings(config: Config, fingerprint: str) -> dict[str, Any]:
    """Returns the settings that decide what is learned. Data counts by its rows and code by its name, not by path."""
    settings = {
        f"{section}.{key}": value
        for section in ("model", "data", "rollout", "learner")
        for key, value in getattr(config, section).model_dump().items()
    }
    for reward in config.rewards:
        settings[f"rewards.{reward.name}.use"] = PurePath(reward.use).name
        for key in ("weight", "args", "on_timeout", "as_text"):
            settings[f"rewards.{reward.name}.{key}"] = getattr(reward, key)
    settings["environment"] = config.environment and {
        "code": [PurePath(use).name for use in (config.environment.use, *config.environment.tools) if use],
        **({"mcp": len(config.environment.mcp)} if config.environment.mcp else {}),  # their addresses may change
        **config.environment.model_dump(include={"args", "weight", "max_turns", "max_tokens"}),
    }
    settings["agent"] = config.agent and {
        "code": [PurePath(word).name for word in config.agent.command or [config.agent.use or ""]],
        **config.agent.model_dump(include={"args", "weights", "max_calls", "max_tokens", "max_context"}),
    }
    settings["data.train"] = f"rows {fingerprint[:16]}"
    settings["data.continue_final_message"] = config.data.continue_final_message or None  # false only ends a warning
    settings["learner.loss"] = PurePath(config.learner.loss).name
    settings["learner.advantage"] = config.learner.advantage and PurePath(config.learner.advantage).name
    if template := config.model.chat_template:
        settings["model.chat_template"] = f"text {hashlib.sha256(Path(template).read_bytes()).hexdigest()[:16]}"
    settings["run.seed"] = config.run.seed
    return {key: value for key, value in settings.items() if key not in _FREE_TO_CHANGE}


def _changes(then: dict[str, Any], now: dict[str, Any], allowed: list[str], checkpoint: Path) -> list[str]:
    # A key that only one side has is a reward that came or went, or else a setting from another release.
    keys = [key for key in then | now if (key in then and key in now) or key.endswith(".use")]
    changed = {
        key: f"{key}: was {shorten(repr(then.get(key)), 80)}, is {shorten(repr(now.get(key)), 80)}"
        for key in keys
        if then.get(key) != now.get(key)
    }
    if refused := [key for key in changed if not any(f"{key}.".startswith(f"{name}.") for name in allowed)]:
        raise InputError(
            f"The config differs from that of {checkpoint}:"
            + "".join(f"\n  {changed[key]}" for key in refused)
            + f"\nSet another run.dir to start anew, or resume with 'run.allow_changes=[{', '.join(refused)}]'."
        )
    for change in changed.values():
        log.info("Allowed change: %s.", change)
    return list(changed)
