"""Decodes the tokens of a byte-level tokenizer from a table, which is ten times as fast as the tokenizer itself.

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


class TokenBytes(dict[int, bytes]):
    """Holds the bytes of each token that has occurred so far."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def decode(self, token_ids: list[int]) -> str:
        """Returns what the tokenizer's own `decode` does, with the special tokens."""
        return b"".join(map(self.__getitem__, token_ids)).decode(errors="replace")

    def __missing__(self, token: int) -> bytes:
        name: str = self._backend.id_to_token(token) or ""  # a model may have more tokens than its tokenizer
        try:
            spelled = bytes(map(_BYTE_OF.__getitem__, name))
        except KeyError:  # an added token, whose name is its text
            spelled = name.encode()
        self[token] = spelled
        return spelled
