import datetime
import decimal
import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.compressed_list import CompressedList
from grpo.data.demonstrations import Demonstrations
from grpo.data.rows import read_data
from grpo.data.spill import Spill
from tests.data.samples import pairs, save

TYPED = ["007", "1.10", "1e5", "NA", "null", "nan", "TRUE", "2024-01-02", "1/2", "1,000", "9" * 30]
RECORDS = [{"prompt": f'Café, "{n}";\n\tor\u2028not?', "answer": answer} for n, answer in enumerate(TYPED)]
JSONL = '{"prompt": "Café, or not?", "answer": "007"}\n{"prompt": "a\\nb", "answer": "NA"}\n'
CSV = 'prompt,answer\n"Café, or not?",007\n"a\nb",NA\n'
CLEAN = [("Café, or not?", "007"), ("a\nb", "NA")]
ARRAY = f"[{JSONL.replace('}', '},', 1)}]"


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "csv", "tsv", "jsonl.gz", "json.gz", "csv.gz"])
def test_every_type_keeps_the_text_that_was_typed(read, kind):
    rows = read(RECORDS, f"train.{kind}")
    assert pairs(rows) == [(record["prompt"], record["answer"]) for record in RECORDS]
    assert rows.fingerprint == read(RECORDS).fingerprint != read(RECORDS[::-1]).fingerprint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding):
    for name, text in [("a.jsonl", JSONL), ("a.JSON", ARRAY), ("a.csv", CSV), ("a.csv.gz", CSV)]:
        for newline in ("\r\n", "\r"):
            assert pairs(read(text.replace("\n", newline).encode(encoding), name)) == CLEAN


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Janet\u2019s œufs coûtent £5 à Málaga, señor: ½ × 3°"),  # noqa: RUF001
        ("cp1250", "Kolik je dvě a dvě? Příliš žluťoučký kůň"),
        ("cp1251", "Сколько будет два плюс два?"),
        ("gbk", "二加二等于多少"),
        ("cp932", "二足す二はいくつですか"),
    ],
)
def test_after_much_plain_text_utf_8_is_read_and_a_code_page_is_refused(read, encoding, text):
    prompts = [*["plain " * 200] * 100, text]
    table = "\r\n".join(["prompt", *prompts])
    lines = "\n" + "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    for name, content in [("a.csv", table), ("a.csv.gz", table), ("a.jsonl", lines), ("a.json", lines)]:
        assert read(content.encode(), name)[100].content == text
        with pytest.raises(InputError, match=f"{name}, line 102: is not UTF-8.*code page.*CSV UTF-8.*iconv"):
            read(content.encode(encoding), name)


def test_plain_text_in_a_code_page_is_read(read):
    assert pairs(read("prompt,answer\r\n2 + 2,4\r\n".encode("cp1252"), "a.csv")) == [("2 + 2", "4")]


def test_a_stray_byte_in_a_demonstration_names_its_line(tmp_path):
    content = "prompt,completion\nCafé?,Yes\n".encode() + b"Th\xe9?,No\n"
    with pytest.raises(InputError, match=r"line 3: .*UTF-8.*0xE9"):
        Demonstrations(save(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Problem\nExported, 2 rows,,\n\n PROMPT ,Answer ,\n"Café, or not?",007,\n,,\n  \n"a\nb", NA ,\n'),
        ("a.csv", f"Problem,Arithmetic\n{CSV}"),
        ("a.csv", 'sep=;\nprompt;answer\nCafe\u0301, or not?;007\n"a\nb";NA'),
        ("a.csv", '```csv\nanswer|prompt\n007|Café, or not?\nNA| "a\nb"\n```'),
        ("a.csv", ',prompt,answer\n0,"Café, or not?",007\n1,"a\nb",NA\n'),
        ("a.txt", 'prompt\tanswer\nCafé, or not?\t007\n"a\nb"\tNA\n'),
        ("a.jsonl", "// a note\n\n" + JSONL.replace("}\n", "},\n  \n{}\n\ufeff")),
        ("a.jsonl", JSONL.replace("prompt", "Prompt ", 1).replace("answer", "ANSWER", 1)),
        ("a.jsonl", ARRAY),
        ("a.jsonl", JSONL.replace("{", "{\n")),
        ("a.json", JSONL),
        ("a.json", f'{{"version": 1, "data": {ARRAY}}}'),
        ("a.json", '{"prompt": ["Café, or not?", "a\\nb"], "answer": ["007", "NA"]}'),
        ("a.json", '{"prompt": {"0": "Café, or not?", "1": "a\\nb"}, "answer": {"0": "007", "1": "NA"}}'),
    ],
)
def test_untidy_files_read_like_clean_ones(read, name, text):
    rows = read(text, name)
    assert pairs(rows) == CLEAN
    assert rows.fingerprint == read(JSONL).fingerprint or "\u0301" in text


def test_commas_and_quotes_are_text_where_they_cannot_be_anything_else(read):
    assert pairs(read('prompt\nOne, two\n"Three" he said', "a.csv")) == [("One, two", None), ('"Three" he said', None)]
    assert pairs(read('prompt\tanswer\n"Hi" he said\t"a"', "a.tsv")) == [('"Hi" he said', '"a"')]
    assert pairs(read('prompt,answer\n"  if a:\n    b ",c', "a.csv")) == [("  if a:\n    b ", "c")]


