"""Measures what one micro-batch adds to the learner's memory, by running the model's own passes on the meta device.

Only the first two layers of each kind are run. Every later one is taken to keep as much as the second did, as the
first may also make what all share, such as a mask.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from grpo.learner import logprobs, out_of_memory, packing
from grpo.learner.distributed.context import Scores, Team
from grpo.learner.dry_run import DryRun, FusedAttentionMode
from grpo.learner.policy import LearnerSettings, Root
from grpo.model import packs
from grpo.types import TrainingSample

_RUN_OF_EACH_KIND = 2


@dataclass(frozen=True)
class Pass:
    """Holds the settings that decide how much memory a pass takes."""

    micro_batch_tokens: int
    checkpointing: bool
    context_parallel: int


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes that a pass takes on one rank."""

    peak: int
    kept: tuple[int, ...]  # of that, by each layer until the backward pass

    @property
    def peak_when_offloaded(self) -> int:
        """Returns the peak when the host holds what the layers keep, but for the layer at work and the next."""
        return min(self.peak - sum(self.kept) + 2 * max(self.kept, default=0), self.peak)


class Activations:
    """Runs one model, which has no weights, over the fullest micro-batch that its settings allow."""

    def __init__(self, root: Root, settings: LearnerSettings, group_size: int, dtype: torch.dtype) -> None:
        self._model = root.model.to(dtype)
        self._settings = settings
        self._group_size = group_size
        self._layers = _Layers(root.layers)
        self._measured: dict[Pass, Footprint] = {}
        self.can_checkpoint = out_of_memory.can_checkpoint_activations(root)
        self.why_not_packed = packs.why_unsuited(self._model, settings.context)
        if not self.why_not_packed:
            packs.set_attention(self._model, packs.IMPLEMENTATION)
        packer = packing.Padded if self.why_not_packed else packing.Packed
        self._packer = packer(torch.device("meta"), dtype)
        for parameter in self._model.parameters():
            if parameter.requires_grad:  # its gradient joins a sum that is counted elsewhere
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))

    def of(self, settings: Pass) -> Footprint:
        """Measures a forward pass, and if the model is trained, the backward pass too."""
        # An episode is never cut, so one that is over the limit sets the size.
        settings = replace(settings, micro_batch_tokens=max(settings.micro_batch_tokens, self._settings.context))
        if settings not in self._measured:
            self._measured[settings] = self._measure(settings)
        return self._measured[settings]

    def _measure(self, settings: Pass) -> Footprint:
        batch = self._packer.micro_batch(self._fullest_micro_batch(settings.micro_batch_tokens))
        team = Team(settings.context_parallel)  # a copy stands for each exchange
        with DryRun() as memory:
            self._layers.begin(memory, settings.checkpointing and self.can_checkpoint)
            loss = team.score(batch, self._score)[0].sum()
            if loss.requires_grad:
                loss.backward()
        return Footprint(memory.peak + self._layers.kept_by_skipped, self._layers.kept)

    def _score(self, batch: packing.MicroBatch) -> Scores:
        hidden = logprobs.hidden_states(self._model, batch)
        self._layers.end()
        head = self._model.get_output_embeddings()
        return logprobs.chunked_logprobs(hidden, head, batch.targets, logprobs.Scaling(1, None, 1))

    def _fullest_micro_batch(self, room: int) -> list[TrainingSample]:
        """Makes up as many samples of the greatest length as one micro-batch takes."""
        is_packed = not self.why_not_packed
        context = self._settings.context
        longest = min(self._settings.max_episode_tokens, context - 1)
        prompt = context - longest
        shortest = 1 if is_packed else longest  # padding makes every row as long as the longest
        samples: list[TrainingSample] = []
        for index in range(self._settings.config.groups_per_step * self._group_size):
            group, index_in_group = divmod(index, self._group_size)
            if not is_packed or index_in_group == 0:  # in a pack, a group's prompt stands once
                room -= prompt
            length = min(longest, room)
            if length < shortest:
                break
            tokens = [group] * prompt + [index] * length
            samples.append(TrainingSample(tokens, [False] * prompt + [True] * length))
            room -= length
        return samples


@dataclass(frozen=True)
class _Call:
    kind: Hashable
    is_run: bool
    bytes_before: int


class _Layers:
    """Takes over the calls of a model's layers, to skip those of a known kind, and to see what the others keep."""

    def __init__(self, layers: list[Any]) -> None:
        self.kept: tuple[int, ...] = ()  # bytes, by each layer in the last pass
        self.kept_by_skipped = 0  # their sum over the layers that were skipped
        self._memory = DryRun()
        self._checkpointing = False
        self._calls: list[_Call] = []
        self._runs: Counter[Hashable] = Counter()
        self._last_output: Any = None
        for layer in layers:
            # The mode is entered for each layer, since checkpointing calls it again in the backward pass.
            layer.forward = partial(self._call, _kind_of(layer), FusedAttentionMode()(layer.forward))

    def begin(self, memory: DryRun, checkpointing: bool) -> None:
        self._memory = memory
        self._checkpointing = checkpointing
        self._calls = []
        self._runs.clear()

    def end(self) -> None:
        """Notes what the layers keep. Call it when the last one has run."""
        bytes_after = [call.bytes_before for call in self._calls[1:]] + [self._memory.now]
        self._last_output = None
        by_kind: dict[Hashable, int] = {}
        kept = []
        self.kept_by_skipped = 0
        for call, after in zip(self._calls, bytes_after, strict=False):
            if call.is_run:
                by_kind[call.kind] = max(after - call.bytes_before, 0)
            else:
                self.kept_by_skipped += by_kind[call.kind]
            kept.append(by_kind[call.kind])
        self.kept = tuple(kept)

    def _call(self, kind: Hashable, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_run = self._runs[kind] < _RUN_OF_EACH_KIND
        self._calls.append(_Call(kind, is_run, self._memory.now))
        if not is_run:
            return self._last_output
        self._runs[kind] += 1
        if self._checkpointing:
            self._last_output = checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        else:
            self._last_output = forward(*args, **kwargs)
        return self._last_output


def _kind_of(layer: torch.nn.Module) -> Hashable:
    """Returns a value that is equal for layers with the same parts, sizes and switches, such as a sliding window."""
    weights = [(name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters()]
    switches = [
        (path, name, value)
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if value is None or isinstance(value, bool | str)
    ]
    return type(layer), *weights, *switches
