"""Reads a config from YAML and overrides, with errors that name the key and say how to fix it."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpo import migrations
from grpo.config import EvalSet, Section, Text, objective_defaults, objects, section_in
from grpo.config.other_tools import our_key_for
from grpo.config.paths import absolute, missing_files, resolve_paths, reward_name, rewards_in
from grpo.config.root import Config
from grpo.config.secrets import missing_secrets, with_secrets, without_secrets
from grpo.errors import InputError, did_you_mean, shorten
from grpo.text_files import open_text

_MAX_BYTES = 1 << 20
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs and examples inside the package; a checkout has them beside it.
_BUNDLED = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
_EXAMPLES = {
    "model.name": "model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}",
    "data.train": "data: {train: train.jsonl}",
    "path": "path: test.jsonl",
    "use": "use: math_answer",
}
_TEXTS = (str, Text | None)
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
    tree = _overridden_tree(path, overrides)
    if missing := list(missing_secrets(tree)):
        raise InputError(f"{path}:" + "".join(f"\n  {problem}" for problem in missing))
    return _validated(tree, str(path))


def load_settings(config: str | os.PathLike[str], overrides: Sequence[str]) -> Config:
    """Reads a config for another machine, which has its data, its code and its secrets. Only models must be here."""
    path = _find(Path(config))
    return _validated(_overridden_tree(path, overrides), str(path), keys_here=("model.name:", "teacher.name:"))


def _overridden_tree(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    tree = _read(path)
    resolve_paths(tree, path.parent)
    _override(tree, overrides, path.stem)
    return tree


def config_from(settings: dict[str, Any], overrides: Sequence[str], inputs_of: Callable[[str], Path]) -> Config:
    """Reads a dict that may hold rows and functions. Those go into the folder that `inputs_of` gives for run.dir."""
    tree = objects.copied(settings)
    _override(tree, overrides, "run")
    match tree["run"]:
        case {"dir": str(folder)} if folder:
            objects.store_objects(tree, inputs_of(folder))
    resolve_paths(tree, Path.cwd())
    return _validated(tree, "The config")


def _override(tree: dict[str, Any], overrides: Sequence[str], run_name: str) -> None:
    if any(override.startswith("learner.loss=") for override in overrides):
        _drop_objective_defaults(tree.get("learner"))
    for override in overrides:
        apply_override(tree, override)
        resolve_paths(tree, Path.cwd())
    for section in ("model", "data", "run"):
        tree.setdefault(section, {})
    run = tree["run"]
    if isinstance(run, dict):
        run.setdefault("dir", f"runs/{run_name}")
        for key in ("dir", "fork"):
            if run.get(key) and isinstance(run[key], str):
                run[key] = absolute(run[key], Path.cwd())


def _validated(tree: dict[str, Any], label: str, keys_here: tuple[str, ...] = ("",)) -> Config:
    """Takes in `keys_here` the beginnings of the keys whose files must exist, which by default all must."""
    try:
        loaded = Config.model_validate(tree)
    except ValidationError as error:
        problems = [_explain(details, tree) for details in error.errors()]
    else:
        problems = [problem for problem in missing_files(tree) if problem.startswith(keys_here)]
    if problems:
        raise InputError(f"{label}:" + "".join(f"\n  {problem}" for problem in problems))
    return loaded


def read_saved_config(path: Path) -> Config:
    """Reads a run's config.yaml, without checking that its data and reward files still exist."""
    tree = _read(path)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error.errors()[0], tree)}") from None


def dump_config(config: Config, secrets: Collection[str] = ()) -> str:
    """Returns the config as YAML, without its own secrets or those that are given."""
    return as_yaml(without_secrets(config.model_dump(mode="json"), secrets))


