"""Reads a config from YAML and overrides, with errors that name the key and say how to fix it."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpo.config import EvalSet, Section, named_sets, objective_defaults, section_in
from grpo.config.root import Config
from grpo.errors import InputError, did_you_mean, shorten

_MAX_BYTES = 1 << 20
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_HUB_NAME = {
    "model": re.compile(r"\w[\w.-]*(/[\w.-]+)?"),
    "data": re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gz)(?<!\.[ct]sv)(?<!\.json)(?<!\.jsonl)(?<!\.parquet)"),
}
_EXAMPLES = {
    "model.name": "model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}",
    "data.train": "data: {train: train.jsonl}",
    "path": "path: test.jsonl",
    "use": "use: math_answer",
}
_TYPE_PROBLEMS = {
    "int_type": "should be a whole number",
    "bool_type": "should be true or false",
    "string_type": "should be text (put it in quotes)",
    "list_type": "should be a list, like [a, b]",
}


class _Loader(yaml.SafeLoader):
    """Reads 1e-6 as a number, leaves dates as text, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value} is given twice; keep one"
                    raise yaml.constructor.ConstructorError(None, None, problem, key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text "1e-6", which `_Loader` would read back as a number."""


for _yaml_class in (_Loader, _Dumper):
    _yaml_class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_config(config: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Reads a YAML file or a bundled config's name, then applies overrides like "learner.lr=1e-6"."""
    path = _find(Path(config))
    tree = _read(path)
    _resolve_paths(tree, path.parent)
    if any(override.startswith("learner.loss=") for override in overrides):
        _drop_objective_defaults(tree.get("learner"))
    for override in overrides:
        _apply_override(tree, override)
        _resolve_paths(tree, Path.cwd())
    for section in ("model", "data", "run"):
        tree.setdefault(section, {})
    if isinstance(run := tree["run"], dict) and isinstance(run.setdefault("dir", f"runs/{path.stem}"), str):
        run["dir"] = _absolute(run["dir"], Path.cwd()) if run["dir"] else ""
    try:
        loaded = Config.model_validate(tree)
    except ValidationError as error:
        problems = [_explain(details, tree) for details in error.errors()]
    else:
        problems = list(_missing_files(tree))
    if problems:
        raise InputError(f"{path}:" + "".join(f"\n  {problem}" for problem in problems))
    return loaded


def read_saved_config(path: Path) -> Config:
    """Reads a run's config.yaml, without checking that its data and reward files still exist."""
    try:
        return Config.model_validate(tree := _read(path))
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error.errors()[0], tree)}") from None


def dump_config(config: Config) -> str:
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _find(path: Path) -> Path:
    bundled = {file.stem: file for file in sorted(_BUNDLED.glob("*.yaml"))}
    if path.expanduser().is_file():
        return path.expanduser().absolute()
    if str(path) in bundled:
        return bundled[str(path)]
    problem = "is a folder" if path.is_dir() else "does not exist"
    raise InputError(f"--config: {path} {problem}. Give a YAML file, or one of: {', '.join(bundled)}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path}: is over 1 MiB, too large for a config. Is it the data file?")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    tree = _parse(text, str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path}: holds no settings. It needs at least model.name, data.train and rewards.")
    # A section whose lines are all commented out reads as null.
    return {key: value for key, value in tree.items() if value is not None or key not in Config.model_fields}


