"""Turns images into tokens and pixels, by the model's own processor. model/tower.py shows them to the model."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from grpo.config import VisionConfig
from grpo.errors import InputError, did_you_mean, shorten
from grpo.images import Image, ImageToken
from grpo.images.decoding import BadImage, decode, decoded_size

if TYPE_CHECKING:
    import PIL.Image

Size = tuple[int, int]  # width and height

_USUAL_SIZE = (448, 448)
_CACHED_SIZES = 1 << 12


@dataclass(frozen=True)
class Layout:
    """Holds what an image of some size becomes in a prompt."""

    text: str  # in place of the chat template's one token
    places: int  # placeholders in that text, which the image's features fill
    grid: Tensor | None  # of patches, for a model whose positions have three axes


class Vision:
    """Loads the processor when the first image comes, so that a run on text needs no image library."""

    def __init__(
        self, name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, settings: VisionConfig | None
    ) -> None:
        self.name, self.settings = name, settings or VisionConfig()
        self.is_expected = settings is not None  # it is known from the start that images will come
        self.must_be_expected = False  # as a server or a sharded learner has to prepare for them
        self.can_see = has_tower(config)
        self.placeholder: int = getattr(config, "image_token_id", None) or -1
        self._config, self._tokenizer = config, tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not hasattr(Vision, key)}  # nothing that is cached

    @functools.cached_property
    def processor(self) -> Any:
        if not self.can_see:
            raise InputError(f"model.name: {self.name} takes no images. Name a vision-language model.")
        if self.must_be_expected and not self.is_expected:
            raise InputError(
                "An episode has an image, though the data has none. vLLM and a learner of several ranks must know "
                "that from the start: set model.vision={}."
            )
        try:
            kind: Any = transformers.PROCESSOR_MAPPING[type(self._config)]
            # Its parts for video and sound would need more libraries.
            parts = [part for part in kind.get_attributes() if part in ("image_processor", "tokenizer")]
            for_images: Any = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
            of_images = _image_processor(self.name, self._config, self.settings.processor)
            known = list(of_images.valid_kwargs.__annotations__)
            if unknown := [key for key in self.settings.processor if key not in known]:
                raise InputError(f"model.vision.processor: there is no {unknown[0]}. {did_you_mean(unknown[0], known)}")
            made = {"image_processor": of_images, "tokenizer": copy.deepcopy(self._tokenizer)}
            settings, more = kind.get_processor_dict(self.name)
            processor = for_images.from_args_and_dict([made[part] for part in parts], settings, **more)
            if not _layout(processor, self._tokenizer, self.placeholder, _USUAL_SIZE).places:
                raise ValueError("it gives an image no tokens")
        except InputError:
            raise
        except Exception as error:  # each family's processor has errors of its own
            raise InputError(
                f"model.name: the image processor of {self.name} can't be used. Check model.vision.processor, and "
                f"that Pillow is installed; some models also need torchvision. "
                f"{type(error).__name__}: {shorten(' '.join(str(error).split()), 300)}"
            ) from error
        return processor

    @functools.cached_property
    def layout(self) -> Callable[[Size], Layout]:
        return functools.lru_cache(_CACHED_SIZES)(
            functools.partial(_layout, self.processor, self._tokenizer, self.placeholder)
        )

    @property
    def token(self) -> str:
        """Returns the token that a chat template writes for an image."""
        return str(self.processor.image_token)

    @functools.cached_property
    def token_id(self) -> int:
        return self._encode(self.token)[0]

    def pixels(self, image: Image) -> dict[str, Tensor]:
        return _process(self.processor, decode(image))[0]

    @functools.cached_property
    def estimate_tokens(self) -> Callable[[Size], int]:
        """Returns a function that counts an image's tokens without processing it. It may be off by a few."""

        def exact(size: Size) -> int:
            return len(self._encode(self.layout(size).text))

        def quick(size: Size) -> int:
            try:
                return int(self.processor._get_num_multimodal_tokens([size[::-1]]).num_image_tokens[0])
            except ValueError as error:
                raise _refused(size, error) from None

        if not hasattr(self.processor, "_get_num_multimodal_tokens"):
            return exact
        more = exact(_USUAL_SIZE) - quick(_USUAL_SIZE)
        return functools.lru_cache(_CACHED_SIZES)(lambda size: quick(size) + more)

    def tokenize(self, text: str, images: list[Image], encode: Callable[[str], list[int]]) -> list[int]:
        """Returns the tokens of rendered text, with each image's own. It decodes them, so a damaged one raises here."""
        if not images:
            return encode(text)
        self.check_places(text, len(images))
        first, *rest = text.split(self.token)
        tokens = [ImageToken(self.placeholder, image, decoded_size(image)) for image in images]
        layouts = [self.layout(token.size) for token in tokens]
        ids = encode(first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True)))
        filling = (token for token, layout in zip(tokens, layouts, strict=True) for _ in range(layout.places))
        return [next(filling) if token == self.placeholder else token for token in ids]

    def check_places(self, text: str, images: int) -> None:
        others = text.replace(self.token, "")
        if (places := text.count(self.token) + (self.without_its_tokens(others) != others)) != images:
            raise InputError(
                f"the rendered chat has {places} of {self.token} for {images} image{'s' * (images > 1)}. Keep "
                "the model's image tokens out of the text, or set model.chat_template to one that shows these images"
            )

    def without_its_tokens(self, text: str) -> str:
        return text.replace(self.token, "").replace(str(self._tokenizer.decode([self.placeholder])), "")

    def places(self, tokens: Iterable[int]) -> Iterator[tuple[ImageToken, list[int]]]:
        """Yields each image among the tokens, with the places that it fills."""
        found = ((place, token) for place, token in enumerate(tokens) if isinstance(token, ImageToken))
        for first, token in found:
            others = itertools.islice(found, self.layout(token.size).places - 1)
            yield token, [first, *(place for place, _ in others)]

    def collapse(self, tokens: list[int]) -> tuple[list[int], list[Image]]:
        """Returns the tokens with only one for each image, as vLLM takes them, and the images."""
        collapsed, images = list(tokens), list(self.places(tokens))
        for token, places in reversed(images):
            text = self.layout(token.size).text
            core, (lead, _, trail) = self._encode(text.strip()), text.partition(text.strip())
            start = places[0] - core.index(self.placeholder)
            end = start + len(core)
            # Gemma's blank lines around an image have merged with any next to them.
            left, right = start - len(self._encode(lead)), end + len(self._encode(trail))
            before, after = (str(self._tokenizer.decode(ids)) for ids in (collapsed[left:start], collapsed[end:right]))
            collapsed[left:right] = self._encode(before.removesuffix(lead) + self.token + after.removeprefix(trail))
        return collapsed, [token.image for token, _ in images]

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def has_tower(config: PreTrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None


def _image_processor(name: str, config: PreTrainedConfig, changes: dict[str, Any]) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(name, **changes)
    except ValueError:  # without torchvision, transformers 5.17 overlooks a few that need only Pillow, as SmolVLM's
        module = import_module(f"transformers.models.{config.model_type}.image_processing_pil_{config.model_type}")
        return getattr(module, module.__all__[0]).from_pretrained(name, **changes)


def _layout(processor: Any, tokenizer: PreTrainedTokenizerBase, placeholder: int, size: Size) -> Layout:
    import PIL.Image

    inputs, text = _process(processor, PIL.Image.new("RGB", size, "white"))
    places = tokenizer.encode(text, add_special_tokens=False, verbose=False).count(placeholder)
    return Layout(text, places, inputs.get("image_grid_thw"))


def _process(processor: Any, picture: "PIL.Image.Image") -> tuple[dict[str, Tensor], str]:
    """Returns all that the model takes of a prompt which is only this image, and the text that stands for it."""
    try:
        inputs = processor(
            images=[picture], text=[processor.image_token], return_tensors="pt", return_text_replacement_offsets=True
        )
    except ValueError as error:
        raise _refused(picture.size, error) from None
    [[replaced]] = inputs.pop("text_replacement_offsets")
    return dict(inputs), replaced["replacement"]


def _refused(size: Size, error: Exception) -> BadImage:
    cause = shorten(str(error), 200)
    return BadImage(f"of {size[0]} by {size[1]} pixels is refused by the model's processor ({cause}). Crop or pad it")
