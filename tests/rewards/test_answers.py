import pytest

from grpo.rewards import exact_match, last_number, math_answer

# math-verify takes over SIGALRM, which is how the time-out would otherwise be kept.
pytestmark = pytest.mark.timeout(180, method="thread")


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or rather 8", 7, 0),
        ("It is 17", "7", 0),
        ("10-3", "3", 1),
        ("so -3", "3", 0),
        ("\N{MINUS SIGN}$1,200.50", -1200.5, 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("0.00001", 1e-5, 1),
        ("seven", "7", 1),
        ("7", None, None),
        ("7", "unknown", None),
        ("2", "1/2", None),
        ("3", "\\sqrt{3}", None),
        ("7", "3 + 4 = 7\n#### $7", 1),
    ],
)
def test_last_number(text, answer, expected):
    assert last_number(completions=[text], answer=[answer]) == [expected]


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("The answer is 72.", "72", 1),
        ("So \\boxed{\\frac{1}{2}}", "0.5", 1),
        ("\\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        ("\\boxed{3}, no: \\boxed{4}", "3", 0),
        ("\\boxed{4}", "Hence $\\boxed{4}$, as 2 + 2.", 1),
        ("5 * 200\n#### 1,000", 1000, 1),
        ("#### 1000", "1,000", 1),
        ("#### 3/4", "0.75", 1),
        ("#### -5", "5", 0),
        ("#### 18\n" + "Next, 3 + 4 = 7. " * 2000, "18", 1),
        ("#### 1. Add them\nThe answer is 9", "9", 1),
        ("#### 1.1 Setup\nThe answer is 7", "7", 1),
        ("#### 2\\sqrt{3}", "\\sqrt{12}", 1),
        ("#### 2\\sqrt{3}", "2", 0),
        ("#### $2^{10}$\nThat took 3 steps.", "4^5", 1),
        ("#### 1/2. Done", "0.5", 1),
        ("#### 1/2. Done", "1", 0),
        ("#### $18 for 2 days", "18", 1),
        *(
            (f"1 + 2\n**#### 72{rest}", "72", 1)
            for rest in (".", "**", "</answer>", " (3 x 24)", " \\text{ m}", " a day")
        ),
        ("#### 72\n\n#### [Explanation]\nIt is 3 times 24", "72", 1),
        ("#### 1" + " " * 10**5 + "x", "1", 1),
        ("<think>maybe \\boxed{5}</think> #### 7", "7", 1),
        ("I don't know", "9", 0),
        ("9", " ", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_math_answer(text, answer, expected):
    assert math_answer(completions=[[{"role": "assistant", "content": text}]], answer=[answer]) == [expected]


def test_exact_match():
    completions = [" Paris\n", "paris", "Paris."]
    answer = ["Paris"] * 3
    assert exact_match(completions, answer) == [1, 0, 0]
    assert exact_match(completions, answer, ignore_case=True) == [1, 1, 0]
    assert exact_match(["4", "4.0", "b", "[]", ""], [4.0, 4.0, ["a", "b"], [], None]) == [1, 1, 1, None, None]
