"""Builds the command line and environment of a vLLM server that the run, or `grpo generator`, owns."""

import contextlib
import ipaddress
import itertools
import json
import logging
import math
import os
import re
import shutil
import socket
import sysconfig
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.config import GeneratorConfig, SupervisorConfig
from grpo.errors import InputError
from grpo.generator.grammars import Grammars
from grpo.generator.vllm import experts
from grpo.generator.vllm.constraints import GRAMMAR_FLAGS, alternatives_for
from grpo.model.expert_choices import RoutingShape
from grpo.model.head import has_float32_head
from grpo.model.placement import Devices, Kind
from grpo.model.vision import Vision
from grpo.storage.paths import RunPaths
from grpo.storage.scratch import Scratch
from grpo.supervisor import Child

log = logging.getLogger(__name__)

_PLUGIN_FOLDER = Path(__file__).with_name("plugin")
# On a CPU, a seeded request whose prompt is split into chunks kills the engine.
_CPU_FLAGS = ["--enforce-eager", "--no-enable-chunked-prefill"]
MOST_SEQUENCES = 1024  # vLLM's largest default; its warm-up samples for that many at once
MOST_HYBRID_SEQUENCES = 256  # its smallest: it won't start unless each sequence's recurrent state fits
_UNROUNDED = ("auto", "bfloat16", "float16", "float32")
_NOT_INHERITED = re.compile(
    # torchrun's would make the server's own ranks join the learner's group.
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
    # Meant for some other server: this one would refuse the run, unpickle requests, or leave out the guard.
    r"|VLLM_(API_KEY|ALLOW_INSECURE_SERIALIZATION|USE_RUST_FRONTEND)"
)
# A server binds its port long after it was found free, and meanwhile the kernel may offer it again.
_ports_given: deque[int] = deque(maxlen=256)


@dataclass(frozen=True)
class VllmSettings:
    """Says how to start the run's servers, and what the run needs of any server."""

    config: GeneratorConfig
    limits: SupervisorConfig
    paths: RunPaths
    model: str
    dtype: str
    context: int  # 0 leaves it to the model
    episodes_in_flight: int
    vocabulary: int
    longrope_threshold: int | None  # its context must not be longer
    grammars: Grammars
    has_stop_strings: bool
    has_grammars: bool  # a task's settings constrain its replies
    has_agents: bool  # whose calls may ask for a grammar, or may never
    top_k: int | None  # the largest that a task trains with
    is_hybrid: bool
    starting_version: int | None  # the policy version of the weights that a server starts with, if one has them
    vision: Vision | None = None  # if the run has images
    head_dtype: str = "auto"  # the setting model.head_dtype
    config_changes: dict[str, Any] = field(default_factory=dict)  # that an adapter makes to the shape of `model`
    tokenizer: str | None = None  # an adapter may have its own
    routing: RoutingShape | None = None  # if the learner replays the server's choice of experts

    @property
    def may_get_grammars(self) -> bool:
        return self.has_grammars or self.has_agents


def find_program(config: GeneratorConfig) -> str | None:
    """Returns vLLM's path. It looks beside this Python first, as its environment need not be activated."""
    name = os.path.expanduser(config.command[0])  # noqa: PTH111 (Path would drop a leading ./)
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def generator_kind(config: GeneratorConfig) -> Kind:
    if config.urls or config.nodes:
        return "attached"
    if config.backend == "transformers":
        return "embedded"
    if find_program(config):
        return "owned"
    default = GeneratorConfig()
    keys = ("backend", "command", "args", "replicas", "tensor_parallel")
    asked = [key for key in keys if getattr(config, key) != getattr(default, key)]
    if asked:
        raise no_program(config, asked[0])
    return "embedded"


def no_program(config: GeneratorConfig, key: str) -> InputError:
    return InputError(
        f"generator.{key}: asks for vLLM, but there is no program {config.command[0]}. "
        "Install grpo's `vllm` extra (pip install 'vllm>=0.31,<0.36'), or set generator.command to where vLLM is."
    )


def flags_in(args: list[str]) -> dict[str, str]:
    """Returns each flag of a vLLM command line with the word that follows it, however the two are spelt."""
    flags = {}
    for word, next_word in itertools.pairwise([*args, ""]):
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            flags[flag.replace("_", "-")] = value if equals else next_word
    return flags


