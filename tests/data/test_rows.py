import pytest

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.rows import read_rows

CLEAN = '{"prompt": "Café?", "answer": "007", "level": 2}\n{"prompt": "a\u2028b", "answer": 7}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        (file := tmp_path / "train.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(DataConfig(train=str(file), **settings))

    return read


def test_other_columns_reach_the_rewards_as_they_were_typed(read):
    assert [(row.content, row.columns) for row in read(CLEAN).rows] == [
        ("Café?", {"answer": "007", "level": 2}),
        ("a\u2028b", {"answer": 7, "level": None}),
    ]


def test_the_gsm8k_layout(read):
    (row,) = read('{"question": "Two dozen and one?", "answer": "2*12 = <<2*12=24>>24\\n#### 25"}').rows
    assert (row.content, row.columns) == ("Two dozen and one?", {"answer": "25"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n  \n"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    saved = CLEAN.replace("\u2028", "\\u2028").replace("\n", newline).encode(encoding)
    assert read(saved).fingerprint == read(CLEAN).fingerprint != read(CLEAN.replace("7", "8")).fingerprint


def test_columns_by_name_or_in_any_case(read):
    assert read('{"Question": "a", "ANSWER": "b"}').rows[0].columns["answer"] == "b"
    (row,) = read('{"prompt": "x", "q": "a", "gold": "b"}', prompt="q", answer="gold").rows
    assert (row.content, row.columns["answer"]) == ("a", "b")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("\n", {}, "has no rows"),
        (CLEAN + '{"prompt": "cut', {}, "train.jsonl, line 3: not valid JSON"),
        (CLEAN + "[1]", {}, "line 3: is .1., not an object"),
        (CLEAN + '{"answer": 1}', {}, "line 3: `prompt` is missing or empty"),
        (CLEAN + '{"prompt": [{"text": "a"}]}', {}, "line 3: `prompt` is .* list of messages"),
        (CLEAN + '{"prompt": "\\ud83d"}', {}, "line 3: has half of a surrogate pair"),
        (CLEAN + '{"a":' * 100_000, {}, "line 3: is nested"),
        (CLEAN + "x" * 2**25, {}, "line 3: is over the limit of 16 MiB"),
        (CLEAN.encode() + b'{"prompt": "\xe9"}', {}, "line 3: is not UTF-8"),
        ('{"q": "a", "gold": "b"}', {}, "Set data.prompt to one of: q, gold"),
        (CLEAN, {"answer": "answr"}, "data.answer: .* Did you mean answer?"),
        ('{"prompt": "a", "completions": "b"}', {}, "would hide the rewards' argument"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_data_names_its_place(read, content, settings, message):
    with pytest.raises(InputError, match=message):
        read(content, **settings)
