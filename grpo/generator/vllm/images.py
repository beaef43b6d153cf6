"""Prepares a prompt with images for vLLM's /inference/v1/generate, which expands each image's token itself."""

from dataclasses import dataclass

from grpo.images.decoding import as_data_url
from grpo.media import ModelInput
from grpo.model.vision import Vision


@dataclass(frozen=True)
class ImagePrompt:
    """Holds a prompt and its images in the form that vLLM takes."""

    token_ids: list[int]  # with one token for each image
    urls: list[str]  # data URLs
    keys: list[str]  # each identifies an image
    tower_is_trained: bool

    @classmethod
    def of(cls, prompt: ModelInput, vision: Vision) -> "ImagePrompt":
        """Blocks while it encodes the images."""
        images = [attachment.content.image for attachment in prompt.media]
        urls = [as_data_url(image) for image in images]
        keys = [image.key for image in images]
        return cls(vision.collapse(prompt), urls, keys, vision.settings.train)

    def parts(self, weights_label: str) -> list[dict[str, str]]:
        """Returns the images. vLLM caches features by `uuid`, so that must change whenever the tower may have."""
        run = weights_label.partition("-")[0]
        tower = weights_label if self.tower_is_trained else run
        pairs = zip(self.urls, self.keys, strict=True)
        return [{"type": "image_url", "url": url, "uuid": f"{key}-{tower}"} for url, key in pairs]
