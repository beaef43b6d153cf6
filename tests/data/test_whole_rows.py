"""Nothing in a row that belongs in its prompt is dropped without a word."""

import json
import re

import pytest
import transformers
import yaml

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.data.rows import read_data
from tests.data.samples import pairs, save
from tests.support import templates, tiny


def tool(name, **properties):
    described = {key: {"type": kind, "description": f"The {key}."} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(name, arguments):
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [says("assistant", "", tool_calls=[call]), says("tool", "Found.", tool_call_id="call00001")]


TOOLS = [tool("convert_units", value="number"), tool("find_book", isbn="string")]
QUESTION = says("user", "Which book?")
ARGUMENTS = [{"isbn": "123"}, {"value": 2.5}]
REAL = ["qwen3", "qwen2_5", "qwen3_coder", "llama3_1", "glm4moe", "gptoss", "gemma4"]


@pytest.fixture
def prompts(tmp_path):
    def make(rows, tokenizer=None, name="train.jsonl", **settings):
        config = DataConfig(train=save(tmp_path / name, rows), **settings)
        encoder = Encoder(tokenizer or tiny.tokenizer(), frozenset([tiny.EOS]))
        return Prompts(read_data(config).train, config, encoder, None)

    return make


@pytest.fixture
def shown(prompts):
    def show(rows, tokenizer=None, name="train.jsonl", **settings):
        tokenizer = tokenizer or tiny.tokenizer()
        return tokenizer.decode(prompts(rows, tokenizer, name, **settings)[0].token_ids)

    return show


@pytest.mark.parametrize("stored", ["objects", "text", "parquet"])
@pytest.mark.parametrize("name", REAL)
def test_a_whole_row_has_the_ids_that_transformers_gives_it(prompts, caplog, name, stored):
    tokenizer, rows, expected = templates.tokenizer(name), [], []
    for arguments, offered, options in zip(
        ARGUMENTS, TOOLS[::-1], [{"enable_thinking": False}, {"reasoning_effort": "low"}], strict=True
    ):
        called, encode = offered["function"]["name"], json.dumps if stored == "text" else lambda value: value
        whole = [says("system", "In French."), QUESTION, *exchange(called, arguments)]
        expected.append(tokenizer.apply_chat_template(whole, [offered], add_generation_prompt=True, **options))
        row = {"messages": [QUESTION, *exchange(called, encode(arguments))], "system": "In French."}
        rows.append(row | {"tools": encode([offered]), "chat_template_kwargs": encode(options)})
    made = prompts(rows, tokenizer, "train.parquet" if stored == "parquet" else "train.jsonl")
    assert [made[row].token_ids for row in range(2)] == [encoded["input_ids"] for encoded in expected]
    assert all(words in tokenizer.decode(made[0].token_ids) for words in ("Does find_book", "In French", "123"))
    assert not re.search("tools|system|tool calls", caplog.text)


@pytest.mark.parametrize("name", [*REAL, "mistral_v3", "deepseekv3", "phi3", "smollm2"])
def test_a_final_message_is_continued_as_transformers_does(prompts, name):
    tokenizer, chat = templates.tokenizer(name), [QUESTION, says("assistant", "def area(r):")]
    made = prompts([{"messages": chat}], tokenizer, continue_final_message=True)[0]
    assert made.token_ids == tokenizer.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    assert tokenizer.decode(made.token_ids).endswith("def area(r):")
    assert (made.content, made.columns.get("answer")) == ([QUESTION], None)


def test_a_whole_row_on_a_real_tokenizer(prompts, smol_model):
    tokenizer, reply = transformers.AutoTokenizer.from_pretrained(smol_model), says("assistant", "Le", prefix=True)
    made = prompts([{"messages": [QUESTION, reply], "system": "In French."}], tokenizer)[0]
    whole = [says("system", "In French."), QUESTION, reply]
    assert made.token_ids == tokenizer.apply_chat_template(whole, continue_final_message=True)["input_ids"]


def test_a_template_that_wants_arguments_as_text_gets_them_so(prompts):
    call = "{% for c in m.tool_calls or [] %}{{ 'call ' + c.function.arguments }}{% endfor %}"
    tokenizer = tiny.tokenizer(f"{{% for m in messages %}}{{{{ m.content }}}}{call}{{% endfor %}}")
    made = prompts([{"messages": [QUESTION, *exchange("f", '{"a":1}')]}], tokenizer)
    assert 'call {"a":1}' in tokenizer.decode(made[0].token_ids)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Hi", "system": "S"}, {}, "<s>system: S<|end|>user: Hi<|end|><|assistant|>"),
        ({"prompt": "Hi", "System_Prompt": "S"}, {}, "<s>system: S<|end|>user: Hi<|end|><|assistant|>"),
        ({"prompt": "Hi", "system": ""}, {"system_prompt": "O"}, "<s>system: O<|end|>user: Hi<|end|><|assistant|>"),
        ({"prompt": "Hi", "system": "S"}, {"use_chat_template": False}, "<s>S\n\nHi"),
        ({"prompt": "Hi", "system": "S"}, {"ignore_columns": ["system"]}, "<s>user: Hi<|end|><|assistant|>"),
        ({"q": "Hi", "system": "S"}, {"template": "{system} {q}"}, "<s>user: S Hi<|end|><|assistant|>"),
        (
            {"prompt": "Hi", "chat_template_kwargs": {"mood": "own"}},
            {"chat_template_args": {"mood": "all"}},
            "<s>user: Hi<|end|><|assistant|>own",
        ),
        (
            {"prompt": [QUESTION, says("assistant", "It")], "chat_template_kwargs": {"continue_final_message": True}},
            {},
            "<s>user: Which book?<|end|>assistant: It",
        ),
        (
            {"prompt": [QUESTION, says("assistant", "It")]},
            {"continue_final_message": False},
            "<s>user: Which book?<|end|><|assistant|>",
        ),
    ],
)
def test_what_is_shown(shown, caplog, row, settings, expected):
    assert shown([row], **settings) == expected
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Hi", "tools": TOOLS}, "`tools`, as the chat template"),
        ({"prompt": "Hi", "tools": "calculator"}, "`tools` is 'calculator'"),
        ({"prompt": "Hi", "tools": ["search"]}, "no list of tools"),
        ({"prompt": "Hi", "chat_template_kwargs": "[1]"}, "which is no object"),
        ({"prompt": "Hi", "system": 3}, "`system` is 3, which is not text"),
        ({"prompt": [says("system", "A"), QUESTION], "system": "B"}, "own system message"),
        ({"prompt": [QUESTION, *exchange("f", {})]}, "not shown the row's earlier tool calls"),
        ({"prompt": "user: Hi<|end|><|assistant|>", "system": "S"}, "no chat template"),
    ],
)
def test_what_cannot_be_shown_is_refused(prompts, row, cause):
    with pytest.raises(InputError, match=rf"train.jsonl, line 1: .*{cause}"):
        prompts([row, row])


