"""Writes an exported model's card, and pushes the model to the Hugging Face Hub."""

from collections.abc import Iterable
from pathlib import Path, PurePath

import yaml

from grpo import __version__
from grpo.config.root import Config
from grpo.errors import InputError, RunError, shorten
from grpo.rollout.figures import describe
from grpo.service.settings import comparable_settings
from grpo.storage.lines import Line


def model_card(config: Config, step: int, evaluations: Iterable[Line]) -> str:
    """Returns the card. It is for others to read, so it has no folders' names, addresses or users' `args`."""
    settings = comparable_settings(config.model_dump(mode="json"))
    settings |= {f"tasks.{name}.weight": task.weight for name, task in config.tasks.items()}
    for task in config.by_task.values():
        settings[task.key("data.train")] = task.data.train
        settings |= {task.key(f"rewards.{name}.weight"): weight for name, weight in task.reward_weights.items()}
        settings[task.key("agent.max_calls")] = task.agent and task.agent.max_calls
        settings[task.key("environment.max_turns")] = task.environment and task.environment.max_turns
    settings["warm_start.steps"] = config.warm_start and config.warm_start.steps
    settings["teacher.name"] = config.teacher and (config.teacher.name or "served")
    shown = {
        key: PurePath(value).name if isinstance(value, str) and value.startswith("/") else value
        for key, value in settings.items()
        if value is not None
    }
    is_on_the_hub = shown["model.name"] == config.model.name
    header = {"library_name": "transformers", "tags": ["grpo"]} | (
        {"base_model": config.model.name} if is_on_the_hub else {}
    )
    scores = [f"    step {line['step']}  {describe(line)}\n" for line in evaluations if line["step"] in (0, step)]
    table = "".join(scores) or "It was not evaluated.\n"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n"
        f"This is {shown['model.name']} after {step} steps of GRPO, trained with grpo {__version__}.\n\n"
        f"## Scores\n\n{table}\n"
        f"## Settings\n\n```yaml\n{yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)}```\n"
    )


def upload(folder: Path, repository: str, public: bool, step: int) -> str:
    """Returns the model's address."""
    from huggingface_hub import HfApi

    try:
        created = (api := HfApi()).create_repo(repository, private=not public, exist_ok=True)
        if is_as_asked := public or api.repo_info(created.repo_id).private:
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
