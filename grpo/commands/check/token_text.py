"""Shows tokens as text for a person to read."""

import itertools

from grpo.errors import shorten
from grpo.images import ImageToken
from grpo.model.source import Source
from grpo.types import TrainingSample


def readable(token_ids: list[int], source: Source) -> str:
    """Returns the text with its special tokens, and with a count in place of each image's tokens."""
    pieces = []
    for is_image, run in itertools.groupby(token_ids, lambda t: isinstance(t, ImageToken)):
        ids = list(run)
        pieces.append(f"[{len(ids)} image tokens]" if is_image else str(source.tokenizer.decode(ids)))
    return "".join(pieces)


def marked(sample: TrainingSample, source: Source) -> str:
    """Returns the sample's text, with ⟦ ⟧ around the trained tokens."""
    pieces = []
    pairs = zip(sample.token_ids, sample.loss_mask, strict=True)
    for has_loss, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = readable([token for token, _ in run], source)
        pieces.append(f"⟦{text}⟧" if has_loss else text)
    return shorten("".join(pieces), 3000)