def _parse(text: str, location: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "\\t" in str(error.problem)
        cure = "Indent with spaces, not tabs." if tabs else "Check the indentation, brackets and quotes."
        raise InputError(f"{location}{line}: not valid YAML: {error.problem}. {cure}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{location}: not valid YAML: {shorten(str(error), 200)}") from None


def _rewards(tree: dict[str, Any]) -> list[Any]:
    """Returns the list of rewards, after expanding `- math_answer` to `- use: math_answer` in the tree."""
    if not isinstance(rewards := tree.get("rewards"), list):
        return []
    rewards[:] = [{"use": reward} if isinstance(reward, str) else reward for reward in rewards]
    return rewards


def _reward_name(reward: Any) -> str:
    if not isinstance(reward, dict):
        return ""
    return str(reward.get("name") or str(reward.get("use", "")).rpartition(":")[2])


def _apply_override(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = key.split(".")
    if not equals or not all(parts):
        raise InputError(f"{override!r} is not an override. Write section.key=value, as in learner.lr=1e-6.")
    node = tree
    if parts[:2] == ["data", "eval"] and parts[2:3] and parts[2] in EvalSet.model_fields:
        sets = data.get("eval") if isinstance(data := tree.get("data"), dict) else None
        if isinstance(sets, dict) and sets and "eval" not in sets and parts[2] != "path":
            raise InputError(f"{key}: name the set, as in data.eval.{next(iter(sets))}.{parts[2]}.")
        parts.insert(2, "eval")  # what an unnamed set is called
    if parts[0] == "rewards" and len(parts) > 1:
        by_name = {name: reward for reward in _rewards(tree) if (name := _reward_name(reward))}
        if parts[1] not in by_name:
            raise InputError(f"{key}: no reward is named {parts[1]}. {did_you_mean(parts[1], by_name)}")
        if len(parts) == 2:
            raise InputError(f"{key}: name one of the reward's keys, as in {key}.weight=0.5.")
        node, parts = by_name[parts[1]], parts[2:]
    for part in parts[:-1]:
        if node.get(part) is None:
            node[part] = {}
        node = node[part]
        if not isinstance(node, dict):
            raise InputError(f"{key}: {part} is a value, with no keys inside. Set {part} itself.")
    # YAML would drop the end of `Answer after ####` as a comment.
    is_prose = re.search(r"(^|\s)#", text) and not re.fullmatch(r"""(?s)".*"|'.*'|\[.*]|\{.*}""", text.strip())
    node[parts[-1]] = text if is_prose else _parse(text, key)


def _drop_objective_defaults(learner: Any) -> None:
    """Removes the objective's defaults from a saved config, where they would override another objective's."""
    if isinstance(learner, dict) and "loss" in learner:
        defaults = objective_defaults(str(learner["loss"]))
        for key in defaults if learner.keys() >= defaults.keys() else ():
            if learner[key] == defaults[key]:
                del learner[key]


def _absolute(name: str, base: Path) -> str:
    return os.path.normpath(base / os.path.expanduser(name))  # noqa: PTH111 (Path raises on "~nobody")


def _path_settings(tree: dict[str, Any]) -> Iterator[tuple[str, str, Any, Any]]:
    """Yields each setting that may name a file: its kind, its key, and the container and index that hold it.

    The short forms of rewards and evaluation sets are expanded in the tree, so that each path has a container.
    """

    def section(name: str) -> dict[str, Any]:
        return found if isinstance(found := tree.get(name), dict) else {}

    data, environment = section("data"), section("environment")
    settings: list[tuple[str, str, Any, Any]] = [
        ("model", "model.name", section("model"), "name"),
        ("file", "model.chat_template", section("model"), "chat_template"),
        ("data", "data.train", data, "train"),
        ("code", "environment.use", environment, "use"),
        ("code", "agent.use", section("agent"), "use"),
        ("code", "learner.loss", section("learner"), "loss"),
        ("code", "learner.advantage", section("learner"), "advantage"),
    ]
    if isinstance(sets := named_sets(data.get("eval")), dict) and sets:
        data["eval"] = {name: {"path": given} if isinstance(given, str) else given for name, given in sets.items()}
        settings += [("data", f"data.eval.{name}", given, "path") for name, given in data["eval"].items()]
    settings += [("code", f"rewards.{_reward_name(reward)}.use", reward, "use") for reward in _rewards(tree)]
    for kind, key, holder, index in settings:
        if isinstance(holder, dict) and isinstance(holder.get(index), str):
            yield kind, key, holder, index
    if isinstance(tools := environment.get("tools"), list):
        yield from (("code", "environment.tools", tools, n) for n, tool in enumerate(tools) if isinstance(tool, str))
    servers = found if isinstance(found := environment.get("mcp"), list) else []
    for command in (section("agent").get("command"), *servers):
        if isinstance(command, list):
            yield from (("word", "", command, n) for n, word in enumerate(command) if isinstance(word, str))


def _resolve_paths(tree: dict[str, Any], base: Path) -> None:
    """Makes the settings' relative paths absolute. What stays relative is a name on the Hub, or a module's."""
    for kind, _, holder, index in _path_settings(tree):
        name = holder[index]
        if kind == "code":
            file, _, function = name.rpartition(":")
            if file.endswith(".py"):
                holder[index] = f"{_absolute(file, base)}:{function}"
        elif kind == "word":  # of a command, in which most words are no files
            if re.search("[./]", name) and os.path.isfile(base / name):  # noqa: PTH113 (Path raises on a long word)
                holder[index] = _absolute(name, base)
        elif name and (kind == "file" or not _HUB_NAME[kind].fullmatch(name) or (base / name).exists()):
            holder[index] = _absolute(name, base)


def _missing_files(tree: dict[str, Any]) -> Iterator[str]:
    cure = "A relative path counts from the config's folder, or in an override from the working directory."
    for kind, key, holder, index in _path_settings(tree):
        path = Path(holder[index].rpartition(":")[0] if kind == "code" else holder[index])
        if not path.is_absolute() or kind == "word":
            continue
        if kind == "model" and not any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
            yield f"{key}: there is no model (config.json) or adapter (adapter_config.json) in {path}. {cure}"
        elif not path.exists() and not (kind == "data" and glob.has_magic(str(path))):
            yield f"{key}: there is no file {path}. {cure}"


def _explain(error: ErrorDetails, tree: dict[str, Any]) -> str:
    parts = [str(part) for part in error["loc"]]
    if len(parts) > 1 and parts[0] == "rewards":
        parts[1] = _reward_name(_rewards(tree)[int(parts[1])]) or parts[1]
    key = ".".join(parts)
    match error["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_hint_for_unknown(parts)}"
        case "missing":
            return f"{key}: is required. Add, for example, `{_EXAMPLES.get(key) or _EXAMPLES[parts[-1]]}`."
        case "value_error":
            problem = str(error["ctx"]["error"])
            return (f"{key}: " if key else "") + problem + ("" if problem.endswith((".", "?")) else ".")
        case "model_type":
            problem = f"should hold keys ({', '.join(_section_at(parts).model_fields)})"
        case kind:
            problem = _TYPE_PROBLEMS.get(kind) or error["msg"].partition(" ")[2]
    return f"{key}: {problem}, but is {shorten(repr(error['input']), 80)}."


def _hint_for_unknown(parts: list[str]) -> str:
    name = parts[-1]
    if name in ("top_p", "top_k", "min_p"):
        return (
            f"Training samples from the whole distribution: with {name} the learner's probability ratios "
            "would be wrong. Remove it; rollout.temperature narrows the sampling."
        )
    if homes := [section for section in Config.model_fields if name in _section_at([section]).model_fields]:
        return f"Did you mean {homes[0]}.{name}?"
    if name == "learning_rate":
        return "Did you mean learner.lr?"
    return did_you_mean(name, _section_at(parts[:-1]).model_fields)


def _section_at(parts: list[str]) -> type[Section]:
    """Returns the section class at this key path, skipping the names of rewards and of evaluation sets."""
    section: type[Section] = Config
    for part in parts:
        if field := section.model_fields.get(part):
            section = section_in(field) or section
    return section
