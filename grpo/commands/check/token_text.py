"""Shows tokens as text for a person to read."""

import itertools

from grpo.errors import shorten
from grpo.media import ModelInput
from grpo.model.source import Source
from grpo.types import TrainingSample


def readable(model_input: ModelInput, source: Source) -> str:
    """Returns the text with its special tokens, and with a count in place of each image's tokens."""
    filled = {place for attachment in model_input.media for place in attachment.places}
    pieces = []
    for is_image, places in itertools.groupby(range(len(model_input)), filled.__contains__):
        ids = [model_input.token_ids[place] for place in places]
        pieces.append(f"[{len(ids)} image tokens]" if is_image else str(source.tokenizer.decode(ids)))
    return "".join(pieces)


def marked(sample: TrainingSample, source: Source) -> str:
    """Returns the sample's text, with ⟦ ⟧ around the trained tokens."""
    pieces = []
    start = 0
    for has_loss, run in itertools.groupby(sample.loss_mask):
        end = start + len(list(run))
        text = readable(sample.model_input[start:end], source)
        start = end
        pieces.append(f"⟦{text}⟧" if has_loss else text)
    return shorten("".join(pieces), 3000)
