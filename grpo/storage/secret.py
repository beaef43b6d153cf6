"""Provides the token that guards a run's API and servers, and recognizes loopback addresses."""

import contextlib
import hmac
import ipaddress
import os
import secrets
import tempfile
from pathlib import Path

from grpo.errors import InputError
from grpo.storage.paths import RunPaths


def run_token(run_dir: Path) -> str:
    """Returns the run's token. The first node to ask creates it, and it stays, so a new learner can reuse servers."""
    path = RunPaths(run_dir).token
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=run_dir, prefix=".token-") as file:  # mode 600
                file.write(secrets.token_urlsafe(32))
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):  # another node was faster
                    path.hardlink_to(file.name)
        token = path.read_text(encoding="ascii", errors="ignore").strip()
    except OSError as error:
        raise InputError(f"{path}: can't be used: {error.strerror}. Run as the folder's owner.") from None
    if len(token) < 16:
        raise InputError(f"{path}: is too short to be a secret. Remove it, and a new one is made.")
    return token


def reading_token(token: str) -> str:
    """Returns the token for links, which end up in logs and browsers. It allows no command, and opens no server."""
    return hmac.digest(token.encode(), b"reading", "sha256").hex()[:32]


def link_query(token: str) -> str:
    """Returns what makes a link of a dashboard's address."""
    return f"/?token={reading_token(token)}"


def own_token(run_dir: Path) -> str | None:
    """Returns the run's token if it has one that this user may read. It writes nothing."""
    return run_token(run_dir) if os.access(RunPaths(run_dir).token, os.R_OK) else None


def link_to(run_dir: Path, url: str | None) -> str | None:
    """Returns the link to a live run's dashboard. Only the run's owner gets it with a token."""
    token = own_token(run_dir)
    return url + link_query(token) if url and token else url


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # a name
        return host == "localhost"
