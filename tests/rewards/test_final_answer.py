"""All rewards that judge content find the same final answer."""

import pytest

from grpo.rewards import exact_match, last_number, matches_format, math_answer
from grpo.rewards.thinking import MARKERS

pytestmark = pytest.mark.timeout(180, method="thread")  # math-verify takes over SIGALRM
every_reward = pytest.mark.parametrize("reward", [math_answer, last_number, exact_match])


@every_reward
@pytest.mark.parametrize(("opening", "closing"), MARKERS)
def test_only_what_follows_the_thinking_counts(reward, opening, closing):
    completions = {
        f"{opening}It may be \\boxed{{4}}.{closing}\n7": 1,
        f"It may be \\boxed{{4}}.{closing}7": 1,
        f"{opening}4{closing}5{opening}6{closing}7": 1,
        f"{opening}\\boxed{{7}}{closing}4": 0,
        f"{opening}7{closing}": 0,
        f"{opening}7": 0,
        f"{opening}<answer>7</answer>": 0,
        f"{opening}4{closing}7{opening}7": 0,
    }
    assert reward(list(completions), ["7"] * len(completions)) == list(completions.values())


@every_reward
@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>I first get 9, then 4.</think><answer>12</answer> It took 3 tries, so x = 3.", 1),
        ("<answer>\n12\n</answer>\nNot \\boxed{3}.", 1),
        ("\\boxed{12} <answer>3</answer> 12", 0),
        ("After 3 steps: <answer>12", 1),
        ("12</answer> in 3 steps", 1),
        ("<ANSWER>12</ANSWER> 3", 1),
        ("I put it in <answer> tags: <answer>12</answer>", 1),
        ("<answer>12</answer> It is within <answer> </answer>, as the 2 rules ask.", 1),
        ("I need no `<think>` here. <answer>12</answer>", 1),
        ("<answer>3</answer> Wait, that is wrong. <answer>12</answer>", 1),
        ("<answer>12</answer> Wait, that is wrong. <answer>3</answer>", 0),
        ("<answer>12</answer>\n<answer>12</answer>", 1),
        ("<answer>3</answer><answer>12</answer>", 0),
        ("<answer>12</answer> or <answer>3</answer>", 0),
        ("<answer>3 <answer>12</answer>", 0),
        ("<answer>3</answer> It could also be <answer>12", 0),
        ("<answer></answer>", 0),
        ("<think>a [/THINK] 12", 0),
        ("<|channel|>analysis<|message|>3<|end|><|start|>assistant<|channel|>final<|message|>12<|return|>", 1),
        ("<|START_THINKING|>3<|END_THINKING|><|START_RESPONSE|>12<|END_RESPONSE|>", 1),
        ([], 0),
        ([{"role": "assistant", "content": None, "tool_calls": []}], 0),
        ([{"role": "assistant", "content": "<think>3"}, {"role": "assistant", "content": "12"}], 1),
        ([{"role": "assistant", "content": [{"type": "text", "text": "1"}, {"type": "image"}, "2"]}], 1),
        ([{"role": "assistant", "content": [{"type": "thinking", "text": "12"}]}], 0),
    ],
)
def test_tags_and_messages(reward, completion, expected):
    assert reward([completion], ["12"]) == [expected]


def test_words_after_the_thinking_match_exactly():
    assert exact_match(["<think>It is in Norway.</think>\nOslo"], ["Oslo"]) == [1]
    assert exact_match(["<answer>Oslo</answer>"], ["<answer>Oslo</answer>"]) == [1]


def test_unfinished_thinking_scores_0_unless_there_is_no_gold_value():
    assert math_answer(["<think>Perhaps it is \\boxed{18}, but let me check once"] * 2, ["18", None]) == [0, None]
    assert last_number(["<think>Perhaps 17, or 18"], ["18"]) == [0]


def test_the_format_is_that_of_the_whole_text():
    completions = ["<think>a</think><answer>1</answer>", "<think>a", [{"role": "assistant", "content": None}]]
    assert matches_format(completions, pattern="<think>.*") == [1, 1, 0]
