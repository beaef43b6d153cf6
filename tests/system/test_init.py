"""`grpo init` writes a config that loads, and a reward that pays for the right answer."""

import json
import re
import runpy

import pytest

import grpo
from grpo.commands.init import init
from grpo.data.rows import read_data
from tests.support import templates, tiny

ESSAY = "The tide comes in because the Moon pulls the water of the sea towards itself as the Earth turns."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def default_model(tiny_model, monkeypatch):
    monkeypatch.setattr("grpo.commands.init._TEXT_MODEL", str(tiny_model))


def start(folder, rows, *overrides):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    init("rows.jsonl", "task", list(overrides))
    return grpo.load_config("task.yaml"), score


def score(*arguments, **columns):
    return runpy.run_path("task_reward.py")["score"](*arguments, **columns)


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
        (["2020-01-05", "1999-12-31"], "2020-01-05", "2014", "one of: 1999-12-31, 2020-01-05."),
        ([{"city": "Rome"}, {"town": "Bath"}], '{"city": "Rome"}', '{"city": "Bath"}', "keys may be: city, town."),
        ([json.dumps({"x": "Zoë\n"}), '{"y": 2}'], '{"x": "Zoë\\n"}', '{"x": "Zoe"}', "keys may be: x, y."),
        ([ESSAY], "The Moon pulls the water of the sea.", "No idea.", None),
    ],
)
def test_the_reward_suits_the_answers(tmp_path, answers, better, worse, asks):
    rows = [{"question": f"Row {n}?", "answer": answers[n % len(answers)]} for n in range(40)]
    config, score = start(tmp_path, rows, "eval.every=5", "eval.metric=score")
    high, low = score(replies(better, worse), answer=[answers[0]] * 2)
    assert high > low
    assert asks in config.data.system_prompt if asks else config.data.system_prompt is None
    assert config.data.holdout == 4


@pytest.mark.parametrize(
    "tests",
    [{"test_list": ["assert f() == 1"]}, {"input_output": '{"fn_name": "f", "inputs": [[]], "outputs": [1]}'}],
)
def test_programs_are_graded_by_the_column_that_holds_their_tests(tmp_path, tests):
    config, score = start(tmp_path, [{"prompt": "Write f.", **tests}])
    assert [reward.per for reward in config.rewards] == ["episode", "group"]
    columns = {name: [value] * 2 for name, value in tests.items()}
    assert score(replies("def f(): return 1", "def f(): return 2"), **columns) == [1, 0]


def test_a_placeholder_is_refused_until_its_last_line_is_removed(tmp_path):
    start(tmp_path, [{"question": f"Row {n}?", "answer": None} for n in range(40)])
    with pytest.raises(grpo.InputError, match="still a placeholder"):
        grpo.train("task.yaml", ["generator.backend=transformers"])
    file = tmp_path / "task_reward.py"
    file.write_text("\n".join(file.read_text().splitlines()[:-1]))
    assert score(replies("Yes.", "Well, yes.")) == [1 / 2, 1 / 3]


def test_the_rewards_comment_lists_each_column_once(tmp_path):
    start(tmp_path, table(Ticket=TEXT, Team="team{k}"))
    assert "# ['ticket', 'team', 'answer']\n" in (tmp_path / "task_reward.py").read_text()


@pytest.mark.parametrize("problem", ["question_content", "description"])
def test_a_problem_is_shown_with_its_starter_code_and_without_its_tests(tmp_path, problem):
    cases = '[{"input": "1 2", "output": "3", "testtype": "stdin"}]'
    rows = [
        {problem: f"Add {n} numbers up.", "starter_code": "def add():", "public_test_cases": cases} for n in range(30)
    ]
    config, _ = start(tmp_path, rows)
    training = read_data(config.data).train
    shown = str(training.shown(int(training.ids[0])).content)
    assert "numbers up." in shown
    assert "def add():" in shown
    assert "stdin" not in shown


def test_overrides_are_written_and_a_columns_name_stays_text(tmp_path):
    rows = [{"text": "Hi", "label": "x", 'a"""\nraise SystemExit {b}': 1, "system": "Be brief."}] * 30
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


