"""Records which experts a mixture of experts chooses, or makes it use given ones (Rollout Routing Replay).

Families differ in how a router scores the experts, and in how it weighs those that it has chosen. But between the two
each calls `topk`, and that call is the only thing replaced here. So the weights come from the model's own code and its
own logits, and the router gets its gradient.

A model's call takes a `Recording` or a `Replay` as its argument `grpo_routing`. That reaches each layer as an argument
too, so activation checkpointing finds it again.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.model.expert_choices import RoutingShape

_ARGUMENT = "grpo_routing"
_PROBE_TOKENS = 3

# It gets a layer's number and that layer's own choice, as [tokens, used], and returns the experts to use.
Choose = Callable[[int, Tensor], Tensor]


class Recording:
    """Notes the experts of one call of a model. Without a shape it notes nothing, as for a dense model."""

    def __init__(self, shape: RoutingShape | None) -> None:
        self._shape = shape
        self._chosen: dict[int, Tensor] = {}

    @property
    def arguments(self) -> dict[str, Choose]:
        return {_ARGUMENT: self._note} if self._shape else {}

    def entries(self) -> list[bytes]:
        """Returns an entry for each token of the flattened input."""
        if not self._shape:
            return []
        of_a_dense_layer = torch.zeros_like(next(iter(self._chosen.values())))
        by_layer = [self._chosen.get(layer, of_a_dense_layer) for layer in range(self._shape.layers)]
        in_order = torch.stack(by_layer, 1).sort(2).values  # so that equal choices have equal entries
        return self._shape.entries(in_order.to("cpu", torch.int16).numpy())

    def _note(self, layer: int, own: Tensor) -> Tensor:
        self._chosen[layer] = own
        return own


class Replay:
    """Gives one call of a model its experts. A token without an entry keeps the model's own choice."""

    def __init__(self, shape: RoutingShape, entries: Tensor) -> None:
        """Takes the entries' bytes as [rows, tokens, bytes], with zeros for a token that has none."""
        flat = entries.flatten(0, 1)
        self.is_given = flat[:, 0].bool()  # [tokens]: whether each has an entry
        self._ids = flat[:, 1:].unflatten(1, (shape.layers, shape.used, shape.id_bytes))
        self._differs: dict[int, Tensor] = {}

    @property
    def arguments(self) -> dict[str, Choose]:
        return {_ARGUMENT: self._choose}

    def mismatch(self) -> Tensor:
        """Returns, for each token, the share of the routers that would have chosen another set of experts."""
        return torch.stack(list(self._differs.values())).float().mean(0)

    def _choose(self, layer: int, own: Tensor) -> Tensor:
        low, *high = self._ids[:, layer].long().unbind(2)  # the bytes of the ids, each [tokens, used]
        given = low + 256 * high[0] if high else low
        has_another = (given[:, :, None] != own[:, None, :]).all(2).any(1)
        differs = self.is_given & has_another  # [tokens]
        self._differs[layer] = differs
        # Where the sets are equal, the model's own order stays, and with it the rounding of the sums over them.
        return torch.where(differs[:, None], given, own)


@torch.no_grad()
def open_routers(model: PreTrainedModel, shape: RoutingShape) -> str | None:
    """Has the model take a `Recording` or a `Replay`, or says why those would get it wrong.

    It runs the model once, on the model's own attention.
    """
    for path, layer in model.named_modules():
        if isinstance(layer, GradientCheckpointingLayer):
            _open_layer(path, layer, shape)
    calls: Counter[int] = Counter()
    tokens: set[int] = set()

    def count(layer: int, own: Tensor) -> Tensor:
        calls[layer] += 1
        tokens.add(len(own))
        return own

    model(torch.arange(_PROBE_TOKENS, device=model.device)[None], use_cache=False, **{_ARGUMENT: count})
    if set(calls.values()) != {1} or tokens != {_PROBE_TOKENS} or max(calls) >= shape.layers:
        return "its routers do not choose by one top-k for each token and layer"
    return None


def _open_layer(path: str, layer: torch.nn.Module, shape: RoutingShape) -> None:
    numbers = re.findall(r"\d+", path)
    router = _router_of(layer) if numbers else None
    if router is not None:
        kind: Any = type(router)
        router.__class__ = _steerable(kind)
    hook = partial(_before_a_layer, int(numbers[-1]) if numbers else 0, router, shape)
    layer.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)


def _router_of(layer: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module that chooses: the router beside the experts, or else the block that holds them."""
    for block in layer.modules():
        parts = dict(block.named_children())
        if "experts" in parts:
            routers = (part for part in parts.values() if type(part).__name__.endswith(("Router", "Gate")))
            return next(routers, block)
    return None


def _before_a_layer(
    number: int, router: Any, shape: RoutingShape, _: torch.nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Takes the argument out of a layer's call, and hands it to the layer's router."""
    others = dict(kwargs)
    choose = others.pop(_ARGUMENT, None)
    if router is not None:
        router.grpo_choose = choose and partial(choose, number)
        router.grpo_shape = shape
    return args, others


@cache
def _steerable(kind: Any) -> Any:
    """Returns a subclass of a kind of router. Its one `forward` lets compiled layers go on sharing their graphs."""

    def forward(router: Any, *args: Any, **kwargs: Any) -> Any:
        with _Choosing(router.grpo_shape, router.grpo_choose) if router.grpo_choose else contextlib.nullcontext():
            return kind.forward(router, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": torch.compiler.disable(forward), "grpo_choose": None})


class _Choosing(TorchFunctionMode):
    """Replaces the result of the `topk` over all experts. One over groups of experts, or within them, stays."""

    def __init__(self, shape: RoutingShape, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._shape = shape
        self._choose = choose
        self._before_masking: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.masked_fill:
            self._before_masking[result] = args[0]
        elif func in (torch.topk, Tensor.topk):
            return self._steered(args[0], result)
        return result

    def _steered(self, scores: Tensor, top: Any) -> Any:
        if scores.shape[1:] != (self._shape.experts,) or top.indices.shape[1:] != (self._shape.used,):
            return top
        chosen = self._choose(top.indices)
        if chosen is top.indices:
            return top
        # A router with groups blanks the scores outside of its best groups, where a given expert may lie.
        values = self._before_masking.get(scores, scores).gather(1, chosen)
        return torch.return_types.topk((values, chosen))
