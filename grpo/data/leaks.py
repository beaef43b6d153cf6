"""Keeps the prompts that are evaluated on out of training."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from grpo.data.images import IMAGE_PLACE
from grpo.errors import InputError
from grpo.images import MARK
from grpo.types import Chat

if TYPE_CHECKING:
    from grpo.data.rows import Rows

log = logging.getLogger(__name__)


class Evaluated:
    """Finds the few evaluation sets that may repeat a task's rows, so that a large mix need not compare every pair."""

    def __init__(self, evals: dict[str, "Rows"]) -> None:
        self._sets = list(evals.items())
        wordings = [rows.wordings for rows in evals.values()]
        self._wordings = np.concatenate([np.zeros(0, np.uint64), *wordings])
        self._set_of_each = np.repeat(np.arange(len(wordings)), [len(of_set) for of_set in wordings])

    def sets_with_a_wording_of(self, train: "Rows") -> dict[str, "Rows"]:
        numbers = np.unique(self._set_of_each[np.isin(self._wordings, train.wordings)])
        return dict(self._sets[number] for number in numbers.tolist())


def without_evaluated(train: "Rows", evals: dict[str, "Rows"]) -> "Rows":
    """Withholds each training row that has the text and the images of a row in one of the evaluation sets."""
    kept = train
    for name, evaluated in evals.items():
        repeated = _repeated(train, evaluated)
        if len(repeated) == len(train):
            message = "The evaluation set %s has every prompt of %s, so its score is that of the training set."
            log.warning(message + " For one on unseen prompts, use data.holdout.", name, train.name)
        elif len(repeated):
            message = "Leaving %s rows out of training, as the evaluation set %s has their prompts (the first: %s)."
            log.info(message, f"{len(repeated):,}", name, train.location(int(repeated[0])))
            kept = kept.withholding(repeated)
    if not len(kept):
        raise InputError(
            f"data.eval: the sets {', '.join(evals)} have all prompts of {train.name} between them, "
            "which leaves none to train on. Evaluate on fewer."
        )
    return kept


def evaluated_texts(evals: dict[str, "Rows"]) -> Callable[[Chat], bool]:
    """Returns a test of whether a chat without images begins with an evaluated prompt, with or without a system's."""
    known = {wording for rows in evals.values() if not rows.has_images for wording in rows.wordings.tolist()}

    def is_evaluated(chat: Chat) -> bool:
        opening = list(itertools.takewhile(lambda message: message["role"] != "assistant", chat))
        without_system = [message for message in opening if message["role"] != "system"]
        hashes = (short_hash(wording_of("", messages)) for messages in (opening, without_system))
        return any(int.from_bytes(hashed, "little") in known for hashed in hashes)

    return is_evaluated


def short_hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def wording_of(system: str, content: str | Chat) -> bytes:
    """Returns a prompt's text in one form, however it is spaced, stored, or marked with the places of images."""
    chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
    texts = [system, *(message["content"] + str(message.get("tool_calls", "")) for message in chat)]
    text = " ".join(texts).replace(MARK, " ").replace(IMAGE_PLACE, " ")
    return " ".join(text.split()).encode(errors="replace")


def _repeated(train: "Rows", evaluated: "Rows") -> NDArray[np.int64]:
    """Returns the ids of those training rows. Images are compared only where the text is equal."""
    suspects = _with_a_wording_of(train, evaluated)
    if train.has_images or evaluated.has_images:
        originals = _with_a_wording_of(evaluated, train)
        for is_exact in (False, True):  # the first pass reads no whole file
            known = set(_identities(evaluated, originals, is_exact))
            identities = zip(suspects.items(), _identities(train, suspects, is_exact), strict=True)
            suspects = dict(suspect for suspect, identity in identities if identity in known)
    return np.array(list(suspects), np.int64)


def _with_a_wording_of(rows: "Rows", others: "Rows") -> dict[int, int]:
    """Returns the wordings that the others have too, by the id of their row."""
    wordings = rows.wordings
    shared = np.flatnonzero(np.isin(wordings, others.wordings))
    return dict(zip(rows.ids[shared].tolist(), wordings[shared].tolist(), strict=True))


def _identities(rows: "Rows", wordings: dict[int, int], is_exact: bool) -> Iterable[object]:
    return ((wording, rows.image_keys(prompt_id, is_exact)) for prompt_id, wording in wordings.items())
