"""Declares the settings around the training: evaluations, checkpoints, time-outs, the service and the run folder."""

# ruff: noqa: RUF012 (pydantic copies a default)
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from grpo.config.fields import Count, Seconds, Section, Text, Trait


class EvalConfig(Section):
    """Says when the model is evaluated, and how an evaluation samples and scores."""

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
    """The reward that pass@k and the best step go by; when null, the rewards that judge the answer, not its form."""
    pass_reward: float = 1.0
    """The least score with which a completion passes."""


class CheckpointConfig(Section):
    """Says how often checkpoints are saved, and which of them are kept."""

    every: Count | None = 50
    """Steps between checkpoints, or null."""
    every_minutes: Annotated[float, Field(gt=0)] | None = 30
    """A number of minutes between checkpoints, or null; whichever of the two comes first counts."""
    keep: Count = 2
    """How many of the newest to keep. That of the best evaluation is kept too."""


class SupervisorConfig(Section):
    """Sets the time-outs that end a run which is stuck."""

    stall_timeout: Seconds = 900
    """End the run when nothing has moved for this long, or when one step takes ten times as long."""
    startup_timeout: Seconds = 1800
    """The longest that start-up, or the restart of the only server, may take."""
    save_timeout: Seconds = 900
    """The longest that writing a checkpoint or the model may take. One of over 50 GB gets this for each 50 GB."""


class SandboxConfig(Section):
    """Opens more to agents, environments and tools. A program under test gets none of it."""

    env: list[Text] = []
    """Variables to pass on although they look like secrets, by name."""
    read: Annotated[list[Text], Trait.PLACE] = []
    """More files and folders that they may read. A data file stays hidden unless it is listed itself."""
    write: Annotated[list[Text], Trait.PLACE] = []
    """More files, folders, devices and sockets that they may read and write, with all that is in them."""
    enabled: bool = True
    """With false they run unconfined, with all your files and secrets."""


def _of_a_cluster(address: str) -> str:
    if not re.fullmatch(r"auto|[\w.-]+:\d{1,5}", address):
        raise ValueError(f"{address!r} is no address of a Ray cluster. Write its head's HOST:PORT, or auto")
    return address


class WorkersConfig(Section):
    """Says where rewards, environments and agents run: on this machine, or on a Ray cluster."""

    ray: Annotated[str, AfterValidator(_of_a_cluster)] | None = None
    """The HOST:PORT of a Ray cluster's head, or `auto` for the cluster that this machine is in: they then run there."""
    env: list[Text] = []
    """Variables to send to the nodes, by name, besides those of `sandbox.env` and of a reward's `api_key_env`."""
    node_timeout: Annotated[Seconds, Field(ge=5)] = 30
    """A node that is silent for this long is lost, and its work is done again elsewhere."""
    wait_for_a_node: Seconds = 300
    """End the run when it has had no node for this long."""


class ServiceConfig(Section):
    """Says where the dashboard and the API listen, and where else metrics and warnings are sent."""

    host: Text = "127.0.0.1"
    """Where the dashboard and the API listen. All but /healthz needs a token."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """0 picks a free one."""
    tensorboard: bool = False
    """Also write the metrics to tensorboard/ in the run folder."""
    wandb: Text | None = None
    """Also send the metrics to this Weights & Biases project."""
    webhook: Annotated[Text | None, Trait.SECRET] = None
    """A URL that is told of the run's end and of each warning, or the environment variable that holds one."""


class RunConfig(Section):
    """Sets the run's folder, its seed and its time limit, and how it resumes or forks."""

    dir: Annotated[Text, Trait.FREE] = "runs/run"
    """The run folder; for a config file the default is runs/ and the file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Trait.ORDERS_DATA, Trait.DECIDES_WARM_START] = 0
    """It seeds the data's order, the sampling and the rewards' `random`."""
    save_tokens: Annotated[bool, Trait.FREE] = False
    """Also write each episode's token ids and log-probabilities."""
    time_limit: Annotated[Seconds | None, Trait.FREE] = None
    """Save and exit with code 75 before this much time has passed."""
    allow_changes: Annotated[list[str], Trait.FREE] = []
    """Keys or sections that may differ from the checkpoint's on resume."""
    fork: Annotated[Text | None, Trait.FREE] = None
    """Another run's folder, or one of its checkpoints: go on from that step in run.dir, with these settings."""
    profile_step: Annotated[Count | None, Trait.FREE] = None
    """Write a torch profiler trace of this step's forward and backward passes to logs/."""
