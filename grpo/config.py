"""Every setting, typed, with its default and one line of help."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

# Flags of `vllm serve` that the run sets itself, and what decides each.
_OWN_SERVER_FLAGS = {
    "--model": "model.name",
    "--dtype": "model.dtype",
    "--max-model-len": "data.max_prompt_tokens and rollout.max_new_tokens",
    "--tensor-parallel-size": "generator.tensor_parallel",
    "-tp": "generator.tensor_parallel",
    "--gpu-memory-utilization": "generator.gpu_memory",
    "--host": None,
    "--port": None,
    "--generation-config": None,
    "--logprobs-mode": None,
    "--worker-extension-cls": None,
}


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", value):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    raise ValueError(f"{value!r} is not a length of time. Write seconds, or 90m, 4h or 04:00:00")


def _words(value: Any) -> Any:
    """YAML reads the 64 of `[--max-num-seqs, 64]` as a number."""
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float) else word for word in value]
    return value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Words = Annotated[list[str], BeforeValidator(_words)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    name: Text
    """A Hub name or a folder."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute type; auto is bfloat16 where the hardware has it. Master weights are float32."""


class DataConfig(Section):
    train: Text
    """A JSONL file of prompts."""
    prompt: Text | None = None
    """The column of the prompts; detected when null."""
    answer: Text | None = None
    """The column of the gold values, which rewards get as `answer`; detected when null."""
    shuffle: bool = True
    """Take the rows in a new, seeded order each epoch."""
    max_prompt_tokens: Count | None = None
    """Skip longer prompts; when null, only those that don't fit the model's context."""
    use_chat_template: bool = True
    """Wrap a text prompt as one user message, where the tokenizer has a chat template."""
    chat_template_args: dict[str, Any] = {}
    """Passed to the chat template, as in {enable_thinking: false}."""


class RewardConfig(Section):
    use: Text
    """A built-in reward, `file.py:function` or `package.module:function`."""
    name: str = ""
    """Its name in metrics and overrides; the function's when empty."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    args: dict[str, Any] = {}
    """More keyword arguments for each call."""
    per: Literal["group", "episode"] = "group"
    """Call it once a group, or once an episode, so that a failure costs one episode only."""
    timeout: Seconds = 30
    """The longest that one call may take."""
    on_timeout: float | None = None
    """The score of a call that overruns; when null, its episodes fail."""
    max_failure_share: Share = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Count | None = None
    """Processes that run it; when null, a quarter of the cores, from 2 to 8."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_function(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"use": given}
        if isinstance(given, dict) and isinstance(given.get("use"), str) and not given.get("name"):
            given = {**given, "name": given["use"].rpartition(":")[2]}
        return given


class RolloutConfig(Section):
    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions of each prompt; their rewards are compared with each other."""
    max_new_tokens: Count = 512
    """The longest completion."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """Of sampling, and of the learner's log-probabilities."""
    max_staleness: Annotated[int, Field(ge=0)] = 2
    """Optimizer steps that a trained episode may lag behind; 0 is synchronous GRPO."""
    on_stale: Literal["wait", "drop"] = "wait"
    """Wait for a group that would miss its last step, or drop it and sample its prompt again."""
    drop_flat_groups: bool = True
    """Drop a group whose rewards are all equal, and sample another prompt in its place."""
    max_dropped_groups: Count | None = None
    """Replace at most this many dropped groups a step; when null, 8 steps' worth, and at least 64."""
    truncated: Literal["keep", "penalize", "mask", "drop_group"] = "keep"
    """What happens to a completion that max_new_tokens cut."""
    truncated_reward: float = 0.0
    """The reward that `penalize` gives."""


