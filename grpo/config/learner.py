"""Declares the settings of how the model learns: the objective, the optimizer, a warm start, a teacher."""

# ruff: noqa: RUF001, RUF012 (the descriptions use the multiplication sign; pydantic copies a default)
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


class WarmStartConfig(Section):
    """Describes the supervised fine-tuning that comes before the first step of GRPO."""

    data: Annotated[Text | None, Trait.DATA] = None
    """The demonstrations to learn from: a file, a folder, a glob or a data set on the Hub.

    Each row has `messages`, or `prompt` and `completion`.
    """

    from_answers: bool = False
    """Learn from the rows of `data.train`, with each gold answer as the whole reply.

    It is ignored if `warm_start.data` is set.
    """

    steps: Count = 20
    """The number of supervised steps."""

    batch_size: Count = 16
    """The number of demonstrations in each step."""

    lr: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate of the supervised steps. Default: `learner.lr`."""

    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The number of steps over which the learning rate rises linearly to its peak."""

    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate after the warm-up.

    `constant` keeps it at the peak. `linear` and `cosine` lower it towards 0 at the last supervised step.
    """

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
    """The teacher, as a name on the Hub or a folder.

    It is loaded beside the learner, and must have the same vocabulary as `model.name`. Set either this or
    `teacher.url`.
    """

    url: Annotated[Annotated[str, Field(pattern="^https?://")] | None, Trait.FREE, Trait.SECRET] = None
    """The address of a vLLM server that serves the teacher. Set either this or `teacher.name`."""

    api_key_env: Annotated[Text | None, Trait.FREE] = None
    """The name of the environment variable that holds that server's API key."""

    weight: Annotated[float, Field(gt=0)] = 1.0
    """How much the teacher counts.

    Each token's advantage gains `weight` × (the teacher's log-probability - the policy's log-probability).
    """

    @model_validator(mode="after")
    def _local_or_served(self) -> Self:
        if bool(self.name) == bool(self.url):
            raise ValueError("needs either `name`, a model, or `url`, a vLLM server. Give one of them")
        return self


