"""The command line and environment of a vLLM server that the run owns."""

import os
import re
import shutil
import socket
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from grpo.config import Config, GeneratorConfig
from grpo.errors import InputError
from grpo.placement import Kind, Seat
from grpo.supervisor import Child

_PLUGIN_FOLDER = Path(__file__).with_name("plugin")
# On a CPU, a seeded request whose prompt is split into chunks kills the engine.
_CPU_FLAGS = ["--enforce-eager", "--no-enable-chunked-prefill"]
# torchrun's variables would make the server's own ranks join the learner's group.
_LAUNCHER_VARIABLES = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


@dataclass(frozen=True)
class Serving:
    """What the run needs of a server."""

    dtype: str
    context: int
    vocabulary: int


def find_program(config: GeneratorConfig) -> str | None:
    """Looks beside this Python first, as its environment need not be activated."""
    name = os.path.expanduser(config.command[0])  # noqa: PTH111 (Path would drop a leading ./)
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def generator_kind(config: GeneratorConfig) -> Kind:
    if config.urls:
        return "attached"
    if config.backend == "transformers":
        return "embedded"
    if find_program(config):
        return "owned"
    default = GeneratorConfig()
    keys = ("backend", "command", "args", "replicas", "tensor_parallel")
    if asked := [key for key in keys if getattr(config, key) != getattr(default, key)]:
        raise InputError(
            f"generator.{asked[0]}: asks for vLLM, but there is no program {config.command[0]}. "
            "Install grpo's `vllm` extra, or set generator.command to where vLLM is."
        )
    return "embedded"


def new_server(config: Config, serving: Serving, seat: Seat, scratch: Path, log_file: Path) -> tuple[Child, str]:
    """A server that is yet to be entered, and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = config.generator
    flags = {
        "--host": "127.0.0.1",
        "--port": port,
        "--dtype": serving.dtype,
        "--max-model-len": serving.context,
        "--generation-config": "vllm",
        "--logprobs-mode": "processed_logprobs",  # else they ignore the temperature
        "--worker-extension-cls": "grpo_vllm.Worker",
    }
    environment = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLES.fullmatch(name)}
    environment.pop("VLLM_API_KEY", None)  # meant for some other server; this one would refuse the run
    environment |= {
        "VLLM_SERVER_DEV_MODE": "1",  # the routes for pausing and loading
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_RPC_BASE_PATH": str(scratch),  # its sockets go when the run does
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_PLUGIN_FOLDER), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }
    defaults = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if seat.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus)
        flags |= {"--tensor-parallel-size": len(seat.gpus), "--gpu-memory-utilization": seat.memory}
    else:
        # Left alone, it would take most of the memory, and pin itself to cores that the learner needs too.
        defaults |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        if config.rollout.max_staleness:  # then it works beside the learner; with all cores each, both would spin
            defaults["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // 2 // settings.replicas, 1))
    command = [
        find_program(settings) or settings.command[0],
        *settings.command[1:],
        config.model.name,
        *(str(word) for flag in flags.items() for word in flag),
        "--disable-uvicorn-access-log",
        *([] if seat.gpus else _CPU_FLAGS),
        *settings.args,
    ]
    return Child.running(command, log_file, defaults | environment), f"http://127.0.0.1:{port}"


def last_words(server: Child) -> str:
    """The end of its log, and before that the first error: vLLM buries it under two more tracebacks."""
    lines = server.log_lines()
    first_error = next((line for line in lines[:-20] if re.search(r"\b\w+(Error|Exception): ", line)), None)
    shown = [first_error, "...", *lines[-20:]] if first_error else lines[-20:]
    return "\n  ".join([f"The end of {server.log_file}:", *(line[:400] for line in shown)])
