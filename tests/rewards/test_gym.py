"""The problems of reasoning-gym, and the reward for them."""

import ast
import datetime
import importlib
import inspect
import re

import pytest

from grpo.rewards import gym_checks, reasoning_gym
from tests.support.project import ROOT

pytestmark = pytest.mark.xdist_group("reasoning-gym")


@pytest.fixture(scope="module")
def program():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "grpo" / "data" / "libraries" / "programs")
        return importlib.import_module("grpo_gym")


@pytest.fixture
def rows(program):
    return lambda name, **args: list(
        program.rows_of({"name": name, "args": {"size": 1, "seed": 0} | args, "system": ""})
    )


def score(reply, row):
    [result] = reasoning_gym([reply], [row["reasoning_gym"]])
    return result


def problem(name, answer, **metadata):
    return {"reasoning_gym": repr({"name": name, "args": {}, "answer": answer, "metadata": metadata})}


def test_each_data_sets_own_scorer_still_takes_its_gold_answer_after_the_trip_through_a_row(program, rows):
    for name in program.DATASETS.keys() - {"composite"}:
        [row] = rows(name)
        assert str(datetime.date.today()) not in row["reasoning_gym"], name
        assert score("<answer>I don't know.</answer>", row) == 0, name
        if row["answer"] is not None:
            scorer, _ = gym_checks._scorer(name, "{}")
            assert scorer(row["answer"], ast.literal_eval(row["reasoning_gym"])) == 1, name
            assert score(f"<think>Hm.</think>So:\n<answer>\n{row['answer']}\n</answer>", row) == 1, name


def test_every_scorer_that_runs_code_is_known(program):
    """A new version of the library may bring another, whose way to run the answer the guard does not see."""
    sources = {name: inspect.getsource(kind.score_answer) for name, (kind, _) in program.DATASETS.items()}
    runs_code = {name for name, code in sources.items() if re.search(r"\b(eval|exec|parse_expr|sympify)\(", code)}
    assert {name for name in runs_code if not gym_checks._scorer(name, "{}")[1]} == {"number_sorting"}  # its gold


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("12", 1),
        ("The answer is 12.", 1),
        ("5 + 7 = 12", 1),
        ("So \\boxed{12}", 1),
        ("<think>3</think><answer>12</answer>", 1),
        ("112", 0),
        ("<answer>12 13</answer>", 0),
        ("12 or 13", 0),
        ("<answer>13</answer> or <answer>12</answer>", 0),
        ("<think>12", 0),
        ("", 0),
    ],
)
def test_the_answer_is_read_out_of_the_reply_and_a_substring_earns_nothing(program, reply, expected):
    assert score(reply, problem("gcd", "12")) == expected


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        (problem("coin_flip", "0.25"), "1/4", "0"),
        (problem("game_of_life_halting", "True"), "true", "False"),
        (problem("figlet_font", "ABCDEFGHIJK"), "abcdefghijk", "ABCDEFGHIJ"),
        (problem("gsm_symbolic", "12"), "12.0", "-12"),
        (problem("number_sorting", "['1', '5']", direction="ascending"), "[1, 5.0]", "[2, 4]"),
        (problem("puzzle24", "4*6+1-1", numbers=[4, 6, 1, 1]), "4*6*1/1", "3*8*1*1"),
        (problem("countdown", "2*2*2+1", numbers=[2, 3, 1], target=7), "1 + 3*2", "2**3 - 1"),
        (problem("propositional_logic", None, variables=["P", "Q"], premises=["(P ∧ Q)"]), "(Q ∧ P)", "P ∧ Q"),
        (problem("simple_integration", "x**2 + C", variable="x", integrand="2*x"), "x*x + 1", "integrate(2*x)"),
        (problem("polynomial_multiplication", "x**2 + 1"), "1 + x**2", "9**9**9**9"),
        (problem("spell_backward", "olleh"), "OLLEH", "ollex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_right_answer_counts_and_one_that_fools_the_scorer_does_not(program, row, right, wrong):
    assert [score(f"<answer>{answer}</answer>", row) for answer in (right, wrong)] == [1, 0]


def test_no_answer_is_run_as_code(program, rows, tmp_path):
    names = ["binary_matrix", "spiral_matrix", "string_insertion", "n_queens", "countdown", "simple_integration"]
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    for name in names:
        assert score(f"<answer>{code}</answer>", rows(name)[0]) == 0
    assert not (tmp_path / "ran").exists()


def test_a_composite_scores_each_problem_by_its_own_data_set(rows):
    parts = [{"name": "gcd", "config": {"max_value": 20}}, {"name": "basic_arithmetic", "config": {"operators": ["+"]}}]
    made = rows("composite", datasets=parts, size=8)
    assert {row["data_source"] for row in made} == {"gcd", "basic_arithmetic"}
    assert [(score(row["answer"], row), score("-0.5", row)) for row in made] == [(1, 0)] * 8


@pytest.mark.parametrize(
    ("name", "args", "told"),
    [
        ("chain_sum", {"max_digit": 2}, "takes no argument max_digit"),
        ("chain_sum", {"max_digits": "many"}, "max_digits"),
        ("chain_sum", {"min_digits": 5, "max_digits": 2}, "max_digits must be"),
        ("chain_sum", {"seed": None}, "resume"),
        ("composite", {}, "datasets"),
    ],
)
def test_bad_arguments_are_refused(program, rows, name, args, told):
    with pytest.raises(program.Refusal, match=told):
        rows(name, **args)
