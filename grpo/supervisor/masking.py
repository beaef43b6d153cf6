"""Keeps secrets out of text that is logged, stored or sent: those of environment variables, and those of settings."""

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
_WORD = re.compile(r"[A-Za-z_]{1,15}")  # as in POSTGRES_PASSWORD=postgres
_OF_A_SETTING = "[$GRPO_SECRET_"  # a variable that stands for a setting; see config/secrets.py

_of_settings: dict[str, str] = {}  # the names, by secret, for all runs of this process


def also_mask(names: dict[str, str]) -> None:
    """Takes the secrets in a run's settings, each with the name that stands in for it."""
    _of_settings.update(names)


def replacements() -> dict[str, str]:
    """Returns what stands in for each secret, in the spellings that it is likely to have, the longest first."""
    return _replacements(tuple(os.environ.items()), tuple(_of_settings.items()))


@functools.lru_cache(maxsize=2)
def _replacements(environment: tuple[tuple[str, str], ...], of_settings: tuple[tuple[str, str], ...]) -> dict[str, str]:
    of_variables = [(secret, name) for name, value in environment for secret in _secrets_in(name, value)]
    found: dict[str, str] = {}
    for secret, name in [*of_settings, *of_variables]:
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
    return _masked(value, replacements())


def masked_for_the_model(value: Any) -> Any:
    """Masks what the model is about to read, so that it can't repeat a secret, or be trained to.

    That must not garble a task. So it leaves a plain word, and what settings hold, such as a game's `password`.
    """
    of_variables = _replacements(tuple(os.environ.items()), ())
    secrets = {
        secret: name
        for secret, name in of_variables.items()
        if not _WORD.fullmatch(secret) and not name.startswith(_OF_A_SETTING)
    }
    return _masked(value, secrets)


def _masked(value: Any, secrets: dict[str, str]) -> Any:
    def mask(value: Any) -> Any:
        if isinstance(value, dict):
            return {mask_key(key): mask(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(mask, value))
        if type(value) is tuple:  # and no named one, which is a value of ours
            return tuple(map(mask, value))
        if isinstance(value, str):
            for secret, name in secrets.items():
                if secret in value:
                    value = value.replace(secret, name)
        return value

    def mask_key(key: Any) -> Any:
        is_a_fields_name = isinstance(key, str) and _WORD.fullmatch(key)  # records keep those, whatever a password is
        return key if is_a_fields_name else mask(key)

    return mask(value) if secrets else value
