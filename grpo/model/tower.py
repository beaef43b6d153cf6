"""Shows images to a model, in a pack or in a padded batch.

A model that is given pixels runs its vision tower for each row, and takes every placeholder for an image's, even one
that it has sampled. So it gets none: each image's features are computed once, and put among the embeddings.
"""

import contextlib
import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.errors import InputError
from grpo.images import Image
from grpo.images.decoding import encode
from grpo.media import Attachment, Media
from grpo.model import packs
from grpo.model.attention import Blocks
from grpo.model.source import Source, tower_parameters
from grpo.model.vision import SizedImage, Vision

Inputs = dict[str, Any]  # for a call of the model

_CACHE_BYTES = 1 << 30  # of the host's memory


class _Cache:
    """Holds a frozen tower's latest features. A generator and a learner in one process share it."""

    def __init__(self) -> None:
        self._features: OrderedDict[str, Tensor] = OrderedDict()  # by the image's key, the longest unused first
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> Tensor | None:
        with self._lock:
            if key in self._features:
                self._features.move_to_end(key)
            return self._features.get(key)

    def add(self, key: str, features: Tensor) -> None:
        with self._lock:
            if key not in self._features:
                self._bytes += features.nbytes
            self._features[key] = features
            while self._bytes > _CACHE_BYTES:
                _, oldest = self._features.popitem(last=False)
                self._bytes -= oldest.nbytes


_caches: weakref.WeakKeyDictionary[Vision, _Cache] = weakref.WeakKeyDictionary()


