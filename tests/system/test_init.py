"""`grpo init` writes a config that loads, and a reward that pays for the right answer."""

import json
import runpy

import pytest

import grpo
from grpo.commands.init import init

ESSAY = "The tide comes in because the Moon pulls the water of the sea towards itself as the Earth turns."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(folder, rows, *overrides):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    init("rows.jsonl", "task", list(overrides))
    return grpo.load_config("task.yaml"), runpy.run_path("task_reward.py")["score"]


def replies(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize(
    ("answers", "better", "worse", "asks"),
    [
        (["1,000", 7, "-2.5"], "So it is \\boxed{1000}.", "\\boxed{7}", "\\boxed{}"),
        (["\\frac{1}{2}", "2x + 1"], "The answer is 0.5", "\\boxed{2}", "\\boxed{}"),
        (["B", "C"], "Answer: B", "Answer: C", "\\boxed{}"),
        (["spam", "ham"], "Spam", "spam or ham", "one of: ham, spam."),
        ([f"Apollo {n}" for n in range(40)], "apollo 0", "Gemini 0", "only the answer"),
        ([ESSAY], "The Moon pulls the water of the sea.", "No idea.", None),
        ([None], "Yes.", "Well, I should think so.", None),
    ],
)
def test_the_reward_suits_the_answers(tmp_path, answers, better, worse, asks):
    rows = [{"question": f"Row {n}?", "answer": answers[n % len(answers)]} for n in range(40)]
    config, score = start(tmp_path, rows, "eval.every=5", "eval.metric=score")
    high, low = score(replies(better, worse), answer=[answers[0]] * 2)
    assert high > low
    assert asks in config.data.system_prompt if asks else config.data.system_prompt is None
    assert config.data.holdout == 4


def test_programs_are_not_run_until_the_user_allows_it(tmp_path):
    _, score = start(tmp_path, [{"prompt": "Write f.", "tests": "assert f()"}])
    with pytest.raises(grpo.InputError, match="run_untrusted_code"):
        score(replies("def f(): return 1"), tests=["assert f()"])


def test_overrides_are_written_and_a_columns_name_stays_text(tmp_path):
    rows = [{"text": "Hi", "label": "x", 'a"""\nraise SystemExit {b}': 1, "system": "Be brief."}] * 30
    with pytest.raises(grpo.InputError, match=r"Set data\.prompt to one of: text, label"):
        start(tmp_path, rows)
    with pytest.raises(grpo.InputError, match="Did you mean steps"):
        start(tmp_path, rows, "data.prompt=text", "learner.step=3")
    assert [file.name for file in tmp_path.iterdir()] == ["rows.jsonl"]
    config, _ = start(tmp_path, rows, "data.prompt=text", "data.answer=label", "learner.lr=2e-5", "run.seed=5")
    assert (config.data.answer, config.learner.lr, config.run.seed) == ("label", 2e-5, 5)
    assert (config.data.holdout, config.data.system_prompt) == (None, None)  # one prompt, with its own system message


@pytest.mark.parametrize("name", ["task.yaml", "task_reward.py"])
def test_a_file_that_is_there_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(grpo.InputError, match=f"{name} is there already"):
        start(tmp_path, [{"prompt": "Hi"}])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["rows.jsonl", name]
    assert (tmp_path / name).read_text() == "mine"


def test_it_says_how_to_name_the_answers_and_which_system_prompt_it_chose(tmp_path, capsys):
    rows = [{"Item": f"Can {n}", "Correct Bin": ["Metal", "Glass"][n % 2]} for n in range(20)]
    with pytest.raises(grpo.InputError, match=r"set data\.answer too"):
        start(tmp_path, rows)
    start(tmp_path, rows, "data.prompt=Item")
    assert "If one of Correct Bin has the answers" in "".join(capsys.readouterr())
    init("rows.jsonl", "bins", ["data.prompt=Item", "data.answer=Correct Bin"])
    said = "".join(capsys.readouterr())
    assert "The system prompt is 'Reply with only one of: Glass, Metal.'" in said
    assert "has the answers" not in said
