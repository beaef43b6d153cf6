"""Has a model's norms, rotary embeddings and SwiGLU layers compute the same with fewer kernels and less memory.

No list of classes stays complete, so each layer is tried on made-up values, and one that computes anything else stays
as it is. A layer is switched by giving it a subclass: with a `forward` for each module, torch.compile would compile
each layer anew.
"""

import torch

from grpo.model import norms, rotary, swiglu


def fuse_layers(model: torch.nn.Module) -> None:
    for module in model.modules():
        subclass = norms.faster_class(module) or rotary.faster_class(module) or swiglu.faster_class(module)
        if subclass:
            module.__class__ = subclass
