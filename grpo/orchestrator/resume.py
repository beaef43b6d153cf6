"""Decides where a run starts: anew, from its newest checkpoint, or not at all."""

import hashlib
import json
import logging
import math
import re
import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from grpo.config.files import dump_config
from grpo.config.root import Config
from grpo.errors import InputError, shorten
from grpo.orchestrator.tasks import Inputs
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoint, Checkpoints
from grpo.storage.lines import Line, Tail
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import RunFolder
from grpo.types import ONLY_TASK, DataState
from grpo.workers.code_digest import digest_of

log = logging.getLogger(__name__)

# If one of these changes, a position in the data's order means other rows.
_ORDER_KEYS = ("data.", "run.seed")
_SCORING_KEYS = ("rewards.", "environment", "agent", "rollout.truncated")
_CODE = ".code"  # ends the key of a hash of users' code. That may always change, as a fault in it must be mended.
_WARM_START_KEYS = ("model.", "warm_start", "run.seed", "learner.betas", "learner.weight_decay", "learner.max_grad")
# What a checkpoint that lacks these keys was trained with.
_ADDED_LATER: dict[str, Any] = {"agent": None, "teacher": None, "warm_start": None, "rollout.stop": []}
_ADDED_LATER |= {"model.vision": None, "data.images": None, "data.json_answers": False}
_FREE_TO_CHANGE = {
    "model.dtype",
    "model.head_dtype",
    "data.eval",
    "data.ignore_columns",  # it is set to end a warning, which should not cost the run its place in the data
    "data.subset",  # the rows count by what they say
    "data.split",
    "data.fetch_images",
    "rollout.max_dropped_groups",
    "rollout.max_inflight",
    "rollout.on_stale",
    "rollout.curriculum",
    "learner.steps",
    "learner.epochs",
    "learner.max_rollbacks",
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
    saved_config: str  # the text of config.yaml
    steps: int  # that the run ends after, at the latest
    state: DataState = DataState()  # noqa: RUF009 (frozen)
    checkpoint: Path | None = None
    finished: bool = False
    earlier_settings: dict[str, Any] = field(default_factory=dict)  # those of the checkpoint
    is_fork: bool = False  # the checkpoint is still another run's

    @property
    def warm_start_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key.startswith(_WARM_START_KEYS)}

    @property
    def scoring(self) -> str:
        return _scoring_of(self.settings)

    def scoring_of_line(self, line: Line) -> str:
        """Returns the scoring of a stored evaluation. An earlier release stored none, or one that left out the code."""
        as_stored = _scoring_of(self.earlier_settings)
        if line.get("scoring", as_stored) == as_stored:
            return _scoring_of(_with_code(self.earlier_settings, self.settings))
        return str(line["scoring"])


