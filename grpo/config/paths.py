"""Finds the settings that name files, makes their paths absolute, and checks that the files are there."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from grpo.config import DataConfig, Section, TaskConfig, Trait, named_sets, section_in, traits_of
from grpo.config.libraries import is_made_by_a_library
from grpo.config.root import Config
from grpo.types import OBJECT_FILE

_KINDS_OF_PATH = {Trait.MODEL, Trait.DATA, Trait.FILE, Trait.PLACE, Trait.CODE, Trait.COMMAND}
_HUB_NAME = {
    Trait.MODEL: re.compile(r"\w[\w.-]*(/[\w.-]+)?"),
    Trait.DATA: re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gz)(?<!\.[ct]sv)(?<!\.json)(?<!\.jsonl)(?<!\.parquet)"),
}


class Place(NamedTuple):
    """Points at a value in a config's tree that may name a file: it is `holder[slot]`."""

    kind: Trait
    key: str
    holder: Any
    slot: str | int


def absolute(name: str, base: Path) -> str:
    return os.path.normpath(base / os.path.expanduser(name))  # noqa: PTH111 (Path raises on "~nobody")


def rewards_in(tree: Any) -> list[Any]:
    """Returns the list of rewards, after expanding `- math_answer` to `- use: math_answer` in the tree."""
    rewards = tree.get("rewards") if isinstance(tree, dict) else None
    if not isinstance(rewards, list):
        return []
    rewards[:] = [{"use": reward} if isinstance(reward, str) or callable(reward) else reward for reward in rewards]
    return rewards


def reward_name(reward: Any) -> str:
    if not isinstance(reward, dict):
        return ""
    if name := reward.get("name"):
        return str(name)
    use = reward.get("use", "")
    return name_of(use) if callable(use) else str(use).rpartition(":")[2]


def name_of(thing: Any) -> str:
    """Returns the name of a function, of a partial one, or of an object's class."""
    function = getattr(thing, "func", thing)
    return str(getattr(function, "__name__", type(thing).__name__))


def places(tree: dict[str, Any], section: type[Section] = Config, prefix: str = "") -> Iterator[Place]:
    """Yields each value that may name a file. The tree has not been validated, so any part of it may be wrong."""
    for name, field in section.model_fields.items():
        if name not in tree:
            continue
        inner = section_in(field)
        if inner:
            for key, subtree in _subtrees(tree, section, name).items():
                if isinstance(subtree, dict):
                    yield from places(subtree, inner, f"{prefix}{key}.")
        for kind in traits_of(field) & _KINDS_OF_PATH:
            key = f"{prefix}{name}".removesuffix(".path")  # an evaluation set is mostly written as its path alone
            yield from _places_in(Place(kind, key, tree, name))
    match tree:  # the arguments of built-in code
        case {"use": "reward_model", "args": {"name": _} as args}:
            yield Place(Trait.MODEL, f"{prefix}args.name", args, "name")
        case {"use": "openenv", "args": {"command": _} as args}:
            yield from _places_in(Place(Trait.COMMAND, f"{prefix}args.command", args, "command"))
        case {"use": "verifiers", "args": {"python": _} as args}:
            yield Place(Trait.FILE, f"{prefix}args.python", args, "python")


def _subtrees(tree: dict[str, Any], section: type[Section], name: str) -> dict[str, Any]:
    """Returns by key the sections that a field holds. Short forms are expanded in the tree, so that each is a dict."""
    if section in (Config, TaskConfig) and name == "rewards":
        by_key: dict[str, Any] = {}
        for reward in rewards_in(tree):
            key = f"rewards.{reward_name(reward)}"
            if key in by_key:  # all lambdas have the same name at this point
                key = f"{key}.{len(by_key)}"
            by_key[key] = reward
        return by_key
    if section is DataConfig and name == "eval":
        sets = named_sets(tree[name])
        if isinstance(sets, dict) and sets:
            tree[name] = {key: {"path": given} if isinstance(given, str) else given for key, given in sets.items()}
    elif name != "tasks":
        return {name: tree[name]}
    if not isinstance(tree[name], dict):
        return {}
    return {f"{name}.{key}": subtree for key, subtree in tree[name].items()}


def _places_in(place: Place) -> Iterator[Place]:
    """Yields the place itself, or each entry if it holds a list of paths, of code or of words."""
    value = place.holder[place.slot]
    if isinstance(value, list) and place.kind in (Trait.PLACE, Trait.CODE, Trait.COMMAND):
        for index in range(len(value)):
            yield from _places_in(place._replace(holder=value, slot=index))
    else:
        yield place


def resolve_paths(tree: dict[str, Any], base: Path) -> None:
    """Makes the settings' relative paths absolute. What stays relative is a name on the Hub, or a module's."""
    for place in places(tree):
        name = place.holder[place.slot]
        if name and isinstance(name, str):
            place.holder[place.slot] = _resolved(name, place.kind, base)


def _resolved(name: str, kind: Trait, base: Path) -> str:
    if kind is Trait.CODE:
        file, _, function = name.rpartition(":")
        return f"{absolute(file, base)}:{function}" if file.endswith((".py", OBJECT_FILE)) else name
    if kind is Trait.DATA and is_made_by_a_library(name):
        return name
    if kind is Trait.COMMAND:  # most of its words are no files
        is_path = bool(re.search("[./]", name)) and os.path.isfile(base / name)  # noqa: PTH113 (Path raises on a long word)
    else:
        is_path = kind in (Trait.FILE, Trait.PLACE) or not _HUB_NAME[kind].fullmatch(name) or (base / name).exists()
    return absolute(name, base) if is_path else name


def missing_files(tree: dict[str, Any]) -> Iterator[str]:
    """Yields a message for each path that leads nowhere. Call it after `resolve_paths`."""
    cure = "A relative path counts from the config's folder, or in an override from the working directory."
    for kind, key, holder, slot in places(tree):
        name = holder[slot]
        if not isinstance(name, str) or kind in (Trait.PLACE, Trait.COMMAND):
            continue
        path = Path(name.rpartition(":")[0] if kind is Trait.CODE else name)
        if not path.is_absolute():
            continue
        if kind is Trait.MODEL and not any((path / file).is_file() for file in ("config.json", "adapter_config.json")):
            yield f"{key}: there is no model (config.json) or adapter (adapter_config.json) in {path}. {cure}"
        elif not path.exists() and not (kind is Trait.DATA and glob.has_magic(str(path))):
            yield f"{key}: there is no file {path}. {cure}"
