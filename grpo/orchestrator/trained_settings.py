"""Lists the settings that decide what a run learns. A checkpoint stores them, and a resume compares its own.

Which settings those are, and what a change of one means, is declared with each setting, as its traits. Data and code
count by what they say, and not by their paths.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from grpo.config import AgentConfig, EnvironmentConfig, Section, TaskSettings, Trait, traits_of
from grpo.config.libraries import FREE_ARGUMENTS
from grpo.config.root import Config
from grpo.errors import shorten
from grpo.orchestrator.inputs import Inputs
from grpo.supervisor.masking import masked
from grpo.workers.code_files import digest_of

Stored = dict[str, Any]  # the values, by key; a task's keys begin with `tasks.NAME.`

_CODE = ".code"  # ends the key of a hash of users' code


@dataclass(frozen=True)
class Setting:
    """Holds one setting's value, as a checkpoint stores it."""

    key: str  # within its task, if it has one
    value: Any
    traits: frozenset[Trait] = frozenset()
    task: str | None = None

    @property
    def stored_key(self) -> str:
        return f"tasks.{self.task}.{self.key}" if self.task else self.key


@dataclass(frozen=True)
class Change:
    """Is a setting that differs from a checkpoint's."""

    setting: Setting
    was: Any
    written_key: str  # as the user writes it

    @property
    def is_an_edit_of_code(self) -> bool:
        return self.setting.key.endswith(_CODE)

    @property
    def is_of_the_set_of_tasks(self) -> bool:
        """Says whether a whole task came or went."""
        return self.setting.key == "weight" and None in (self.was, self.setting.value)

    def is_among(self, names: list[str]) -> bool:
        """Says whether the list names its key or a section above it. A key of the top level stands for each task's."""
        keys = {self.setting.stored_key, self.setting.key}
        return any(f"{key}.".startswith(f"{name}.") for key in keys for name in names)

    def __str__(self) -> str:
        if self.is_an_edit_of_code:
            return f"The code of {self.written_key.removesuffix(_CODE)} has been edited"
        return f"{self.written_key}: was {shorten(repr(self.was), 80)}, is {shorten(repr(self.setting.value), 80)}"


class TrainedSettings:
    """Holds a run's settings that a resume must not change unnoticed."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        """Reads the users' code and the chat template, so it blocks."""
        self._tasks = config.by_task
        settings = list(_of_section("model", config.model))
        for name, task in self._tasks.items():
            of_the_task = _of_task(task, inputs.by_task[name].train.fingerprint)
            settings += [replace(setting, task=name) for setting in of_the_task]
        settings += [*_of_section("learner", config.learner), *_of_section("run", config.run)]
        demonstrations = inputs.demonstrations.fingerprint if inputs.demonstrations else ""
        settings += [
            _as_a_whole("teacher", config.teacher),
            _as_a_whole("warm_start", config.warm_start, demonstrations),
        ]
        self._settings = {setting.stored_key: replace(setting, value=_as_stored(setting.value)) for setting in settings}

    def stored(self, trait: Trait | None = None) -> Stored:
        """Returns the values of all settings, or of those with this trait."""
        return {
            key: setting.value for key, setting in self._settings.items() if trait is None or trait in setting.traits
        }

    @property
    def scoring(self) -> str:
        """Returns a hash of the settings that decide an episode's score."""
        deciding = json.dumps(self.stored(Trait.DECIDES_SCORE), sort_keys=True)
        return hashlib.sha256(deciding.encode()).hexdigest()[:16]

    def changes_since(self, then: Stored) -> list[Change]:
        """Compares the settings that both sides have. A task or a reward that came or went is one change."""
        then = {key: _as_stored(value) for key, value in then.items()}  # it may have been saved with its secrets
        changes = []
        for key in then | self._settings:
            setting = self._settings.get(key) or _gone(key)
            on_both_sides = key in then and key in self._settings
            if (on_both_sides or self._came_or_went(setting, then)) and then.get(key) != setting.value:
                task = self._tasks.get(setting.task or "")
                changes.append(Change(setting, then.get(key), task.key(setting.key) if task else key))
        return changes

    def _came_or_went(self, setting: Setting, then: Stored) -> bool:
        """Says whether a setting that only one side has stands for a whole task or a whole reward."""
        if setting.task and setting.key == "weight":
            return True
        task_is_on_both_sides = setting.task in self._tasks and f"tasks.{setting.task}.weight" in then
        return task_is_on_both_sides and setting.key.startswith("rewards.") and setting.key.endswith(".use")


