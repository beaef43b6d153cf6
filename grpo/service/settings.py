"""Chooses the settings by which runs are compared. They get shared, and a config may hold secrets."""

import hashlib
import secrets
from collections.abc import Iterator
from typing import Any

import yaml

from grpo import migrations
from grpo.config.secrets import MAY_HOLD_SECRETS
from grpo.errors import InputError
from grpo.storage.checkpoints import Checkpoints
from grpo.storage.paths import RunPaths
from grpo.supervisor.masking import masked

# These sections don't decide what is learned.
_NOT_COMPARED = ("generator", "checkpoint", "supervisor", "service", "run", "sandbox", "workers")
_SALT = secrets.token_bytes(16)  # so that a digest can't be checked against guesses


def comparable_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the few settings that may go to another service, by dotted key."""
    settings = {
        f"{section}.{key}": value
        for section in ("model", "learner", "rollout")
        for key, value in config[section].items()
    }
    settings |= {f"rewards.{reward['name']}.weight": reward["weight"] for reward in config["rewards"]}
    return dict(masked(settings)) | {"run.seed": config["run"]["seed"]}


def shown_settings(paths: RunPaths, checkpoint_step: int | None) -> dict[str, Any]:
    """Returns a stored run's settings by dotted key. A text that may be secret becomes a digest."""
    try:
        config = migrations.config_as_trained(yaml.safe_load(paths.config.read_bytes()))
        compared = {section: keys for section, keys in config.items() if section not in _NOT_COMPARED}
        settings = dict(_flattened(compared))
        settings["run.seed"] = config["run"]["seed"]
    except FileNotFoundError:  # it ended in its start-up
        return {}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{paths.config}: is not as a run wrote it. Put it back, or remove it.") from None
    if checkpoint_step:
        settings |= _digests_of_rows(paths, checkpoint_step, has_tasks=bool(config.get("tasks")))
    return settings


def _digests_of_rows(paths: RunPaths, checkpoint_step: int, has_tasks: bool) -> dict[str, str]:
    """Returns what stands for each task's rows, since a file may have changed between two runs under the same name."""
    try:
        trained = Checkpoints(paths.checkpoints).manifest_of(checkpoint_step).settings
    except (OSError, ValueError):  # checkpoints are often left out of a copy, and the page does without
        return {}
    digests = {}
    for key, text in trained.items():
        if key.endswith(".data.train"):
            as_written = key if has_tasks else "data.train"
            digests[f"{as_written} (rows)"] = text.removeprefix("rows ")
    return digests


def _flattened(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    is_private = any(key in MAY_HOLD_SECRETS for key in path)
    if path[-1:] == ("rewards",) and isinstance(value, list) and not is_private:
        value = _rewards_by_name(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    elif is_private and value and not isinstance(value, int | float):
        digest = hashlib.blake2b(ascii(value).encode(), key=_SALT, digest_size=3).hexdigest()
        yield ".".join(path), f"hidden ({digest})"
    else:
        yield ".".join(path), value


def _rewards_by_name(rewards: list[Any]) -> dict[str, Any]:
    by_name = {}
    for reward in rewards:
        settings = dict(reward) if isinstance(reward, dict) else {"use": reward}
        name = settings.pop("name", None) or settings["use"]
        by_name[name] = settings
    return by_name
