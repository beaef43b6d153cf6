"""Finds the secrets in a config's tree, and keeps them out of the config that a run saves.

There a secret is written `[$NAME]`. When a config is read, the environment variable of that name is put in its place.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from grpo.config import Section, Trait, traits_of

Key = tuple[str, ...]

PLACEHOLDER = re.compile(r"\[\$([A-Z0-9_]*(?:KEY|TOKEN|SECRET|PASS|WEBHOOK)[A-Z0-9_]*)]")
MAY_HOLD_SECRETS = {
    name
    for section in Section.__subclasses__()
    for name, field in section.model_fields.items()
    if Trait.SECRET in traits_of(field)
}

_OUR_VARIABLES = "GRPO_SECRET_"  # begins the name for a secret that no variable holds
_SHORTEST = 8  # a shorter value would also match ordinary words and numbers
_PASSWORD_IN_URL = re.compile(r"://[^/@:\s]*:([^/@\s]+)@")
_SECRET_LABEL = re.compile(
    r"((api|access|secret|private)[-_]?key|(api|access|auth|bearer|hf)[-_]?token|secret|password|passwd|passphrase"
    r"|credentials?|authorization|cookie)$",
    re.IGNORECASE,
)
_DOUBTFUL_LABEL = re.compile(r"(key|token|auth|sig|signature)$", re.IGNORECASE)  # as in answer_key or stop_token
_CODE = re.compile(r"[\w+/=.%-]+")
_WORDS = re.compile(r"[A-Za-z_.]{1,24}\d?")
_LABELLED = re.compile(r"""(?=(?<![\w-])([\w-]+)["']?(?:=|: *| +)["']?(?:Bearer |Basic )?([^\s&"';,]+))""")
_WELL_KNOWN = re.compile(r"\b(?:sk-|hf_|ghp_|xox[a-z]-)[\w-]{20,}")
_RANDOM = re.compile(r"(?<=/)(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")  # as a part of a URL


def secrets_in(tree: dict[str, Any]) -> dict[str, str]:
    """Returns each secret that the settings hold, with the name of a variable for it."""
    names: dict[str, str] = {}
    for key, label, text in _texts(tree):
        if MAY_HOLD_SECRETS.intersection(key):
            for secret in _secrets_of(label, text):
                if len(secret) >= _SHORTEST and not PLACEHOLDER.search(secret):
                    names.setdefault(secret, _name_for(secret, key, names.values()))
    return names


def without_secrets(tree: dict[str, Any], others: Collection[str]) -> dict[str, Any]:
    """Returns the tree with a placeholder for each of its secrets, and for the `others` wherever they stand."""
    names = secrets_in(tree)
    for key, _, text in _texts(tree):
        for secret in others:
            if secret in text:
                names.setdefault(secret, _name_for(secret, key, names.values()))
    if not names:
        return tree
    any_secret = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return dict(_with_texts(tree, lambda text: any_secret.sub(lambda found: f"[${names[found[0]]}]", text)))


def with_secrets(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the tree with the variables' values in place of the placeholders. That of an unset variable stays."""

    def fill(text: str) -> str:
        return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], found[0]), text)

    return dict(_with_texts(tree, fill))


def missing_secrets(tree: dict[str, Any]) -> Iterator[str]:
    """Yields a message for each placeholder that is left. A run can do without its webhook."""
    for key, _, text in _texts(tree):
        for name in PLACEHOLDER.findall(text):
            if key != ("service", "webhook") and name not in os.environ:
                yield f"{'.'.join(key)}: holds a secret, which a run does not save. Put it in the variable {name}."


def _secrets_of(label: str, text: str) -> Iterator[str]:
    """Takes a setting's text, and the key or the flag that it follows."""
    if "webhook" in label.lower() and "://" in text:
        yield text
        return
    whole = (label, re.sub("^(Bearer|Basic) ", "", text))
    for name, value in [whole, *_labelled_in(text)]:
        if _is_secret(name, value):
            yield value
    yield from _PASSWORD_IN_URL.findall(text)
    yield from _WELL_KNOWN.findall(text)
    if text.startswith(("http://", "https://")):
        path = text.split("/", 3)[3:]
        yield from _RANDOM.findall("/".join(["", *path]))


def _labelled_in(text: str) -> Iterator[tuple[str, str]]:
    """Yields the name and the value of each NAME=VALUE, `Name: value` and `--flag value` in the text."""
    for found in _LABELLED.finditer(text):
        name, value = found.groups()
        follows_a_blank = text[found.end(1)] == " "
        if name.startswith("-") or not follows_a_blank:
            yield name, value


def _is_secret(label: str, value: str) -> bool:
    if value.startswith("$") or (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110 (Path may raise)
        return False  # it says where the secret is
    if _SECRET_LABEL.search(label):
        return True
    return bool(_DOUBTFUL_LABEL.search(label) and _CODE.fullmatch(value) and not _WORDS.fullmatch(value))


def _name_for(secret: str, key: Key, taken: Collection[str]) -> str:
    """Returns the variable that holds the secret, or else a new name, after the setting."""
    for name, value in sorted(os.environ.items()):
        if value == secret and PLACEHOLDER.fullmatch(f"[${name}]"):
            return name
    name = _OUR_VARIABLES + re.sub("[^A-Z0-9]", "_", "_".join(key).upper())
    while name in taken:
        name += "_2"
    return name


def _texts(value: Any, key: Key = (), label: str = "") -> Iterator[tuple[Key, str, str]]:
    """Yields each text of the tree, with its key and its label: its own name, or in a command the flag before it."""
    if isinstance(value, str):
        yield key, label, value
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts(inner, (*key, str(name)), str(name))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            before = value[index - 1] if index else None
            follows_a_flag = isinstance(before, str) and re.fullmatch(r"-[\w-]+", before)
            yield from _texts(inner, (*key, str(index)), str(before) if follows_a_flag else label)


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _with_texts(inner, change) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_texts(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
