"""Declares every setting, by section, with its type, its default and the line of help that docs/config.md shows."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic.fields import FieldInfo

from grpo.errors import did_you_mean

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
    "--weight-transfer-config": "generator.weight_sync",
    "--api-key": None,
}

# Where each objective's paper departs from the defaults, which are DAPO's.
_OBJECTIVES: dict[str, dict[str, Any]] = {
    "grpo": {"clip_high": 0.2, "normalization": "episode"},
    "dapo": {},
    "dr_grpo": {"clip_high": 0.2, "normalization": "constant", "advantage_scaling": "none"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "normalization": "episode"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0},
}
_AGENT_CONTEXT = 8192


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
    """Turns numbers back into words, since YAML reads the 64 of `[--max-num-seqs, 64]` as a number."""
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float) else word for word in value]
    return value


def _server(value: Any) -> Any:
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    if not is_url and not (isinstance(value, list) and value):
        raise ValueError("should be a URL, or a command in brackets of its own, as in [[python, server.py]]")
    return _words(value)


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Words = Annotated[list[str], BeforeValidator(_words)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def section_in(field: FieldInfo) -> type[Section] | None:
    """Returns the section that the field holds, be it one, or a list or a dict of them."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


class LoraConfig(Section):
    rank: Count = 16
    """The rank of each adapter."""
    alpha: Count = 32
    """An adapter's product is scaled by alpha / rank."""
    targets: list[Text] = []
    """Names of the linear layers to adapt, as in [q_proj, v_proj]; when empty, all but the output layer."""


class VisionConfig(Section):
    train: bool = False
    """Also train the vision tower and its projection; with model.lora, their linear layers get adapters too."""
    processor: dict[str, Any] = {}
    """Changes to the model's image processor, as in {max_pixels: 200000} or {do_image_splitting: false}."""


class ModelConfig(Section):
    name: Text
    """A Hub name or a folder, of a model or of a PEFT adapter."""
    chat_template: Text | None = None
    """A file with a chat template, in place of the tokenizer's."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute type; auto is bfloat16 where the hardware has it. Master weights are float32."""
    lora: LoraConfig | None = None
    """Train low-rank adapters in place of all weights."""
    vision: VisionConfig | None = None
    """How images are treated. Data with images needs no setting here."""


class EvalSet(Section):
    path: Text
    """A file, folder, glob or Hub data set."""
    subset: Text | None = None
    """The subset of a data set that has several."""
    split: Text | None = None
    """The split of a data set that has several; when null, test, or else validation."""
    prompt: Text | None = None
    """The column of the prompts; when null, data.prompt if the set has it, else detected."""
    answer: Text | None = None
    """The column of the gold values; when null, data.answer if the set has it, else detected."""
    limit: Count | None = None
    """Take only this many of its first rows."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


def named_sets(given: Any) -> Any:
    """Gives the name `eval` to a set that has none."""
    if isinstance(given, str) or (isinstance(given, dict) and "path" in given):
        return {"eval": given}
    return {} if given is None else given


class DataConfig(Section):
    train: Text | None = None
    """A file, folder, glob or Hub data set. Only a class or an agent that makes its own problems needs none."""
    subset: Text | None = None
    """The subset of a data set that has several."""
    split: Text | None = None
    """The split of a data set that has several; when null, train."""
    eval: Annotated[dict[Text, EvalSet], BeforeValidator(named_sets)] = {}
    """A set to evaluate on, which is then called `eval`, or several by name."""
    holdout: Count | None = None
    """Keep this many prompts of data.train out of training, and evaluate on them as the set `holdout`."""
    prompt: Text | None = None
    """The column of the prompts; detected when null."""
    answer: Text | None = None
    """The column of the gold values, which rewards get as `answer`; detected when null."""
    images: Text | None = None
    """The column of the images; detected when null."""
    fetch_images: bool = False
    """Download the images that rows give as URLs."""
    system_prompt: Text | None = None
    """The system message of each prompt that has none."""
    template: Text | None = None
    """The user's text, with {prompt} and any other {column} filled in."""
    deduplicate: bool = False
    """Keep only the first of the rows that have the same prompt."""
    shuffle: bool = True
    """Take the rows in a new, seeded order each epoch."""
    max_prompt_tokens: Count | None = None
    """Skip longer prompts; when null, only those that don't fit the model's context."""
    use_chat_template: bool = True
    """Wrap a text prompt as one user message, where the tokenizer has a chat template."""
    chat_template_args: dict[str, Any] = {}
    """Passed to the chat template, as in {enable_thinking: false}."""
    continue_final_message: bool | None = None
    """Have the model continue a chat's final assistant's message. When null it does not, and a warning says so."""
    ignore_columns: list[Text] = []
    """Columns to keep out of the prompt without a warning, such as `system`, `tools` or `context`."""


