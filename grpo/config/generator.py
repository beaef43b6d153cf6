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
    """auto is vllm where it is installed or `urls` is set, else transformers."""
    command: Annotated[Words, Field(min_length=1), Trait.SECRET] = ["vllm", "serve"]
    """How to start a vLLM server."""
    args: Annotated[Words, Trait.SECRET] = []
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
    """How long `grpo generator` waits for a learner that was lost, and a run for servers that are all cut off."""
    weight_sync: Literal["auto", "files", "broadcast"] = "auto"
    """How weights reach vLLM; auto is broadcast between GPUs of their own, else files."""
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
