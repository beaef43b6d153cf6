"""Two grammars for the tiny tokenizer, what one of them allows, and a plain reader of the stored sets."""

import struct

from tests.support import tiny

STOPS = frozenset({tiny.EOS, tiny.END_OF_TURN})
CHOICES = 'start: "up" | "upper" | "é"'
SCHEMA = """start: %json {
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 19}},
    "type": "object", "required": ["n"], "additionalProperties": false, "x-guidance": {"whitespace_flexible": false}
}"""
_TOKENIZER = tiny.tokenizer(adds_bos=False)


def text_of(completion):
    return _TOKENIZER.decode(completion.token_ids, skip_special_tokens=True)


def after_a_choice(tokens):
    """The tokens that CHOICES allows after these."""
    replies = [[*_TOKENIZER.encode(choice), stop] for choice in ("up", "upper", "é") for stop in STOPS]
    return {reply[len(tokens)] for reply in replies if reply[: len(tokens)] == tokens}


def allowed_sets(completion):
    return [_ids_in(stored) for stored in completion.arrays["allowed"]]


def _ids_in(stored):
    if stored.startswith(b"i"):
        return {token for (token,) in struct.iter_unpack("i", stored[1:])}
    bits = int.from_bytes(stored[1:], "little")
    return {token for token in range(bits.bit_length()) if bits >> token & 1}