class RewardConfig(Section):
    use: Text
    """A built-in reward, `file.py:function` or `package.module:function`. A reward may be just this text."""
    name: str = ""
    """Its name in metrics and overrides; the function's when empty."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    args: dict[str, Any] = {}
    """More keyword arguments for each call."""
    as_text: bool = False
    """Give it each prompt and completion as one string, not as a list of messages."""
    per: Literal["group", "episode"] = "group"
    """Call it once a group, or once an episode, so that a failure costs one episode only."""
    timeout: Seconds = 30
    """The longest that one call may take."""
    on_timeout: float | None = None
    """The score of a call that overruns; when null, its episodes fail."""
    max_failure_share: Share = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Count | None = None
    """Processes that run it; when null, a quarter of the cores, from 2 to 8, or 1 for a local reward_model."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_function(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"use": given}
        if isinstance(given, dict) and isinstance(given.get("use"), str) and not given.get("name"):
            given = {**given, "name": given["use"].rpartition(":")[2]}
        match given:
            case {"use": "reward_model", "args": {"name": _}} if not given.get("workers"):  # each would load the model
                given = {**given, "workers": 1}
        return given


class EnvironmentConfig(Section):
    use: Text | None = None
    """A class with `reset`, and with `step` or methods that are tools, as `file.py:Name` or `package.module:Name`."""
    tools: list[Text] = []
    """Functions that the model may call, each as `file.py:function` or `package.module:function`."""
    mcp: list[Annotated[str | list[str], BeforeValidator(_server)]] = []
    """MCP servers whose tools the model may call, each as a URL or a command, as in [[python, server.py]]."""
    args: dict[str, Any] = {}
    """Keyword arguments of the class."""
    weight: float = 1.0
    """The factor of the environment's own reward, which is called `environment`, in the sum of rewards."""
    max_turns: Count = 8
    """The model's turns in an episode."""
    max_tokens: Count | None = None
    """An episode's tokens after the prompt, observations too; when null, max_turns times max_new_tokens."""
    max_seconds: Seconds = 600
    """The longest that an episode may spend in the environment."""
    timeout: Seconds = 30
    """The longest that one call may take."""
    max_failure_share: Share = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Count | None = None
    """Processes that run it; when null, a quarter of the cores, from 2 to 8."""

    @model_validator(mode="after")
    def _class_or_tools(self) -> Self:
        if not (self.use or self.tools or self.mcp):
            raise ValueError(
                "needs either `use`, a class, or `tools`, a list of functions, or `mcp`. Give at least one"
            )
        if not self.use and (self.args or self.weight != 1):
            raise ValueError("`args` and `weight` are for a class, and have no effect on `tools`. Remove them")
        return self