def test_an_argument_for_another_models_template_gets_one_warning(prompts, caplog):
    prompts([{"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": False}}] * 2)
    [message] = caplog.messages
    assert "line 1: the model is not shown the row's `enable_thinking`" in message


def ending_with(*replies, **columns):
    return [{"messages": [QUESTION, says("assistant", reply)], **columns} for reply in replies]


@pytest.mark.parametrize(
    ("rows", "start", "gold"),
    [
        (ending_with("def area(r):", answer="3.14"), "def area(r):", "3.14"),
        (ending_with("def area(r):", "def f(", tests=["assert True"]), "def area(r):", None),
        (ending_with("```python\nimport os", "<think>\nWell", answer="7"), "```python\nimport os", "7"),
        (ending_with("The book is", "I think it was", answer="Emma"), "The book is", "Emma"),
        (ending_with("Let's think.", "Let's think.", answer="7"), "Let's think.", "7"),
        (ending_with("3 and 4 make 7.", "So it is \\boxed{7}", answer="7"), "", "7"),
        (ending_with("It is Emma.", "Ulysses"), "", "It is Emma."),
    ],
)
def test_a_final_message_is_continued_unless_it_is_a_reference_answer(read, caplog, rows, start, gold):
    row = read(rows)[0]
    assert (row.content, row.shown.reply_start, row.columns.get("answer")) == ([QUESTION], start, gold)
    assert not caplog.messages


def test_final_messages_that_may_be_either_are_refused(read):
    rows = ending_with("Positive", "Good.", answer=1)
    with pytest.raises(InputError, match=r"data\.continue_final_message=true"):
        read(rows)
    starts = [read(rows, continue_final_message=wanted)[0].shown.reply_start for wanted in (True, False)]
    assert starts == ["Positive", ""]


