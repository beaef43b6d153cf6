"""Tells what kind of task the data is, and gives each kind its instruction and its rewards.

Each kind has a strict reward, `score`, which evaluations go by. Most also have partial credit, so that a model which
never hits the exact form still gets a signal, and is led to that form by the strict reward.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from grpo.commands.recipe.columns import ANSWER_COLUMNS, DATE, LABEL_COLUMNS, OTHER_LABEL_COLUMNS, holds_tests
from grpo.commands.recipe.sample import Sample
from grpo.data.layout import DETECTED_ANSWERS
from grpo.data.record import normalize_name
from grpo.rewards import code_cases
from grpo.rewards.json_values import as_json

_MATHS = re.compile(r"(?s)\(?[A-J]\)?|.*\\[a-z]+.*|(?=.*\d)(?:[\W\d]|[A-Za-z](?![A-Za-z]))+")
_LIST_OF_NUMBERS = re.compile(r"\[[-\d.,\s\[\]]+\]")  # such as an interval or a matrix
_SHORT_ANSWER = 60  # characters
_MOST_NUMBERED_LABELS = 12  # in a column whose name says nothing
_LONGEST_LIST = 2000  # characters, of the labels or keys in a prompt


@dataclass(frozen=True)
class Kind:
    """Holds what suits one kind of task."""

    title: str
    gives: str  # what `score` gives, as the end of a sentence
    body: str  # of `score`
    imports: str = ""
    instruction: str | None = None
    partial_credit: dict[str, Any] | None = None  # an entry of `rewards`
    why_partial_credit: str = ""
    is_whole_reply: bool = False  # a gold value is all that a good reply needs to say
    labels: list[str] = field(default_factory=list)
    needs_its_instruction: bool = False  # it is added even to prompts that have instructions of their own
    is_graded: bool = True  # else `score` is a placeholder
    is_scored_per_episode: bool = False  # as a whole group could take longer than the reward's time-out
    least_tokens: int = 0  # that a reply needs, where the gold values don't tell


def kind_of(sample: Sample) -> Kind:
    for column in sample.columns:
        if holds_tests(column, [row.columns[column] for row in sample.rows]):
            return _code(column)
    if {"instruction_id_list", "kwargs"} <= set(sample.columns):
        return _INSTRUCTIONS
    if not sample.golds:
        return _UNKNOWN
    are_results = sample.answer_key in DETECTED_ANSWERS and _most(sample.golds, _LIST_OF_NUMBERS.fullmatch)
    if _most(sample.golds, lambda gold: as_json(gold) is not None) and not are_results:
        return _json(sample.golds)
    if _has_labels(sample):
        return _labels(sample.labels)
    if _are_maths(sample.golds):
        return _MATHS_PROBLEMS
    if median(map(len, sample.golds)) <= _SHORT_ANSWER:
        return _short_answers(sample.answer_column)
    return _LONG_ANSWERS


def _most(golds: list[str], test: Callable[[str], object]) -> bool:
    return sum(bool(test(gold)) for gold in golds) > len(golds) / 2


def _are_maths(golds: list[str]) -> bool:
    return _most(golds, lambda gold: _MATHS.fullmatch(gold) and not DATE.fullmatch(gold))


def _has_labels(sample: Sample) -> bool:
    """Numbers and letters may be labels too. In a column such as `answer` they are results, which take reasoning."""
    if not sample.labels:
        return False
    if not _are_maths(sample.golds):
        return True
    if sample.answer_key in (*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS):
        return True
    if sample.answer_key in (*DETECTED_ANSWERS, ""):
        return False
    return len(sample.labels) <= _MOST_NUMBERED_LABELS and all(label.lstrip("-").isalnum() for label in sample.labels)


def after_reasoning(kind: Kind, sample: Sample) -> Kind:
    """Returns a kind whose gold value is the whole reply, changed for replies that say more before they give it.

    Its strict reward wants the tags. Else the bare answer would be the easiest way to earn it.
    """
    if not (kind.is_whole_reply and kind.instruction):
        return kind
    if any("\\boxed" in prompt for prompt in sample.prompts):  # they ask for a form of their own
        return _MATHS_PROBLEMS
    return replace(
        kind,
        gives=kind.gives.replace("the reply is", "the reply's <answer> tags hold"),
        body=kind.body.replace("return ", "scores = ")
        + '\nhas_tags = ["<answer>" in completion[-1]["content"] for completion in completions]'
        + "\nreturn [score and float(tagged) for score, tagged in zip(scores, has_tags, strict=True)]",
        instruction=kind.instruction.replace("Reply with only", "End with <answer></answer> tags that hold only"),
        needs_its_instruction=True,
    )


def _credit_for(pattern: str) -> dict[str, Any]:
    return {"use": "matches_format", "weight": 0.1, "args": {"pattern": pattern, "anywhere": True}}


def _code(column: str) -> Kind:
    naming = "" if column in code_cases.COLUMNS else f"column={column!r}, "  # a data set's own are all used
    return Kind(
        title="code",
        gives="1 if the reply's program passes the row's tests. It runs in a sandbox.",
        body=f"return python_tests(completions, {naming}**columns)",
        imports="from grpo.rewards import python_tests",
        instruction="Give your whole program in one block of Python code.",
        partial_credit=_credit_for("```python.+```"),
        why_partial_credit="`matches_format` pays a little for a whole block of code.",
        is_scored_per_episode=True,
        least_tokens=512,
    )


def _labels(labels: list[str]) -> Kind:
    listed = ", ".join(labels)
    # Labels that differ only in their letter case are different labels.
    ignores_case = len({label.casefold() for label in labels}) == len(labels)
    any_case = ", in any letter case" if ignores_case else ""
    instruction = f"Reply with only one of: {listed}." if len(listed) <= _LONGEST_LIST else "Reply with only a label."
    return Kind(
        title=f"{len(labels)} labels",
        gives=f"1 if the reply is the row's label{any_case}.",
        body=f"return exact_match(completions, answer, ignore_case={ignores_case})",
        imports="from grpo.rewards import exact_match",
        instruction=instruction,
        partial_credit={"use": "stated_answer", "weight": 0.5, "args": {"labels": labels}},
        why_partial_credit="`stated_answer` pays for the right label inside a sentence, unless another is named too.",
        is_whole_reply=True,
        labels=labels,
    )


def _short_answers(column: str) -> Kind:
    """A column's name such as `correction` may be all that says what the task is."""
    name = normalize_name(column).replace("_", " ")
    is_usual = normalize_name(column) in (*DETECTED_ANSWERS, *ANSWER_COLUMNS)
    is_telling = not is_usual and re.fullmatch(r"[a-z ]{3,30}", name)
    return Kind(
        title="short answers",
        gives="1 if the reply is the row's answer, in any letter case.",
        body="return exact_match(completions, answer, ignore_case=True)",
        imports="from grpo.rewards import exact_match",
        instruction=f"Reply with only the {name if is_telling else 'answer'}.",
        partial_credit={"use": "stated_answer", "weight": 0.5},
        why_partial_credit="`stated_answer` pays for the right answer inside a sentence, unless it is hedged.",
        is_whole_reply=True,
    )