class AgentConfig(Section):
    use: Text | None = None
    """A function that talks to the model through OpenAI's API, as `file.py:function` or `package.module:function`."""
    command: Words = []
    """Or else a program that does, as in [python, my_agent.py]."""
    args: dict[str, Any] = {}
    """More keyword arguments for the function."""
    weights: dict[str, float] = {}
    """The factors of the rewards that it returns, by name; any other has 1. A plain number is called `agent`."""
    max_calls: Count = 50
    """Answers of the model in an episode."""
    max_tokens: Count | None = None
    """Tokens that are sampled in an episode, over all of its calls; when null, max_new_tokens for each."""
    max_context: Count | None = None
    """Tokens of one call with its answer; when null, the model's context, up to 8192."""
    timeout: Seconds = 600
    """The longest that an episode may take, without the time in which it waits for the model."""
    max_failure_share: Share = 0.1
    """End the run when it failed on more than this share of the last 100 groups."""
    workers: Count | None = None
    """Episodes that run at once, each in a process; when null, one for each 200 MB of the machine's memory."""

    @model_validator(mode="after")
    def _function_or_command(self) -> Self:
        if bool(self.use) == bool(self.command):
            raise ValueError("needs either `use`, a function, or `command`, a list of words. Give one of them")
        if self.command and self.args:
            raise ValueError("`args` is for a function. Put a command's arguments in `command`")
        return self

    def context(self, of_the_model: int | None) -> int:
        return min(self.max_context or _AGENT_CONTEXT, of_the_model or self.max_context or _AGENT_CONTEXT)


class RolloutConfig(Section):
    group_size: Annotated[int, Field(ge=2)] = 8
    """Completions of each prompt; their rewards are compared with each other."""
    max_new_tokens: Count = 512
    """The longest completion, or with an environment or an agent the longest turn."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The temperature of sampling, and of the learner's log-probabilities."""
    max_staleness: Annotated[int, Field(ge=0)] = 2
    """Steps that a trained episode may lag behind; 0 is synchronous GRPO."""
    on_stale: Literal["wait", "drop", "keep"] = "wait"
    """For a group that would miss its last step: wait for it, drop it once and sample again, or train it late."""
    max_inflight: Count | None = None
    """Episodes being sampled or scored at once; when null, as many as max_staleness allows."""
    drop_flat_groups: bool = True
    """Drop a group whose rewards are all equal, and sample another prompt in its place."""
    max_dropped_groups: Count | None = None
    """Replace at most this many dropped groups a step; when null, 8 steps' worth, and at least 64."""
    truncated: Literal["keep", "penalize", "mask", "drop_group"] = "keep"
    """What happens to a completion that max_new_tokens cut."""
    truncated_reward: float = 0.0
    """The reward that `penalize` gives."""
    stop: list[Text] = []
    """Strings that end a completion; they stay in its text."""
    curriculum: bool = False
    """Put off a prompt whose group was flat for 3 epochs, and for longer each time that it is flat again."""


class TaskConfig(Section):
    weight: Annotated[float, Field(gt=0)] = 1.0
    """Its share of the trained groups, against the other tasks' weights."""
    data: DataConfig = DataConfig()
    """Keys of `data`; the others come from the top level."""
    rewards: list[RewardConfig] = []
    """Its rewards, in place of the top level's."""
    environment: EnvironmentConfig | None = None
    """Its environment, in place of the top level's environment or agent."""
    agent: AgentConfig | None = None
    """Its agent, in place of the top level's environment or agent."""
    rollout: RolloutConfig = RolloutConfig()
    """Keys of `rollout`, but for max_staleness, on_stale, max_inflight and max_dropped_groups."""


class WarmStartConfig(Section):
    data: Text
    """Demonstrations, as `messages`, or as `prompt` and `completion`: a file, folder, glob or Hub data set."""
    steps: Count = 20
    """Supervised steps before step 1."""
    batch_size: Count = 16
    """Demonstrations in each."""
    lr: Annotated[float, Field(gt=0)] | None = None
    """Their learning rate, which is constant; when null, learner.lr."""


class TeacherConfig(Section):
    name: Text | None = None
    """A Hub name or a folder, of a model with the policy's vocabulary. It is loaded beside the learner."""
    url: Annotated[str, Field(pattern="^https?://")] | None = None
    """Or else a vLLM server that serves such a model."""
    api_key_env: Text | None = None
    """The environment variable that holds that server's key."""
    weight: Annotated[float, Field(gt=0)] = 1.0
    """The factor of the teacher's log-probability less the policy's, in each token's advantage."""

    @model_validator(mode="after")
    def _local_or_served(self) -> Self:
        if bool(self.name) == bool(self.url):
            raise ValueError("needs either `name`, a model, or `url`, a vLLM server. Give one of them")
        return self


