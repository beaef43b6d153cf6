"""Forces the experts of a plain model, with each gate written out. It shares no logic with the product."""

import contextlib
import re
from functools import partial

import torch

from grpo.model.expert_choices import EXPERTS

# With 4 experts in 2 groups, a token would have a whole group.
GROUPED = {"n_routed_experts": 8, "num_hidden_layers": 3, "routed_scaling_factor": 1.5}


def routers(model):
    named = model.named_modules()
    return {int(re.findall(r"\d+", name)[-1]): one for name, one in named if type(one).__name__.endswith("Router")}


def entry(by_layer, id_bytes=1):
    return b"\1" + b"".join(expert.to_bytes(id_bytes, "little") for layer in by_layer for expert in sorted(layer))


def experts_in(entry, layer, used):
    return list(entry[1 + layer * used : 1 + (layer + 1) * used])


def _parts(router, output):
    """Returns the logits, and the router's own choice."""
    kind = type(router).__name__
    if kind.startswith("Llama4"):
        return output[1], output[1].topk(router.top_k).indices
    return (output[2], output[0]) if kind.startswith("Granite") else (output[0], output[2])


def _gate(router, logits, experts):
    kind = type(router).__name__
    if kind.startswith("Llama4"):
        return logits.sigmoid() * torch.zeros_like(logits).scatter(1, experts, 1), logits
    if kind.startswith("Granite"):
        return experts, logits.gather(1, experts).softmax(1), logits
    scores = logits.sigmoid() if kind.startswith(("Glm4", "DeepseekV3")) else logits.softmax(1)
    weights = scores.gather(1, experts)
    if getattr(router, "norm_topk_prob", True) and not kind.startswith("DeepseekV2"):
        weights = weights / weights.sum(1, keepdim=True)
    return logits, weights * getattr(router, "routed_scaling_factor", 1), experts


@contextlib.contextmanager
def forced(model, entries):
    """Token i uses the experts of entry i + 1, if that has any. Yields each layer's own choice for each token."""
    own_choices = {}

    def force(layer, router, _, output):
        logits, own = _parts(router, output)
        own_choices[layer] = [sorted(row) for row in own.tolist()]
        experts = own.clone()
        for place, given in enumerate(entries[1:]):
            if given:
                experts[place] = torch.tensor(experts_in(given, layer, own.shape[1]))
        return _gate(router, logits, experts)

    with contextlib.ExitStack() as stack:
        for layer, router in routers(model).items():
            stack.enter_context(router.register_forward_hook(partial(force, layer)))
        yield own_choices


class Forced:
    """Stands for the model in naive.py's losses, and runs each of these samples through its own experts."""

    def __init__(self, model, groups):
        self._model = model
        self._samples = {tuple(sample.token_ids): sample for group in groups for sample in group}
        self.mismatches = {}  # by sample: for each trained token that has experts, the share of routers that differ

    def __call__(self, tokens, **options):
        sample = self._samples[tuple(tokens[0].tolist())]
        entries = sample.input_arrays.get(EXPERTS, [])
        with forced(self._model, entries) as own:
            output = self._model(tokens, **options)
        self.mismatches[id(sample)] = [
            sum(rows[place - 1] != experts_in(given, layer, len(rows[0])) for layer, rows in own.items()) / len(own)
            for place, given in enumerate(entries)
            if given and sample.loss_mask[place]
        ]
        return output