def _with_code(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Takes the code as unchanged where a checkpoint has no hash of it."""
    owners = {key.removesuffix(".use") for key, value in then.items() if value}
    return {key: now[key] for key in now if key.endswith(_CODE) and key.removesuffix(_CODE) in owners} | then


def _scoring_of(settings: dict[str, Any]) -> str:
    """Returns a hash of the settings that decide an episode's score. Scores are comparable only under the same one."""
    deciding = {
        key: value for key, value in settings.items() if _task_and_key(key)[1].startswith(_SCORING_KEYS) and value
    }
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


def find_start(config: Config, inputs: Inputs, folder: RunFolder, checkpoints: Checkpoints) -> Start:
    # JSON is how a checkpoint will keep them.
    settings = json.loads(json.dumps(_result_settings(config, inputs), default=repr))
    start_at = partial(Start, settings, dump_config(config))
    for parent in (folder.path, folder.paths.checkpoints):
        disk.clear_leftovers(parent)
    status = folder.previous_status
    if checkpoints.steps() == [0] and not status.get("rollbacks"):
        checkpoints.remove(0)  # it was saved only to roll back to, and must not bind a new start to its settings
    finished = has_finished(status, config) and folder.paths.model.exists()
    checkpoint, allowed = checkpoints.newest(), config.run.allow_changes
    if not checkpoint and not (status.get("step") and folder.paths.model.exists()):
        _check_nothing_was_saved(folder)
    if is_fork := bool(config.run.fork and not checkpoint and not folder.paths.model.exists()):
        checkpoint = _checkpoint_to_fork(Path(config.run.fork or ""))
        allowed = allowed + [section for section in Config.model_fields if section not in ("model", "warm_start")]
    if not checkpoint:
        if not folder.paths.model.exists() or not status.get("step"):
            return start_at(last_step(config, inputs.rows, DataState()))
        if finished:
            return start_at(status["steps"], DataState(status["step"]), finished=True)
        raise InputError(
            f"run.dir: {folder.path} has a trained model but no checkpoint to continue from. "
            f"Set another run.dir; to train that model further, also set model.name={folder.paths.model}."
        )
    state, changed = state_at(checkpoint, config, settings, allowed)
    earlier = checkpoint.manifest.settings
    if _scoring_of(_with_code(earlier, settings)) != _scoring_of(settings):
        log.info("The rewards have changed, so the best step and the best reward are found anew.")
    if (steps := last_step(config, inputs.rows, state)) <= state.step and is_fork:
        key = "epochs" if config.learner.epochs else "steps"
        raise InputError(f"run.fork: goes on from step {state.step}, where this run would end. Raise learner.{key}.")
    return start_at(steps, state, checkpoint.folder, finished and not changed, earlier, is_fork)


def _check_nothing_was_saved(folder: RunFolder) -> None:
    """Refuses to start a run anew, and so to erase its steps, if it had a checkpoint that is now gone."""
    saved = folder.previous_status.get("checkpoint_step")
    if saved and Tail(folder.paths.metrics).read(math.inf):
        raise InputError(
            f"run.dir: this run saved step {saved}, but {folder.paths.checkpoints} has no checkpoint now, and starting "
            "again would erase its metrics and episodes. Put the checkpoints back, or set another run.dir."
        )


def state_at(
    checkpoint: Checkpoint, config: Config, settings: dict[str, Any], allowed: list[str]
) -> tuple[DataState, list[str]]:
    """Returns where the data goes on from the checkpoint under today's settings, and which of those have changed."""
    state = checkpoint.manifest.position
    changed = _changes(checkpoint.manifest.settings, settings, allowed, checkpoint.folder)
    rescored = {_task_and_key(key)[0] for key in changed if _task_and_key(key)[1].startswith(_SCORING_KEYS)}
    reordered = {task for task, key in map(_task_and_key, changed) if key.startswith(_ORDER_KEYS)}
    for name in config.by_task:
        own = state.of(name)
        if own.drawn and (name in reordered or "run.seed" in changed):
            own = _from_the_first_epoch(own, f"The data or its order has changed{f' in {name}' * bool(config.tasks)}")
        if name in rescored:
            own = replace(own, best_reward=None, worst_reward=None, put_off={})
        state = state.changed(name, own)
    return state, changed


def has_finished(status: dict[str, Any], config: Config) -> bool:
    """Says whether the run has finished, and the config has not since given it more steps or more patience."""
    if status.get("stop_reason") == "plateau" and status.get("patience") != config.eval.patience:
        return False
    learner = config.learner
    wanted, had = (learner.epochs, status.get("epochs")) if learner.epochs else (learner.steps, status.get("steps"))
    return status.get("state") == "finished" and wanted <= (had or 0)


def last_step(config: Config, rows: int, state: DataState) -> int:
    """Returns learner.steps, or else the step at which the epochs end if no more groups are dropped."""
    if not (epochs := config.learner.epochs):
        return config.learner.steps
    settled = sum(own.drawn - len(own.unsettled) for own in map(state.of, config.by_task))
    return state.step + max(math.ceil((math.ceil(epochs * rows) - settled) / config.learner.groups_per_step), 0)


def _checkpoint_to_fork(path: Path) -> Checkpoint:
    named = re.fullmatch(r"step-(\d+)", path.name) if path.parent == RunPaths(path.parent.parent).checkpoints else None
    checkpoints = Checkpoints(path.parent if named else RunPaths(path).checkpoints)
    steps = checkpoints.trained_steps()
    step = int(named[1]) if named else max(steps, default=None)
    if step is None or step not in checkpoints.steps():
        listed = f" It has the steps {', '.join(map(str, steps))}." * bool(steps)
        raise InputError(f"run.fork: {path} is no checkpoint, and no run that has one. Give either.{listed}")
    return checkpoints.open(step)


def begin(start: Start, epochs: float | None, folder: RunFolder, checkpoints: Checkpoints) -> Start:
    """Writes the first status of this start, and returns the start with a checkpoint of the run's own, if any."""
    folder.begin(start.state.step, start.steps, epochs, resumes=bool(start.checkpoint) and not start.is_fork)
    if start.checkpoint:
        log.info("%s from %s.", "Forking" if start.is_fork else "Resuming", start.checkpoint)
    if (taken := folder.previous_status.get("step", 0)) > start.state.step:
        again = "Steps %d to %d are in no checkpoint. They are taken again, which replaces their metrics and episodes."
        log.warning(again, start.state.step + 1, taken)
    return _copy_fork(start, folder, checkpoints) if start.is_fork else start


def _copy_fork(start: Start, folder: RunFolder, checkpoints: Checkpoints) -> Start:
    """Gives the run its own copy of the checkpoint, so that it no longer depends on the other run."""
    assert start.checkpoint
    if (warm_start := RunPaths(start.checkpoint.parents[1]).warm_start).exists():
        with disk.replacing_folder(folder.paths.warm_start, folder.check_still_ours) as copy:
            shutil.copytree(warm_start, copy, dirs_exist_ok=True)
    return replace(start, checkpoint=checkpoints.copy(start.checkpoint, start.state, start.settings), is_fork=False)


def in_epochs_of(size: int, state: DataState) -> DataState:
    """Starts the data again if another number of prompts fits the context, as with a longer completion."""
    if state.drawn and state.epoch_size not in (None, size):
        state = _from_the_first_epoch(state, f"{size:,} prompts now fit the context, not {state.epoch_size:,}")
    return replace(state, epoch_size=size)


def _from_the_first_epoch(state: DataState, why: str) -> DataState:
    log.warning("%s, so the data starts again from its first epoch.", why)
    return replace(state, drawn=0, unsettled=(), put_off={})


def _task_and_key(key: str) -> tuple[str, str]:
    found = re.fullmatch(r"tasks\.([^.]+)\.(.+)", key)
    return (found[1], found[2]) if found else (ONLY_TASK, key)


def _result_settings(config: Config, inputs: Inputs) -> dict[str, Any]:
    """Returns the settings that decide what is learned. Data and code count by what they say, not by their paths."""
    settings = _flat(config, "model")
    for name, task in config.by_task.items():
        # The task `train` goes on from a run that had no `tasks`, so its keys are that run's.
        prefix = "" if name == ONLY_TASK else f"tasks.{name}."
        settings |= {
            prefix + key: value for key, value in _task_settings(task, inputs.by_task[name].train.fingerprint).items()
        }
    settings |= _flat(config, "learner") | {"run.seed": config.run.seed}
    settings |= {f"tasks.{name}.weight": task.weight for name, task in config.tasks.items()}
    settings["teacher"] = config.teacher and {"name": config.teacher.name, "weight": config.teacher.weight}
    settings["warm_start"] = _warm_start_settings(config, inputs)
    settings["learner.loss"] = PurePath(config.learner.loss).name
    settings["learner.advantage"] = config.learner.advantage and PurePath(config.learner.advantage).name
    if template := config.model.chat_template:
        settings["model.chat_template"] = f"text {hashlib.sha256(Path(template).read_bytes()).hexdigest()[:16]}"
    return settings


def _warm_start_settings(config: Config, inputs: Inputs) -> dict[str, Any] | None:
    """Checkpoints compare these as a whole. So the keys that not all of them have are left out at their defaults."""
    if not (warm_start := config.warm_start):
        return None
    settings = warm_start.model_dump(include={"steps", "batch_size", "lr"}) | warm_start.model_dump(
        exclude_defaults=True
    )
    return settings | ({"data": f"rows {inputs.demonstrations.fingerprint[:16]}"} if inputs.demonstrations else {})


def _flat(config: Config, *sections: str) -> dict[str, Any]:
    every = {f"{name}.{key}": value for name in sections for key, value in getattr(config, name).model_dump().items()}
    return {key: value for key, value in every.items() if key not in _FREE_TO_CHANGE}


def _task_settings(config: Config, fingerprint: str) -> dict[str, Any]:
    settings = _flat(config, "data", "rollout")
    for reward in config.rewards:
        settings[f"rewards.{reward.name}.use"] = PurePath(reward.use).name
        settings[f"rewards.{reward.name}{_CODE}"] = digest_of([reward.use]) if ":" in reward.use else None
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
    if environment := config.environment:
        settings[f"environment{_CODE}"] = digest_of(filter(None, [environment.use, *environment.tools]))
    if agent := config.agent:
        scripts = [word for word in agent.command if word.endswith(".py")]
        settings[f"agent{_CODE}"] = digest_of([agent.use] if agent.use else scripts)
    settings["data.train"] = f"rows {fingerprint[:16]}"
    settings["data.continue_final_message"] = config.data.continue_final_message or None  # false only ends a warning
    return settings


def _changes(then: dict[str, Any], now: dict[str, Any], allowed: list[str], checkpoint: Path) -> list[str]:
    then = _ADDED_LATER | then
    # A key that only one side has is a task or a reward that came or went, or else a setting from another release.
    tasks = {_task_and_key(key)[0] for key in then.keys() & now.keys() if _task_and_key(key)[1] == "data.train"}
    keys = [
        key
        for key in then | now
        if (key in then and key in now)
        or (key.endswith(".use") and _task_and_key(key)[0] in tasks)
        or _task_and_key(key)[1] == "weight"
    ]
    changed = {
        key: f"{key}: was {shorten(repr(then.get(key)), 80)}, is {shorten(repr(now.get(key)), 80)}"
        for key in keys
        if then.get(key) != now.get(key)
    }
    guarded = [key for key in changed if not key.endswith(_CODE)]
    if refused := [key for key in guarded if not any(f"{key}.".startswith(f"{name}.") for name in allowed)]:
        raise InputError(
            f"The config differs from that of {checkpoint}:"
            + "".join(f"\n  {changed[key]}" for key in refused)
            + f"\nSet another run.dir to start anew, or resume with 'run.allow_changes=[{', '.join(refused)}]'."
        )
    for key, change in changed.items():
        if key in guarded:
            log.info("Allowed change: %s.", change)
        else:
            log.info("The code of %s has been edited.", key.removesuffix(_CODE))
    return list(changed)