def rounding_flags(args: list[str]) -> list[str]:
    """Returns the flags with which vLLM keeps its weights or its KV cache in fewer bits than the learner."""
    rounding = ("--quantization", "-q", "--quantization-config", "--kv-cache-dtype")
    return [f"{flag} {value}" for flag, value in flags_in(args).items() if flag in rounding and value not in _UNROUNDED]


def warn_of_rounding(who: str, args: list[str]) -> None:
    if flags := rounding_flags(args):
        log.warning(
            "%s has %s, so vLLM samples from a rounded copy of the policy, and every episode is off-policy. "
            "Watch logprob_gap, and set learner.importance_cap=2 to correct for it.",
            who,
            " and ".join(flags),
        )


def new_server(
    settings: VllmSettings, devices: Devices, scratch: Scratch, log_file: Path, host: str = "127.0.0.1"
) -> tuple[Child, str]:
    """Returns a server, which starts when it is entered, and its URL. The run's token must exist."""
    config = settings.config
    port = _free_port(host)
    program = find_program(config) or config.command[0]
    command = [program, *config.command[1:], settings.model, "--host", host, "--port", str(port)]
    for flag, value in _flags_with_values(settings, devices).items():
        command += [flag, str(value)]
    command += _feature_flags(settings, devices)
    command += _with_overrides(config.args, _config_overrides(settings, devices))

    environment = _environment(devices, scratch, settings.paths.token)
    environment.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(math.ceil(settings.limits.startup_timeout)))
    # vLLM's virtual environment need not be activated, and its kernels' compilers look for `ninja` on the PATH.
    environment["PATH"] = os.pathsep.join([str(Path(program).absolute().parent), *os.get_exec_path()])
    return Child.running(command, log_file, environment), f"http://{_as_others_reach(host)}:{port}"


def _flags_with_values(settings: VllmSettings, devices: Devices) -> dict[str, object]:
    config = settings.config
    users_flags = flags_in(config.args)
    flags: dict[str, object] = {"--dtype": settings.dtype}
    if settings.context:
        flags["--max-model-len"] = settings.context
    flags |= {
        "--generation-config": "vllm",
        "--logprobs-mode": "processed_logprobs",  # else they ignore the temperature
        "--worker-extension-cls": "grpo_vllm.Worker",
        "--weight-transfer-config": '{"backend":"grpo"}',
        "--middleware": "grpo_guard.Guard",
        # Mistral's models also come in a format of their own, which vLLM prefers, with other names for the tensors.
        "--config-format": "hf",
        # Weights of another shape than the files' come with the first sync.
        "--load-format": "dummy" if settings.config_changes else "hf",
    }
    if settings.may_get_grammars:
        flags |= GRAMMAR_FLAGS
    if settings.top_k:
        flags["--max-logprobs"] = alternatives_for(settings.top_k, settings.vocabulary)
    if settings.tokenizer not in (None, settings.model):
        flags["--tokenizer"] = settings.tokenizer
    if "--max-num-seqs" not in users_flags and "--max-num-batched-tokens" not in users_flags:
        servers = config.replicas * max(config.nodes, 1)
        most = MOST_HYBRID_SEQUENCES if settings.is_hybrid else MOST_SEQUENCES
        flags["--max-num-seqs"] = min(math.ceil(settings.episodes_in_flight / servers), most)
    if devices.gpus:
        flags["--tensor-parallel-size"] = len(devices.gpus)
        flags["--gpu-memory-utilization"] = devices.memory
    return flags


def _config_overrides(settings: VllmSettings, devices: Devices) -> dict[str, Any]:
    """Returns what the run changes in the model's config."""
    overrides = dict(settings.config_changes)
    # vLLM refuses a float32 head for a quantized output layer.
    if has_float32_head(settings.head_dtype, bool(devices.gpus)) and not rounding_flags(settings.config.args):
        overrides["head_dtype"] = "float32"
    return overrides