def test_a_row_that_holds_a_columns_name_is_no_header(read):
    prompts = ["first", "Define: question, problem", "Read it, answer, then stop", "yes,no,answer", "last"]
    assert [row.content for row in read("\n".join(["prompt", *prompts]), "a.csv")] == prompts
    assert pairs(read('problem,label\n"Parse:\nquestion,answer\nnow",1', "a.csv")) == [
        ("Parse:\nquestion,answer\nnow", None)
    ]


def test_a_title_may_be_a_columns_name(read):
    assert pairs(read('Question\nprompt,tests\n"Write f\nthat adds",assert f', "a.csv")) == [
        ("Write f\nthat adds", None)
    ]


def test_json_values_keep_their_types(read):
    columns = {"answer": 10**30, "tests": [{"in": [1.5, None, True]}]}
    assert read([{"prompt": "a", **columns}])[0].columns == columns
    assert pairs(read('{"messages": [{"role": "user", "content": "a"}]}', "one.json")) == [
        ([{"role": "user", "content": "a"}], None)
    ]


def test_parquet_values_are_plain(tmp_path):
    table = {
        "prompt": pa.array(["a", "b"]).dictionary_encode(),
        "answer": [decimal.Decimal("1.10"), None],
        "count": [2**60 + 1, None],
        "info": [{"day": datetime.date(2024, 1, 2)}, None],
        "tags": pa.array([[(5, 1)], []], pa.map_(pa.int8(), pa.int8())),
    }
    pq.write_table(pa.table(table), file := tmp_path / "a.parquet")
    assert [json.dumps(row.columns) for row in read_data(DataConfig(train=str(file))).train] == [
        '{"answer": "1.10", "count": 1152921504606846977, "info": {"day": "2024-01-02"}, "tags": {"5": 1}}',
        '{"answer": null, "count": null, "info": null, "tags": {}}',
    ]


def nested(levels):
    return '{"prompt": "a", "deep": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


def test_the_deepest_row_is_read(read):
    assert len(read(nested(64))) == 1


BAD = {
    "a.jsonl: has no rows": "\n",
    "a.csv: has no rows": "prompt,answer\n",
    "a.json: has no rows": "[]",
    "a.jsonl, line 3: not valid JSON: Unterminated string": JSONL + '{"prompt": "cut',
    "a.jsonl, line 1: not valid JSON: (a comma before the }|Illegal trailing comma)": '{"prompt": "a", }',
    "a.json, line 3: not valid JSON": f"[{JSONL}{{'prompt': 1}}]",
    "a.json: .*line 2.*no closing": ARRAY[:-1],
    "a.json, line 3: `prompt` is missing": f'[{JSONL}{{"answer": 1}}]',
    "a.jsonl, line 3: is .1., not an object": JSONL + "[1]",
    "a.jsonl, line 3: .*surrogate pair": JSONL + '{"prompt": "\\ud83d"}',
    "a.csv, line 5: is not UTF-8": CSV.encode() + b"a,\xe9",
    "a.csv, line 1: is not UTF-8": b"prompt,r\xe9ponse\na,b",
    "a.csv: is not text": CSV.encode("utf-16")[:-1],
    "a.jsonl, line 3: .*nested.* 64": JSONL + nested(65),
    "a.json, line 3: .*nested.* 64": JSONL + nested(100_000),
    "a.jsonl, line 1: .*digits": '{"a": ' + "1" * 5000 + "}",
    "a.jsonl, line 1: .*1,000 columns": [dict.fromkeys(map(str, range(1001)), 1)],
    "a.csv, line 5: .*3 cells.*header .line 1.* 2": CSV + "one, two,3",
    "a.csv, line 5: has 1 cells": CSV + "one\ntwo,3",
    "a.csv, line 5: has a stray quote": CSV + '"open,3\nnext,4\n',
    "a.csv, line 1: the header has `answer` twice": "prompt,answer,answer\na,b,c",
    "a.csv: .*data.prompt.*q, gold": "Title\nq;gold\na, b, c;d",
    "a.parquet, row 1 .from 0.: `prompt` is missing": [{"prompt": "a", "answer": 1}, {"answer": 2}],
    "a.parquet: can't be read as Parquet": "version https://git-lfs",
    "a.jsonl: is cut short or damaged": gzip.compress(JSONL.encode())[:-12],
    "a.xlsx: .*no type": "PK",
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data_names_its_place(read, message):
    with pytest.raises(InputError, match=message):
        read(BAD[message], message.replace(":", ",").partition(",")[0])


@pytest.mark.parametrize(("kind", "place"), [("jsonl", "line 2"), ("json", "line 5"), ("parquet", "row 1")])
def test_a_row_over_the_limit_is_refused(read, kind, place):
    with pytest.raises(InputError, match=f"{place}.*over the limit of 16 MiB"):
        read([{"prompt": "a"}, {"prompt": "x" * 2**24 + "y"}, {"prompt": "b"}], f"a.{kind}")


def test_a_compressed_list_finds_each_value_in_its_blocks_and_its_tail():
    values = [{"n": n, "text": os.urandom(n % 2000).hex()} for n in range(1500)]
    store = CompressedList(Spill())
    for value in values:
        store.append(value)
    assert list(store) == values
    assert [store[n] for n in range(0, len(store), 7)] + [store[1499]] == values[::7] + values[-1:]
