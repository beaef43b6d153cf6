import json

import pytest
import transformers

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.order import Order
from grpo.data.prompts import Prompts
from grpo.data.rows import read_rows
from tests.support import tiny

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
NO_BOS = tiny.TEMPLATE.removeprefix("{{ bos_token }}")


@pytest.fixture
def prompts(tmp_path):
    def make(contents, tokenizer=None, room=None, **settings):
        (file := tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"prompt": c}) for c in contents))
        config = DataConfig(train=str(file), **settings)
        return Prompts(read_rows(config), config, tokenizer or tiny.tokenizer(), frozenset([tiny.EOS, 50]), room)

    return make


@pytest.mark.parametrize(
    ("content", "tokenizer", "settings", "expected"),
    [
        ("Hi", {}, {}, "<s>user: Hi<|end|><|assistant|>"),
        ("Hi", {"template": NO_BOS}, {}, "<s>user: Hi<|end|><|assistant|>"),
        ("Hi", {"adds_bos": False}, {}, "<s>user: Hi<|end|><|assistant|>"),
        ("Hi", {"template": NO_BOS, "adds_bos": False}, {}, "user: Hi<|end|><|assistant|>"),
        ("Hi", {}, {"chat_template_args": {"mood": "calm"}}, "<s>user: Hi<|end|><|assistant|>calm"),
        (CHAT, {}, {}, "<s>system: Be brief.<|end|>user: Hi<|end|><|assistant|>"),
        ("<s>user: Hi<|end|><|assistant|>", {}, {}, "<s>user: Hi<|end|><|assistant|>"),
        ("Hi", {"template": None}, {}, "<s>Hi"),
        ("<s><s>Hi", {}, {"use_chat_template": False}, "<s>Hi"),
    ],
)
def test_the_template_is_applied_once_with_one_bos(prompts, content, tokenizer, settings, expected):
    tokenizer = tiny.tokenizer(**tokenizer)
    assert tokenizer.decode(prompts([content], tokenizer, **settings)[0].token_ids) == expected


def test_a_real_tokenizer_gives_what_transformers_gives(prompts, smol_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_model)
    expected = tokenizer.apply_chat_template(CHAT[1:], add_generation_prompt=True)["input_ids"]
    made = prompts(["Hi", CHAT[1:], tokenizer.decode(expected)], tokenizer)
    assert [made[row].token_ids for row in range(3)] == [expected] * 3


def test_long_prompts_are_skipped_and_counted(prompts, caplog):
    made = prompts(["a", "b" * 50, "cc"], max_prompt_tokens=20)
    assert (list(made.usable_ids), made.longest) == ([0, 2], 11)
    assert "Skipping 1 of 3 prompts" in caplog.text
    assert "line 2" in caplog.text
    with pytest.raises(InputError, match="every prompt is over 5 tokens"):
        prompts(["a"], room=5)


def test_a_chat_that_the_model_cannot_take_names_its_line(prompts):
    with pytest.raises(InputError, match=r"line 2: is a chat, but the model has no chat template"):
        prompts(["a", CHAT], tiny.tokenizer(template=None))
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}a"
    with pytest.raises(InputError, match=r"line 2: .*No system role"):
        prompts(["a", CHAT], tiny.tokenizer(template=strict))


def test_decoding_leaves_out_a_stop_token_that_is_plain_text(prompts):
    assert prompts(["a"]).decode([40, 50]) == tiny.tokenizer().decode([40])


def test_each_epoch_is_its_own_seeded_permutation():
    def epochs(seed, shuffle=True):
        order = Order(range(10, 30), seed, shuffle)
        return [[order(epoch * 20 + index).prompt_id for index in range(20)] for epoch in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == epochs(0, shuffle=False)[1] == list(range(10, 30))
    assert first != second != epochs(1)[0]
    # A position in a checkpoint must mean the same row in every later release.
    assert Order(range(1000), 0, True)(1234).prompt_id == 26
