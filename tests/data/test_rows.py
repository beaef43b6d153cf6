import logging
import re

import pytest

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.rows import read_data
from tests.data.samples import pairs, save

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "So \\boxed{7}."}
SHARED = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]
VERL = {"data_source": "x", "prompt": [USER], "reward_model": {"ground_truth": "#### 7"}, "extra_info": {"index": 0}}
LAYOUTS = {
    "GSM8K": ({"question": "Q", "answer": "3+4 = <<3+4=7>>7\n#### 1,007"}, "Q", "1,007"),
    "MATH": ({"problem": "Q", "solution": "\\boxed{1}, no: $\\boxed{\\frac{1}{2}\\}}$."}, "Q", "\\frac{1}{2}\\}"),
    "TRL": ({"prompt": [SYSTEM, USER], "question": "other", "answer": "\\boxed{7}"}, [SYSTEM, USER], "\\boxed{7}"),
    "verl": (VERL, [USER], "#### 7"),
    "chat": ({"messages": [USER, REPLY, USER, REPLY]}, [USER, REPLY, USER], "7"),
    "ShareGPT": ({"conversations": SHARED, "system": "Be brief."}, [SYSTEM, USER], "7"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_detected_in_each_type_of_file(read, caplog, layout):
    record, prompt, answer = LAYOUTS[layout]
    caplog.set_level(logging.INFO, "grpo")
    for kind in ("jsonl", "json", "parquet", "csv", "tsv"):
        assert pairs(read([record], f"a.{kind}")) == [(prompt, answer)]
    assert caplog.text.count(f"{layout} layout") == 5


@pytest.mark.parametrize(
    ("record", "settings", "prompt", "answer"),
    [
        ({"problem": "Q", "solution": "\\boxed{1}", "answer": "2"}, {}, "Q", "2"),
        ({"problem": "Q", "solution": "So $\\boxed 2$."}, {}, "Q", "2"),
        ({"problem": "Q", "solution": "\\boxed{open"}, {}, "Q", "\\boxed{open"),
        ({"prompt": "Q", "answer": "#### Title\ntext"}, {}, "Q", "#### Title\ntext"),
        ({"prompt": "Q", "reward_model.ground_truth": 7}, {}, "Q", 7),
        ({"prompt": '[{"from": 3}]?', "ground_truth": 0}, {}, '[{"from": 3}]?', 0),
        ({"prompt": "Q", "answer": float("nan")}, {}, "Q", None),
        ({"messages": [USER, {**REPLY, "role": " Assistant"}]}, {}, [USER], "7"),
        ({"messages": [USER, REPLY], "answer": "8"}, {}, [USER], "8"),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}], "name": None}]}, {}, [USER], None),
        ({"prompt": "x", "q": "Q", "info": {"gold": "7"}}, {"prompt": "Q", "answer": "info.gold"}, "Q", "7"),
    ],
)
def test_the_prompt_and_the_answer(read, record, settings, prompt, answer):
    assert pairs(read([record], **settings)) == [(prompt, answer)]


def test_rewards_get_the_original_columns(read):
    def columns(record):
        return read([record])[0].columns

    assert columns(LAYOUTS["MATH"][0]).items() > LAYOUTS["MATH"][0].items()
    assert columns(VERL) == {name: VERL[name] for name in VERL if name != "prompt"} | {"answer": "#### 7"}
    assert columns({"prompt": "Q", "answer": "a\n#### 7"}) == {"answer": "7", "original_answer": "a\n#### 7"}
    assert columns({"Prompt": "Q", "Level ": 2, "completions": 1}) == {"Level": 2, "level": 2}
    assert columns({"prompt": "Q", "N": 1, "n": 2}) == {"N": 1, "n": 2}


