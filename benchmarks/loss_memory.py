"""Peak memory of the log-probabilities, forward and backward, in chunks and with full logits. Takes 18 GB."""

import resource

import psutil
import torch

from grpo.learner.logprobs import Scaling, chunked_logprobs
from grpo.model.hardware import compute_dtype

TOKENS, VOCABULARY, WIDTH = 8192, 151_936, 1024


def chunked(hidden, head, targets):
    return chunked_logprobs(hidden, head, targets, Scaling(1, None, 1))[0]


def full(hidden, head, targets):
    """At its leanest: in the compute type, with no float32 copy and no entropy."""
    return -torch.nn.functional.cross_entropy(head(hidden), targets, reduction="none")


if __name__ == "__main__":
    dtype = compute_dtype("auto", torch.device("cpu"))
    head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False, dtype=dtype)
    hidden, targets = torch.randn(TOKENS, WIDTH, dtype=dtype, requires_grad=True), torch.randint(VOCABULARY, (TOKENS,))
    before, peaks = psutil.Process().memory_info().rss, []
    for way in (chunked, full):  # the smaller first, as the kernel keeps one peak for the process
        way(hidden, head, targets).sum().backward()
        head.weight.grad = hidden.grad = None
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before)
        print(f"{way.__name__}: {peaks[-1] / 1e9:.2f} GB above the inputs, with the weight's gradient, in {dtype}")
    print(f"chunks take 1/{peaks[1] / peaks[0]:.1f} of the memory")
