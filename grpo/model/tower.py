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
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.errors import InputError
from grpo.images import Image, ImageToken, has_images
from grpo.images.decoding import encode
from grpo.model import packs
from grpo.model.attention import Blocks
from grpo.model.source import tower_parameters
from grpo.model.vision import Vision

Inputs = dict[str, Any]

_CACHE_BYTES = 1 << 30  # of the host's memory


@dataclass
class _Cache:
    """Holds a frozen tower's latest features. A generator and a learner in one process share it."""

    features: OrderedDict[str, Tensor] = field(default_factory=OrderedDict)
    size: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def get(self, key: str) -> Tensor | None:
        with self.lock:
            if key in self.features:
                self.features.move_to_end(key)
            return self.features.get(key)

    def add(self, key: str, features: Tensor) -> None:
        with self.lock:
            self.size += features.nbytes * (key not in self.features)
            self.features[key] = features
            while self.size > _CACHE_BYTES:
                self.size -= self.features.popitem(last=False)[1].nbytes


_caches: weakref.WeakKeyDictionary[Vision, _Cache] = weakref.WeakKeyDictionary()


class Tower:
    def __init__(self, vision: Vision, model: PreTrainedModel) -> None:
        """Takes a model whose attention has been chosen. If images are expected, it checks itself against it now."""
        self._vision, self._cache = vision, _caches.setdefault(vision, _Cache())
        self._is_bidirectional: bool | None = None  # whether an image's tokens see each other; None until checked
        if vision.is_expected:
            self._check(model)

    @contextlib.contextmanager
    def showing(
        self, model: PreTrainedModel, tokens: list[int], inputs: Inputs, blocks: Blocks | None
    ) -> Iterator[Inputs]:
        """Yields the inputs for a call of the model in which it sees the images. `tokens` are its flattened ids."""
        if not has_images(tokens):
            yield inputs
            return
        if self._is_bidirectional is None:
            self._check(model)
        images, shape, device = list(self._vision.places(tokens)), inputs["input_ids"].shape, model.device
        distinct = {token.image.key: token.image for token, _ in images}
        by_key = {key: self._features(model, image) for key, image in distinct.items()}
        features = torch.cat([by_key[token.image.key] for token, _ in images], 1).to(device)
        places = torch.tensor([place for _, own in images for place in own])
        if features.shape[1] != len(places):
            raise InputError(
                f"{self._vision.name} has {features.shape[1]} features for images of {len(places)} tokens. A teacher "
                "needs the policy's image processor; else check model.vision.processor."
            )
        is_image = torch.zeros(len(tokens), dtype=torch.bool).index_fill_(0, places, True).view(shape)
        inputs = inputs | _positions(model, self._vision, images, inputs, blocks)
        if self._is_bidirectional and blocks:
            blocks.see_each_other(is_image[0])
        elif self._is_bidirectional:
            inputs["token_type_ids"] = is_image.to(device, torch.int64)
        is_image = is_image.to(device)

        def embed(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
            return embeddings.masked_scatter(is_image[..., None], features[0].to(embeddings.dtype))

        def add_to_layers(_module: Any, arguments: Any, named: Inputs) -> tuple[Any, Inputs]:
            return arguments, named | {"visual_pos_masks": is_image, "deepstack_visual_embeds": list(features[1:])}

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed))
            if len(features) > 1:
                hooks.enter_context(model.get_decoder().register_forward_pre_hook(add_to_layers, with_kwargs=True))
            yield inputs

    def zero(self, model: PreTrainedModel) -> Tensor | int:
        """Returns a 0 through which all of a trained tower gets a gradient, as all ranks must reduce the same ones."""
        if not (self._vision.settings.train and torch.is_grad_enabled()):
            return 0
        return sum(0 * weight.flatten()[0] for weight in tower_parameters(model) if weight.requires_grad)

    def _features(self, model: PreTrainedModel, image: Image) -> Tensor:
        """Returns [levels, places, width]. The first level is the embeddings; DeepStack adds the others to layers."""
        if (cached := self._cache.get(image.key)) is not None:
            return cached
        body: Any = model.base_model
        wanted = inspect.signature(body.get_image_features).parameters
        pixels = {name: value for name, value in _on(model, self._vision.pixels(image)).items() if name in wanted}
        output = body.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([_rows(level) for level in levels])
        if not self._vision.settings.train:
            self._cache.add(image.key, features := features.detach().cpu())
        return features

    @torch.no_grad()
    def _check(self, model: PreTrainedModel) -> None:
        """Compares a prompt with the model's own way of reading it, since no list of model kinds stays complete."""
        import PIL.Image

        vision, self._is_bidirectional = self._vision, False
        noise = torch.randint(256, (8, 12, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        image = encode(picture := PIL.Image.fromarray(noise.numpy()).resize((336, 224)))
        text = f"Look: {vision.token} What is it?"
        own = _on(model, vision.processor(images=[picture], text=[text], return_tensors="pt"))
        ids = own["input_ids"]
        tokens = [ImageToken(t, image, picture.size) if t == vision.placeholder else t for t in ids[0].tolist()]
        is_packed, errors = packs.attention_of(model) == packs.IMPLEMENTATION, {}
        try:
            with packs.own_attention(model):
                expected = model(**own, use_cache=False).logits.float()
            for self._is_bidirectional in (False, True) if "token_type_ids" in own else (False,):
                blocks = Blocks([len(tokens)], [0], model.device, model.dtype) if is_packed else None
                pack = {"position_ids": blocks.positions[None], "grpo_attention": blocks} if blocks else {}
                with self.showing(model, tokens, {"input_ids": ids} | pack, blocks) as inputs:
                    logits = model(**inputs, use_cache=False).logits
                errors[self._is_bidirectional] = float((logits - expected).norm() / expected.norm())
            self._is_bidirectional = min(errors, key=errors.__getitem__)
            # Weights that are not finite are the first step's to report.
            if (error := min(errors.values())) > 8 * max(torch.finfo(model.dtype).eps, 1e-4):
                raise ValueError(f"its logits on a trial image are off by {error:.1%}")
        except (TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
            raise InputError(
                f"model.name: {vision.name} takes images in a way that can't be trained here ({type(error).__name__}: "
                f"{error}). docs/reference/models.md lists models that work."
            ) from error


def _positions(
    model: Any, vision: Vision, images: list[tuple[ImageToken, list[int]]], inputs: Inputs, blocks: Blocks | None
) -> Inputs:
    """Returns M-RoPE's positions, if the model has them: an image spans three axes, and text goes on from its edge."""
    if not hasattr(model.base_model, "get_rope_index"):
        return {}
    shape = inputs["input_ids"].shape
    offsets, skips = torch.zeros(3, shape.numel(), dtype=torch.int64), torch.zeros(shape.numel(), dtype=torch.int64)
    for token, places in images:
        ones = torch.ones(1, len(places), dtype=torch.int64)
        grid = vision.layout(token.size).grid
        within, _ = model.base_model.get_rope_index(ones * int(token), mm_token_type_ids=ones, image_grid_thw=grid)
        offsets[:, places], skips[places] = within[:, 0], -1
        skips[places[-1]] += within.max() + 1
    shifts = (blocks.running_sum(skips) if blocks else skips.view(shape).cumsum(1).flatten()) - skips
    plain = inputs.get("position_ids", torch.arange(shape[1], device=model.device))
    return {"position_ids": plain + (shifts + offsets).view(3, *shape).to(model.device)}


def _rows(features: Any) -> Tensor:
    return torch.cat(
        [part.reshape(-1, part.shape[-1]) for part in ([features] if torch.is_tensor(features) else features)]
    )


def _on(model: PreTrainedModel, inputs: Any) -> dict[str, Tensor]:
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
        if torch.is_tensor(value)
    }