class GeneratorConfig(Section):
    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """auto is vllm where it is installed or `urls` is set, else transformers."""
    command: Annotated[Words, Field(min_length=1)] = ["vllm", "serve"]
    """How to start a vLLM server."""
    args: Words = []
    """More flags for that command."""
    replicas: Count = 1
    """vLLM servers to start."""
    tensor_parallel: Count = 1
    """GPUs for each of them."""
    gpu_memory: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The generator's share of a GPU's memory; when null, 0.9, or 0.3 beside the learner."""
    urls: list[str] = []
    """Attach to these running vLLM servers instead of starting any."""
    nodes: Annotated[int, Field(ge=0)] = 0
    """Attach to the servers of this many `grpo generator` commands, which are found through run.dir."""
    host: Text = "127.0.0.1"
    """Where the servers of `grpo generator` listen; 0.0.0.0 lets a learner on another node reach them."""
    linger: Seconds = 300
    """How long `grpo generator` waits for a learner that was lost to come back."""
    weight_sync: Literal["auto", "files", "broadcast"] = "auto"
    """How weights reach vLLM; auto is broadcast between GPUs of their own, else files."""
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
        starts_servers = self.args or self.replicas > 1 or self.tensor_parallel > 1 or self.nodes
        if self.backend == "transformers" and (self.urls or starts_servers):
            raise ValueError(
                "urls, nodes, args, replicas and tensor_parallel are for vLLM, but backend is transformers. "
                "Remove them, or set generator.backend=vllm"
            )
        if self.urls and starts_servers:
            raise ValueError(
                "urls attaches to running servers, while nodes, args, replicas and tensor_parallel are for "
                "servers that grpo starts. Remove one or the other"
            )
        return self


class LearnerConfig(Section):
    steps: Count = 100
    """Steps, each on a new batch. Raise it to continue a finished run."""
    epochs: Annotated[float, Field(gt=0)] | None = None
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
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's decay rates."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Field(gt=0)] | None = 1.0
    """Scale a longer gradient down to this norm; null turns that off."""
    max_rollbacks: Annotated[int, Field(ge=0)] = 0
    """After a collapse, go back to the last good checkpoint with a lower learning rate, up to this many times."""
    loss: Text = "dapo"
    """The objective: grpo, dapo, dr_grpo, gspo, cispo, or `file.py:function`. It sets the defaults of its paper."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The probability ratio is clipped at 1 minus this."""
    clip_high: Annotated[float, Field(ge=0)] = 0.28
    """The probability ratio is clipped at 1 plus this."""
    advantage_scaling: Literal["std", "none"] = "std"
    """Whether a reward's distance from its group's mean is divided by the group's standard deviation."""
    advantage: Text | None = None
    """Your own `file.py:function` from a group's rewards to its advantages, in place of that distance."""
    normalization: Literal["token", "episode", "constant"] = "token"
    """The loss is a mean over tokens, a mean of episodes' means, or a sum over the most tokens there could be."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Truncated importance sampling: weigh each token by its ratio at the step's start, up to this."""
    importance_mask: Annotated[list[Annotated[float, Field(ge=0)]], Field(min_length=2, max_length=2)] | None = None
    """Masked importance sampling: the same weight, but 0 outside of this range, as in [0.5, 5]."""
    kl_coef: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL term against the starting model; at 0 no reference model is loaded."""
    micro_batch_tokens: Count = 4096
    """Tokens in one forward pass: memory only, never the result. It is halved if memory runs out."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory. It comes on if one episode needs it."""
    offload_optimizer: bool = False
    """Keep the float32 master weights and AdamW's state in the host's memory, and update them there."""
    compile: bool = False
    """Run each layer through torch.compile; the first steps then take a minute or more."""
    sharding: Literal["hybrid", "full"] = "hybrid"
    """Under torchrun on several nodes: shard the model within each node, or over all ranks."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_objective(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(loss := given.get("loss"), str):
            return _OBJECTIVES.get(loss, {}) | given
        return given

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.updates_per_step > self.groups_per_step:
            raise ValueError(f"updates_per_step needs a group for each update. Lower it to {self.groups_per_step}")
        if self.importance_mask and not self.importance_mask[0] < 1 < self.importance_mask[1]:
            raise ValueError("importance_mask is the range of ratios to keep, and must have 1 inside, as in [0.5, 5]")
        return self

    @field_validator("loss")
    @classmethod
    def _known_objective(cls, loss: str) -> str:
        if loss not in _OBJECTIVES and ":" not in loss:
            raise ValueError(f"no objective is called {loss}. {did_you_mean(loss, _OBJECTIVES)} Yours is file.py:name")
        return loss


def objective_defaults(loss: str) -> dict[str, Any]:
    keys = {key for changes in _OBJECTIVES.values() for key in changes}
    return {key: LearnerConfig.model_fields[key].default for key in keys} | _OBJECTIVES.get(loss, {})


class EvalConfig(Section):
    every: Count | None = None
    """Steps between evaluations; there is always one before training and one at the end."""
    patience: Count | None = None
    """Finish the run after this many evaluations in a row that don't beat the best one."""
    samples: Count = 1
    """Completions of each prompt; pass@k is given for k up to this."""
    temperature: Annotated[float, Field(ge=0.01)] | None = None
    """The temperature of sampling; when null, rollout.temperature. 0.01 is as good as greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens that together have this probability."""
    top_k: Count | None = None
    """Sample only among this many of the likeliest tokens."""
    metric: Text | None = None
    """The reward that pass@k and the best step go by; when null, the weighted sum."""
    pass_reward: float = 1.0
    """The least reward with which a completion passes."""
    timeout: Seconds = 3600
    """The longest that one evaluation may take."""


