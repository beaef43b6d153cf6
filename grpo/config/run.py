"""Declares the settings around the training: evaluations, checkpoints, time-outs, the service and the run folder."""

# ruff: noqa: RUF012 (pydantic copies a default)
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from grpo.config.fields import Count, Seconds, Section, Text, Trait


class EvalConfig(Section):
    """Says when the model is evaluated, and how an evaluation samples and scores."""

    every: Count | None = None
    """The number of steps between evaluations.

    The run always evaluates before its first step and after its last. Default: no evaluations in between.
    """

    patience: Count | None = None
    """Early stopping: finish the run after this many evaluations in a row that do not beat the best one.

    It needs `eval.every`. Default: never stop early.
    """

    samples: Count = 1
    """The number of completions for each prompt. pass@k is reported for k up to this number."""

    temperature: Annotated[float, Field(ge=0.01)] | None = None
    """The sampling temperature in evaluations.

    For greedy decoding, use the lowest value, 0.01. Default: `rollout.temperature`.
    """

    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling in evaluations. 1.0 turns it off. `rollout.top_p` does not apply to evaluations."""

    top_k: Count | None = None
    """Top-k sampling in evaluations. `rollout.top_k` does not apply to evaluations. Default: no limit."""

    metric: Text | None = None
    """The name of the reward that decides pass@k, the best step and early stopping.

    Default: the weighted mean of the rewards that judge the answer, which leaves out format rewards and penalties.
    """

    pass_reward: float = 1.0
    """The lowest score that counts as a pass in pass@k."""


class CheckpointConfig(Section):
    """Says how often checkpoints are saved, and which of them are kept."""

    every: Count | None = 50
    """The number of steps between checkpoints. With `null`, only `checkpoint.every_minutes` counts."""

    every_minutes: Annotated[float, Field(gt=0)] | None = 30
    """Also save a checkpoint when this many minutes have passed since the last one.

    With `null`, only `checkpoint.every` counts.
    """

    keep: Count = 2
    """How many of the newest checkpoints to keep. The checkpoint with the best evaluation is kept as well."""


class SupervisorConfig(Section):
    """Sets the time-outs that end a run which is stuck."""

    stall_timeout: Seconds = 900
    """End the run if it makes no progress for this many seconds.

    Sampled tokens and finished micro-batches count as progress. The run also ends if one step takes ten times as long.
    """

    startup_timeout: Seconds = 1800
    """The most seconds that start-up may take, including the download and loading of the model.

    The same limit applies when the run's only vLLM server restarts.
    """

    save_timeout: Seconds = 900
    """The most seconds that saving a checkpoint or the final model may take.

    Above 50 GB the limit grows in proportion, so 100 GB get twice as long.
    """


class SandboxConfig(Section):
    """Opens more to agents, environments and tools. A program under test gets none of it."""

    env: list[Text] = []
    """The names of environment variables to pass on although they look like secrets, such as `[SEARCH_API_KEY]`."""

    read: Annotated[list[Text], Trait.PLACE] = []
    """Extra files and folders that the code may read. A data file stays hidden unless you list the file itself."""

    write: Annotated[list[Text], Trait.PLACE] = []
    """Extra files, folders, devices and sockets that the code may read and write.

    A folder includes all that is in it.
    """

    enabled: bool = True
    """With `false`, agents, environments and tools run unconfined, with access to all your files and secrets."""


def _of_a_cluster(address: str) -> str:
    if not re.fullmatch(r"auto|[\w.-]+:\d{1,5}", address):
        raise ValueError(f"{address!r} is no address of a Ray cluster. Write its head's HOST:PORT, or auto")
    return address


class WorkersConfig(Section):
    """Says where rewards, environments and agents run: on this machine, or on a Ray cluster."""

    ray: Annotated[str, AfterValidator(_of_a_cluster)] | None = None
    """Run rewards, environments and agents on a Ray cluster.

    Give the `HOST:PORT` of its head, or `auto` for the cluster that this machine belongs to. Default: run them on this
    machine.
    """

    env: list[Text] = []
    """The names of environment variables to send to the Ray nodes.

    Those in `sandbox.env` and in a reward's `api_key_env` are sent anyway.
    """

    node_timeout: Annotated[Seconds, Field(ge=5)] = 30
    """A Ray node that is silent for this many seconds counts as lost. Its work is done again on other nodes."""

    wait_for_a_node: Seconds = 300
    """End the run if it has had no Ray node for this many seconds."""


class ServiceConfig(Section):
    """Says where the dashboard and the API listen, and where else metrics and warnings are sent."""

    host: Text = "127.0.0.1"
    """The address on which the dashboard and the HTTP API listen.

    The default accepts connections from this machine only. Every route except `/healthz` needs a token.
    """

    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port of the dashboard and the HTTP API. 0 picks a free port, which the run prints."""

    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `tensorboard/` in the run folder."""

    wandb: Text | None = None
    """Also send the metrics to the Weights & Biases project of this name."""

    webhook: Annotated[Text | None, Trait.SECRET] = None
    """A URL that gets a POST request at each warning, at each rollback and at the end of the run.

    You may also give the name of an environment variable that holds the URL.
    """


class RunConfig(Section):
    """Sets the run's folder, its seed and its time limit, and how it resumes or forks."""

    dir: Annotated[Text, Trait.FREE] = "runs/run"
    """The folder for the run's checkpoints, metrics, episodes and final model.

    If it already has a checkpoint, the run resumes. For a config file `NAME.yaml`, the default is `runs/NAME`.
    """

    seed: Annotated[int, Field(ge=0, lt=2**63), Trait.ORDERS_DATA, Trait.DECIDES_WARM_START] = 0
    """The random seed. It decides the order of the data, the sampling, and the state of `random` in your rewards."""

    save_tokens: Annotated[bool, Trait.FREE] = False
    """Also store each episode's token ids and log-probabilities in `episodes/`."""

    time_limit: Annotated[Seconds | None, Trait.FREE] = None
    """Save a checkpoint and exit with code 75 shortly before this much time has passed.

    Set it to the time limit of a Slurm job, such as `4h`. Default: no limit.
    """

    allow_changes: Annotated[list[str], Trait.FREE] = []
    """Keys or whole sections that may differ from the checkpoint's when the run resumes, such as
    `[learner.lr, rewards]`.

    Without it, a change to what the run learns is refused.
    """

    fork: Annotated[Text | None, Trait.FREE] = None
    """Start from another run's checkpoint, and go on from its step with this config.

    Give the checkpoint's folder, or the other run's folder for its newest checkpoint. The new run goes into `run.dir`.
    """

    profile_step: Annotated[Count | None, Trait.FREE] = None
    """Profile the forward and backward passes of this step with torch's profiler, and write the trace to `logs/`."""
