import random

import pytest
import tokenizers
import transformers

from grpo.envs.decoding import Decoder
from grpo.envs.token_bytes import TokenBytes, is_byte_level
from grpo.rewards import math_answer
from grpo.rewards.thinking import MARKERS
from grpo.types import Completion
from tests.support import tiny


def decoded(prompt, reply, specials=(), reply_start=""):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(specials), special_tokens=True)
    prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply))
    completion = Completion(prompt_ids, ids, [0.0] * len(ids), "stop", 0)
    return Decoder(tokenizer, frozenset({tiny.END_OF_TURN, 50}))(completion, reply_start)


def score(text):
    return math_answer(completions=[text], answer=["7"])[0]


def test_special_tokens_and_the_stop_are_left_out():
    assert decoded("Q", "<s>a<|assistant|> .b<|end|>") == "a .b"
    assert decoded("Q", "ab" + tiny.tokenizer().decode([50])) == "ab"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(("opening", "closing"), MARKERS)
def test_thinking_is_never_graded_as_the_answer(opening, closing, special):
    specials = [opening, closing] if special else []
    assert decoded("Q", f"{opening}7{closing}8<|end|>", specials) == f"{opening}7{closing}8"
    assert score(decoded("Q", f"{opening}It is 7.<|end|>", specials)) == 0
    assert score(decoded(f"Q{opening}\n", "It is 7.<|end|>", specials)) == 0
    assert score(decoded(f"Q{opening}\n", f"8?{closing}It is 7.<|end|>", specials)) == 1
    assert decoded(f"Q{opening}\n{closing}\n", "It is 7.<|end|>", specials) == "It is 7."


def test_a_continued_reply_is_whole():
    assert decoded("Q def f():\n", "  pass<|end|>", reply_start="def f():\n") == "def f():\n  pass"
    assert decoded("Q It is", " 7<|end|>", reply_start="It is ") == "It is 7"  # the template trimmed the space


def test_a_continued_reply_keeps_the_space_that_sentencepiece_drops():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁Step": 0, "▁1": 1, "▁2": 2}))
    backend.decoder = tokenizers.decoders.Metaspace()
    decoder = Decoder(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), frozenset())
    assert decoder(Completion([0, 1], [2], [0.0], "length", 0), "Step 1") == "Step 1 2"


def test_the_table_of_bytes_decodes_any_tokens_as_the_tokenizer_does():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["ĠcafÃ©", "two words", "é", "<思考>", "\n\n"])
    backend = tokenizer.backend_tokenizer
    assert is_byte_level(backend)
    table = TokenBytes(backend)
    chance = random.Random(0)
    texts = [tokenizer.encode("naïve 思考 🙂\t\x00\xad")]
    with_broken_characters = [chance.choices(range(len(tokenizer) + 3), k=40) for _ in range(500)]
    for token_ids in texts + with_broken_characters:
        assert table.decode(token_ids) == backend.decode(token_ids, skip_special_tokens=False)
