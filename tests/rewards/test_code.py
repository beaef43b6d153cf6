"""Which program python_tests finds in a completion, and what it runs with it."""

import pytest

from grpo.rewards import python_tests

RIGHT = "def triple(a):\n    return a * 3\n"
WRONG = RIGHT.replace("3", "2")
STUB = 'import math\n\n\ndef three():\n    return 3\n\n\ndef triple(a):\n    """Three times a."""\n'
CHECK = "def check(f):\n    assert f(2) == 6\n"


def fenced(code):
    return f"```python\n{code}```\n"


def score(completion, tests="assert triple(2) == 6", **row):
    columns = {name: [value] for name, value in row.items()}
    return python_tests([completion], tests=[tests], **columns)[0]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("Here it is: " + fenced(RIGHT), 1),
        (f"```python\n{RIGHT.rstrip()}```", 1),
        (f"```python\n{RIGHT.rstrip()}``` That's it.", 1),
        ("```python def triple(a): return a * 3```", 1),
        (f"I use ``` for code.\n```python\n{RIGHT}", 1),
        (fenced(f'FENCE = "```"\n{RIGHT}'), 1),
        (fenced(RIGHT).replace("\n", "\r\n"), 1),
        (fenced(f'"""Use it so:\n```python\ntriple(1)\n```\n"""\n{RIGHT}') + fenced("print(triple(1))\n"), 1),
        (f"{RIGHT}```\nThat is all.", 1),
        (fenced(RIGHT) + "Use it so:\n" + fenced("print(triple(1))\n"), 1),
        (fenced(RIGHT) + fenced(">>> triple(1)\n3\n"), 1),
        (fenced(RIGHT) + fenced("def main():\n    print(triple(int(input())))\nmain()\n"), 1),
        (f"```\n{RIGHT}```\nOutput:\n```\n6\n```", 1),
        (fenced(WRONG) + "Wait, no:\n" + fenced(RIGHT) + fenced("print(triple(1))\n"), 1),
        (fenced(RIGHT) + "Or:\n" + fenced(WRONG), 0),
        (fenced(RIGHT) + "Or:\n" + fenced("def triple(a:\n"), 0),
        (fenced("import missing\n" + WRONG) + "Without it:\n" + fenced(RIGHT), 1),
        (fenced("import math\nN = 3\n") + fenced("def triple(a):\n    return math.prod([a, N])\n"), 1),
        (fenced("def n(): return 2\ndef triple(a): return a * n()\n") + "Fix:" + fenced("def n(): return 3\n"), 1),
        (f"<think>{fenced(WRONG)}</think><answer>{fenced(RIGHT)}</answer>{fenced(WRONG)}", 1),
        (f"<think>{fenced(RIGHT)}", 0),
        (f"<answer>{WRONG}</answer><answer>{RIGHT}</answer>", 0),
        (fenced(f'TAGS = "<think>", "<answer>"\n{RIGHT}'), 1),
        (fenced(f'PATTERN = "<answer>(.*?)</answer>"\n{RIGHT}'), 1),
        ("<think>So.</think>" + fenced(f'{RIGHT}PATTERN = "<think>.*?</think>"\n'), 1),
        (f"{RIGHT}# This has no <think> part.\n", 1),
        (f"<think>\n```python\n{WRONG}</think>{fenced(RIGHT)}", 1),
        (f"    Here is the code:\n```\n{RIGHT}```", 1),
    ],
)
def test_the_program_is_found(completion, expected):
    assert score(completion) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("    return a * 3\n", 1),
        ("    return a * 2\n", 0),
        ("", 0),
        ("    return a * n()\n\n\ndef n():\n    return 3\n", 1),
        ("    return a * 3\n\nThat's how it works.", 1),
        ("    return a * 3\n```\nThat's how it works.", 1),
        ("b = a * 3\n    return b", 1),
        (fenced("    return a * three()\n") + fenced("print(triple(1))\n"), 1),
        (fenced("if a:\n    return a * 3\nreturn 0\n"), 1),
        (fenced("def triple(a):\n    return math.prod([a, three()])\n"), 1),
        (fenced("from __future__ import annotations\ndef triple(a):\n    return a * three()\n"), 1),
    ],
)
def test_the_prompts_function_is_continued(completion, expected):
    assert score(completion, CHECK, prompts=STUB, entry_point="triple") == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": STUB, "prompts": "Something else."},
        {"prompts": "def triple(a):\n"},
        {"prompts": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": STUB}]},
        {"prompts": [{"role": "user", "content": f"Complete this:\n{fenced(STUB)}Give only the body."}]},
        {"prompts": [{"role": "user", "content": [{"type": "text", "text": f"Complete:\n{STUB}\nBe brief."}]}]},
    ],
)
def test_the_ways_in_which_the_prompt_arrives(row):
    assert score("    return a * 3\n", CHECK, entry_point="triple", **row) == 1


def test_the_prompt_serves_the_tests_but_never_solves_the_task():
    assert score(fenced(RIGHT), "assert triple(1) == three()", prompts=STUB) == 1
    for completion in ("", "    pass\n", fenced("x = 1\n"), fenced("print(triple(1))\n")):
        assert score(completion, prompts=f"Make it faster:\n{fenced(RIGHT)}") == 0


def test_the_rows_set_up_code_runs():
    assert score(RIGHT, ["assert triple(UNIT) == 3"], test_setup_code="UNIT = 1") == 1
    assert score(WRONG, ["assert triple(UNIT) == 3"], test_setup_code="UNIT = 1") == 0
    assert score(RIGHT, "assert math.isclose(triple(0.1), 0.3)", test_imports=["import math"], test_setup_code="") == 1
    tree = "class Node:\n    left = None\ndef height(node):\n    return 1 + height(node.left) if node else 0\n"
    assert score(tree, "assert height(root) == 2", test_setup_code="root = Node()\r\nroot.left = Node()") == 1
    with pytest.raises(SyntaxError, match="test_setup_code"):
        score(RIGHT, test_setup_code="(")
