"""Keeps the values of secret-looking environment variables out of text that is logged, stored or sent."""

import functools
import json
import os
import re
import urllib.parse
from typing import Any

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|WEBHOOK)S?(_|\d|$)|(^|_)(AUTH|PASS|PAT|DSN|COOKIE)(_|$)",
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
        is_secret = _SECRET_NAME.search(name) and not _NAMES_A_PLACE.search(name)
        for secret in map(str.strip, value.splitlines() * bool(is_secret) + _PASSWORD_IN_URL.findall(value)):
            if len(secret) >= _SHORTEST:
                quoted = urllib.parse.quote(secret, "", errors="surrogateescape")
                found |= dict.fromkeys((secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quoted), f"[${name}]")
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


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