def _json(golds: list[str]) -> Kind:
    objects = [value for value in map(as_json, golds) if isinstance(value, dict)]
    counts = Counter(key for value in objects for key in value)
    keys = ", ".join(key for key, _ in counts.most_common())
    if len(objects) > len(golds) / 2 and 0 < len(keys) <= _LONGEST_LIST:
        instruction = f"Reply with only a JSON object. Its keys may be: {keys}."
    else:
        instruction = "Reply with only JSON."
    return Kind(
        title="JSON to extract",
        gives="1 if the reply is only JSON, and equals the row's.",
        body="return json_match(completions, answer)",
        imports="from grpo.rewards import json_match",
        instruction=instruction,
        partial_credit={"use": "json_fields", "weight": 1.0},
        why_partial_credit="`json_fields` pays for each right field, also where text stands around the JSON.",
        is_whole_reply=True,
    )


_MATHS_PROBLEMS = Kind(
    title="maths",
    gives="1 if the final answer is mathematically equal to the row's.",
    body="return math_answer(completions, answer)",
    imports="from grpo.rewards import math_answer",
    instruction="Put your final answer in \\boxed{}.",
    partial_credit=_credit_for(r"\\boxed\{.+\}"),
    why_partial_credit="It reads an answer out of prose too, so `matches_format` pays a little for the box.",
    least_tokens=128,
)
_LONG_ANSWERS = Kind(
    title="long answers",
    gives="the share of words that the reply has in common with the row's answer, which is a rough guide.",
    body='pairs = zip((completion[-1]["content"] for completion in completions), answer, strict=True)\n'
    "return [SequenceMatcher(None, text.split(), str(gold).split()).ratio() for text, gold in pairs]",
    imports="from difflib import SequenceMatcher",
    is_whole_reply=True,
)
_INSTRUCTIONS = Kind(
    title="instructions that a program checks",
    gives="the share of the row's instructions that the reply follows. It needs `pip install if-verifiable`.",
    body="""\
names, arguments = columns["instruction_id_list"][0], columns["kwargs"][0]
if isinstance(names, str):  # a cell of a CSV file
    names, arguments = yaml.safe_load(names), yaml.safe_load(arguments.replace(": None", ": null"))
checkers = ifeval.INSTRUCTION_DICT | ifbench.INSTRUCTION_DICT
if unknown := set(names) - checkers.keys():  # the library would pass over them
    raise ValueError(f"if-verifiable has no check for {sorted(unknown)}")
prompt = columns["prompts"][0][-1]["content"]
replies = [completion[-1]["content"] for completion in completions]
return [evaluate_instructions(reply, names, arguments, prompt, checkers)[1].partial_strict for reply in replies]""",
    imports="import yaml\n"
    "from if_verifiable.common import evaluate_instructions\n"
    "from if_verifiable.ifbench import instructions_registry as ifbench\n"
    "from if_verifiable.ifeval import instructions_registry as ifeval",
    least_tokens=512,
)
_UNKNOWN = Kind(
    title="prompts without gold values",
    gives="more to shorter replies. It is a placeholder, as no column of answers was found: write your own.",
    body='return [1 / (1 + len(completion[-1]["content"].split())) for completion in completions]',
    is_graded=False,
    least_tokens=256,
)
