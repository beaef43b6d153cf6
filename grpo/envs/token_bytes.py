"""Decodes the tokens of a byte-level tokenizer from a table, which is several times as fast as the tokenizer itself.

Most models have such a tokenizer: GPT-2's kind, in which each character of a token's name stands for one byte.
"""

from typing import Any

# A byte that is a visible character in Latin-1 stands for itself. The others take the characters from 256 on, in order.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + place): byte for place, byte in enumerate(_INVISIBLE)}


def is_byte_level(backend: Any) -> bool:
    from tokenizers.decoders import ByteLevel

    return isinstance(getattr(backend, "decoder", None), ByteLevel)


class TokenBytes:
    """Holds the bytes of each token that has occurred so far."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._table: list[Any] = []  # by token: its bytes, or None until it occurs

    def decode(self, token_ids: list[int]) -> str:
        """Returns what the tokenizer's own `decode` does, with the special tokens."""
        table = self._table
        try:
            spelled = b"".join(map(table.__getitem__, token_ids))
        except (IndexError, TypeError):  # one of them is new
            spelled = b"".join(map(self._learn, token_ids))
        return spelled.decode(errors="replace")

    def _learn(self, token: int) -> bytes:
        if token >= len(self._table):
            self._table.extend([None] * (token + 1 - len(self._table)))
        spelled: bytes | None = self._table[token]
        if spelled is None:
            spelled = _bytes_of(self._backend.id_to_token(token) or "")  # a model may have more than its tokenizer
            self._table[token] = spelled
        return spelled


def _bytes_of(name: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF.__getitem__, name))
    except KeyError:  # an added token, whose name is its text
        return name.encode()
