import json

import pytest

from grpo import InputError
from grpo.model.chat_template import with_end_of_turn
from grpo.model.source import Source
from tests.support import templates, tiny

EOS = frozenset({tiny.EOS})


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("qwen2_5_base", ["<|im_end|>"]),
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1", ["<|eot_id|>"]),
        ("gemma3", ["<end_of_turn>"]),
        ("gemma4", ["<turn|>"]),
        ("phi3", ["<|end|>"]),
        ("glm4moe", ["<|user|>"]),  # its turns have no end of their own
        ("gptoss", ["<|return|>"]),  # its <|end|> ends the thinking too
        ("cohere", ["<|END_OF_TURN_TOKEN|>"]),
        ("mistral_v3", []),
    ],
)
def test_generation_stops_where_the_template_ends_a_turn(name, added):
    tokenizer = templates.tokenizer(name)
    stops = with_end_of_turn(tokenizer, EOS)
    assert (tokenizer.convert_ids_to_tokens(sorted(stops - EOS)), stops >= EOS) == (added, True)
    assert with_end_of_turn(tokenizer, stops) == stops


def test_a_template_whose_turns_end_in_plain_text_gets_a_warning(caplog):
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    assert with_end_of_turn(tokenizer, EOS) == EOS
    assert "may write on past its turn" in caplog.text


@pytest.fixture
def base_model(tmp_path):
    tiny.model().save_pretrained(tmp_path / "base")
    tiny.tokenizer(None).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat.jinja", tiny.TEMPLATE.encode()),
        ("saved in Notepad.txt", f"\ufeff{tiny.TEMPLATE}\r\n".encode()),
        ("tokenizer_config.json", json.dumps({"chat_template": tiny.TEMPLATE}).encode()),
    ],
)
def test_a_file_gives_a_base_model_its_template_and_its_stop(base_model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    source = Source.open(base_model, str(tmp_path / name))
    chat = [{"role": "user", "content": "Hi"}]
    assert source.tokenizer.apply_chat_template(chat, tokenize=False) == "<s>user: Hi<|end|>"
    assert (Source.open(base_model).stop_ids, source.stop_ids) == (EOS, {tiny.EOS, tiny.END_OF_TURN})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jinja", b"one\n{% for m in messages %}\n{{ m.content }", "a.jinja, line 3"),
        ("a.jinja", b"Hello", "does not print the messages"),
        ("a.jinja", b"", "can't be used"),
        ("a.jinja", tiny.TEMPLATE.encode("utf-16"), "in UTF-8"),
        ("a.jinja", b"x" * 2**21, "over 1 MiB"),
        ("a.json", b"{}", "chat_template"),
    ],
    ids=range(6),
)
def test_a_bad_template_file(base_model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"^model.chat_template: .*{message}"):
        Source.open(base_model, str(tmp_path / name))