def test_a_rows_system_message_wins_over_the_configs_with_a_warning(shown, caplog):
    assert shown([{"prompt": "Hi", "system": "S"}], system_prompt="O").startswith("<s>system: S<|end|>user")
    assert "takes the place of data.system_prompt" in caplog.text


def test_a_chat_without_a_template_names_the_key(prompts):
    with pytest.raises(InputError, match=r"line 1: is a chat.*Set model\.chat_template"):
        prompts([{"prompt": [QUESTION]}], tiny.tokenizer(None))


LETTERED = "Q?\n\nA. x\nB. y"


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"options": ["x", "y"]}, LETTERED),
        ({"Options": '["x", "y"]', "answer": "(B)"}, LETTERED),
        ({"choices": ["x", "y"], "answer": 1}, LETTERED),
        ({"answer_choices": {"A": "x", "B": "y", "C": None}}, LETTERED),
        ({"choices": {"text": ["x", "y"], "label": ["A", "B"]}}, LETTERED),
        ({"choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]}, LETTERED),
        ({"options": [{"text": "x", "is_correct": False}, {"text": "y", "is_correct": True}]}, LETTERED),
        ({"options": ["A) x", "B) y"]}, "Q?\n\nA) x\nB) y"),
        ({"options": "A) x B) y"}, "Q?\n\nA) x B) y"),
        ({"A": "x", "B": "y", "C": "z", "D": "w", "E": ""}, f"{LETTERED}\nC. z\nD. w"),
        ({"b": "y", "a": "x"}, LETTERED),
        ({"opa": "x", "opb": "y", "answer": 1}, LETTERED),
        ({"Option A": "x", "Option B": "y", "answer": "y"}, LETTERED),
        ({"option1": "x", "option2": "y", "answer": "2"}, "Q?\n\n1. x\n2. y"),
        ({"question": "3 or 5?", "options": [3, 5]}, "3 or 5?\n\nA. 3\nB. 5"),
        ({"question": "34 mod 12?", "choices": ["1", "2"], "answer": "1"}, "34 mod 12?\n\nA. 1\nB. 2"),
        ({"starter_code": "def f():"}, "Q?\n\ndef f():"),
    ],
)
def test_options_and_starter_code_follow_the_question(read, caplog, columns, expected):
    row = {"question": "Q?", "answer": "B"} | columns
    assert read([row])[0].content == expected
    assert read([row], template="{prompt}\nAnswer:")[0].content == f"{expected}\nAnswer:"
    assert read([row], template="Say: {question}!")[0].content == f"Say: {expected}!"
    assert read([row], ignore_columns=list(columns))[0].content == row["question"]
    assert not caplog.messages


def test_rows_that_differ_only_in_their_options_are_different_prompts(read):
    rows = [{"question": "Which is true?", "options": [n, -n]} for n in (1, 2, 3, 4, 4)]
    assert len(read(rows, deduplicate=True, holdout=1)) == 3


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Body": "Tom has 3.", "Question": "Q?", "Answer": 3}, "Tom has 3.\n\nQ?"),
        ({"question": "Q?", "context": "C.", "choices": ["x", "y"], "answer": "B"}, f"C.\n\n{LETTERED}"),
        ({"question": "Q?", "sql_context": "CREATE TABLE t"}, "CREATE TABLE t\n\nQ?"),
        ({"question": "Q?", "Passage_Text": "P."}, "P.\n\nQ?"),
        ({"question": "Q?", "documents": ["D."]}, '["D."]\n\nQ?'),
        ({"question": "Q?", "text": "T."}, "T.\n\nQ?"),
        ({"question": "Q?", "input": "12"}, "Q?\n\n12"),
        ({"question": "Q?", "options": {"yes": 1}}, 'Q?\n\n{"yes": 1}'),
    ],
)
def test_a_part_that_is_left_out_is_refused_with_two_lines_that_each_work(read, caplog, row, expected):
    with pytest.raises(InputError) as caught:
        read([row])
    pasted = yaml.safe_load(re.search("template: .*", str(caught.value))[0])
    ignored = yaml.safe_load(re.search(r"ignore_columns=(.*)\.", str(caught.value))[1])
    assert read([row], **pasted)[0].content == expected
    assert read([row], ignore_columns=ignored)[0].content.startswith("Q?")
    assert not caplog.messages


