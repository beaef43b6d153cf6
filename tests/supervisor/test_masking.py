import json
import os

import pytest

from grpo.supervisor import Child
from grpo.supervisor.masking import masked, masked_for_the_model


@pytest.mark.parametrize(
    ("name", "value", "shown", "is_masked"),
    [
        ("HF_TOKEN", "hf_0123456789", "hf_0123456789", True),
        ("PGPASSWORD", 'a "quoted" one', json.dumps('a "quoted" one'), True),
        ("AWS_SECRET_ACCESS_KEY", "abc/def+ghi", "abc%2Fdef%2Bghi", True),
        ("DATABASE_URL", "postgres://me:correct-horse@db/rows", "correct-horse", True),
        ("SIGNING_KEY", "first-line-of-it\nsecond-line-of-it", "second-line-of-it", True),
        ("TOKENIZER_NAME", "some/tokenizer", "some/tokenizer", False),
        ("SOME_TOKEN_FILE", "/runs/some/token", "/runs/some/token", False),
        ("MAX_TOKENS", "4096", "4096", False),
    ],
)
def test_what_looks_secret_is_masked(monkeypatch, name, value, shown, is_masked):
    monkeypatch.setenv(name, value)
    [text] = masked({"lines": [f"It was {shown}."]})["lines"]
    assert (f"[${name}]" in text) == is_masked
    assert (shown in text) != is_masked


def test_keys_are_masked_but_a_password_that_is_a_word_garbles_neither_a_record_nor_a_task(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "0123456789abc")
    monkeypatch.setenv("DB_PASSWORD", "completion")
    value = {"0123456789abc": ("0123456789abc",), "completion": "a completion"}
    assert masked(value) == {"[$SOME_KEY]": ("[$SOME_KEY]",), "completion": "a [$DB_PASSWORD]"}
    assert masked_for_the_model(value) == {"[$SOME_KEY]": ("[$SOME_KEY]",), "completion": "a completion"}


async def test_a_childs_log_has_no_secret_wherever_its_output_is_cut(monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_KEY", "0123456789abc")
    script = 'yes "$SOME_KEY" | head -n 30000 | tr -d "\\n"'
    async with Child.running(["sh", "-c", script], tmp_path / "log", os.environ) as child:
        await child.wait()
    assert (tmp_path / "log").read_text() == "[$SOME_KEY]" * 30000