def test_it_says_how_to_name_columns_that_are_ambiguous(tmp_path, capsys):
    rows = [{"Item": f"Can{n}", "Bin": ["Metal", "Glass"][n % 2], "Day": "MT"[n % 2]} for n in range(20)]
    with pytest.raises(grpo.InputError, match=r"set data\.answer too"):
        start(tmp_path, rows)
    start(tmp_path, rows, "data.prompt=Item")
    assert "If one of Bin, Day has the answers" in "".join(capsys.readouterr())
    init("rows.jsonl", "bins", ["data.prompt=Item", "data.answer=Bin"])
    said = "".join(capsys.readouterr())
    assert "The system prompt is 'Reply with only one of: Glass, Metal.'" in said
    assert "has the answers" not in said


def table(**columns):
    """Each column is a pattern for the row's number `n`, and for `k`, which has three values."""
    return [{name: pattern.format(n=n, k=n % 3) for name, pattern in columns.items()} for n in range(60)]


TEXT = "This is text {n}."


@pytest.mark.parametrize(
    ("rows", "prompt", "answer", "starts_warm"),
    [
        (table(text=TEXT, intent="kind{k}"), "This is text 1.", "kind1", True),
        (table(id="{n}", Team="team{k}", Ticket=TEXT), "This is text 1.", "team1", True),
        (table(No="{n}", Said=TEXT, Team="team{k}", Logged="1{k}.03.2026"), "This is text 1.", "team1", True),
        (table(No="{n}", Said=TEXT, Logged="2026-03-1{k} 09:00", Team="team{k}"), "This is text 1.", "team1", True),
        (table(No="{n}", Said=TEXT, Due="3/1{k}/26"), "This is text 1.", "3/11/26", True),
        (table(text=TEXT, label="{k}", label_text="kind{k}"), "This is text 1.", "kind1", True),
        (table(review=TEXT, stars="{k}"), "This is text 1.", "1", True),
        (table(wrong="wrod{n}", right="word{n}"), "wrod1", "word1", True),
        (table(a=TEXT, b="And so is {n}.", label="{k}"), "a: This is text 1.\nb: And so is 1.", "1", True),
        (table(question="Who {n}?", context=TEXT, answer="Bob{n}"), "This is text 1.\n\nWho 1?", "Bob1", True),
        (table(instruction="Do it.", input=TEXT, output="Done{n}"), "Do it.\n\nThis is text 1.", "Done1", True),
        (table(question="How many {n}?", answer="{k}"), "How many 1?", "1", False),
        (table(question="Who {n}? Think step by step.", answer="Bob{n}"), "Who 1? Think step by step.", "Bob1", False),
        (table(id="{n}", text=TEXT, target="{k}"), "This is text 1.", "1", True),
        (table(text=TEXT, language="lang{k}"), "This is text 1.", "lang1", True),
        (table(**{"Class Index": "{k}"}, A=TEXT, B=TEXT), "A: This is text 1.\nB: This is text 1.", "1", True),
        (table(text=TEXT, query="Is it {n}?", label="{k}"), "text: This is text 1.\nquery: Is it 1?", "1", True),
        (table(instruction=TEXT, response="Done{n}", category="kind{k}"), "This is text 1.", "Done1", True),
        (table(text=TEXT, person="{{'age': {n}}}"), "This is text 1.", '{"age": 1}', True),
        ([{"text": f"Text {n}", "names": ["Ann", str(n)]} for n in range(9)], "Text 1", '["Ann", "1"]', True),
        (table(question="{n}?", A="x", B="y", C="z", answer="B"), "1?\n\nA. x\nB. y\nC. z", "B", False),
        (table(question="How many {n}?", answer="{n}", test="{k}"), "How many 1?", "1", False),
        (table(question=TEXT, query="SELECT {n}", hardness="kind{k}"), "This is text 1.", None, False),
        (table(prompt=TEXT, topic="kind{k}"), "This is text 1.", None, False),
        ([{"prompt": "Hi", "completion": [{"role": "assistant", "content": "Ho"}]}] * 2, "Hi", None, False),
        (table(prompt=TEXT, source="set{k}"), "This is text 1.", None, False),
    ],
)
def test_it_finds_the_columns_and_starts_warm_only_where_no_reasoning_is_lost(
    tmp_path, rows, prompt, answer, starts_warm
):
    config, _ = start(tmp_path, rows)
    row = read_data(config.data).train[1]
    assert (row.content, row.columns.get("answer"), bool(config.warm_start)) == (prompt, answer, starts_warm)