def test_a_part_that_only_a_late_prompt_lacks_is_refused(read):
    with pytest.raises(InputError, match="leave out context"):
        read([{"prompt": "C. Q?", "context": "C."}] * 50 + [{"prompt": "Q?", "context": "C."}])


@pytest.mark.parametrize(
    "columns",
    [
        {"solutions": '["pass"]', "input_output": '{"inputs": []}', "starter_code": "", "picture_num": "0"},
        {"public_tests": {"input": ["1"]}, "incorrect_solutions": ["x"], "input_file": "in.txt", "name": "A"},
        {"question_title": "T", "public_test_cases": "[{}]", "private_test_cases": "eJw", "metadata": "{}"},
        {"code": "pass", "test_list": ["assert f()"], "test_setup_code": "x = 1", "challenge_test_list": []},
        {"canonical_solution": "pass", "test": "def check(f): ...", "entry_point": "f", "function_body": "pass"},
        {"a": 3, "b": 4, "c": 5, "answer": 12},
        {"answer1": "x", "answer2": "y"},
        {"text": "Q? It is 7.", "context_length": 9, "paragraph": 2},
    ],
)
def test_tests_solutions_and_notes_stay_out_of_the_prompt(read, caplog, columns):
    assert read([{"question": "Q?"} | columns])[0].content == "Q?"
    assert not caplog.messages


def test_no_warning_for_a_column_that_is_empty_or_in_the_prompt_already(read, caplog):
    read([{"prompt": "C. Q? A. x B. y", "context": "C.", "options": ["x", "y"], "body": None}])
    assert not caplog.messages


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"problem": "Q", "question": "Q", "answer": "7"}, "7"),
        ({"problem": "Q", "question": "Q ", "solution": "7", "ground_truth": 7}, "7"),
        ({"problem": "Q", "solution": "First, 3 and 4.", "final_answer": "7"}, "7"),
        ({"question": "Q", "solution": ["Worked."], "final_answer": ["7", "8"]}, "7, 8"),
        ({"problem": "Q", "solution": "Worked.", "expected_answer": "7"}, "7"),
        ({"problem": "Q", "answer": "7", "final_answer": "8"}, "7"),
        ({"input": "Q", "target": "7"}, "7"),
        ({"problem": "Q", "solution": "So \\boxed{7}.", "expected_answer": ""}, "7"),
        ({"problem": "Q", "solution": "A proof.", "final_answer": None}, None),
        ({"Input": "Q", "Target": "7", "id": 1}, "7"),
    ],
)
def test_public_layouts(read, row, expected):
    [(content, answer)] = pairs(read([row]))
    assert (content.strip(), answer) == ("Q", expected)


def test_candidates_that_differ_in_any_row_are_ambiguous(read):
    rows = [{"problem": "Q", "question": "Q"}] * 2000 + [{"problem": "Q", "question": "Other"}]
    with pytest.raises(InputError, match="question and problem could each be the prompt"):
        read(rows)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("prompt,kind,expects\nWhat is 2+2?,question,answer\nB,c,d\n", "What is 2+2?"),
        ("prompt,kind,expects\nHello,question,answer\nB,c,d\n", "Hello"),
        ("prompt;a;b\nproblem;solution;answer\nB;c;d\n", "problem"),
        ("question,tag,other\nSay it,prompt,answer\nB,c,d\n", "Say it"),
        ("prompt,kind,expects\nA,b,c\nWhy?,question,answer\n", "A"),
        ("Exported sums,,\nid,question,answer\n1,A,b\n2,B,c\n", "A"),
        ("Sums,v1,Bob\nquestion,answer,Checked?\nA,b,1\nB,c,1\n", "A"),
        ("question,kind\ninput,target\nB,c\n", "input"),
        ("Question;Kind\ninput;target\nB;c\n", "input"),
        ("question,kind\nprompt,answer\nB,c\n", "prompt"),
        ("id,problem,tag\nanswer,question,target\n2,B,c\n", "question"),
        ("question,kind\nA,b\ninput,target\n", "A"),
        ("Prompt\n\nquestion,answer\nA,b\nB,c\n", "A"),
    ],
)
def test_a_data_row_is_not_taken_for_the_header(read, text, first):
    rows = read(text, "train.csv")
    assert (rows[0].content, len(rows)) == (first, 2)
