"""Decides where a run starts: anew, from its newest checkpoint, from another run's, or not at all.

A checkpoint has the weights, the optimizer's state, each task's place in its data, and the settings that it was trained
with. A resume refuses other settings unless run.allow_changes lists them. Prompts that were in flight are sampled
again, and what the run folder holds of later steps is replaced (see `RunFolder.rewind`).
"""

import logging
import math
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo.config import Trait, traits_of
from grpo.config.files import dump_config
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.orchestrator.inputs import Inputs
from grpo.orchestrator.trained_settings import Change, TrainedSettings
from grpo.rollout.mix import Mix
from grpo.rollout.prompt_source import Order, PromptSource
from grpo.rollout.task import Task
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoint, Checkpoints, Manifest
from grpo.storage.lines import Tail
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import RunFolder
from grpo.supervisor import masking
from grpo.types import DataState, TaskPosition

log = logging.getLogger(__name__)

# A fork is there to try other settings. So it may change all but the model and the warm start, which made its weights.
_MAY_DIFFER_IN_A_FORK = [
    name for name, field in Config.model_fields.items() if Trait.DECIDES_WARM_START not in traits_of(field)
]


@dataclass(frozen=True)
class Start:
    """Says where the run starts, and holds what its checkpoints will say of its settings."""

    settings: TrainedSettings
    scoring: str  # a hash of the rewards, which tells whether two evaluations can be compared
    saved_config: str  # the text of config.yaml
    steps: int  # that the run ends after, at the latest
    state: DataState
    checkpoint: Checkpoint | None = None
    is_fork: bool = False  # the checkpoint is still another run's

    def manifest(self, state: DataState, dtype: str | None) -> Manifest:
        return Manifest(position=state, settings=self.settings.stored(), scoring=self.scoring, dtype=dtype)


def find_start(config: Config, inputs: Inputs, folder: RunFolder, checkpoints: Checkpoints) -> Start | None:
    """Returns where to start, or None if the run in this folder has finished."""
    for parent in (folder.path, folder.paths.checkpoints):
        disk.clear_leftovers(parent)
    status = folder.previous_status
    if checkpoints.steps() == [0] and not status.get("rollbacks"):
        checkpoints.remove(0)  # it was saved only to roll back to, and must not bind a new start to its settings
    settings = TrainedSettings(config, inputs)
    saved_config = dump_config(config, masking.replacements())
    anew = Start(settings, settings.scoring, saved_config, last_step(config, inputs.rows), DataState())
    has_model = folder.paths.model.exists()

    if checkpoint := checkpoints.newest():
        changes = settings.changes_since(checkpoint.manifest.settings)
        _refuse_unless_allowed(changes, config.run.allow_changes, checkpoint)
        if has_model and has_finished(status, config) and not changes:
            return None
        return _from_checkpoint(anew, checkpoint, changes, config, inputs)
    if has_model and status.get("step"):
        if has_finished(status, config):
            return None
        raise InputError(
            f"run.dir: {folder.path} has a trained model but no checkpoint to continue from. "
            f"Set another run.dir; to train that model further, also set model.name={folder.paths.model}."
        )
    _check_nothing_was_saved(folder)
    if config.run.fork and not has_model:
        return _fork(anew, Path(config.run.fork), config, inputs)
    return anew


def _from_checkpoint(
    anew: Start, checkpoint: Checkpoint, changes: list[Change], config: Config, inputs: Inputs
) -> Start:
    state = state_after(changes, checkpoint.manifest.position, config)
    scoring = checkpoint.manifest.scoring
    if any(Trait.DECIDES_SCORE in change.setting.traits or change.is_of_the_set_of_tasks for change in changes):
        log.info("The rewards have changed, so the best step and the best reward are found anew.")
        scoring = anew.scoring
    return replace(
        anew, scoring=scoring, steps=last_step(config, inputs.rows, state), state=state, checkpoint=checkpoint
    )


def _fork(anew: Start, path: Path, config: Config, inputs: Inputs) -> Start:
    checkpoint = _checkpoint_to_fork(path)
    changes = anew.settings.changes_since(checkpoint.manifest.settings)
    _refuse_unless_allowed(changes, config.run.allow_changes + _MAY_DIFFER_IN_A_FORK, checkpoint)
    start = _from_checkpoint(anew, checkpoint, changes, config, inputs)
    if start.steps <= start.state.step:
        key = "epochs" if config.learner.epochs else "steps"
        raise InputError(
            f"run.fork: goes on from step {start.state.step}, where this run would end. Raise learner.{key}."
        )
    return replace(start, is_fork=True)


def _checkpoint_to_fork(path: Path) -> Checkpoint:
    """Takes a checkpoint's folder, or a run's, which stands for its newest checkpoint."""
    is_among_checkpoints = path.parent == RunPaths(path.parent.parent).checkpoints
    named = re.fullmatch(r"step-(\d+)", path.name) if is_among_checkpoints else None
    checkpoints = Checkpoints(path.parent if named else RunPaths(path).checkpoints)
    steps = checkpoints.trained_steps()
    step = int(named[1]) if named else max(steps, default=None)
    if step is None or step not in checkpoints.steps():
        listed = f" It has the steps {', '.join(map(str, steps))}." if steps else ""
        raise InputError(f"run.fork: {path} is no checkpoint, and no run that has one. Give either.{listed}")
    return checkpoints.open(step)