def test_a_template_fills_in_columns_and_leaves_other_braces(read):
    template = '{Context}: {prompt} \\boxed{} \\boxed{answer} {"a": {"b": 1}} {{context}} {info.n}'
    filled = 'C: Q \\boxed{} \\boxed{answer} {"a": {"b": 1}} {context} [1]'
    columns = {"context": "C", "info": {"n": [1]}, "answer": "7"}
    assert pairs(read([{"prompt": "Q", **columns}, {"prompt": [USER, REPLY, USER], **columns}], template=template)) == [
        (filled, "7"),
        ([USER, REPLY, {"role": "user", "content": filled}], "7"),
    ]
    assert pairs(read("Sums\na,b\n1,{b}", "a.csv", template="{a}+{b}")) == [("1+{b}", None)]


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"q": "a", "gold": "b"}, {}, "Set data.prompt to one of: q, gold"),
        ({"problem": "a", "messages": [USER]}, {}, "could each be the prompt. Set data.prompt .*: problem, messages"),
        ({"prompt": "a", "solution": 1, "ground_truth": 2}, {}, "could each be the answer. Set data.answer"),
        ({"prompt": "a", "answer": 1}, {"answer": "answr"}, "data.answer: .* Did you mean answer?"),
        ({"prompt": [{"text": "a"}]}, {}, "line 1: `prompt` has .* list of messages"),
        ({"prompt": 5}, {}, "line 1: `prompt` has 5. Make it text"),
        ({"prompt": '[{"role": "user", "content": "cut'}, {}, "line 1: `prompt` is .* not a list"),
        ({"messages": [USER, {**REPLY, "role": "asistant"}]}, {}, "line 1: `messages` has the role 'asistant'"),
        ({"messages": [REPLY]}, {}, "line 1: `messages` .*no message"),
        ({"messages": [SYSTEM, REPLY]}, {}, "line 1: `messages` .*no message"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, {}, "line 1: .* places for 1 image"),
        ({"prompt": "a", "level": 1}, {"template": "{prompt} {levl}"}, "no column levl. Did you mean level?"),
        ({"prompt": "a"}, {"template": "{{prompt}}"}, "data.template: names no column"),
        ({"prompt": "a", "answer": 1}, {"template": "{prompt} {answer}"}, "shows the model the gold value"),
        ({"prompt": "a", "gold": ""}, {"answer": "gold"}, "data.answer: no row .* has a value in `gold`"),
        ({"prompt": "a"}, {"holdout": 1}, "data.holdout: .*leaves none"),
    ],
)
def test_what_is_unclear_names_the_key_or_the_line(read, record, settings, message):
    with pytest.raises(InputError, match=message):
        read([record], **settings)


def test_one_error_lists_the_bad_rows_of_every_set(read, tmp_path):
    other = save(tmp_path / "test.csv", "q,a\n1,2")
    with pytest.raises(InputError, match=r"(?s)line 1: .*line 10: .*not checked.*Set data.eval.eval.prompt") as caught:
        read([{"prompt": " ", "answer": 1}] * 50, eval=other)
    assert "line 11" not in str(caught.value)


def test_rows_without_an_answer_are_counted(read, caplog):
    read("prompt,answer\na,0\nTotal,", "a.csv")
    assert "1 of 2 rows have no answer" in caplog.text
    assert "a.csv, line 3" in caplog.text


def test_gold_values_in_the_evaluation_set_alone_are_warned_of(read, caplog, tmp_path):
    read([{"prompt": "a", "label": 1}], eval=save(tmp_path / "test.jsonl", [{"prompt": "b", "answer": 2}]))
    assert re.search(r"data\.answer.*prompt, label", caplog.text)


def test_unusual_spaces_are_kept_and_counted(read, caplog):
    caplog.set_level(logging.INFO, "grpo")
    texts = ["a b", " a", "a ", "a\xa0b"]
    assert [row.content for row in read([{"prompt": text} for text in texts])] == texts
    assert re.search(r"3 of 4 .*no-break space", caplog.text)


def test_duplicates_go_and_the_rest_keep_their_ids(read):
    records = [{"prompt": prompt} for prompt in ("Q", "b", [USER], "b", [SYSTEM, USER])]
    assert list(read(records).ids) == [0, 1, 2, 3, 4]
    assert list(read(records, deduplicate=True).ids) == [0, 1, 4]