def _with_overrides(args: list[str], ours: dict[str, Any]) -> list[str]:
    """Returns the user's flags with these overrides. vLLM takes only the last set, so that has the user's too."""
    given = flags_in(args).get("--hf-overrides")
    if not ours:
        return args
    if given is None:
        return ["--hf-overrides", json.dumps(ours, separators=(",", ":")), *args]
    try:
        theirs = dict(json.loads(given))
        if "text_config" in ours:
            theirs["text_config"] = ours["text_config"] | theirs.get("text_config", {})
    except (ValueError, TypeError):
        raise InputError(f"generator.args: --hf-overrides is {given}. Give it an object in JSON.") from None
    return [*args, "--hf-overrides", json.dumps(ours | theirs, separators=(",", ":"))]


def _feature_flags(settings: VllmSettings, devices: Devices) -> list[str]:
    """Returns the flags that turn parts of vLLM on or off."""
    flags = ["--disable-uvicorn-access-log"]
    if settings.vision:
        flags += _vision_flags(settings.vision)
    else:
        # With a tokenizer the API process decodes text that nobody reads, and falls behind the GPU.
        if not settings.has_stop_strings and not settings.may_get_grammars:
            flags.append("--skip-tokenizer-init")
        flags.append("--language-model-only")
    if settings.routing and experts.can_report(flags_in(settings.config.args), bool(devices.gpus)):
        flags.append(experts.FLAG)
        if settings.has_agents and not settings.vision:  # only this flag's route has the experts in a stream
            flags.append("--enable-scale-out")
    if not devices.gpus:
        flags += _CPU_FLAGS
        if settings.is_hybrid:  # vLLM can cache a hybrid model's prefixes only with chunked prefill
            flags.append("--no-enable-prefix-caching")
    return flags


def _vision_flags(vision: Vision) -> list[str]:
    # The first flag adds the route that takes token ids with images.
    flags = ["--enable-scale-out", "--limit-mm-per-prompt", '{"video":0,"audio":0}']
    if vision.settings.processor:
        flags += ["--mm-processor-kwargs", json.dumps(vision.settings.processor)]
    return flags


def _environment(devices: Devices, scratch: Scratch, token_file: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    ours = {
        "VLLM_SERVER_DEV_MODE": "1",  # the routes for pausing and loading
        "VLLM_RELOAD_MODE": "layerwise",  # as the plug-in loads; 0.35 would prepare the model for another way
        "GRPO_TOKEN_FILE": str(token_file),
        "VLLM_NO_USAGE_STATS": "1",
        # Its sockets and temporary files go when the run does.
        "VLLM_RPC_BASE_PATH": str(scratch.in_memory),
        "TMPDIR": str(scratch.temporary),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_PLUGIN_FOLDER), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        # Its own processes talk on loopback, whichever interface the learner's ranks were given.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if devices.gpus:
        return inherited | ours | {"CUDA_VISIBLE_DEVICES": ",".join(devices.gpus)}
    # Left alone, vLLM would take most of the memory, and pin itself to cores that the learner needs too.
    defaults = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if devices.threads:
        defaults["OMP_NUM_THREADS"] = str(devices.threads)
    return defaults | inherited | ours


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with contextlib.ExitStack() as probes:  # each stays open, so that the next gets another port
            while True:
                probe = probes.enter_context(socket.create_server((host, 0), family=family))
                port = int(probe.getsockname()[1])
                if port not in _ports_given:
                    _ports_given.append(port)
                    return port
    except (OSError, TypeError) as error:  # the latter for a name that can't be encoded
        raise InputError(
            f"generator.host: can't listen on {host}: {error}. Give an address of this machine, or 0.0.0.0."
        ) from None


def _as_others_reach(host: str) -> str:
    """Returns the host for the URL of a server that listens on this address."""
    if host not in ("0.0.0.0", "::"):
        return f"[{host}]" if ":" in host else host
    # A container's name means nothing outside it, while Debian gives its own name a loopback address.
    name = socket.gethostname()
    if host == "0.0.0.0":
        with contextlib.suppress(OSError):  # then others may still know the name
            address = socket.gethostbyname(name)
            if not ipaddress.ip_address(address).is_loopback:
                return address
    return name


def log_tail(server: Child) -> str:
    """Returns the end of the log, and before that the first error, which vLLM buries under two more tracebacks."""
    lines = server.log_lines()
    shown = lines[-20:]
    for line in lines[:-20]:
        if re.search(r"\b\w+(Error|Exception): ", line) and " WARNING " not in line:
            shown = [line, "...", *shown]
            break
    return "\n  ".join([f"The end of {server.log_file}:", *(line[:400] for line in shown)])