def _check_nothing_was_saved(folder: RunFolder) -> None:
    """Refuses to start a run anew, and so to erase its steps, if it had a checkpoint that is now gone."""
    saved = folder.previous_status.get("checkpoint_step")
    if saved and Tail(folder.paths.metrics).read(math.inf):
        raise InputError(
            f"run.dir: this run saved step {saved}, but {folder.paths.checkpoints} has no checkpoint now, and starting "
            "again would erase its metrics and episodes. Put the checkpoints back, or set another run.dir."
        )


def _refuse_unless_allowed(changes: list[Change], allowed: list[str], checkpoint: Checkpoint) -> None:
    """Raises if a setting has changed that is not listed. The users' code may always be edited."""
    refused = [change for change in changes if not (change.is_an_edit_of_code or change.is_among(allowed))]
    if refused:
        listed = "".join(f"\n  {change}" for change in refused)
        keys = ", ".join(change.written_key for change in refused)
        raise InputError(
            f"The config differs from that of {checkpoint.folder}:{listed}\n"
            f"Set another run.dir to start anew, or resume with 'run.allow_changes=[{keys}]'."
        )
    for change in changes:
        log.info("%s." if change.is_an_edit_of_code else "Allowed change: %s.", change)


def state_after(changes: list[Change], state: DataState, config: Config) -> DataState:
    """Returns where the data goes on from a checkpoint's state, given how the settings have changed since."""
    positions = dict(state.tasks)
    for name, task in config.by_task.items():
        own_or_shared = [change.setting for change in changes if change.setting.task in (name, None)]
        traits = {trait for setting in own_or_shared for trait in setting.traits}
        position = state.of(name)
        if position.drawn and Trait.ORDERS_DATA in traits:
            position = _from_the_first_epoch(position, f"The {task.title('data')} or its order has changed")
        if Trait.DECIDES_SCORE in traits:
            position = replace(position, best_reward=None, worst_reward=None, put_off={})
        positions[name] = position
    return replace(state, tasks=positions)


def mix_at(state: DataState, tasks: list[Task], config: Config) -> Mix:
    """Returns the tasks' prompts, to be handed out from that state on."""
    sources = {}
    for task, settings in zip(tasks, config.by_task.values(), strict=True):
        order = Order(task.prompts.ordered_ids, task.seed, settings.data.shuffle, task.name)
        position = state.of(task.name)
        if position.drawn and position.epoch_size not in (None, len(order)):  # as with a longer completion
            why = f"{len(order):,} prompts now fit the context, not {position.epoch_size:,}"
            position = _from_the_first_epoch(position, why)
        position = replace(position, epoch_size=len(order))
        sources[task.name] = PromptSource(order, position, settings.rollout.curriculum, task.prompts.passed_over)
    return Mix(sources, config.task_shares, state, config.max_dropped_groups, config.learner.epochs)


def _from_the_first_epoch(position: TaskPosition, why: str) -> TaskPosition:
    log.warning("%s, so the data starts again from its first epoch.", why)
    return replace(position, drawn=0, unsettled=(), put_off={})


def has_finished(status: dict[str, Any], config: Config) -> bool:
    """Says whether the run has finished, and the config has not since given it more steps or more patience."""
    if status.get("state") != "finished":
        return False
    if status["stop_reason"] == "plateau" and status["patience"] != config.eval.patience:
        return False
    if config.learner.epochs:
        return bool(config.learner.epochs <= (status["epochs"] or 0))
    return bool(config.learner.steps <= status["steps"])


def last_step(config: Config, rows: int, state: DataState = DataState()) -> int:  # noqa: B008 (frozen)
    """Returns the run's last step. With learner.epochs that is an upper bound, as a dropped group uses up a prompt."""
    if not config.learner.epochs:
        return config.learner.steps
    settled = sum(position.drawn - len(position.unsettled) for position in map(state.of, config.by_task))
    left = max(math.ceil(config.learner.epochs * rows) - settled, 0)
    return state.step + math.ceil(left / config.learner.groups_per_step)


def begin(start: Start, epochs: float | None, folder: RunFolder, checkpoints: Checkpoints) -> Start:
    """Writes the first status of this start, and returns the start with a checkpoint of the run's own, if any."""
    step = start.state.step
    folder.begin(step, start.steps, epochs, resumes=bool(start.checkpoint) and not start.is_fork)
    if start.checkpoint:
        log.info("%s from %s.", "Forking" if start.is_fork else "Resuming", start.checkpoint.folder)
    taken = folder.previous_status.get("step", 0)
    if taken > step:
        again = "Steps %d to %d are in no checkpoint. They are taken again, which replaces their metrics and episodes."
        log.warning(again, step + 1, taken)
    return _with_its_own_copy(start, folder, checkpoints) if start.is_fork else start


def _with_its_own_copy(start: Start, folder: RunFolder, checkpoints: Checkpoints) -> Start:
    """Copies the checkpoint that is forked, so that the run no longer depends on the other one."""
    assert start.checkpoint
    warm_start = RunPaths(start.checkpoint.folder.parents[1]).warm_start
    if warm_start.exists():  # it is the KL reference
        with disk.replacing_folder(folder.paths.warm_start, folder.check_still_ours) as copy:
            shutil.copytree(warm_start, copy, dirs_exist_ok=True)
    manifest = start.manifest(start.state, start.checkpoint.manifest.dtype)
    return replace(start, checkpoint=checkpoints.copy(start.checkpoint, manifest), is_fork=False)
