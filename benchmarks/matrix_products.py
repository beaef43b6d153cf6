"""Times the matrix products that a step of the reference work needs, with nothing else between them.

They are the products of SmolLM2-135M's linear layers and output layer, at the sizes that the step gives them. Each runs
on the fastest kernel that we know for its size. Attention's products count by their arithmetic, at the learner's rate.
Nothing that is computed twice counts, and neither does padding.
"""

import time
from dataclasses import dataclass

import torch

LAYERS = 30
WIDTH = 576
VOCABULARY = 49152
LAYER_SHAPES = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
HEAD_CHUNK = 2048  # a wider product is slower
NEW_TOKENS = 64
TIMED_ROWS = 1200  # of the learner's products, which are no faster with more


@dataclass(frozen=True)
class Work:
    """Counts the tokens of a mean step."""

    prompt_tokens: float  # each prompt once, and what they all begin with once
    mean_prompt: float
    completion_tokens: float
    repeated_tokens: float  # those of them that need no computing, as another completion begins the same
    episodes: int
    steps_sampled_at_once: int


def seconds_by_part(work, dtype):
    """Returns the seconds of a step's matrix products in sampling, in the backward pass, and in the update's check."""
    body = [torch.randn(shape).to(dtype) for shape in LAYER_SHAPES * LAYERS]
    head = list(torch.randn(VOCABULARY, WIDTH).to(dtype).split(HEAD_CHUNK))
    mean_completion = work.completion_tokens / work.episodes
    distinct_tokens = work.completion_tokens - work.repeated_tokens
    read_tokens = work.prompt_tokens + distinct_tokens - work.episodes  # no model reads a last token

    body_forward, body_backward = _seconds_a_token(body)
    head_forward, head_backward = _seconds_a_token(head)
    seconds_a_flop = body_forward / sum(2 * weight.numel() for weight in body)
    prompt_pairs = work.prompt_tokens * work.mean_prompt / 2
    completion_pairs = distinct_tokens * (work.mean_prompt + mean_completion / 2)
    attention_forward = (prompt_pairs + completion_pairs) * 4 * WIDTH * LAYERS * seconds_a_flop

    rows = round(distinct_tokens * work.steps_sampled_at_once / NEW_TOKENS)
    decoding = _seconds_of_decoding([*body, torch.cat(head)], rows) * (NEW_TOKENS - 1) / work.steps_sampled_at_once
    layers = read_tokens * (body_forward + body_backward)
    output_layer = distinct_tokens * (head_forward + head_backward)
    return {
        "sampling": work.prompt_tokens * body_forward + decoding + attention_forward,
        "backward": layers + output_layer + 3 * attention_forward,
        "update": (work.mean_prompt + mean_completion) * body_forward + mean_completion * head_forward,
    }


def _seconds_a_token(weights):
    """Returns the forward pass's seconds, and those of the two products of the backward pass."""
    rows = _rows_for(weights, TIMED_ROWS)

    def forward():
        for weight in weights:
            rows[weight.shape[1]] @ weight.T

    def backward():
        for weight in weights:
            outer = rows[len(weight)]
            outer @ weight
            outer.T @ rows[weight.shape[1]]

    return _seconds(forward) / TIMED_ROWS, _seconds(backward) / TIMED_ROWS


def _seconds_of_decoding(weights, count):
    rows = _rows_for(weights, count)
    packed = [torch.ops.mkldnn._reorder_linear_weight(weight, count) for weight in weights]

    def one_token():
        for weight in packed:
            torch.ops.mkldnn._linear_pointwise(rows[weight.shape[1]], weight, None, "none", [], "")

    return _seconds(one_token)


def _rows_for(weights, count):
    sizes = {size for weight in weights for size in weight.shape}
    return {size: torch.randn(count, size).to(weights[0].dtype) for size in sizes}


def _seconds(work):
    """Returns the least of a few times, since this is to be a limit."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
