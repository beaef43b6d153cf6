"""Writes an exported model's card, and pushes the model to the Hugging Face Hub."""

from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

import yaml

from grpo import __version__
from grpo.config.root import Config
from grpo.errors import InputError, RunError, shorten
from grpo.rollout.figures import describe
from grpo.service.settings import comparable_settings
from grpo.storage.lines import Line
from grpo.supervisor.masking import masked


def model_card(config: Config, step: int, evaluations: Iterable[Line]) -> str:
    """Returns the card. It is for others to read, so it has no folders' names, addresses or users' `args`."""
    shown = {key: _without_folders(value) for key, value in masked(_settings(config)).items() if value is not None}
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["grpo"]}
    is_on_the_hub = shown["model.name"] == config.model.name
    if is_on_the_hub:
        header["base_model"] = config.model.name
    scores = [f"    step {line['step']}  {describe(line)}\n" for line in evaluations if line["step"] in (0, step)]
    table = "".join(scores) or "It was not evaluated.\n"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"This is {shown['model.name']} after {step} steps of GRPO, trained with grpo {__version__}.\n\n"
        f"## Scores\n\n{table}\n"
        f"## Settings\n\n```yaml\n{yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)}```\n"
    )


def _settings(config: Config) -> dict[str, Any]:
    """Returns the settings that the card lists, by dotted key. Those that don't apply are None."""
    settings = comparable_settings(config.model_dump(mode="json"))
    tasks = config.by_task.values()
    settings |= {task.key("weight"): task.weight for task in tasks if task.is_listed}
    for task in tasks:
        settings[task.key("data.train")] = task.data.train
        settings |= {task.key(f"rewards.{name}.weight"): weight for name, weight in task.reward_weights.items()}
        settings[task.key("agent.max_calls")] = task.agent and task.agent.max_calls
        settings[task.key("environment.max_turns")] = task.environment and task.environment.max_turns
    settings["warm_start.steps"] = config.warm_start and config.warm_start.steps
    settings["teacher.name"] = config.teacher and (config.teacher.name or "served")
    return settings


def _without_folders(value: Any) -> Any:
    is_path = isinstance(value, str) and value.startswith("/")
    return PurePath(value).name if is_path else value


def upload(folder: Path, repository: str, public: bool, step: int) -> str:
    """Returns the model's address."""
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        created = api.create_repo(repository, private=not public, exist_ok=True)
        is_as_asked = public or api.repo_info(created.repo_id).private
        if is_as_asked:
            api.upload_folder(repo_id=created.repo_id, folder_path=folder, commit_message=f"Upload step {step}")
    except Exception as error:  # the library passes on those of its HTTP client and of its storage
        raise RunError(
            f"--push: the model is in {folder}, but did not reach {repository}: {shorten(str(error), 400)}\n"
            f"Check the name, and log in with `hf auth login`. Then `hf upload {repository} {folder}` pushes it."
        ) from error
    if not is_as_asked:
        raise InputError(
            f"--push: {repository} exists, and is public. To publish the model there, "
            f"run `hf upload {repository} {folder}`."
        )
    return str(created)
