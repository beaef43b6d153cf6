"""Finds the settings that name files, makes their paths absolute, and checks that the files are there."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.config import named_sets
from grpo.types import OBJECT_FILE

_HUB_NAME = {
    "model": re.compile(r"\w[\w.-]*(/[\w.-]+)?"),
    "data": re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gz)(?<!\.[ct]sv)(?<!\.json)(?<!\.jsonl)(?<!\.parquet)"),
}

Place = tuple[str, str, Any, Any]  # a setting's kind, its key, and the container and index that hold it


def absolute(name: str, base: Path) -> str:
    return os.path.normpath(base / os.path.expanduser(name))  # noqa: PTH111 (Path raises on "~nobody")


def rewards_in(tree: Any) -> list[Any]:
    """Returns the list of rewards, after expanding `- math_answer` to `- use: math_answer` in the tree."""
    if not isinstance(tree, dict) or not isinstance(rewards := tree.get("rewards"), list):
        return []
    rewards[:] = [{"use": reward} if isinstance(reward, str) or callable(reward) else reward for reward in rewards]
    return rewards


def reward_name(reward: Any) -> str:
    if not isinstance(reward, dict):
        return ""
    use = reward.get("use", "")
    return str(reward.get("name") or (name_of(use) if callable(use) else str(use).rpartition(":")[2]))


def name_of(thing: Any) -> str:
    """Returns the name of a function, of a partial one, or of an object's class."""
    return str(getattr(getattr(thing, "func", thing), "__name__", type(thing).__name__))


def places(tree: dict[str, Any]) -> Iterator[Place]:
    """Yields each setting that may name a file. Short forms are expanded in the tree, so that each has a container."""
    found: list[Place] = [
        ("model", "model.name", _section(tree, "model"), "name"),
        ("file", "model.chat_template", _section(tree, "model"), "chat_template"),
        ("model", "teacher.name", _section(tree, "teacher"), "name"),
        ("data", "warm_start.data", _section(tree, "warm_start"), "data"),
        ("code", "learner.loss", _section(tree, "learner"), "loss"),
        ("code", "learner.advantage", _section(tree, "learner"), "advantage"),
        *_places_of_a_task(tree, ""),
    ]
    for name in (tasks := _section(tree, "tasks")):
        found += _places_of_a_task(_section(tasks, name), f"tasks.{name}.")
    return (place for place in found if isinstance(place[2], list) or place[3] in place[2])


def _places_of_a_task(tree: dict[str, Any], prefix: str) -> Iterator[Place]:
    data, environment, agent = (_section(tree, name) for name in ("data", "environment", "agent"))
    yield "data", f"{prefix}data.train", data, "train"
    yield "code", f"{prefix}environment.use", environment, "use"
    yield "code", f"{prefix}agent.use", agent, "use"
    if isinstance(sets := named_sets(data.get("eval")), dict) and sets:
        data["eval"] = {name: {"path": given} if isinstance(given, str) else given for name, given in sets.items()}
        yield from (("data", f"{prefix}data.eval.{name}", _section(data["eval"], name), "path") for name in sets)
    for reward in (reward for reward in rewards_in(tree) if isinstance(reward, dict)):
        yield "code", f"{prefix}rewards.{reward_name(reward)}.use", reward, "use"
        if reward.get("use") == "reward_model":
            yield "model", f"{prefix}rewards.{reward_name(reward)}.args.name", _section(reward, "args"), "name"
    tools = _list(environment.get("tools"))
    yield from (("code", f"{prefix}environment.tools", tools, n) for n in range(len(tools)))
    for command in map(_list, (agent.get("command"), *_list(environment.get("mcp")))):
        yield from (("word", "", command, n) for n in range(len(command)))


def _section(tree: dict[str, Any], name: str) -> dict[str, Any]:
    return found if isinstance(found := tree.get(name), dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def resolve_paths(tree: dict[str, Any], base: Path) -> None:
    """Makes the settings' relative paths absolute. What stays relative is a name on the Hub, or a module's."""
    for kind, _, holder, index in places(tree):
        if not isinstance(name := holder[index], str):
            continue
        if kind == "code":
            file, _, function = name.rpartition(":")
            if file.endswith((".py", OBJECT_FILE)):
                holder[index] = f"{absolute(file, base)}:{function}"
        elif kind == "word":  # of a command, in which most words are no files
            if re.search("[./]", name) and os.path.isfile(base / name):  # noqa: PTH113 (Path raises on a long word)
                holder[index] = absolute(name, base)
        elif name and (kind == "file" or not _HUB_NAME[kind].fullmatch(name) or (base / name).exists()):
            holder[index] = absolute(name, base)


def missing_files(tree: dict[str, Any]) -> Iterator[str]:
    cure = "A relative path counts from the config's folder, or in an override from the working directory."
    for kind, key, holder, index in places(tree):
        if not isinstance(name := holder[index], str) or kind == "word":
            continue
        if not (path := Path(name.rpartition(":")[0] if kind == "code" else name)).is_absolute():
            continue
        if kind == "model" and not any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
            yield f"{key}: there is no model (config.json) or adapter (adapter_config.json) in {path}. {cure}"
        elif not path.exists() and not (kind == "data" and glob.has_magic(str(path))):
            yield f"{key}: there is no file {path}. {cure}"
