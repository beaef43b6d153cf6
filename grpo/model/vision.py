"""Turns images into tokens and pixels, by the model's own processor. model/tower.py shows them to the model."""

import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from grpo.config import VisionConfig
from grpo.errors import InputError, did_you_mean, shorten
from grpo.images import Image
from grpo.images.decoding import BadImage, decode, decoded_size
from grpo.media import Attachment, ModelInput

if TYPE_CHECKING:
    import PIL.Image

Size = tuple[int, int]  # width and height

_USUAL_SIZE = (448, 448)
_CACHED_SIZES = 1 << 12


@dataclass(frozen=True)
class SizedImage:
    """Is the content of an image's attachment. With the size, no rank has to decode the image to lay it out."""

    image: Image
    size: Size

    def attached_at(self, places: Iterable[int]) -> Attachment:
        return Attachment(int(self.image.key, 16), tuple(places), self)


@dataclass(frozen=True)
class Layout:
    """Holds what an image of some size becomes in a prompt."""

    text: str  # in place of the chat template's one token
    places: int  # placeholders in that text, which the image's features fill
    grid: Tensor | None  # of patches, for a model whose positions have three axes


class Vision:
    """Prepares images for one model. It loads the processor at the first image, so text needs no image library."""

    def __init__(
        self, name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, settings: VisionConfig | None
    ) -> None:
        self.name = name
        self.settings = settings or VisionConfig()
        self.is_expected = settings is not None  # it is known from the start that images will come
        self.must_be_expected = False  # as a server or a sharded learner has to prepare for them
        self.can_see = has_tower(config)
        self.placeholder: int = getattr(config, "image_token_id", None) or -1
        self._config = config
        self._tokenizer = tokenizer

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the values of the cached properties, which another process makes anew."""
        return {key: value for key, value in vars(self).items() if not hasattr(Vision, key)}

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
            return self._load_processor()
        except InputError:
            raise
        except Exception as error:  # each family's processor has errors of its own
            cause = shorten(" ".join(str(error).split()), 300)
            raise InputError(
                f"model.name: the image processor of {self.name} can't be used. Check model.vision.processor, and "
                f"that Pillow is installed; some models also need torchvision. {type(error).__name__}: {cause}"
            ) from error

    @functools.cached_property
    def layout(self) -> Callable[[Size], Layout]:
        """Returns a function that gives the layout of an image of some size, or raises BadImage."""
        return functools.lru_cache(_CACHED_SIZES)(functools.partial(self._layout, self.processor))

    @property
    def token(self) -> str:
        """Returns the token that a chat template writes for an image. In Gemma it is not the placeholder."""
        return str(self.processor.image_token)

    @functools.cached_property
    def token_id(self) -> int:
        return self._encode(self.token)[0]

    def pixels(self, image: Image) -> dict[str, Tensor]:
        inputs, _ = _process(self.processor, decode(image))
        return inputs

    @functools.cached_property
    def estimate_tokens(self) -> Callable[[Size], int]:
        """Returns a function that counts an image's tokens without processing it. It may be off by a few."""

        def exact(size: Size) -> int:
            return len(self._encode(self.layout(size).text))

        def quick(size: Size) -> int:
            width, height = size
            try:
                counts = self.processor._get_num_multimodal_tokens([(height, width)])
            except ValueError as error:
                raise _refused(size, error) from None
            return int(counts.num_image_tokens[0])

        if not hasattr(self.processor, "_get_num_multimodal_tokens"):
            return exact
        left_out = exact(_USUAL_SIZE) - quick(_USUAL_SIZE)
        return functools.lru_cache(_CACHED_SIZES)(lambda size: quick(size) + left_out)

    def tokenize(self, text: str, images: list[Image], encode: Callable[[str], list[int]]) -> ModelInput:
        """Expands each image's token in the rendered text. It decodes the images, so a damaged one raises here."""
        self.check_places(text, len(images))
        sized_images = [SizedImage(image, decoded_size(image)) for image in images]
        layouts = [self.layout(sized.size) for sized in sized_images]
        expanded, *texts_after = text.split(self.token)
        for layout, text_after in zip(layouts, texts_after, strict=True):
            expanded += layout.text + text_after
        token_ids = encode(expanded)

        places = iter(self.placeholders_in(token_ids))
        media = []
        for sized, layout in zip(sized_images, layouts, strict=True):
            media.append(sized.attached_at(itertools.islice(places, layout.places)))
        return ModelInput(token_ids, tuple(media))

    def placeholders_in(self, token_ids: list[int]) -> list[int]:
        return [place for place, token in enumerate(token_ids) if token == self.placeholder]

    def check_places(self, text: str, images: int) -> None:
        """Refuses rendered text that does not have one of the model's image tokens for each image."""
        places = text.count(self.token)
        if self._decode([self.placeholder]) in text.replace(self.token, ""):
            places += 1
        if places != images:
            noun = "images" if images > 1 else "image"
            raise InputError(
                f"the rendered chat has {places} of {self.token} for {images} {noun}. Keep "
                "the model's image tokens out of the text, or set model.chat_template to one that shows these images"
            )

    def without_its_tokens(self, text: str) -> str:
        return text.replace(self.token, "").replace(self._decode([self.placeholder]), "")

    def collapse(self, prompt: ModelInput) -> list[int]:
        """Returns the tokens with only one for each image, as vLLM takes them."""
        token_ids = list(prompt.token_ids)
        for attachment in reversed(prompt.media):  # from the end, so that the others' places stay true
            text = self.layout(attachment.content.size).text
            leading_space, core, trailing_space = text.partition(text.strip())
            core_ids = self._encode(core)
            start = attachment.places[0] - core_ids.index(self.placeholder)
            end = start + len(core_ids)
            # Gemma puts blank lines around an image. Their tokens have merged with any blank lines next to them.
            left = start - len(self._encode(leading_space))
            right = end + len(self._encode(trailing_space))
            before = self._decode(token_ids[left:start]).removesuffix(leading_space)
            after = self._decode(token_ids[end:right]).removeprefix(trailing_space)
            token_ids[left:right] = self._encode(before + self.token + after)
        return token_ids

    def save_changes(self, folder: Path) -> None:
        """Writes model.vision.processor into a saved model's files, as the model has learned from such images."""
        changes = self.settings.processor
        # The settings are at the top of the one file, and in a section of the other.
        for name, section in (("preprocessor_config.json", None), ("processor_config.json", "image_processor")):
            file = folder / name
            if changes and file.exists():
                settings = json.loads(file.read_bytes())
                of_images = settings.get(section, {}) if section else settings
                of_images.update(changes)
                file.write_text(json.dumps(settings, indent=2))

    def _load_processor(self) -> Any:
        """Loads only the parts for images and text. Those for video and sound would need more libraries."""
        whole_class: Any = transformers.PROCESSOR_MAPPING[type(self._config)]
        parts = {"image_processor": self._load_image_processor(), "tokenizer": copy.deepcopy(self._tokenizer)}
        names = [name for name in whole_class.get_attributes() if name in parts]
        narrow_class: Any = type(whole_class.__name__, (whole_class,), {"get_attributes": classmethod(lambda _: names)})
        settings, options = whole_class.get_processor_dict(self.name)
        processor = narrow_class.from_args_and_dict([parts[name] for name in names], settings, **options)
        if not self._layout(processor, _USUAL_SIZE).places:
            raise ValueError("it gives an image no tokens")
        return processor

    def _load_image_processor(self) -> Any:
        changes = self.settings.processor
        try:
            processor = AutoImageProcessor.from_pretrained(self.name, **changes)
        except ValueError:  # without torchvision, transformers 5.17 overlooks a few that need only Pillow, as SmolVLM's
            family = self._config.model_type
            module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
            processor = getattr(module, module.__all__[0]).from_pretrained(self.name, **changes)
        known = list(processor.valid_kwargs.__annotations__)
        for key in changes:
            if key not in known:
                raise InputError(f"model.vision.processor: there is no {key}. {did_you_mean(key, known)}")
        return processor

    def _layout(self, processor: Any, size: Size) -> Layout:
        import PIL.Image

        inputs, text = _process(processor, PIL.Image.new("RGB", size, "white"))
        places = self._encode(text).count(self.placeholder)
        return Layout(text, places, inputs.get("image_grid_thw"))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids))


def has_tower(config: PreTrainedConfig) -> bool:
    return getattr(config, "vision_config", None) is not None


def _process(processor: Any, picture: "PIL.Image.Image") -> tuple[dict[str, Tensor], str]:
    """Returns all that the model takes of a prompt which is only this image, and the text that stands for it."""
    try:
        inputs = processor(
            images=[picture], text=[processor.image_token], return_tensors="pt", return_text_replacement_offsets=True
        )
    except ValueError as error:
        raise _refused(picture.size, error) from None
    [[replaced]] = inputs.pop("text_replacement_offsets")  # of the one image in the one prompt
    return dict(inputs), replaced["replacement"]


def _refused(size: Size, error: Exception) -> BadImage:
    width, height = size
    cause = shorten(str(error), 200)
    return BadImage(f"of {width} by {height} pixels is refused by the model's processor ({cause}). Crop or pad it")
