"""Declares the settings of the model and of how it learns: the objective, the optimizer, a warm start, a teacher."""

# ruff: noqa: RUF012 (pydantic copies a default)
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpo.config.fields import Count, Section, Share, Text, Trait
from grpo.errors import did_you_mean

_DEFAULT_ROLLBACKS = 3
# Where each objective's paper departs from the defaults, which are DAPO's.
_OBJECTIVES: dict[str, dict[str, Any]] = {
    "grpo": {"clip_high": 0.2, "normalization": "episode"},
    "dapo": {},
    "dr_grpo": {"clip_high": 0.2, "normalization": "constant", "advantage_scaling": "none"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "normalization": "episode"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0},
}


def lr_factor(step: int, steps: int, warmup_steps: int, schedule: str) -> float:
    """Returns a step's share of the peak learning rate. Steps count from 1. It is never 0, so no step is wasted."""
    if step <= warmup_steps:
        return step / warmup_steps
    done = (step - warmup_steps - 1) / max(steps - warmup_steps, 1)
    return {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


class LoraConfig(Section):
    """Describes the low-rank adapters that are trained in place of all weights."""

    rank: Count = 16
    """The rank of each adapter."""
    alpha: Count = 32
    """An adapter's product is scaled by alpha / rank."""
    targets: list[Text] = []
    """The linear layers and stacks of experts to adapt, as in [q_proj, v_proj]; if empty, all but the output layer."""


class VisionConfig(Section):
    """Says how a multimodal model prepares images, and whether its vision tower is trained."""

    train: bool = False
    """Also train the vision tower and its projection; with model.lora, their linear layers get adapters too."""
    processor: dict[str, Any] = {}
    """Changes to the model's image processor, as in {max_pixels: 200000} or {do_image_splitting: false}."""


class ModelConfig(Section):
    """Names the model to train, and says how it is loaded."""

    name: Annotated[Text, Trait.MODEL]
    """A Hub name or a folder, of a model or of a PEFT adapter."""
    chat_template: Annotated[Text | None, Trait.FILE] = None
    """A file with a chat template, in place of the tokenizer's."""
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], Trait.FREE] = "auto"
    """The compute type; auto is bfloat16 where the hardware has it. Master weights are float32."""
    head_dtype: Annotated[Literal["auto", "float32", "model"], Trait.FREE] = "auto"
    """The type of the logits; auto is float32 on a GPU, and on a CPU the model's compute type."""
    lora: LoraConfig | None = None
    """Train low-rank adapters in place of all weights."""
    vision: VisionConfig | None = None
    """How images are treated. Data with images needs no setting here."""


class WarmStartConfig(Section):
    """Describes the supervised fine-tuning that comes before the first step of GRPO."""

    data: Annotated[Text | None, Trait.DATA] = None
    """Demonstrations, as `messages`, or as `prompt` and `completion`: a file, folder, glob or Hub data set."""
    from_answers: bool = False
    """Without `data`, learn from the training rows, with each gold value as the whole reply."""
    steps: Count = 20
    """Supervised steps before step 1."""
    batch_size: Count = 16
    """Demonstrations in each."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Their peak learning rate; when null, learner.lr."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the learning rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How it falls towards 0 afterwards."""

    @model_validator(mode="before")
    @classmethod
    def _demonstrations_win(cls, given: Any) -> Any:
        return given | {"from_answers": False} if isinstance(given, dict) and given.get("data") else given

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.data or self.from_answers):
            raise ValueError("needs either `data`, a file of demonstrations, or `from_answers: true`. Give one of them")
        return self

    def lr_factor(self, step: int) -> float:
        return lr_factor(step, self.steps, self.warmup_steps, self.schedule)


class TeacherConfig(Section):
    """Names the teacher model for on-policy distillation, and says how much it counts."""

    name: Annotated[Text | None, Trait.MODEL] = None
    """A Hub name or a folder, of a model with the policy's vocabulary. It is loaded beside the learner."""
    url: Annotated[Annotated[str, Field(pattern="^https?://")] | None, Trait.FREE, Trait.SECRET] = None
    """Or else a vLLM server that serves such a model."""
    api_key_env: Annotated[Text | None, Trait.FREE] = None
    """The environment variable that holds that server's key."""
    weight: Annotated[float, Field(gt=0)] = 1.0
    """The factor of the teacher's log-probability less the policy's, in each token's advantage."""

    @model_validator(mode="after")
    def _local_or_served(self) -> Self:
        if bool(self.name) == bool(self.url):
            raise ValueError("needs either `name`, a model, or `url`, a vLLM server. Give one of them")
        return self


