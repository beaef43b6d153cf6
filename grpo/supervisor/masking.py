"""Keeps the values of secret-looking environment variables out of text that is logged, stored or sent."""

import functools
import json
import os
import re
import urllib.parse
from typing import Any

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|WEBHOOK)S?(_|\d|$)|(^|_)(AUTH|PASS|PAT|DSN|COOKIE|JWT)(_|$)",
    re.IGNORECASE,
)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/@:\s]*:([^/@\s]+)@")
_SHORTEST = 8  # a shorter value would also match ordinary words and numbers


def replacements() -> dict[str, str]:
    """Returns what stands in for each secret, in the spellings that it is likely to have, the longest first."""
    return _replacements(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _replacements(environment: tuple[tuple[str, str], ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in environment:
        for secret in _secrets_in(name, value):
            for spelling in _spellings(secret):
                found[spelling] = f"[${name}]"
    longest_first = sorted(found, key=len, reverse=True)
    return {spelling: found[spelling] for spelling in longest_first}


def may_hold_a_secret(name: str, value: str) -> bool:
    """Says whether a variable is to be kept from confined code. A small number, as in MAX_TOKENS, is a setting."""
    is_a_setting = value.isdigit() and len(value) < _SHORTEST
    return bool(_PASSWORD_IN_URL.search(value) or (_SECRET_NAME.search(name) and not is_a_setting))


def _secrets_in(name: str, value: str) -> list[str]:
    """Returns each line of a variable whose name looks secret, and the password of a URL in any variable."""
    is_secret = _SECRET_NAME.search(name) and not _NAMES_A_PLACE.search(name)
    lines = value.splitlines() if is_secret else []
    candidates = [text.strip() for text in lines + _PASSWORD_IN_URL.findall(value)]
    return [text for text in candidates if len(text) >= _SHORTEST]


def _spellings(secret: str) -> list[str]:
    in_python = repr(secret)[1:-1]
    in_json = json.dumps(secret)[1:-1]
    in_a_url = urllib.parse.quote(secret, "", errors="surrogateescape")
    return [secret, in_python, in_json, in_a_url]


def masked(value: Any) -> Any:
    """Returns the text, or the JSON value, with each secret replaced by its variable's name."""
    secrets = replacements()

    def mask(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mask(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(mask, value))
        if isinstance(value, str):
            for secret, name in secrets.items():
                value = value.replace(secret, name)
        return value

    return mask(value) if secrets else value