def as_yaml(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _find(path: Path) -> Path:
    files = [*sorted(_BUNDLED.glob("configs/*.yaml")), *sorted(_BUNDLED.glob("examples/*/*.yaml"))]
    bundled = {file.stem: file for file in files}
    if path.expanduser().is_file():
        return path.expanduser().absolute()
    if str(path) in bundled:
        return bundled[str(path)]
    problem = "is a folder" if path.is_dir() else "does not exist"
    raise InputError(f"--config: {path} {problem}. Give a YAML file, or one of: {', '.join(bundled)}.")


def _read_text(path: Path) -> str:
    too_large = InputError(f"{path}: is over 1 MiB, too large for a config. Is it the data file?")
    with open_text(path) as file:
        if path.stat().st_size > _MAX_BYTES:
            raise too_large
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:  # a gzipped file is larger than its size on the disk
        raise too_large
    return text


def _read(path: Path) -> dict[str, Any]:
    tree = _parse(_read_text(path), str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path}: holds no settings. It needs at least model.name, data.train and rewards.")
    if path.name == "config.yaml" and path.with_name("status.json").exists():  # a run has stored it
        tree = migrations.config(tree)
    tree = with_secrets(tree)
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


def apply_override(tree: dict[str, Any], override: str) -> None:
    """Sets one value in the tree, from a text such as "learner.lr=1e-6"."""
    key, equals, text = override.partition("=")
    parts = key.split(".")
    if not equals or not all(parts):
        raise InputError(f"{override!r} is not an override. Write section.key=value, as in learner.lr=1e-6.")
    field = _section_at(parts[:-1]).model_fields.get(parts[-1])
    node, parts = _enter_task(tree, parts, key)
    parts = _with_set_name(node, parts, key)
    node, parts = _enter_reward(node, parts, key)
    for part in parts[:-1]:
        if node.get(part) is None:
            node[part] = {}
        node = node[part]
        if not isinstance(node, dict):
            raise InputError(f"{key}: {part} is a value, with no keys inside. Set {part} itself.")
    # YAML would drop the end of `Answer after ####` as a comment.
    is_enclosed = re.fullmatch(r"""(?s)".*"|'.*'|\[.*]|\{.*}""", text.strip())
    is_prose = re.search(r"(^|\s)#", text) and not is_enclosed
    is_template = text.startswith("{") and field and field.annotation in _TEXTS
    node[parts[-1]] = text if is_prose or is_template else _parse(text, key)


def _enter_task(tree: dict[str, Any], parts: list[str], key: str) -> tuple[dict[str, Any], list[str]]:
    """If the key lies within a task, returns that task's tree and the rest of the key. A new task is added."""
    tasks = tree.get("tasks") or {}
    if parts[0] != "tasks" or len(parts) <= 2 or not isinstance(tasks, dict):
        return tree, parts
    tree["tasks"] = tasks
    task = tasks.setdefault(parts[1], {})
    if not isinstance(task, dict):
        raise InputError(f"{key}: that task has no keys inside. Set it as a whole.")
    return task, parts[2:]


def _with_set_name(tree: dict[str, Any], parts: list[str], key: str) -> list[str]:
    """Turns a key such as data.eval.limit into data.eval.eval.limit, since an unnamed set is called `eval`."""
    if parts[:2] != ["data", "eval"] or len(parts) == 2 or parts[2] not in EvalSet.model_fields:
        return parts
    data = tree.get("data")
    sets = data.get("eval") if isinstance(data, dict) else None
    if isinstance(sets, dict) and sets and "eval" not in sets and parts[2] != "path":
        raise InputError(f"{key}: name the set, as in data.eval.{next(iter(sets))}.{parts[2]}.")
    return ["data", "eval", "eval", *parts[2:]]


def _enter_reward(tree: dict[str, Any], parts: list[str], key: str) -> tuple[dict[str, Any], list[str]]:
    """If the key names a reward, returns that reward's tree and the rest of the key."""
    if parts[0] != "rewards" or len(parts) == 1:
        return tree, parts
    by_name = {reward_name(reward): reward for reward in rewards_in(tree) if reward_name(reward)}
    if parts[1] not in by_name:
        raise InputError(f"{key}: no reward is named {parts[1]}. {did_you_mean(parts[1], by_name)}")
    if len(parts) == 2:
        raise InputError(f"{key}: name one of the reward's keys, as in {key}.weight=0.5.")
    return by_name[parts[1]], parts[2:]


def _drop_objective_defaults(learner: Any) -> None:
    """Removes the objective's defaults from a saved config, where they would override another objective's."""
    if not isinstance(learner, dict) or "loss" not in learner:
        return
    defaults = objective_defaults(str(learner["loss"]))
    is_saved = learner.keys() >= defaults.keys()  # a saved config has every key
    if is_saved:
        for key, default in defaults.items():
            if learner[key] == default:
                del learner[key]


def _key_parts(error: ErrorDetails, tree: dict[str, Any]) -> list[str]:
    """Returns the parts of the key that the error is about, with a reward's name in place of its index."""
    parts = [str(part) for part in error["loc"]]
    is_in_a_task = parts[:1] == ["tasks"]
    at = 2 if is_in_a_task else 0
    if len(parts) > at + 1 and parts[at] == "rewards":
        rewards = rewards_in(tree["tasks"][parts[1]] if is_in_a_task else tree)
        index = parts[at + 1]
        parts[at + 1] = reward_name(rewards[int(index)]) or index
    return parts


def _explain(error: ErrorDetails, tree: dict[str, Any]) -> str:
    parts = _key_parts(error, tree)
    key = ".".join(parts)
    match error["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_hint_for_unknown(parts)}"
        case "missing":
            return f"{key}: is required. Add, for example, `{_EXAMPLES.get(key) or _EXAMPLES[parts[-1]]}`."
        case "value_error":
            problem = str(error["ctx"]["error"])
            if not problem.endswith((".", "?")):
                problem += "."
            return f"{key}: {problem}" if key else problem
        case "model_type":
            problem = f"should hold keys ({', '.join(_section_at(parts).model_fields)})"
        case kind:
            problem = _TYPE_PROBLEMS.get(kind) or error["msg"].partition(" ")[2]
    return f"{key}: {problem}, but is {shorten(repr(error['input']), 80)}."


def _hint_for_unknown(parts: list[str]) -> str:
    name = parts[-1]
    if reason := migrations.REMOVED_SETTINGS.get(".".join(parts)):
        return f"Remove it: {reason}."
    if name == "min_p":
        return "Remove it; rollout.top_p, rollout.top_k and rollout.temperature narrow the sampling."
    sections = [section for section in Config.model_fields if section not in ("tasks", "warm_start", "teacher")]
    if homes := [section for section in sections if name in _section_at([section]).model_fields]:
        return f"Did you mean {homes[0]}.{name}?"
    if ours := our_key_for(name):
        return ours
    return did_you_mean(name, _section_at(parts[:-1]).model_fields)


def _section_at(parts: list[str]) -> type[Section]:
    """Returns the section class at this key path, skipping the names of rewards and of evaluation sets."""
    section: type[Section] = Config
    for part in parts:
        if field := section.model_fields.get(part):
            section = section_in(field) or section
    return section
