"""Counts the kernels that one micro-batch would launch on a GPU, and the bytes that they would move. It needs no GPU.

The model runs on the meta device. Each operation that writes a tensor counts as one kernel, which reads its inputs and
writes its outputs once. The estimate takes a kernel to last as long as the slowest of its launch, bytes and arithmetic.
"""

import argparse
from collections import Counter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.learner import make_groups
from benchmarks.shapes import SHAPES, random_model
from grpo.learner import logprobs, packing
from grpo.learner.flops import FlopCount
from grpo.learner.optimizer import TrainedWeight
from grpo.model import fused, norms, packs

# An H100 SXM: its peak, and what good kernels are assumed to reach.
PEAK, PRODUCTS, ATTENTION, BYTES_PER_SECOND, LAUNCH_SECONDS = 989e12, 700e12, 300e12, 2.8e12, 4e-6


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.bytes, self.seconds = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, packet = operation(*args, **(kwargs or {})), operation.overloadpacket
        read = args, [value for key, value in (kwargs or {}).items() if key != "out"]
        inputs, outputs = ([t for t in tree_leaves(part) if torch.is_tensor(t)] for part in (read, result))
        name = packet.__name__
        if operation.is_view or "empty" in name or name == "_unsafe_view" or not any(t.is_meta for t in outputs):
            return result
        if name in ("gather", "index", "index_select", "embedding"):  # these read only what they return
            inputs = outputs
        moved = 0 if name.startswith("scatter") else sum(map(size, inputs + outputs))
        factors = [t for t in args if torch.is_tensor(t)]
        flops = flop_registry[packet](*factors, out_val=result) if name in ("mm", "addmm") else 0
        self.kernels[name] += 1
        self.bytes[name] += moved
        self.seconds[name] += max(LAUNCH_SECONDS, moved / BYTES_PER_SECOND, flops / PRODUCTS)
        return result


def size(tensor):
    """An expanded tensor is read once."""
    return (
        tensor.element_size()
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
    )


class OneKernelNorm(torch.autograd.Function):
    """Stands for CUDA's RMSNorm, which the meta device lacks: one kernel forward, and two back."""

    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs)
        return inputs * weight

    @staticmethod
    def backward(ctx, outer):
        (inputs,) = ctx.saved_tensors
        return outer * inputs, torch.mm(outer.reshape(1, -1), inputs.reshape(-1, 1)).expand(1, inputs.shape[-1])[0]


def count(options, fuse):
    with torch.device("meta"):
        model = random_model(options.shape, torch.float32)
    weights = [TrainedWeight(parameter, torch.bfloat16, False) for parameter in model.parameters()]
    model.set_attn_implementation(packs.IMPLEMENTATION)
    if fuse:
        fused.fuse_layers(model)
        norms.rms_norm = lambda inputs, weight, eps: OneKernelNorm.apply(inputs, weight)
    samples = [sample for group in make_groups(options) for sample in group]
    batch = packing.Packed(torch.device("meta"), torch.bfloat16).micro_batch(samples)
    scaling = logprobs.Scaling(1, None, 1, float32_head=options.head_dtype == "float32")
    for _ in range(2):  # the second adds to the gradient, as most of a step's do
        with Count() as counted:
            hidden, head = logprobs.hidden_states(model, batch), model.get_output_embeddings()
            logprobs.chunked_logprobs(hidden, head, batch.targets, scaling)[0].sum().backward()
    assert all(weight.gradient is not None for weight in weights)
    flops = FlopCount(model, options.prompt + options.completion)
    attention = flops(SimpleNamespace(targets=[], layout=SimpleNamespace(tokens=0, pairs=batch.layout.pairs)))
    counted.seconds["attention's arithmetic"] = attention / ATTENTION
    return counted, flops(batch) / counted.seconds.total() / PEAK, batch.layout.tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--head-dtype", choices=["float32", "bfloat16"], default="float32", help="a GPU's is float32")
    for flag, default in {"groups": 2, "prompt": 512, "completion": 1024}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    for name, fuse in {"transformers' layers": False, "our layers": True}.items():
        counted, mfu, tokens = count(options, fuse)
        print(f"{name}: {counted.kernels.total():,} kernels and {counted.bytes.total() / 1e9:,.0f} GB ", end="")
        print(f"for {tokens:,} tokens; estimated MFU {mfu:.1%}")
        shares = (f"{op} {seconds / counted.seconds.total():.0%}" for op, seconds in counted.seconds.most_common(12))
        print(" ", ", ".join(shares))
