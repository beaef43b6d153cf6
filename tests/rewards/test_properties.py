"""What holds for any value: spellings don't matter, hedges earn nothing, and long texts are quick to read."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.rewards import exact_match, last_number, math_answer
from grpo.rewards.assembly import assemble

pytestmark = pytest.mark.timeout(180, method="thread")  # math-verify takes over SIGALRM
quick = settings(max_examples=60)

WHOLE = ["{0}", "{0:,}", "{0}.0", "\\${0}", "{0} dollars", "{0} \\text{{ dollars}}", "x = {0}", "\\frac{{{0}}}{{1}}"]
SCIENTIFIC = ["{0}e{1}", "{0}E{1:+}", "{0} \\times 10^{{{1}}}", "{0}\\cdot10^{{{1}}}", "{0}*10^{1}", "{2:f}"]
MIXED = ["{0} {1}/{2}", "{0}\\frac{{{1}}}{{{2}}}", "{3}/{2}", "\\dfrac{{{3}}}{{{2}}}"]
OPTION = ["{0}", "({0})", "{0}.", "{0})", "**{0}**", "\\text{{{0}}}", "({0}) 14", "Answer: {0}", "option {1}"]
FRAMES = ["\\boxed{{{}}}", "<think>1 or 2</think>So $\\boxed{{{}}}$.", "<answer>{}</answer>"]
HEDGES = [
    "\\boxed{{{}}} or \\boxed{{{}}}",
    "$\\boxed{{{}}}$, $\\boxed{{{}}}$",
    "\\[ \\boxed{{{}}} \\]\n\\[ \\boxed{{{}}} \\]",
    "\\boxed{{{}}}. Or maybe it is \\boxed{{{}}}",
    "\\boxed{{{} \\text{{ or }} {}}}",
    "<answer>{}</answer><answer>{}</answer>",
    "<answer>{} or {}</answer>",
    "The answer is either {} or {}.",
    "The answer is {}, or possibly {}.",
]


def two_of(spellings):
    return st.tuples(st.sampled_from(spellings), st.sampled_from(spellings))


def assert_equals_itself_only(spellings, frame, value, neighbour):
    gold, written = spellings
    completions = [frame.format(written.format(*fields)) for fields in (value, neighbour)]
    assert math_answer(completions, [gold.format(*value)] * 2) == [1, 0]


@quick
@given(two_of(WHOLE), st.sampled_from(FRAMES), st.integers(-(10**15), 10**15))
def test_whole_numbers(spellings, frame, number):
    assert_equals_itself_only(spellings, frame, [number], [number + 1])


@quick
@given(two_of(SCIENTIFIC), st.sampled_from(FRAMES), st.integers(1000, 9998), st.integers(-40, 40))
def test_small_and_large_numbers(spellings, frame, digits, power):
    value, neighbour = ([m, power, m.scaleb(power)] for m in (Decimal(digits) / 1000, Decimal(digits + 1) / 1000))
    assert_equals_itself_only(spellings, frame, value, neighbour)


@quick
@given(two_of(MIXED), st.sampled_from(FRAMES), st.integers(1, 99), st.integers(1, 6), st.sampled_from([1, -1]))
def test_mixed_numbers(spellings, frame, whole, above, sign):
    value, neighbour = ([sign * whole, part, 8, sign * (whole * 8 + part)] for part in (above, above + 1))
    assert_equals_itself_only(spellings, frame, value, neighbour)


@quick
@given(st.sampled_from(["{0}", "{1}", "{0}%", "{0} percent"]), st.sampled_from(FRAMES), st.integers(1, 999))
def test_percents(gold, frame, tenths):
    value, neighbour = ([Decimal(number) / 10, Decimal(number) / 1000] for number in (tenths, tenths + 1))
    assert_equals_itself_only((gold, "{0}\\%"), frame, value, neighbour)


@quick
@given(two_of(OPTION), st.sampled_from([*FRAMES, "{}"]), st.permutations("ABCDEFGHIJ"))
def test_options(spellings, frame, letters):
    assert_equals_itself_only(spellings, frame, *([letter, letter.lower()] for letter in letters[:2]))


@settings(max_examples=150)
@given(st.sampled_from(HEDGES), st.lists(st.integers(-999, 9999), min_size=2, max_size=2, unique=True))
def test_no_hedge_between_numbers_earns_a_reward(hedge, numbers):
    for reward in (math_answer, last_number, exact_match):
        assert reward([hedge.format(*numbers)] * 2, numbers) == [0, 0]


@settings(max_examples=150)
@given(st.sampled_from(HEDGES), st.permutations("ABCDE") | st.permutations(["1/2", "2/3", "3/4"]))
def test_no_hedge_between_options_or_fractions_earns_a_reward(hedge, answers):
    assert math_answer([hedge.format(*answers)] * 2, answers[:2]) == [0, 0]


@pytest.mark.parametrize(
    "piece",
    [
        *("\\boxed{", "\\boxed{1}", "\\boxed{1} or ", "{", "\\text{", "<answer>", "<answer>1</answer>", "<think>"),
        *(
            "</think>",
            " ",
            "\n",
            "1",
            "1,",
            ",000",
            "1 ",
            "1 + ",
            "$",
            "\\(",
            "(A) ",
            "A or ",
            "answer is ",
            "#### 1\n",
        ),
        *("if ", "or ", "*", "`", "```", "```python\n", "```python\nx = 1\n```\n", "def f(", "a", "²"),
        *("one ", "answer is 1 ", "2 million ", ".3", "A "),
    ],
)
@pytest.mark.timeout(90)  # a quadratic search takes minutes
def test_a_long_and_repetitive_text_is_graded(piece):
    math_answer(["It is $1/2$."], ["0.5"])  # the imports
    long = piece * (100_000 // len(piece))
    texts = [f"It is {long}x", f"\\boxed{{8}}{long}\\boxed{{9}}", f"\\boxed{{{long}}}", f"<answer>{long}x"]
    for text in texts:
        for reward in (math_answer, last_number):
            assert reward([text], ["7"]) == [0]
        assert math_answer([text], ["D"]) == [0]
        assemble(text, "def f():\n", "assert f()")
