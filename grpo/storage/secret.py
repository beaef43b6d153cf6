"""Provides the token that guards a run's API and servers, and recognizes loopback addresses."""

import contextlib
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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # a name
        return host == "localhost"
