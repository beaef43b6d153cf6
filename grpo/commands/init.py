"""Runs `grpo init`, which reads a user's data and writes a first config and reward for it."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from grpo.config.files import apply_override, as_yaml, config_from
from grpo.data.record import BadRow
from grpo.data.rows import Row, Rows, read_data
from grpo.errors import InputError
from grpo.monitor.console import Console

log = logging.getLogger(__name__)

_ROWS_READ, _MOST_LABELS, _SHORT_ANSWER = 200, 12, 60
_TEXT_MODEL, _VISION_MODEL = "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-VL-3B-Instruct"
_MATHS = re.compile(r"(?s)\(?[A-J]\)?|.*\\[a-z]+.*|(?=.*\d)(?:[\W\d]|[A-Za-z](?![A-Za-z]))+")
_STAND_IN = {"rewards": [{"use": "exact_match", "name": "score"}]}  # to check settings before the reward is written
_NOTES = {
    "model": "A Hub name or a folder. On a CPU, try HuggingFaceTB/SmolLM2-135M-Instruct.",
    "data": "`holdout` keeps prompts out of training, to evaluate on.",
    "rewards": "An episode's reward is the weighted sum of these.",
    "rollout": "Each prompt gets `group_size` completions, and the better ones are reinforced.",
    "learner": "A short run of a small model can take ten times this `lr`.",
}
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


@dataclass(frozen=True)
class _Reward:
    gives: str
    body: str
    imports: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # of `data`


def init(data: str, name: str, overrides: list[str]) -> None:
    """Writes NAME.yaml and NAME_reward.py into the working directory, and never over a file that is there."""
    if not re.fullmatch(r"\w[\w-]*", name):
        raise InputError(f"--name: {name!r} can't name a file here. Use letters, digits, - and _.")
    config_file, reward_file = Path(f"{name}.yaml"), Path(f"{name}_reward.py")
    if taken := [file for file in (config_file, reward_file) if file.exists()]:
        raise InputError(f"{taken[0]} is there already. Remove it, or choose another --name.")
    with Console(0).showing_log():
        of_data = [override for override in overrides if override.startswith("data.")]
        given = {"model": {"name": _TEXT_MODEL}, "data": {"train": data}} | _STAND_IN
        rows = read_data(config_from(given, of_data, Path).data).train
        sample = _sample(rows)
        reward = _choose_reward([row.columns.get("answer") for row in sample], "tests" in rows.columns)
        if any(row.shown.system for row in sample):
            reward.settings.clear()
        held_out = min(len(rows) // 10, len({repr(row.content) for row in sample}) // 2)
        tree: dict[str, Any] = {
            "model": {"name": _VISION_MODEL if rows.has_images else _TEXT_MODEL},
            "data": {"train": data} | ({"holdout": held_out} if held_out else {}) | reward.settings,
            "rewards": [{"use": f"{reward_file}:score", "weight": 1}],
            "rollout": {"group_size": 8, "max_new_tokens": 256},
            "learner": {"steps": 100, "groups_per_step": 8, "lr": 1e-6},
        }
        config_from(tree | _STAND_IN, overrides, Path)
        for override in overrides:
            apply_override(tree, override)
        code = _REWARD_FILE.format(
            **vars(reward), name=name, columns=rows.columns, arguments="answer, " * ("answer" in reward.body)
        )
        try:
            reward_file.write_text(code, encoding="utf-8")
            config_file.write_text("\n".join(_section(key, value) for key, value in tree.items()), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}. Use a folder that you can write to.") from None
        log.info("Wrote %s and %s. The reward gives %s", config_file, reward_file, reward.gives)
        if system := tree["data"].get("system_prompt"):
            log.info("The system prompt is %r. With an agent, move it from the config into the agent.", system)
        if (others := rows.columns_beside_prompt) and not {"answer", "tests"} & set(rows.columns):
            cure = "If one of %s has the answers, remove both files, and add data.answer=COLUMN to this command."
            log.info(cure, ", ".join(others))
        log.info("Read both, and then:\n  grpo check --config %s\n  grpo train --config %s", config_file, config_file)


def _sample(rows: Rows) -> list[Row]:
    """Returns rows from all over the data, since a file may be sorted by its answers."""
    sample = []
    for prompt_id in rows.ids[:: -(-len(rows) // _ROWS_READ)].tolist():
        try:
            sample.append(rows[prompt_id])
        except BadRow as problem:
            raise InputError(f"{rows.location(prompt_id)}: {problem}.") from None
    return sample


def _choose_reward(answers: list[Any], has_tests: bool) -> _Reward:
    firsts = [answer[0] if isinstance(answer, list) and answer else answer for answer in answers]
    golds = [str(answer).strip() for answer in firsts if answer not in (None, "", [])]
    if has_tests:
        return _Reward(
            "1 if the reply's program passes the row's tests. That is no sandbox, so it is off until you allow it.",
            "return python_tests(completions, run_untrusted_code=False, **columns)",
            "from grpo.rewards import python_tests\n\n",
        )
    if not golds:
        return _Reward(
            "more to shorter replies. No column of answers was found, so put your own scoring in its place.",
            'return [1 / (1 + len(completion[-1]["content"].split())) for completion in completions]',
        )
    if sum(bool(_MATHS.fullmatch(gold)) for gold in golds) > len(golds) / 2:
        return _Reward(
            "1 if the final answer is mathematically equal to the row's.",
            "return math_answer(completions, answer)",
            "from grpo.rewards import math_answer\n\n",
            {"system_prompt": "Put your final answer in \\boxed{}."},
        )
    if median(map(len, golds)) > _SHORT_ANSWER:
        return _Reward(
            "the share of words that the reply has in common with the row's answer, which is a rough guide.",
            'pairs = zip((completion[-1]["content"] for completion in completions), answer, strict=True)\n'
            "    return [SequenceMatcher(None, text.split(), str(gold).split()).ratio() for text, gold in pairs]",
            "from difflib import SequenceMatcher\n\n",
        )
    labels = sorted(set(golds))
    are_labels = 1 < len(labels) <= min(_MOST_LABELS, len(golds) // 2)
    return _Reward(
        "1 if the reply is the row's answer, in any letter case.",
        "return exact_match(completions, answer, ignore_case=True)",
        "from grpo.rewards import exact_match\n\n",
        {"system_prompt": f"Reply with only {'one of: ' + ', '.join(labels) if are_labels else 'the answer'}."},
    )


def _section(key: str, value: Any) -> str:
    return (f"# {_NOTES[key]}\n" if key in _NOTES else "") + as_yaml({key: value})