class Tower:
    """Runs a model's vision tower, and has the language model read the features in the images' places."""

    def __init__(self, source: Source, model: PreTrainedModel) -> None:
        """Takes a model whose attention has been chosen. If images are expected, it checks itself against it now."""
        self._vision = source.vision
        self._cache = _caches.setdefault(source.vision, _Cache())
        self._is_bidirectional: bool | None = None  # whether an image's tokens see each other; None until checked
        self._shifts: dict[tuple[int, int], int] = {}  # of M-RoPE's positions after an image, by its size
        if source.vision.is_expected:
            self._is_bidirectional = self._check(model)

    @contextlib.contextmanager
    def showing(
        self, model: PreTrainedModel, media: Media, inputs: Inputs, blocks: Blocks | None, part: Tensor | None = None
    ) -> Iterator[Inputs]:
        """Yields the inputs for a call of the model in which it sees the media, whose places are in the flat input.

        If the caller will cut those inputs to some places of a pack, `part` has these places.
        """
        if not media:
            yield inputs
            return
        if self._is_bidirectional is None:
            self._is_bidirectional = self._check(model)
        with self._showing(model, media, inputs, blocks, self._is_bidirectional, part) as shown:
            yield shown

    def position_shift(self, model: PreTrainedModel, media: Media) -> int:
        """Returns by how much the media move the text after them. With M-RoPE they take fewer positions than tokens."""
        if not hasattr(model.base_model, "get_rope_index"):
            return 0
        for attachment in media:
            if attachment.content.size not in self._shifts:
                taken = int(self._positions_within(model, attachment).max()) + 1
                self._shifts[attachment.content.size] = taken - len(attachment.places)
        return sum(self._shifts[attachment.content.size] for attachment in media)

    def zero(self, model: PreTrainedModel) -> Tensor | int:
        """Returns a 0 through which all of a trained tower gets a gradient, as all ranks must reduce the same ones."""
        if not (self._vision.settings.train and torch.is_grad_enabled()):
            return 0
        return sum(0 * weight.flatten()[0] for weight in tower_parameters(model) if weight.requires_grad)

    @contextlib.contextmanager
    def _showing(
        self,
        model: PreTrainedModel,
        media: Media,
        inputs: Inputs,
        blocks: Blocks | None,
        is_bidirectional: bool,
        part: Tensor | None = None,
    ) -> Iterator[Inputs]:
        features = self._features_of_all(model, media)
        is_image = _mask_of(media, inputs["input_ids"].shape)  # [rows, tokens], on the CPU
        shown = dict(inputs)
        if hasattr(model.base_model, "get_rope_index"):
            shown["position_ids"] = self._three_axis_positions(model, media, inputs, blocks)
        if is_bidirectional and blocks:
            blocks.see_each_other(is_image[0])
        elif is_bidirectional:
            shown["token_type_ids"] = is_image.to(model.device, torch.int64)
        if part is not None:
            feature_of_each_place = is_image[0].cumsum(0)[part] - 1
            is_image = is_image[:, part]
            features = features[:, feature_of_each_place[is_image[0]]]
        with _among_the_embeddings(model, features, is_image.to(model.device)):
            yield shown

    def _features_of_all(self, model: PreTrainedModel, media: Media) -> Tensor:
        """Returns [levels, the places of all images, width]. An image that comes twice is computed once."""
        images: list[Image] = [attachment.content.image for attachment in media]
        by_image = {image: self._features(model, image) for image in dict.fromkeys(images)}
        features = torch.cat([by_image[image] for image in images], dim=1)
        places = sum(len(attachment.places) for attachment in media)
        if features.shape[1] != places:
            raise InputError(
                f"{self._vision.name} has {features.shape[1]} features for images of {places} tokens. A teacher "
                "needs the policy's image processor; else check model.vision.processor."
            )
        return features.to(model.device)

    def _features(self, model: PreTrainedModel, image: Image) -> Tensor:
        """Returns [levels, places, width]. The first level is the embeddings; DeepStack adds the others to layers."""
        cached = self._cache.get(image.key)
        if cached is not None:
            return cached
        body: Any = model.base_model
        wanted = inspect.signature(body.get_image_features).parameters
        pixels = _tensors_for(model, self._vision.pixels(image))
        arguments = {name: value for name, value in pixels.items() if name in wanted}
        output = body.get_image_features(**arguments, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([_as_rows(level) for level in levels])
        if not self._vision.settings.train:
            features = features.detach().cpu()
            self._cache.add(image.key, features)
        return features

    def _three_axis_positions(self, model: Any, media: Media, inputs: Inputs, blocks: Blocks | None) -> Tensor:
        """Returns M-RoPE's positions, [3, rows, tokens]. An image spans three axes, and text goes on from its edge."""
        shape = inputs["input_ids"].shape
        within_image = torch.zeros(3, shape.numel(), dtype=torch.int64)
        # How much further than 1 each token moves the position of the tokens that follow it.
        skips = torch.zeros(shape.numel(), dtype=torch.int64)
        for attachment in media:
            places = list(attachment.places)
            own = self._positions_within(model, attachment)
            within_image[:, places] = own
            skips[places] = -1  # all of its tokens count from the image's start
            skips[places[-1]] += own.max() + 1  # and the text after it from the image's far edge
        skipped_so_far = blocks.running_sum(skips) if blocks else skips.view(shape).cumsum(1).flatten()
        shifts = skipped_so_far - skips + within_image
        plain: Tensor = inputs.get("position_ids", torch.arange(shape[1], device=model.device))
        return plain + shifts.view(3, *shape).to(model.device)

    def _positions_within(self, model: Any, attachment: Attachment) -> Tensor:
        """Returns M-RoPE's positions of an image that stands at 0, as [3, places]."""
        ones = torch.ones(1, len(attachment.places), dtype=torch.int64)
        grid = self._vision.layout(attachment.content.size).grid
        token_ids = ones * self._vision.placeholder
        positions: Tensor = model.base_model.get_rope_index(token_ids, mm_token_type_ids=ones, image_grid_thw=grid)[0]
        return positions[:, 0]

    @torch.no_grad()
    def _check(self, model: PreTrainedModel) -> bool:
        """Compares a prompt with the model's own way of reading it, since no list of model kinds stays complete.

        Returns whether an image's tokens see each other.
        """
        sized, own_inputs = self._trial_prompt(model)
        input_ids = own_inputs["input_ids"]
        media = (sized.attached_at(self._vision.placeholders_in(input_ids[0].tolist())),)
        choices = (False, True) if "token_type_ids" in own_inputs else (False,)
        try:
            with packs.own_attention(model):
                expected = model(**own_inputs, use_cache=False).logits.float()
            errors = {}
            for is_bidirectional in choices:
                logits = self._trial_logits(model, input_ids, media, is_bidirectional)
                errors[is_bidirectional] = float((logits - expected).norm() / expected.norm())
            best = min(errors, key=errors.__getitem__)
            tolerance = 8 * max(torch.finfo(model.dtype).eps, 1e-4)
            if errors[best] > tolerance:  # NaN passes, as weights that are not finite are the first step's to report
                raise ValueError(f"its logits on a trial image are off by {errors[best]:.1%}")
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(
                f"model.name: {self._vision.name} takes images in a way that can't be trained here "
                f"({type(error).__name__}: {error}). docs/reference/models.md lists models that work."
            ) from error
        return best

    def _trial_prompt(self, model: PreTrainedModel) -> tuple[SizedImage, dict[str, Tensor]]:
        """Returns an image of noise, and what the model's own processor makes of a prompt with it."""
        import PIL.Image

        noise = torch.randint(256, (8, 12, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        picture = PIL.Image.fromarray(noise.numpy()).resize((336, 224))
        text = f"Look: {self._vision.token} What is it?"
        inputs = self._vision.processor(images=[picture], text=[text], return_tensors="pt")
        return SizedImage(encode(picture), picture.size), _tensors_for(model, inputs)

    def _trial_logits(self, model: PreTrainedModel, input_ids: Tensor, media: Media, is_bidirectional: bool) -> Any:
        inputs: Inputs = {"input_ids": input_ids}
        blocks = None
        if packs.attention_of(model) == packs.IMPLEMENTATION:
            blocks = Blocks([input_ids.shape[1]], [0], model.device, model.dtype)
            inputs |= {"position_ids": blocks.positions[None], "grpo_attention": blocks}
        with self._showing(model, media, inputs, blocks, is_bidirectional) as shown:
            return model(**shown, use_cache=False).logits


def position_shifts(inputs: Inputs, shown: Inputs) -> Tensor:
    """Returns by how much `showing` has moved each text token's position, as [rows, tokens].

    With M-RoPE an image takes fewer positions than tokens. Tokens that are sampled later keep the last one's shift.
    """
    plain: Tensor = inputs["position_ids"]
    moved: Tensor = shown["position_ids"]
    first_axis = moved[0] if moved.ndim == 3 else moved
    return first_axis - plain


@contextlib.contextmanager
def _among_the_embeddings(model: PreTrainedModel, features: Tensor, is_image: Tensor) -> Iterator[None]:
    """Meanwhile puts the first level of features in the images' places, and gives any others to DeepStack's layers."""

    def embed(_module: Any, _arguments: Any, embeddings: Tensor) -> Tensor:
        return embeddings.masked_scatter(is_image[..., None], features[0].to(embeddings.dtype))

    def add_to_layers(_module: Any, arguments: Any, named: Inputs) -> tuple[Any, Inputs]:
        return arguments, named | {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(features[1:])}

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed))
        if len(features) > 1:
            hooks.enter_context(model.get_decoder().register_forward_pre_hook(add_to_layers, with_kwargs=True))
        yield


def _mask_of(media: Media, shape: torch.Size) -> Tensor:
    places = [place for attachment in media for place in attachment.places]
    mask = torch.zeros(shape.numel(), dtype=torch.bool)
    mask[places] = True
    return mask.view(shape)


def _as_rows(features: Any) -> Tensor:
    """Returns [places, width], for a tensor of any shape or for several tensors, as the families differ in that."""
    parts = [features] if torch.is_tensor(features) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _tensors_for(model: PreTrainedModel, inputs: Any) -> dict[str, Tensor]:
    """Returns the tensors among a processor's results, on the model's device, and pixels in the model's type."""
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
        if torch.is_tensor(value)
    }
