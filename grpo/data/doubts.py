"""Decides what becomes of a doubt: data that would train wrongly as it is read, where only the user knows the cure."""

import logging
from collections.abc import Callable

from grpo.errors import InputError

log = logging.getLogger(__name__)

OnDoubt = Callable[[str], None]  # takes a message that names the cause and the line to add


def refuse(message: str) -> None:
    raise InputError(message)


def go_on(message: str) -> None:
    """Lets a run that has a checkpoint keep the prompts that it has been trained on."""
    log.warning("%s\nThis run goes on as it began, but a new one would be refused.", message)
