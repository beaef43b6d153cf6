"""Real models' chat templates, as TRL ships them, each on a tokenizer that has its special tokens."""

import re
from importlib import metadata

from tests.support import tiny

_SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}]")


def tokenizer(name):
    template = metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
    made = tiny.tokenizer(template, adds_bos=False)
    made.add_tokens(sorted(set(_SPECIAL.findall(template))), special_tokens=True)
    return made