def _gone(stored_key: str) -> Setting:
    """Returns a setting that only the checkpoint has."""
    if not stored_key.startswith("tasks."):
        return Setting(stored_key, None)
    _, task, key = stored_key.split(".", 2)
    return Setting(key, None, _traits_of_section(key), task)


def _of_task(task: TaskSettings, fingerprint: str) -> Iterator[Setting]:
    yield Setting("weight", task.weight)
    # `false` leaves a prompt as it is where the setting is asked for, so a resume may add it.
    data = task.data.model_copy(update={"continue_final_message": task.data.continue_final_message or None})
    yield from _of_section("data", data, fingerprint)
    yield from _of_section("rollout", task.rollout)
    for reward in task.rewards:
        yield from _of_section(f"rewards.{reward.name}", reward)
        yield _code_of(f"rewards.{reward.name}", [reward.use] if ":" in reward.use else [])
    yield _player("environment", task.environment)
    yield _player("agent", task.agent)
    if task.environment:
        yield _code_of("environment", _code_named_by(task.environment))
    if task.agent:
        scripts = [word for word in task.agent.command if word.endswith(".py")]
        yield _code_of("agent", [task.agent.use] if task.agent.use else scripts)


def _of_section(prefix: str, section: Section, fingerprint: str = "") -> Iterator[Setting]:
    """Yields each setting that is not free to change. `fingerprint` stands for the rows that the section names."""
    for name, field in type(section).model_fields.items():
        traits = traits_of(field) | _traits_of_section(prefix)
        if Trait.FREE not in traits:
            yield Setting(f"{prefix}.{name}", _value(getattr(section, name), traits, fingerprint), traits)


def _as_a_whole(name: str, section: Section | None, fingerprint: str = "") -> Setting:
    """Returns a section that a config may leave out as one setting."""
    if not section:
        return Setting(name, None, _traits_of_section(name))
    values = {one.key.removeprefix(f"{name}."): one.value for one in _of_section(name, section, fingerprint)}
    return Setting(name, values, _traits_of_section(name))


def _player(name: str, section: EnvironmentConfig | AgentConfig | None) -> Setting:
    """Returns an environment or an agent as one setting, with all the code that it names in one list."""
    setting = _as_a_whole(name, section)
    if not section:
        return setting
    values = {key: value for key, value in setting.value.items() if key not in ("use", "tools", "command")}
    values["code"] = [PurePath(masked(word)).name for word in _code_named_by(section)]
    if isinstance(section, EnvironmentConfig):
        values["mcp"] = len(section.mcp)  # their addresses may change
    free = FREE_ARGUMENTS.get(section.use or "", ())
    values["args"] = {key: value for key, value in section.args.items() if key not in free}
    return replace(setting, value=values)


def _code_named_by(section: EnvironmentConfig | AgentConfig) -> list[str]:
    others = section.tools if isinstance(section, EnvironmentConfig) else section.command
    return [section.use, *others] if section.use else others


def _code_of(key: str, uses: list[str]) -> Setting:
    return Setting(key + _CODE, digest_of(uses), _traits_of_section(key))


def _traits_of_section(key: str) -> frozenset[Trait]:
    field = Config.model_fields.get(key.partition(".")[0])
    return traits_of(field) if field else frozenset()


def _value(value: Any, traits: frozenset[Trait], fingerprint: str) -> Any:
    if Trait.DATA in traits and fingerprint:
        return f"rows {fingerprint[:16]}"
    if Trait.FILE in traits and isinstance(value, str):
        return f"text {hashlib.sha256(Path(value).read_bytes()).hexdigest()[:16]}"
    if Trait.CODE in traits and isinstance(value, str):
        return PurePath(value).name
    return value.model_dump() if isinstance(value, Section) else value


def _as_stored(value: Any) -> Any:
    """Returns the value as it will come back from a checkpoint. All secrets look alike there, so a key may change."""
    plain = json.loads(json.dumps(value, default=repr))
    return json.loads(re.sub(r"\[\$\w+]", "[secret]", json.dumps(masked(plain))))