class CheckpointConfig(Section):
    every: Count | None = 50
    """Steps between checkpoints, or null."""
    every_minutes: Annotated[float, Field(gt=0)] | None = 30
    """A number of minutes between checkpoints, or null; whichever of the two comes first counts."""
    keep: Count = 2
    """How many of the newest to keep."""
    keep_best: bool = True
    """Also keep that of the best evaluation, by the mean of the sets' rewards."""


class SupervisorConfig(Section):
    stall_timeout: Seconds = 900
    """End the run when nothing has moved for this long, or when one step takes ten times as long."""
    startup_timeout: Seconds = 1800
    """The longest that start-up, or the restart of the only server, may take."""
    save_timeout: Seconds = 900
    """The longest that writing a checkpoint or the model may take."""


class ServiceConfig(Section):
    host: Text = "127.0.0.1"
    """Where the dashboard and the API listen. Beyond loopback, reading needs the token too."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """0 picks a free one."""
    tensorboard: bool = False
    """Also write the metrics to tensorboard/ in the run folder."""
    wandb: Text | None = None
    """Also send the metrics to this Weights & Biases project."""
    webhook: Text | None = None
    """A URL that is told of the run's end and of each warning, or the environment variable that holds one."""


class RunConfig(Section):
    dir: Text = "runs/run"
    """The run folder; for a config file the default is runs/ and the file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """It seeds the data's order, the sampling and the rewards' `random`."""
    save_tokens: bool = False
    """Also write each episode's token ids and log-probabilities."""
    time_limit: Seconds | None = None
    """Save and exit with code 75 before this much time has passed."""
    allow_changes: list[str] = []
    """Keys or sections that may differ from the checkpoint's on resume."""
    fork: Text | None = None
    """Another run's folder, or one of its checkpoints: go on from that step in run.dir, with these settings."""
    profile_step: Count | None = None
    """Write a torch profiler trace of this step's forward and backward passes to logs/."""
