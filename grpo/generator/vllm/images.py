"""Prepares a prompt with images for vLLM's /inference/v1/generate, which expands each image's token itself."""

from dataclasses import dataclass

from grpo.images.decoding import as_data_url
from grpo.model.vision import Vision


@dataclass(frozen=True)
class ImagePrompt:
    token_ids: list[int]  # with one for each image
    urls: list[str]
    keys: list[str]
    tower_is_trained: bool

    @classmethod
    def of(cls, token_ids: list[int], vision: Vision) -> "ImagePrompt":
        """Blocks while it encodes the images."""
        collapsed, images = vision.collapse(token_ids)
        return cls(collapsed, list(map(as_data_url, images)), [image.key for image in images], vision.settings.train)

    def parts(self, weights_label: str) -> list[dict[str, str]]:
        """Returns the images. vLLM caches features by `uuid`, so that must change whenever the tower may have."""
        tower = weights_label if self.tower_is_trained else weights_label.partition("-")[0]
        pairs = zip(self.urls, self.keys, strict=True)
        return [{"type": "image_url", "url": url, "uuid": f"{key}-{tower}"} for url, key in pairs]
