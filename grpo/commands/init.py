"""Runs `grpo init`, which reads a user's data and model, and writes a config and a reward that learn from them."""

import logging
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

from grpo.commands.recipe.choices import Choice, as_tree, commented_yaml
from grpo.commands.recipe.columns import guess_columns
from grpo.commands.recipe.kinds import Kind, after_reasoning, kind_of
from grpo.commands.recipe.model_facts import ModelFacts
from grpo.commands.recipe.sample import Sample
from grpo.commands.recipe.settings import Recipe
from grpo.config.files import apply_override, config_from
from grpo.config.root import Config
from grpo.data.record import normalize_name
from grpo.data.rows import Rows, read_data
from grpo.errors import InputError
from grpo.monitor.console import Console
from grpo.orchestrator.inputs import can_see

log = logging.getLogger(__name__)

_TEXT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
_VISION_MODEL = "Qwen/Qwen2.5-VL-3B-Instruct"
_WHY_THIS_MODEL = "A Hub name or a folder. The rates and lengths suit this model, so run `grpo init` anew for another."
_STAND_IN = "exact_match"  # for the reward, to check the settings before its file is written
_DECIDE_THE_RECIPE = ("model", "data", "environment", "agent", "warm_start.data")
_REWARD_FILE = """\
\"""The reward of {name}.yaml. Make it pay for what you want, and try it with `grpo check`.\"""

{imports}
# It gets one prompt's completions, and returns a score for each. A completion is a list of messages, and
# `completion[-1]["content"]` is its text. Each of these columns is a list, with an entry for each completion:
# {columns}
def score(completions, {arguments}**columns):
    \"""Gives {gives}\"""
{body}
"""
_REFUSAL = """

# Remove this line once `score` has your own scoring. Until then, a run would only teach the model to say nothing.
raise NotImplementedError("`score` is still a placeholder. Write your own scoring in it, and remove this line.")
"""


def init(data: str, name: str, overrides: list[str]) -> None:
    """Writes NAME.yaml and NAME_reward.py into the working directory, and never over a file that is there."""
    if not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f"--name: {name!r} can't name a file here. Use letters, digits, - and _.")
    config_file = Path(f"{name}.yaml")
    reward_file = Path(f"{name}_reward.py")
    for file in (config_file, reward_file):
        if file.exists():
            raise InputError(f"{file} is there already. Remove it, or choose another --name.")
    with Console().showing_log():
        deciding = [override for override in overrides if override.startswith(_DECIDE_THE_RECIPE)]
        choices, rows = _read_the_data(data, deciding)
        given = _checked(choices, deciding)
        sample = Sample.of(rows)
        kind = _kind_of_task(sample, given)
        model = ModelFacts.of(given.model, given.data)
        may_start_warm = "warm_start=null" not in overrides
        choices += Recipe(given, sample, kind, model, f"{reward_file}:score", may_start_warm).choices()
        config = _checked(choices, overrides)
        tree = as_tree(choices)
        for override in overrides:
            apply_override(tree, override)
        try:
            reward_file.write_text(_reward_code(name, kind, rows.columns, model.is_chat), encoding="utf-8")
            config_file.write_text(commented_yaml(tree, choices), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}. Use a folder that you can write to.") from None
        log.info("Wrote %s and %s, for %s. The reward gives %s", config_file, reward_file, kind.title, kind.gives)
        _log_what_to_check(config, kind, rows)
        log.info("Read both, and then:\n  grpo check --config %s\n  grpo train --config %s", config_file, config_file)


def _kind_of_task(sample: Sample, given: Config) -> Kind:
    kind = kind_of(sample)
    says_more_than_the_answer = given.environment or sample.asks_for_reasoning(given.data.system_prompt or "")
    if says_more_than_the_answer and not given.agent:
        return after_reasoning(kind, sample)
    return kind


def _read_the_data(data: str, overrides: list[str]) -> tuple[list[Choice], Rows]:
    """Returns the settings of the model and the columns, and the training rows as those read them."""
    choices = [Choice("model.name", _TEXT_MODEL, _WHY_THIS_MODEL), Choice("data.train", data, "")]
    choices += guess_columns(_checked(choices, overrides).data)
    config = _checked(choices, overrides)
    names_a_model = config.model.name != _TEXT_MODEL
    sees = cache(lambda: can_see(config) if names_a_model else True)
    doubts: list[str] = []
    rows = read_data(config.data, sees, doubts.append).train
    template = rows.fuller_template
    if template:
        why = "The prompts would lack these columns. Move any that the model must not see to `ignore_columns`."
        choices.append(Choice("data.template", template, why))
    if template or doubts:  # a doubt that the template has not settled is now refused
        rows = read_data(_checked(choices, overrides).data, sees).train
    if rows.has_images:
        choices[0] = Choice("model.name", _VISION_MODEL, _WHY_THIS_MODEL)
    return choices, rows


def _checked(choices: list[Choice], overrides: list[str]) -> Config:
    """Returns the config that the choices and the overrides make, with a stand-in for the reward's file."""
    tree: dict[str, Any] = as_tree(choices)
    tree["rewards"] = [{"use": _STAND_IN, "name": "score"}, *tree.get("rewards", [])[1:]]
    return config_from(tree, overrides, Path)


def _reward_code(name: str, kind: Kind, columns: list[str], is_chat: bool) -> str:
    code = _REWARD_FILE.format(
        name=name,
        imports=f"{kind.imports}\n\n" if kind.imports else "",
        columns=_each_once(columns),
        arguments="answer, " if re.search(r"\banswer\b", kind.body) else "",
        gives=kind.gives,
        body=textwrap.indent(kind.body, "    "),
    )
    if not kind.is_graded:
        code += _REFUSAL
    if is_chat:
        return code
    as_text = code.replace('a list of messages, and\n# `completion[-1]["content"]` is its text.', "its text.\n#")
    return as_text.replace('[-1]["content"]', "")


def _each_once(columns: list[str]) -> list[str]:
    """Rewards get a column under the file's name for it, and in lower case. This keeps the name in lower case."""
    return [name for name in columns if name == normalize_name(name) or normalize_name(name) not in columns]


def _log_what_to_check(config: Config, kind: Kind, rows: Rows) -> None:
    if system := config.data.system_prompt:
        for_an_agent = " Move it from the config into the agent." if config.agent else ""
        log.info("The system prompt is %r.%s", system, for_an_agent)
    if config.warm_start and config.warm_start.from_answers:
        log.info("%d supervised steps on the gold values come before RL.", config.warm_start.steps)
    if kind.is_graded:
        return
    if others := rows.columns_beside_prompt:
        cure = "If one of %s has the answers, remove both files, and add data.answer=COLUMN to this command."
        log.info(cure, ", ".join(others))
