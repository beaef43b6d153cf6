"""Computes the gated delta rule and Mamba 2's scan in plain torch, as matrix products over chunks of tokens.

transformers has such functions too, but as references. They pad each row to the chunk size of the GPU's kernel, and
Mamba 2's multiplies by broadcasting. Here the chunks fit the rows, and a state that is zero or unused costs nothing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_LONGEST_CHUNK = 64
_LEAST_LOG_DECAY = -50.0  # less is as good as none, and a CPU is slow where numbers underflow

Scanned = tuple[Tensor, Tensor | None]  # the outputs, and the state after the last token if it is wanted


class _Decays(NamedTuple):
    """Holds how much is left of a state between places in a chunk. Each begins with [chunks, rows, heads]."""

    pairs: Tensor  # [..., tokens, tokens]: from the column's token to the row's; 1 above the diagonal
    from_start: Tensor  # [..., tokens, 1]
    to_end: Tensor  # [..., tokens, 1]


def _decays(log_decay: Tensor) -> _Decays:
    """Takes each token's own, as [chunks, rows, heads, tokens, 1]."""
    so_far = log_decay.cumsum(-2)
    spans = ((so_far - so_far.mT).tril(), so_far, so_far[..., -1:, :] - so_far)
    return _Decays(*(span.clamp(min=_LEAST_LOG_DECAY).exp() for span in spans))


def _in_chunks(values: Tensor) -> Tensor:
    """Turns [rows, tokens, heads, size] into float32 [chunks, rows, heads, tokens, size], with zeros at the end."""
    tokens = values.shape[1]
    chunks = math.ceil(tokens / _LONGEST_CHUNK)
    missing = -tokens % chunks
    if missing:
        values = pad(values, (0, 0, 0, 0, 0, missing))
    chunked: Tensor = values.unflatten(1, (chunks, -1))
    return chunked.permute(1, 0, 3, 2, 4).contiguous().float()


def _in_rows(chunks: list[Tensor], tokens: int) -> Tensor:
    """Turns chunks of [rows, heads, tokens, size] into [rows, tokens, heads, size]."""
    rows = torch.cat([chunk.transpose(1, 2) for chunk in chunks], dim=1)
    return rows[:, :tokens] if rows.shape[1] > tokens else rows


def with_length(vectors: Tensor, length: float) -> Tensor:
    """Scales each vector to this length, with the epsilon of flash-linear-attention."""
    squares = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square()
    return vectors * (length * torch.rsqrt(squares + 1e-6))


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor | None, wants_state: bool
) -> Scanned:
    """Computes Gated DeltaNet (Yang et al., 2024). The state is [rows, heads, key size, value size].

    Query, key and value are [rows, tokens, heads, size], and the others [rows, tokens, heads]. Each token decays the
    state, and then writes under its key `rate` times the difference between its value and what the state has there.
    """
    queries = with_length(_in_chunks(query), query.shape[-1] ** -0.5)
    keys = with_length(_in_chunks(key), 1)
    rates = _in_chunks(rate[..., None])
    decays = _decays(_in_chunks(log_decay[..., None]))
    # What a token writes depends on what those before it in its chunk wrote, which is a triangular system.
    overlaps = (keys @ keys.mT) * decays.pairs * rates
    solutions = torch.linalg.solve_triangular(overlaps, rates[..., 0].diag_embed(), upper=False, unitriangular=True)
    weights = ((queries @ keys.mT) * decays.pairs).tril()

    outputs: list[Tensor] = []
    chunks = zip(queries, keys, _in_chunks(value), solutions, weights, decays.from_start, decays.to_end, strict=True)
    for own_queries, own_keys, values, solution, own_weights, from_start, to_end in chunks:
        if state is None:
            written = solution @ values
            outputs.append(own_weights @ written)
        else:
            written = solution @ torch.addcmul(values, own_keys @ state, -from_start)
            outputs.append(torch.addcmul(own_weights @ written, own_queries @ state, from_start))
        if wants_state or len(outputs) < len(queries):
            added = own_keys.mT @ (written * to_end)
            state = added if state is None else torch.addcmul(added, state, from_start[..., -1:, :])
    return _in_rows(outputs, value.shape[1]).to(value.dtype), state if wants_state else None


def state_space(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, state: Tensor | None, wants_state: bool
) -> Scanned:
    """Computes Mamba 2's scan (Dao and Gu, 2024). The state is [rows, heads, value size, key size].

    Its paper's C and B are the query and key, [rows, tokens, groups, size], which the heads of a group share. The value
    is [rows, tokens, heads, size], and the others [rows, tokens, heads]. Each token adds `rate` times its value.
    """
    groups = key.shape[2]
    queries = _in_chunks(query)
    keys = _in_chunks(key)
    all_written = _in_chunks(value) * _in_chunks(rate[..., None])
    decays = _decays(_in_chunks(log_decay[..., None]))
    scores = (queries @ keys.mT).tril()[:, :, :, None]  # [chunks, rows, groups, 1, tokens, tokens]
    weights = (scores * decays.pairs.unflatten(2, (groups, -1))).flatten(2, 3)

    outputs: list[Tensor] = []
    chunks = zip(queries, keys, all_written, weights, decays.from_start, decays.to_end, strict=True)
    for own_queries, own_keys, written, own_weights, from_start, to_end in chunks:
        output = own_weights @ written
        if state is not None:
            read = torch.einsum("rgtk,rghvk->rghtv", own_queries, state.unflatten(1, (groups, -1)))
            output = torch.addcmul(output, read.flatten(1, 2), from_start)
        outputs.append(output)
        if wants_state or len(outputs) < len(queries):
            left = (written * to_end).unflatten(1, (groups, -1))
            added = torch.einsum("rghtv,rgtk->rghvk", left, own_keys).flatten(1, 2)
            state = added if state is None else torch.addcmul(added, state, from_start[..., -1:, :])
    return _in_rows(outputs, value.shape[1]), state if wants_state else None
