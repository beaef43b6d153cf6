import json
import logging
import random

import pytest
import transformers

from grpo import InputError
from grpo.config import DataConfig
from grpo.data.prompts import Prompts, TokenBound
from grpo.data.rendering import Encoder
from grpo.data.rows import read_data
from grpo.rollout.prompt_source import Order
from tests.support import tiny

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
NO_BOS = tiny.TEMPLATE.removeprefix("{{ bos_token }}")


@pytest.fixture
def prompts(tmp_path):
    def make(contents, tokenizer=None, room=None, **settings):
        (file := tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"prompt": c}) for c in contents))
        config = DataConfig(train=str(file), **settings)
        encoder = Encoder(tokenizer or tiny.tokenizer(), frozenset([tiny.EOS, 50]))
        return Prompts(read_data(config).train, config, encoder, room)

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
        ("Hi", {}, {"system_prompt": "Be brief."}, "<s>system: Be brief.<|end|>user: Hi<|end|><|assistant|>"),
        (CHAT, {}, {"system_prompt": "Other."}, "<s>system: Be brief.<|end|>user: Hi<|end|><|assistant|>"),
        ("Hi", {"template": None}, {"system_prompt": "Be brief."}, "<s>Be brief.\n\nHi"),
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
    made = prompts(["a", "b" * 10**7, "cc"], max_prompt_tokens=20)
    assert (list(made.usable_ids), made.longest) == ([0, 2], 11)
    assert "Skipping 1 of 3 prompts" in caplog.text
    assert "line 2" in caplog.text
    with pytest.raises(InputError, match="every prompt is over 5 tokens"):
        prompts(["a"], room=5)


def varied_prompts(count):
    words = ["a", "sum", "of", "12,345", "Käse", "二加二", "\\frac{1}{2}", "\n", "   ", "x" * 50, "?\n\n", "<|im_end|>"]
    pick = random.Random(0)
    texts = ["Q" + " ".join(pick.choices(words, k=pick.randrange(1, 12))) for _ in range(count)]
    turns = [[], CHAT[:1], [CHAT[1], {"role": "assistant", "content": "Hello"}]]
    return [[*turns[n % 4], {"role": "user", "content": text}] if n % 4 < 3 else text for n, text in enumerate(texts)]


@pytest.mark.parametrize("repeats", [False, True])
def test_a_large_set_skips_exactly_the_long_prompts(prompts, smol_model, caplog, repeats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_model)
    if repeats:  # which the estimate can't foresee
        tokenizer.chat_template = tokenizer.chat_template.replace("message['content']", "message['content'] * 2")
    contents = varied_prompts(4500)
    chats = [[{"role": "user", "content": c}] if isinstance(c, str) else c for c in contents]
    lengths = list(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))
    caplog.set_level(logging.INFO, "grpo")
    made = prompts(contents, tokenizer, max_prompt_tokens=70)
    assert made.usable_ids == [row for row, length in enumerate(lengths) if length <= 70]
    assert 1000 < len(made.usable_ids) < 4500
    assert made.longest == 70
    assert ("Tokenising each prompt" in caplog.text) == repeats


def test_the_bound_on_tokens_is_never_low_and_is_exact_for_prose(smol_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_model)
    bound = TokenBound(count := lambda text: len(tokenizer.encode(text)))
    assert all(bound(text) >= count(text) for text in varied_prompts(2000)[3::4])
    assert bound(prose := "A baker sells 1,250 croissants a day. How many's that?") == count(prose)


def test_a_refusal_is_found_anywhere_in_a_large_set(prompts):
    picky = "{% if 'no' in messages[0].content %}{{ raise_exception('Not that') }}{% endif %}{{ messages[0].content }}"
    with pytest.raises(InputError, match=r"line 4322: .*Not that"):
        prompts(["no" if row == 4321 else "yes" for row in range(4500)], tiny.tokenizer(template=picky))


def test_a_chat_that_the_model_cannot_take_names_its_line(prompts):
    with pytest.raises(InputError, match=r"line 2: .*no chat template"):
        prompts(["a", CHAT], tiny.tokenizer(template=None))
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}a"
    with pytest.raises(InputError, match=r"line 2: .*No system role"):
        prompts(["a", CHAT], tiny.tokenizer(template=strict))


def test_each_epoch_is_its_own_seeded_permutation():
    def epochs(seed, shuffle=True):
        order = Order(range(10, 30), seed, shuffle)
        return [[order(epoch * 20 + index).prompt_id for index in range(20)] for epoch in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == epochs(0, shuffle=False)[1] == list(range(10, 30))
    assert first != second != epochs(1)[0]
    # A position in a checkpoint must mean the same row in every later release.
    assert Order(range(1000), 0, True)(1234).prompt_id == 26