class GeneratorConfig(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """auto is vllm where it is installed or `urls` is set, else transformers."""
    command: Annotated[Words, Field(min_length=1)] = ["vllm", "serve"]
    """How to start a vLLM server."""
    args: Words = []
    """Passed on to it."""
    replicas: Count = 1
    """vLLM servers to start."""
    tensor_parallel: Count = 1
    """GPUs for each of them."""
    gpu_memory: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The generator's share of a GPU's memory; when null, 0.9, or 0.3 beside the learner."""
    urls: list[str] = []
    """Attach to these running vLLM servers instead of starting any."""
    weight_sync: Literal["auto", "files"] = "auto"
    """How weights reach vLLM."""
    max_retries: Annotated[int, Field(ge=0)] = 5
    """Tries after a dropped connection, a 429 or a 5xx, with pauses that double from 0.25 s."""
    max_restarts: Annotated[int, Field(ge=0)] = 3
    """Times that each server may die and come back."""

    @field_validator("urls")
    @classmethod
    def _server_roots(cls, urls: list[str]) -> list[str]:
        for url in urls:
            if not re.fullmatch(r"https?://(\[[\w:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", url):
                raise ValueError(f"{url!r} is not a server's address. Write it like http://127.0.0.1:8000")
        roots = [url.rstrip("/").removesuffix("/v1") for url in urls]
        if len(set(roots)) < len(roots):
            raise ValueError("a server is listed twice. List each once")
        return roots

    @field_validator("args")
    @classmethod
    def _no_flag_of_ours(cls, args: list[str]) -> list[str]:
        for word in args:
            if (flag := word.partition("=")[0].replace("_", "-")) in _OWN_SERVER_FLAGS:
                instead = f", and set {key}" if (key := _OWN_SERVER_FLAGS[flag]) else ""
                raise ValueError(f"the run sets {flag} itself. Remove it{instead}")
        return args

    @model_validator(mode="after")
    def _one_kind_of_generator(self) -> Self:
        starts_servers = self.args or self.replicas > 1 or self.tensor_parallel > 1
        if self.backend == "transformers" and (self.urls or starts_servers):
            raise ValueError(
                "urls, args, replicas and tensor_parallel are for vLLM, but backend is transformers. "
                "Remove them, or set generator.backend=vllm"
            )
        if self.urls and starts_servers:
            raise ValueError(
                "urls attaches to running servers, while args, replicas and tensor_parallel are for "
                "servers that the run starts. Remove one or the other"
            )
        return self


class LearnerConfig(Section):
    steps: Count = 100
    """Optimizer steps. Raise it to continue a finished run."""
    groups_per_step: Count = 16
    """Groups in each step's batch."""
    lr: Annotated[float, Field(gt=0)] = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the learning rate rises to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How it falls towards 0 afterwards."""
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's decay rates."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Scale a longer gradient down to this norm."""
    loss: Literal["dapo"] = "dapo"
    """The objective."""
    clip_low: Share = 0.2
    """The probability ratio is clipped at 1 minus this."""
    clip_high: Annotated[float, Field(ge=0)] = 0.28
    """The probability ratio is clipped at 1 plus this."""
    kl_coef: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL term against the starting model; at 0 no reference model is loaded."""
    micro_batch_tokens: Count = 4096
    """Tokens in one forward pass: memory only, never the result. A longer episode runs alone."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    compile: bool = False
    """Run each layer through torch.compile; the first steps then take a minute or more."""


class CheckpointConfig(Section):
    every: Count | None = 50
    """Steps between checkpoints."""
    every_minutes: Annotated[float, Field(gt=0)] | None = 30
    """Minutes between checkpoints; whichever comes first counts."""
    keep: Count = 2
    """How many of the newest to keep."""


class SupervisorConfig(Section):
    stall_timeout: Seconds = 900
    """End the run when no step has finished for this long."""
    startup_timeout: Seconds = 1800
    """The longest that start-up, or the restart of a server, may take."""
    save_timeout: Seconds = 900
    """The longest that writing a checkpoint or the model may take."""


class RunConfig(Section):
    dir: Text = "runs/run"
    """The run folder; for a config file the default is runs/ and the file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Of the data's order, the sampling and the rewards' `random`."""
    save_tokens: bool = False
    """Also write each episode's token ids and log-probabilities."""
    time_limit: Seconds | None = None
    """Save and exit with code 75 before this much time has passed."""
    allow_changes: list[str] = []
    """Keys or sections that may differ from the checkpoint's on resume."""
    profile_step: Count | None = None
    """Write a torch profiler trace of this step's forward and backward passes to logs/."""


class Config(Section):
    """A whole run's settings. `load_config` builds one from YAML, and checks the files that it names."""

    model: ModelConfig
    data: DataConfig
    rewards: Annotated[list[RewardConfig], Field(min_length=1)]
    rollout: RolloutConfig = RolloutConfig()
    generator: GeneratorConfig = GeneratorConfig()
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    supervisor: SupervisorConfig = SupervisorConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _possible(self) -> Self:
        names = [reward.name for reward in self.rewards]
        if twins := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"rewards: two are named {twins.pop()}. Give one another `name`")
        if not any(reward.weight for reward in self.rewards):
            raise ValueError("rewards: every weight is 0, so nothing could be learned. Give one a weight")
        if self.rollout.truncated_reward and self.rollout.truncated != "penalize":
            raise ValueError(
                f"rollout.truncated_reward: has no effect while rollout.truncated is "
                f"{self.rollout.truncated}. Remove it, or set rollout.truncated=penalize"
            )
        return self

    @property
    def max_dropped_groups(self) -> int:
        return self.rollout.max_dropped_groups or max(64, 8 * self.learner.groups_per_step)

    def result_settings(self) -> dict[str, Any]:
        """By dotted key, the settings that decide what is learned, which a resume must not change."""
        settings = {
            f"{section}.{key}": value
            for section in ("model", "data", "rollout", "learner")
            for key, value in getattr(self, section).model_dump().items()
        }
        for reward in self.rewards:
            # Only the file's name counts, so that a project's folder can move.
            settings[f"rewards.{reward.name}.use"] = PurePath(reward.use).name
            for key in ("weight", "args", "on_timeout"):
                settings[f"rewards.{reward.name}.{key}"] = getattr(reward, key)
        settings["run.seed"] = self.run.seed
        return {key: value for key, value in settings.items() if key not in _FREE_ON_RESUME}


_FREE_ON_RESUME = {
    "model.dtype",
    "rollout.max_dropped_groups",
    "learner.steps",
    "learner.micro_batch_tokens",
    "learner.activation_checkpointing",
    "learner.compile",
}