def test_where_the_prompts_ask_for_reasoning_the_bare_answer_does_not_earn_the_score(tmp_path):
    config, score = start(tmp_path, table(question=TEXT, system="Think step by step.", answer="kind{k}"))
    assert config.data.template.startswith("End with <answer></answer> tags that hold only one of: kind0")
    assert score(replies("Not kind2, so <answer>kind1</answer>", "kind1"), answer=["kind1"] * 2) == [1, 0]


def test_demonstrations_take_the_place_of_the_gold_values(tmp_path):
    start(tmp_path, table(text=TEXT, label="kind{k}"))
    assert not grpo.load_config("task.yaml", ["warm_start.data=rows.jsonl"]).warm_start.from_answers


@pytest.mark.parametrize("stray", ["KIND1", "kind1.", "\uff4bind1"])
def test_a_stray_spelling_is_named_and_is_no_label_of_its_own(tmp_path, capsys, stray):
    config, _ = start(tmp_path, [*table(text=TEXT, label="kind{k}"), {"text": "More.", "label": stray}])
    assert config.data.system_prompt == "Reply with only one of: kind0, kind1, kind2."
    assert f"{stray!r} is in 1 rows, and 'kind1' in 20" in "".join(capsys.readouterr())


def test_hundreds_of_labels_in_a_sorted_file_are_all_found_and_get_more_steps(tmp_path):
    few, _ = start(tmp_path, table(text=TEXT, label="kind{k}") * 20, "model.lora={}")
    rows = [{"text": f"Text {n}.", "label": f"a_long_name_{n // 20}"} for n in range(6000)]
    (tmp_path / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    init("many.jsonl", "many", [])
    many = grpo.load_config("many.yaml")
    assert len(many.rewards[1].args["labels"]) == 300
    assert many.data.system_prompt == "Reply with only a label."
    assert (few.warm_start.steps, many.warm_start.steps) == (40, 750)
    assert few.learner.lr > many.learner.lr  # LoRA takes a higher rate


def test_the_recipe_follows_the_model_and_each_choice_has_its_reason(tmp_path):
    def recipe(name, tokenizer, **changes):
        folder = tiny.save(tmp_path / name, vocab_size=len(tokenizer), max_position_embeddings=8192, **changes)
        (folder / "chat_template.jinja").unlink()
        tokenizer.save_pretrained(folder)
        init("rows.jsonl", name, [f"model.name={folder}"])
        return grpo.load_config(f"{name}.yaml")

    start(tmp_path, table(text=TEXT, label="kind{k}"))
    lines = (tmp_path / "task.yaml").read_text().splitlines()
    settings = [number for number, line in enumerate(lines) if re.match(r"  (?!train|weight|args)\w+:", line)]
    assert len(settings) > 12
    assert all(lines[number - 1].startswith("  #") for number in settings)

    narrow, wide = (recipe(f"w{width}", tiny.tokenizer(), hidden_size=width) for width in (256, 512))
    assert narrow.learner.lr == pytest.approx(2 * wide.learner.lr, rel=0.05)
    thinker = recipe("thinker", templates.tokenizer("qwen3"))
    assert (thinker.warm_start, thinker.rollout.max_new_tokens) == (None, 4096)
    refuses = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.TEMPLATE
    without_system = recipe("plain", tiny.tokenizer(refuses)).data
    assert without_system.system_prompt is None
    assert without_system.template == "Reply with only one of: kind0, kind1, kind2.\n\n{prompt}"
    assert recipe("base", tiny.tokenizer(None)).data.template == "{prompt}\n\nAnswer:\n"


def test_a_model_that_does_not_load_gets_the_lowest_rates_and_a_warning(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "config.json").write_text("{}")
    config, _ = start(tmp_path, table(text=TEXT, label="kind{k}"), "model.name=./empty")
    assert config.learner.lr == 1.4e-6
    assert "large chat model" in "".join(capsys.readouterr())
