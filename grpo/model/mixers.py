"""Has a hybrid model's recurrent and convolutional modules, its mixers, follow a `Recurrence`.

In transformers, a mixer's tokens reach each other only through a few functions, which have the same names in all
families. There is no registry for those, as there is for attention. So a mixer runs its own `forward`, with these
names bound to the `grpo_recurrence` argument of the model's call. Without that argument it runs as it always did.
"""

import contextlib
import importlib.util
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.model.scans import Convolution, DeltaRule, Kernels, Mamba1, Mamba2, Recurrence
from grpo.model.shape import layers_with_state

_CONVOLUTION = "causal_conv1d_fn"
_SCANS = ("torch_chunk_gated_delta_rule", "mamba2_chunk_scan", "mamba_selective_scan")
_SMALL_CHUNK = 16


def mixers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [mixer for layer in _layers(model) for mixer in _mixers_in(layer)]


def are_known(model: PreTrainedModel) -> bool:
    """Says whether each layer with a state has a mixer, and that has a known scan unless the layer only convolves."""
    kinds = layers_with_state(model.config)
    scans = [not _names_in(type(mixer)).isdisjoint(_SCANS) for mixer in mixers_of(model)]
    return scans == [kind != "conv" for kind in kinds]


def open_mixers(model: PreTrainedModel) -> None:
    for layer in _layers(model):
        closed = [mixer for mixer in _mixers_in(layer) if not hasattr(mixer, "grpo_recurrence")]
        for mixer in closed:
            kind: Any = type(mixer)
            mixer.__class__ = _opened(kind)
        if closed:
            layer.register_forward_pre_hook(_hand_over, with_kwargs=True)


def own_output(mixer: Any, hidden_states: Tensor) -> Tensor:
    """Runs an opened mixer as transformers does, with a sequence in each row."""
    return mixer.grpo_own_forward(hidden_states)  # type: ignore[no-any-return]


@contextlib.contextmanager
def in_small_chunks(model: PreTrainedModel) -> Iterator[None]:
    """Lets transformers' reference for Mamba 2 run on a few tokens. Padded to a real chunk, they take gigabytes."""
    on_kernels = has_kernels("mamba_ssm", next(model.parameters()))
    chunked: list[Any] = [mixer for mixer in mixers_of(model) if hasattr(mixer, "chunk_size") and not on_kernels]
    sizes = {mixer: mixer.chunk_size for mixer in chunked}
    try:
        for mixer in chunked:
            mixer.chunk_size = _SMALL_CHUNK
        yield
    finally:
        for mixer, size in sizes.items():
            mixer.chunk_size = size


def _layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _mixers_in(layer: torch.nn.Module) -> list[torch.nn.Module]:
    return [child for child in layer.children() if _CONVOLUTION in _names_in(type(child))]


def _names_in(kind: Any) -> set[str]:
    """Returns the names that a kind of module uses in its own `forward`."""
    forward = inspect.unwrap(getattr(kind, "grpo_own_forward", kind.forward))
    return set(forward.__code__.co_names) if inspect.isfunction(forward) else set()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hand_over(layer: torch.nn.Module, _arguments: Any, named: dict[str, Any]) -> None:
    """Not every layer passes its arguments on. Checkpointing calls this again before it repeats the layer."""
    child: Any
    for child in layer.children():
        if hasattr(child, "grpo_recurrence"):
            child.grpo_recurrence = named.get("grpo_recurrence")


@cache
def _opened(kind: Any) -> Any:
    """Returns a subclass of a kind of mixer."""
    own = inspect.unwrap(kind.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # each pack has shapes of its own
    def forward(mixer: Any, *arguments: Any, **named: Any) -> Any:
        if mixer.grpo_recurrence is None:
            return kind.forward(mixer, *arguments, **named)
        functions = _Functions(mixer.grpo_recurrence, own.__globals__)
        names = own.__globals__ | {name: getattr(functions, name) for name in (_CONVOLUTION, *_SCANS)}
        rebound = FunctionType(own.__code__, names, argdefs=own.__defaults__, closure=own.__closure__)
        return rebound(mixer, *arguments, **named)

    members = {"forward": forward, "grpo_own_forward": kind.forward, "grpo_recurrence": None}
    return type(kind.__name__, (kind,), members)


@cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def has_kernels(package: str, inputs: Tensor) -> bool:
    """Says whether transformers' functions lead to a package's kernels, and these can take the inputs."""
    return inputs.is_cuda and _is_installed(package)


@dataclass(frozen=True)
class _Functions:
    """Stands in for transformers' functions, under their names and with the options that the known families give.

    If a family gives other options, the trial pack fails, and the model is padded.
    """

    recurrence: Recurrence
    originals: Kernels

    def _kernels(self, package: str, inputs: Tensor) -> Kernels | None:
        return self.originals if has_kernels(package, inputs) else None

    def causal_conv1d_fn(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
    ) -> Tensor:
        """Takes and returns [rows, channels, tokens]."""
        convolution = Convolution(weight, bias, activation, self._kernels("causal_conv1d", inputs))
        return self.recurrence.convolve(convolution, inputs.mT).mT

    def torch_chunk_gated_delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        return self.recurrence.scan(DeltaRule(self._kernels("fla", value)), (query, key, value, g, beta)), None

    def mamba2_chunk_scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        value, raw_rate, log_decay, key, query = inputs
        # The rate is finished here, since its lower limit would have padding change the state.
        rate = softplus(raw_rate.float() + options["dt_bias"]).clamp(*options["dt_limit"])
        scan = Mamba2(log_decay, options["chunk_size"], self._kernels("mamba_ssm", value))
        return torch.addcmul(self.recurrence.scan(scan, (query, key, value, rate)), value, options["D"][:, None])

    def mamba_selective_scan(self, *inputs: Tensor, **options: Any) -> Tensor:
        """Takes and returns tensors that have the tokens last."""
        value, raw_rate, log_decay, key, query = inputs
        rate = softplus(raw_rate.mT.float() + options["delta_bias"])
        scan = Mamba1(log_decay, self._kernels("mamba_ssm", value))
        outputs = self.recurrence.scan(scan, (query.mT, key.mT, value.mT, rate))
        return (torch.addcmul(outputs, value.mT, options["D"]) * silu(options["z"].mT)).mT
