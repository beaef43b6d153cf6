"""Measures the memory of a pass over one micro-batch on each of two gloo ranks, with and without context parallelism.

`activations` are the bytes of all tensors but the weights that the forward pass keeps for the backward pass. `peak` is
the most that torch's profiler sees allocated during both, so it also has the gathered weights and the gradient, which
context parallelism does not lower. Each is that of the rank with the most. The estimates are those of `grpo check`.

The profiler misses a buffer's release if one of gloo's threads holds it last. So a peak may be a few buffers too high.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from grpo.config import LearnerConfig
from grpo.learner import logprobs
from grpo.learner.learner import Learner
from grpo.learner.memory import Memory
from grpo.learner.policy import LearnerSettings
from grpo.learner.supervised_trainer import cross_entropy
from grpo.model.source import Source
from grpo.types import TrainingSample
from tests.learner.test_memory import most_added_by
from tests.support import families
from tests.support.standing_ranks import standing_ranks

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 1024}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 1 << 17}
# The family, the completions of the one prompt, and whether activations are checkpointed.
CASES = {
    "episode": ("qwen3", 1, False),
    "checkpointed": ("qwen3", 1, True),
    "group": ("qwen3", 7, False),
    "experts": ("qwen3_moe", 1, False),
}


def on_a_rank(ranks, folder, settings, group):
    learner = Learner(Source.open(folder), settings, torch.device("cpu"), torch.float32, ranks)
    weights = set()
    kept = {}

    def note_weights(module, _):
        gathered = (weight for weight in module.parameters() if type(weight) is torch.nn.Parameter)
        weights.update(weight.untyped_storage() for weight in gathered)

    def keep(tensor):
        storage = tensor.untyped_storage()
        if storage not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    for module in (learner.policy.root, *learner.policy.root.layers):
        module.register_forward_pre_hook(note_weights)
    learner._passes._saving = lambda: torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    # Every rank gets the micro-batch, as each has one of its own in a step without context parallelism.
    peak = most_added_by(lambda: learner._passes._backward_on_rank([group], cross_entropy, 1))
    return sum(kept.values()), peak


def measure(run, folder, tokens, completions, checkpointing, team):
    """Returns the figures, in bytes. An eighth of the tokens are the prompt."""
    prompt = tokens // 8
    length = (tokens - prompt) // completions
    mask = [False] * prompt + [True] * length
    group = [TrainingSample([9] * prompt + [number] * length, mask) for number in range(completions)]
    config = LearnerConfig(
        groups_per_step=1, micro_batch_tokens=tokens, activation_checkpointing=checkpointing, context_parallel=team
    )
    settings = LearnerSettings(config, prompt + length, length)
    activations, peaks = zip(*run(on_a_rank, folder, settings, group), strict=True)
    estimate = Memory(Source.open(folder), settings, completions, torch.float32)
    gradient = 4 * estimate.trained_parameters / len(peaks)
    offloading = estimate.using(config.model_copy(update={"offload_activations": True}))
    return {
        "activations": max(activations),
        "estimated activations": offloading.offloaded_activations(len(peaks)),
        "peak": max(peaks),
        "estimated peak": estimate.passes(len(peaks)) + gradient,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    logprobs._CHUNK_ELEMENTS["meta"] = logprobs._CHUNK_ELEMENTS["cpu"]  # the estimate is for a GPU's chunks
    with standing_ranks(2) as run:
        for name in options.cases:
            family, *case = CASES[name]
            with tempfile.TemporaryDirectory() as folder:
                families.save(Path(folder), family, **SHAPE)
                alone, shared = (measure(run, folder, options.tokens, *case, team) for team in (1, 2))
            for title, before in alone.items():
                after = shared[title]
                fall = 1 - after / before
                print(f"{name}, {title}: {before / 1e6:.0f} MB alone, {after / 1e6:.0f} MB shared, {fall:.0%} less")
