"""Declares the settings of the generator, and refuses those that contradict each other."""

# ruff: noqa: RUF012 (pydantic copies a default)
import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from grpo.config.fields import Count, Seconds, Section, Text, Trait, Words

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


class GeneratorConfig(Section):
    """Says what samples the completions, and how vLLM's servers are started or found."""

    backend: Literal["auto", "vllm", "transformers"] = "auto"
    """What samples the completions.

    `vllm` uses vLLM servers. `transformers` samples inside the training process. `auto` uses vLLM if it is installed or
    if `generator.urls` or `generator.nodes` is set, and transformers otherwise.
    """

    command: Annotated[Words, Field(min_length=1), Trait.SECRET] = ["vllm", "serve"]
    """The command that starts a vLLM server.

    If vLLM is in another virtual environment, give its path, as in `[/opt/vllm/bin/vllm, serve]`.
    """

    args: Annotated[Words, Trait.SECRET] = []
    """Extra flags for that command, such as `[--max-num-seqs, 64]`. A flag that the run sets itself is refused."""

    replicas: Count = 1
    """The number of vLLM servers to start on a node. Each has a whole copy of the model."""

    tensor_parallel: Count = 1
    """The number of GPUs for each vLLM server."""

    gpu_memory: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of each GPU's memory that the generator may use.

    Default: 0.9 on a GPU of its own, and 0.3 on a GPU that it shares with the learner.
    """

    urls: list[str] = []
    """The addresses of vLLM servers that you have started yourself. The run uses them, and starts none."""

    nodes: Annotated[int, Field(ge=0)] = 0
    """The number of nodes on which you run `grpo generator`.

    The run finds their servers through `run.dir`, and starts none itself.
    """

    host: Text = "127.0.0.1"
    """The address on which the servers of `grpo generator` listen.

    Set it to `0.0.0.0` if the learner is on another node.
    """

    linger: Seconds = 300
    """How many seconds each side waits after losing the other.

    `grpo generator` waits this long for the learner to come back. A run that can reach none of its servers waits this
    long for one of them.
    """

    weight_sync: Literal["auto", "files", "broadcast"] = "auto"
    """How new weights reach vLLM after each step.

    `broadcast` sends them over NCCL, or over gloo where NCCL can't be used. `files` writes them to shared memory or to
    `run.dir`. `auto` broadcasts if the learner and each server have GPUs of their own, and uses files otherwise.
    """

    max_restarts: Annotated[int, Field(ge=0)] = 3
    """How many times each vLLM server may crash and come back. One more crash ends the run."""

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
            flag = word.partition("=")[0].replace("_", "-")
            if flag in _OWN_SERVER_FLAGS:
                key = _OWN_SERVER_FLAGS[flag]
                instead = f", and set {key}" if key else ""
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