class LearnerConfig(Section):
    """Sets the length of the training, the objective, the optimizer and the use of memory."""

    steps: Annotated[Count, Trait.FREE] = 100
    """The number of training steps.

    Each step trains on a new batch. To continue a finished run, raise it and run the same command again.
    """

    epochs: Annotated[Annotated[float, Field(gt=0)] | None, Trait.FREE] = None
    """Train for this many passes over the data, such as `2` or `0.5`. If it is set, `learner.steps` is ignored."""

    groups_per_step: Count = 16
    """The batch size, in prompts.

    A step trains on `learner.groups_per_step` × `rollout.group_size` episodes, which is 128 by default.
    """

    updates_per_step: Count = 1
    """The number of optimizer updates in a step.

    The batch is split into this many mini-batches, and each is used once. Staleness and the learning-rate schedule
    count steps, not updates.
    """

    lr: Annotated[float, Field(gt=0)] = 1e-6
    """AdamW's peak learning rate.

    The default suits a long run of a large model. A small model or a short run needs more, such as 2e-5. With
    `model.lora`, the default is 1e-5.
    """

    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The number of steps over which the learning rate rises linearly to its peak."""

    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate after the warm-up.

    `constant` keeps it at the peak. `linear` and `cosine` lower it towards 0 at the last step.
    """

    betas: Annotated[list[Share], Field(min_length=2, max_length=2), Trait.DECIDES_WARM_START] = [0.9, 0.999]
    """AdamW's β1 and β2."""

    weight_decay: Annotated[float, Field(ge=0), Trait.DECIDES_WARM_START] = 0.0
    """AdamW's weight decay."""

    max_grad_norm: Annotated[Annotated[float, Field(gt=0)] | None, Trait.DECIDES_WARM_START] = 1.0
    """Clip the gradient to this norm. `null` turns clipping off."""

    max_rollbacks: Annotated[Annotated[int, Field(ge=0)] | None, Trait.FREE] = None
    """How many times the run may recover from a collapse, by going back to a checkpoint and lowering the learning rate.

    Default: 3. `0` turns rollbacks off. Setting any other number, even 3, also adds a sign of a collapse: a mean reward
    that falls to half of its best.
    """

    loss: Annotated[Text, Trait.CODE] = "dapo"
    """The objective: `grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, or your own as `file.py:function`.

    A built-in objective sets the defaults of `clip_low`, `clip_high`, `normalization` and `advantage_scaling` to those
    of its paper. The defaults shown here are DAPO's.
    """

    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """PPO's lower clip range. The probability ratio is clipped at 1 - `clip_low`."""

    clip_high: Annotated[float, Field(ge=0)] = 0.28
    """PPO's upper clip range.

    The probability ratio is clipped at 1 + `clip_high`. A value above `clip_low` is DAPO's "clip-higher".
    """

    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """Dual-clip PPO.

    For a token with a negative advantage, the probability ratio is capped at this value, so that one stale token can't
    dominate the batch. `null` turns the cap off.
    """

    advantage_scaling: Literal["std", "none"] = "std"
    """With `std`, an advantage is the reward minus the group's mean, divided by the group's standard deviation.

    With `none`, it is not divided.
    """

    advantage: Annotated[Text | None, Trait.CODE] = None
    """Your own function from a group's rewards to its advantages, as `file.py:function`.

    Default: the advantage that `learner.advantage_scaling` describes.
    """

    normalization: Literal["token", "episode", "constant"] = "token"
    """How the tokens' losses are averaged.

    `token` takes the mean over all tokens of the batch. `episode` takes the mean within each episode, and then over the
    episodes. `constant` divides the sum by the number of episodes × the most tokens that an episode may have, as Dr.
    GRPO does.
    """

    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Turns on truncated importance sampling (TIS), with this cap, such as `2`.

    Each token's loss is multiplied by an importance weight: the token's probability at the start of the step, divided
    by its probability when it was sampled. Default: no importance weights.
    """

    importance_mask: Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2, max_length=2)] | None = None
    """Turns on masked importance sampling, with this range, such as `[0.5, 5]`.

    Each token gets the importance weight that `learner.importance_cap` describes, but a weight outside the range
    becomes 0. Default: no mask.
    """

    kl_coef: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL penalty against the starting model, often called β. At 0, no reference model is loaded."""

    replay_experts: Annotated[bool, Trait.FREE] = True
    """Routing replay, for a mixture of experts.

    The learner sends each token through the experts that the generator chose for it. Dense models ignore this setting.
    """

    micro_batch_tokens: Annotated[Count, Trait.FREE] = 4096
    """How many tokens go through one forward and backward pass on each rank.

    Gradients are accumulated, so this changes memory use and speed, but not the result. The run halves it if memory
    runs out. On a CPU, where large passes are no faster, groups are packed together only up to about 1,400 tokens.
    """

    activation_checkpointing: Annotated[bool, Trait.FREE] = False
    """Gradient checkpointing: save memory by computing each layer again in the backward pass.

    The run turns it on by itself if a single episode does not fit without it.
    """

    offload_activations: Annotated[bool, Trait.FREE] = False
    """Save GPU memory by keeping the activations in CPU memory between the forward and the backward pass."""

    offload_optimizer: Annotated[bool, Trait.FREE] = False
    """Save GPU memory by keeping the float32 master weights and AdamW's state in CPU memory, and updating them there.

    That moves 12 bytes for each trained parameter.
    """

    compile: Annotated[bool, Trait.FREE] = False
    """Compile each layer with `torch.compile`. The first steps then take a minute or more."""

    sharding: Annotated[Literal["auto", "hybrid", "full"], Trait.FREE] = "auto"
    """How FSDP2 shards the model when the learner has several nodes.

    `hybrid` shards it within each node, and gives every node a whole copy. `full` shards it over all ranks. `auto` is
    `hybrid` if that fits in memory, and `full` otherwise.
    """

    context_parallel: Annotated[Count, Trait.FREE] = 1
    """Split each sequence along its length over this many ranks, for episodes that are too long for one GPU.

    It must divide both the number of ranks and the number of attention heads.
    """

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
