"""Counts the tokens that the rows' images add to their prompts, from their sizes alone."""

import io
import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from grpo.data.record import BadRow
from grpo.data.rows import Rows
from grpo.errors import InputError
from grpo.images import images_in
from grpo.images.decoding import BadImage, size_of

if TYPE_CHECKING:
    from grpo.model.vision import Vision

log = logging.getLogger(__name__)

SAMPLED_ROWS = 32  # of those whose images are in a large Parquet file or behind URLs
_USUAL_SIZE = (1024, 1024)
_SLACK = 8  # tokens that the estimate for one image may be short by


class ImageTokens:
    """Estimates how many tokens each row's images add, and how many to reserve for images that are not read yet."""

    def __init__(self, rows: Rows, vision: "Vision") -> None:
        self.known = np.zeros(len(rows), np.int64)  # for each row, or 0 if its images have not been read
        self.reserve = 0  # how many more tokens a prompt may turn out to have
        unread: list[int] = []
        prompt_id = 0
        try:
            for index, (prompt_id, shown) in enumerate(rows.contents(rows.ids)):
                sizes: list[Any] = [] if shown.is_on_disk else [ref.size for ref in images_in(shown.content)]
                if shown.is_on_disk or None in sizes:
                    unread.append(prompt_id)
                else:
                    self.known[index] = sum(vision.estimate_tokens(size) - 1 for size in sizes)
                    self.reserve = max(self.reserve, _SLACK * len(sizes))
            for prompt_id in unread[:SAMPLED_ROWS]:
                sizes = [size_of(io.BytesIO(image.data)) for image in images_in(rows[prompt_id].content)]
                tokens = sum(map(vision.estimate_tokens, sizes or [_USUAL_SIZE]))
                self.reserve = max(self.reserve, 2 * tokens + _SLACK)
        except (BadRow, BadImage) as problem:
            raise InputError(f"{rows.location(prompt_id)}: {problem}.") from None
        if len(unread) > SAMPLED_ROWS:
            message = "%s: the images of %s rows are read only when their turn comes. `grpo check` reads them all."
            log.info(message, rows.name, f"{len(unread) - SAMPLED_ROWS:,}")
