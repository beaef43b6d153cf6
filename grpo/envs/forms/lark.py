"""Writes a grammar in llguidance's dialect of Lark.

Each method returns an expression, and expressions that are joined by spaces follow each other.
llguidance splits text into lexemes greedily and never goes back, so free text is one lexeme together with what ends it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# With free whitespace, a model that does not know what to write next can write spaces up to its limit.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SPACE_IN_JSON = re.compile(r'(?<="[:,]) ')


class BadForm(Exception):
    """Says why replies can't be held to a form."""


class Lark:
    """Collects the rules of one grammar."""

    def __init__(self, special_ids: dict[str, int], lenient: bool) -> None:
        """Takes the tokens that llguidance matches only by their id, and never as text."""
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._json_options = _JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
        self._names: dict[str, str] = {}  # of the rules and the lexemes, by their expressions

    def grammar(self, start: str) -> str:
        rules = [f"{name}: {expression}" for expression, name in self._names.items()]
        return "\n".join([f"start: {start}", *rules])

    def rule(self, expression: str) -> str:
        """Names an expression, so that it is written once however often it is used."""
        return self._names.setdefault(expression, f"rule{len(self._names)}")

    def literal(self, text: str) -> str:
        """Matches a part of a chat template. Special tokens are those tokens, and any JSON may be compact."""
        pieces = filter(None, self._special.split(text))
        return " ".join(map(self._piece, pieces)) or quoted("")

    def json(self, schema: dict[str, Any]) -> str:
        self.refuse_special_tokens(_fixed_texts(schema))
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': self._json_options})}")

    def text_without(self, marker: str, shape: str = ANY_TEXT) -> str:
        """Matches text that has the shape, and does not spell the marker."""
        return self.lexeme(f"{shape} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")

    def text_until(self, ending: str, shape: str = ANY_TEXT) -> str:
        """Matches text that has the shape, and then the ending."""
        text = self.text_without(ending.strip(), shape)
        plain_start = self._special.split(ending)[0]
        return f"{self.lexeme(f'{text} {quoted(plain_start)}')} {self.literal(ending.removeprefix(plain_start))}"

    def refuse_special_tokens(self, texts: Iterable[str]) -> None:
        """Refuses texts that a reply would have to spell. llguidance would force the token, and then not accept it."""
        for text in texts:
            if token := self._special.search(text):
                raise BadForm(f"A reply can't spell {token[0]}, which is one of the model's own tokens")

    def lexeme(self, expression: str) -> str:
        return self._names.setdefault(f"({expression})", f"LEXEME{len(self._names)}")

    def _piece(self, text: str) -> str:
        if text in self._special_ids:
            return f"<[{self._special_ids[text]}]>"
        return ' " "? '.join(map(quoted, _SPACE_IN_JSON.split(text)))


def _fixed_texts(schema: Any) -> Iterator[str]:
    """Yields the values that a schema spells out, as JSON."""
    if isinstance(schema, dict):
        yield from (json.dumps(schema[key], ensure_ascii=False) for key in ("const", "enum") if key in schema)
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from _fixed_texts(part)


def quoted(text: str) -> str:
    """Matches the text, spelled with ordinary tokens."""
    return json.dumps(text, ensure_ascii=False)


def either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"