def test_held_out_prompts_are_never_trained_on_whatever_the_order(tmp_path):
    def split(numbers):
        file = save(tmp_path / "a.jsonl", [{"prompt": f"p{n % 20}"} for n in numbers])
        data = read_data(DataConfig(train=file, holdout=3))
        assert all(data.evals["holdout"][row].content == f"p{numbers[row] % 20}" for row in data.evals["holdout"].ids)
        return [sorted(row.content for row in rows) for rows in (data.train, data.evals["holdout"])]

    train, held = split(range(60))
    assert (len(train), len(held), len({*train, *held})) == (51, 3, 20)
    assert split(range(59, -1, -1)) == [train, held]
    # A resume in a later release must hold out the same prompts.
    assert held == ["p14", "p18", "p7"]


def test_evaluation_sets_have_their_own_layouts_and_all_columns(tmp_path, caplog):
    train = save(tmp_path / "train.jsonl", [{"q": "Q", "gold": "1", "level": 2}])
    sets = {
        "same": {"path": save(tmp_path / "a.csv", "q,gold\nb,2\nc,3\nQ,4"), "limit": 2},
        "verl": save(tmp_path / "b.parquet", [VERL]),
    }
    config = DataConfig(train=train, prompt="q", answer="gold", eval=sets)
    data = read_data(config)
    assert [pairs(rows) for rows in data.evals.values()] == [[("b", "2"), ("c", "3")], [([USER], "#### 7")]]
    assert all(list(rows[0].columns) == data.columns for rows in (data.train, *data.evals.values()))
    assert (data.train[0].columns["data_source"], data.evals["verl"][0].columns["level"]) == (None, None)
    assert "set verl has every prompt" in caplog.text
    assert "set same" not in caplog.text
    assert data.train.fingerprint == read_data(config.model_copy(update={"eval": {}})).train.fingerprint


def test_prompts_that_an_evaluation_set_repeats_are_left_out_of_training(read, tmp_path, caplog):
    caplog.set_level(logging.INFO, "grpo")
    rows = [{"prompt": prompt} for prompt in ("a b", "Q", "c", "Q", [SYSTEM, USER], "A B")]
    repeats = save(tmp_path / "test.jsonl", [{"question": " a\xa0 b"}, {"question": [USER]}, {"question": "d"}])
    train = read(rows, eval=repeats)
    assert list(train.ids) == [2, 4, 5]
    assert re.search(r"Leaving 3 rows out of training.*train.jsonl, line 1", caplog.text)
    assert train.fingerprint == read(rows).fingerprint


def test_evaluation_sets_that_leave_nothing_to_train_on_are_refused(read, tmp_path):
    sets = {name: save(tmp_path / f"{name}.jsonl", [{"prompt": name}]) for name in "ab"}
    with pytest.raises(InputError, match="none to train on"):
        read([{"prompt": "a"}, {"prompt": "b"}], eval=sets)


def test_a_split_that_would_choose_nothing_is_refused(read, tmp_path):
    with pytest.raises(InputError, match=r"data\.split: .*test, train"):
        read([{"prompt": "a", "split": "train"}, {"prompt": "b", "split": "test"}], split="train")
    save(tmp_path / "test.jsonl", [{"prompt": "c"}])
    with pytest.raises(InputError, match=r"data\.split: .*glob.*test, train"):
        read_data(DataConfig(train=f"{tmp_path}/*.jsonl", split="train"))


def test_an_evaluation_set_read_by_other_columns_is_another_set(tmp_path):
    path = save(tmp_path / "a.csv", "prompt,answer,french\na,one,un")
    sets = {"plain": path, "again": path, "french": {"path": path, "answer": "french"}}
    plain, again, french = (rows.fingerprint for rows in read_data(DataConfig(train=path, eval=sets)).evals.values())
    assert plain == again != french
