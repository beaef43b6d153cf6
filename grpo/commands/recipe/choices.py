"""Holds a config's settings, each with the reason for it, and writes them as YAML with comments."""

import textwrap
from dataclasses import dataclass
from typing import Any

from grpo.config.files import as_yaml

_WIDTH = 100


@dataclass(frozen=True)
class Choice:
    """Holds one setting that `grpo init` has chosen."""

    key: str  # `section.name`, or only a section if that is a list
    value: Any
    why: str


def as_tree(choices: list[Choice]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for choice in choices:
        section, _, name = choice.key.partition(".")
        if name:
            tree[section] = tree.get(section, {}) | {name: choice.value}
        else:
            tree[section] = choice.value
    return tree


def commented_yaml(tree: dict[str, Any], choices: list[Choice]) -> str:
    """Writes the tree. A value gets its choice's reason as a comment, unless the user has set another value."""

    def entry(key: str, value: Any, indent: str) -> str:
        reasons = [choice.why for choice in choices if (choice.key, choice.value) == (key, value)]
        lines = [line for why in reasons for line in textwrap.wrap(_printable(why), _WIDTH)]
        comment = "".join(f"{indent}# {line}\n" for line in lines)
        name = key.rpartition(".")[2]
        return comment + textwrap.indent(as_yaml({name: value}), indent)

    sections = []
    for section, keys in tree.items():
        if isinstance(keys, dict) and keys:
            entries = [entry(f"{section}.{name}", value, "  ") for name, value in keys.items()]
            sections.append(f"{section}:\n" + "".join(entries))
        else:
            sections.append(entry(section, keys, ""))
    return "\n".join(sections)


def _printable(text: str) -> str:
    """A reason may quote the data, and YAML allows no control character, even in a comment."""
    return "".join(character if character.isprintable() else " " for character in text)
