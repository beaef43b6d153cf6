"""Declares the settings of the model, of its LoRA adapters and of its vision tower."""

# ruff: noqa: RUF012 (pydantic copies a default)
from typing import Annotated, Any, Literal

from grpo.config.fields import Count, Section, Text, Trait


class LoraConfig(Section):
    """Describes the low-rank adapters that are trained in place of all weights."""

    rank: Count = 16
    """The rank of each adapter."""

    alpha: Count = 32
    """LoRA's scaling factor. An adapter's update is multiplied by `alpha` / `rank`, which is 2 by default."""

    targets: list[Text] = []
    """The names of the layers that get adapters, such as `[q_proj, v_proj]`.

    Default: every linear layer except the output layer. In a mixture of experts, that default covers the experts too.
    """


class VisionConfig(Section):
    """Says how a multimodal model prepares images, and whether its vision tower is trained."""

    train: bool = False
    """Train the vision tower and its projection too.

    By default they are frozen. With `model.lora`, their linear layers get adapters.
    """

    processor: dict[str, Any] = {}
    """Settings for the model's image processor, such as `{max_pixels: 200000}` or `{do_image_splitting: false}`.

    Smaller images take fewer tokens.
    """


class ModelConfig(Section):
    """Names the model to train, and says how it is loaded."""

    name: Annotated[Text, Trait.MODEL]
    """The model to train: a name on the Hugging Face Hub, or a local folder.

    It may also be a PEFT adapter, which is merged into its base model first.
    """

    chat_template: Annotated[Text | None, Trait.FILE] = None
    """A Jinja file with a chat template. Default: the tokenizer's own template."""

    dtype: Annotated[Literal["auto", "bfloat16", "float32"], Trait.FREE] = "auto"
    """The precision of the forward and backward passes, and of sampling.

    `auto` is `bfloat16` on hardware that supports it, such as an A100 or newer, and `float32` elsewhere. The optimizer
    always keeps float32 master weights.
    """

    head_dtype: Annotated[Literal["auto", "float32", "model"], Trait.FREE] = "auto"
    """The precision of the logits.

    `float32` brings the generator's and the learner's log-probabilities closer together. `model` uses `model.dtype`.
    `auto` is `float32` on a GPU, and `model` on a CPU.
    """

    lora: LoraConfig | None = None
    """Train LoRA adapters, with the keys below. Write `lora: {}` for their defaults. Default: train all weights."""

    vision: VisionConfig | None = None
    """How images are handled, with the keys below. You need not set it to train on images."""