class LearnerConfig(Section):
    """Sets the length of the training, the objective, the optimizer and the use of memory."""

    steps: Annotated[Count, Trait.FREE] = 100
    """Steps, each on a new batch. Raise it to continue a finished run."""
    epochs: Annotated[Annotated[float, Field(gt=0)] | None, Trait.FREE] = None
    """Passes over the data, in place of `steps`."""
    groups_per_step: Count = 16
    """Groups in each step's batch."""
    updates_per_step: Count = 1
    """Optimizer updates in a step, each on its own part of the groups. Staleness still counts steps."""
    lr: Annotated[float, Field(gt=0)] = 1e-6
    """AdamW's peak learning rate; with LoRA the default is 1e-5."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the learning rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How it falls towards 0 afterwards."""
    betas: Annotated[list[Share], Field(min_length=2, max_length=2), Trait.DECIDES_WARM_START] = [0.9, 0.999]
    """AdamW's decay rates."""
    weight_decay: Annotated[float, Field(ge=0), Trait.DECIDES_WARM_START] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[Annotated[float, Field(gt=0)] | None, Trait.DECIDES_WARM_START] = 1.0
    """Scale a longer gradient down to this norm; null turns that off."""
    max_rollbacks: Annotated[Annotated[int, Field(ge=0)] | None, Trait.FREE] = None
    """Times to go back to a checkpoint after a collapse; when null, 3, but never for a falling reward alone."""
    loss: Annotated[Text, Trait.CODE] = "dapo"
    """The objective: grpo, dapo, dr_grpo, gspo, cispo, or `file.py:function`. It sets the defaults of its paper."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The probability ratio is clipped at 1 minus this."""
    clip_high: Annotated[float, Field(ge=0)] = 0.28
    """The probability ratio is clipped at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """The most that the probability ratio counts for a token with a negative advantage; null turns this off."""
    advantage_scaling: Literal["std", "none"] = "std"
    """Whether a reward's distance from its group's mean is divided by the group's standard deviation."""
    advantage: Annotated[Text | None, Trait.CODE] = None
    """Your own `file.py:function` from a group's rewards to its advantages, in place of that distance."""
    normalization: Literal["token", "episode", "constant"] = "token"
    """The loss is a mean over tokens, a mean of episodes' means, or a sum over the most tokens there could be."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Truncated importance sampling: weigh each token by its ratio at the step's start, up to this."""
    importance_mask: Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2, max_length=2)] | None = None
    """Masked importance sampling: the same weight, but 0 outside of this range, as in [0.5, 5]."""
    kl_coef: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL term against the starting model; at 0 no reference model is loaded."""
    replay_experts: Annotated[bool, Trait.FREE] = True
    """In a mixture of experts, train each token through the experts that the generator chose for it."""
    micro_batch_tokens: Annotated[Count, Trait.FREE] = 4096
    """Tokens in one forward pass: memory only, never the result. It is halved if memory runs out."""
    activation_checkpointing: Annotated[bool, Trait.FREE] = False
    """Compute each layer again in the backward pass, to save memory. It comes on if one episode needs it."""
    offload_activations: Annotated[bool, Trait.FREE] = False
    """Keep the activations in the host's memory between the forward and the backward pass."""
    offload_optimizer: Annotated[bool, Trait.FREE] = False
    """Keep the float32 master weights and AdamW's state in the host's memory, and update them there."""
    compile: Annotated[bool, Trait.FREE] = False
    """Run each layer through torch.compile; the first steps then take a minute or more."""
    sharding: Annotated[Literal["auto", "hybrid", "full"], Trait.FREE] = "auto"
    """On several nodes, hybrid shards the model within each, and full over all ranks. auto is hybrid if that fits."""
    context_parallel: Annotated[Count, Trait.FREE] = 1
    """Ranks that share each micro-batch along its length. It must divide the ranks and the attention heads."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_objective(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("loss"), str):
            return _OBJECTIVES.get(given["loss"], {}) | given
        return given

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.updates_per_step > self.groups_per_step:
            raise ValueError(f"updates_per_step needs a group for each update. Lower it to {self.groups_per_step}")
        if self.importance_mask and not self.importance_mask[0] < 1 < self.importance_mask[1]:
            raise ValueError("importance_mask is the range of ratios to keep, and must have 1 inside, as in [0.5, 5]")
        return self

    @property
    def rollbacks_allowed(self) -> int:
        return _DEFAULT_ROLLBACKS if self.max_rollbacks is None else self.max_rollbacks

    @field_validator("loss")
    @classmethod
    def _known_objective(cls, loss: str) -> str:
        if loss not in _OBJECTIVES and ":" not in loss:
            raise ValueError(f"no objective is called {loss}. {did_you_mean(loss, _OBJECTIVES)} Yours is file.py:name")
        return loss


def objective_defaults(loss: str) -> dict[str, Any]:
    """Returns this objective's default for each setting in which any two objectives differ."""
    keys = {key for changes in _OBJECTIVES.values() for key in changes}
    return {key: LearnerConfig.model_fields[key].default for key in keys} | _OBJECTIVES.get(loss, {})
