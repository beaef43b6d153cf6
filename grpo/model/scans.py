"""Holds the operations by which a token reaches later ones in a hybrid model: a short convolution, and three scans.

Each runs on the kernel that transformers has chosen, if it is given `kernels`, and else in plain torch. `kernels` are
the names in the model's module of transformers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import conv2d
from transformers.activations import ACT2FN

from grpo.model import chunked_scans
from grpo.model.chunked_scans import Scanned, with_length

Kernels = dict[str, Any]


@dataclass(frozen=True)
class Convolution:
    """Mixes each channel of a token with that channel of the few tokens before it."""

    weight: Tensor  # [channels, width]
    bias: Tensor | None
    activation: str | None
    kernels: Kernels | None

    @property
    def tail(self) -> int:
        """Returns how many earlier tokens a token reads."""
        return self.weight.shape[1] - 1

    def __call__(self, inputs: Tensor) -> Tensor:
        """Takes [rows, tail + tokens, channels], and returns [rows, tokens, channels]."""
        if self.kernels:
            kernel = self.kernels["causal_conv1d_fn"]
            with_tail: Tensor = kernel(inputs.mT, self.weight, self.bias, activation=self.activation)
            return with_tail.mT[:, self.tail :]
        # `conv1d` would copy to and from a layout with the tokens last.
        as_image = inputs[:, None].movedim(3, 1).to(self.weight.dtype)
        outputs = conv2d(as_image, self.weight[:, None, None], self.bias, groups=len(self.weight))
        outputs = outputs.movedim(1, 3).squeeze(1)
        if self.activation:
            outputs = ACT2FN[self.activation](outputs)
        return outputs.to(inputs.dtype)


class Scan(Protocol):
    """Carries a float32 state along rows of tokens. Its inputs, which end with gates, are [rows, tokens, ...]."""

    @property
    def gates(self) -> int:
        """Returns how many inputs are gates. A token whose gates are 0 leaves the state as it is."""

    @property
    def can_resume(self) -> bool:
        """Says whether `run` is as fast from a state as from zeros, and its last state has a gradient."""

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, wants_state: bool) -> Scanned:
        """Scans from a state for each row, or from zeros."""

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """Scans one token in each row, and changes the state in place."""


@dataclass(frozen=True)
class DeltaRule:
    """Is the scan of a gated delta net. Its inputs are those of `chunked_scans.delta_rule`."""

    kernels: Kernels | None
    gates = 2
    can_resume = True

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, wants_state: bool) -> Scanned:
        if self.kernels:
            return self._by_kernel(self.kernels["torch_chunk_gated_delta_rule"], inputs, state, wants_state)
        query, key, value, log_decay, rate = inputs
        return chunked_scans.delta_rule(query, key, value, log_decay, rate, state, wants_state)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        if self.kernels:
            output, after = self._by_kernel(self.kernels["torch_recurrent_gated_delta_rule"], inputs, state, True)
            state.copy_(after)
            return output  # type: ignore[no-any-return]
        query, key, value, log_decay, rate = (part.float().transpose(1, 2) for part in inputs)  # [rows, heads, 1, ...]
        query = with_length(query, query.shape[-1] ** -0.5)
        key = with_length(key, 1)
        # The state is far larger than the rest, so one pass reads it for both the key and the query.
        state.mul_(log_decay.exp()[..., None])
        under_key, under_query = (torch.cat([key, query], dim=2) @ state).split(1, dim=2)
        written = (value - under_key) * rate[..., None]
        state.addcmul_(key.mT, written)
        output = torch.addcmul(under_query, (query * key).sum(-1, keepdim=True), written)
        return output.transpose(1, 2).to(inputs[0].dtype)

    @staticmethod
    def _by_kernel(kernel: Any, inputs: Sequence[Tensor], state: Tensor | None, wants_state: bool) -> tuple[Any, Any]:
        query, key, value, log_decay, rate = inputs
        options = {"initial_state": state, "output_final_state": wants_state, "use_qk_l2norm_in_kernel": True}
        return kernel(query, key, value, g=log_decay, beta=rate, **options)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Mamba2:
    """Is Mamba 2's scan. Its inputs are the query, key, value and rate of `chunked_scans.state_space`."""

    log_decay: Tensor  # [heads], at a rate of 1
    chunk_size: int  # of the kernel
    kernels: Kernels | None
    gates = 1
    can_resume = True

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, wants_state: bool) -> Scanned:
        query, key, value, rate = inputs
        if not self.kernels:
            return chunked_scans.state_space(query, key, value, rate * self.log_decay, rate, state, wants_state)
        options = {"chunk_size": self.chunk_size, "initial_states": state, "return_final_states": wants_state}
        result = self.kernels["mamba2_chunk_scan"](value, rate, self.log_decay, key, query, **options)
        return result if wants_state else (result, None)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        query, key, value, rate = (part[:, 0] for part in inputs)
        rate = rate[..., None]  # [rows, heads, 1]
        if self.kernels:
            log_decay = self.log_decay[:, None, None].expand(state.shape[1:])
            zeros = rate.new_zeros(()).expand(value.shape[1:])  # the kernel can't do without these two
            update = self.kernels["mamba2_selective_state_update"]
            output: Tensor = update(state, value, rate.expand_as(value), log_decay, key, query, zeros, dt_bias=zeros)
            return output[:, None]
        state.mul_((rate * self.log_decay[:, None]).exp()[..., None])
        by_group = state.view(*key.shape[:2], -1, key.shape[2])  # [rows, groups, heads for each * value size, key size]
        by_group.addcmul_((value * rate).view(*by_group.shape[:3], 1), key.float()[:, :, None])
        return (query.float()[:, :, None] @ by_group.mT).view_as(value)[:, None]


@dataclass(frozen=True)
class Mamba1:
    """Is Mamba 1's scan. The query and key are [rows, tokens, size]; the value and rate [rows, tokens, channels]."""

    log_decay: Tensor  # [channels, size], at a rate of 1
    kernels: Kernels | None
    gates = 1

    @property
    def can_resume(self) -> bool:
        return not self.kernels  # `selective_scan_fn` takes no state, and the one that it gives has no gradient

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, wants_state: bool) -> Scanned:
        if self.kernels and state is None:
            query, key, value, rate = (part.float().mT for part in inputs)
            scan = self.kernels["mamba_selective_scan"]
            outputs, state = scan(value, rate, self.log_decay, key, query, return_last_state=True)
            return outputs.mT, state
        read = []
        for query, key, value, rate in zip(*(part.float()[..., None].unbind(1) for part in inputs), strict=True):
            added = (value * rate) * key.mT  # [rows, channels, size]
            state = added if state is None else torch.addcmul(added, state, (rate * self.log_decay).exp())
            read.append(query.mT @ state.mT)
        return torch.cat(read, dim=1), state

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        output, after = self.run(inputs, state, wants_state=True)
        assert after is not None
        state.copy_(after)
        return output


class Recurrence(Protocol):
    """Knows which tokens of a model's input follow which. It is to these operations what `Blocks` is to attention."""

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        """Takes and returns [rows, tokens, channels]."""

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the scan's outputs, as [rows, tokens, ...]."""
