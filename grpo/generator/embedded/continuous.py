"""Samples with continuous batching: groups join at any time, and a finished sequence leaves at once.

This file runs the model. kv_cache.py says where its keys and values are, and prefill.py and decoding.py read them.
states.py adds the recurrent states of a hybrid model.
"""

import itertools

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.generator.embedded.decoding import DecodingStep
from grpo.generator.embedded.kv_cache import KVCache, Placement
from grpo.generator.embedded.prefill import Prefill
from grpo.generator.embedded.sampling import Sequence, extend
from grpo.media import ModelInput
from grpo.model.expert_choices import RoutingShape
from grpo.model.routing import Recording
from grpo.model.tower import Tower

PREFILL_TOKENS = 4096  # no more groups join a pass once it has so many tokens to compute


class ContinuousBatch:
    """Holds the groups that are being sampled, and their KV cache."""

    def __init__(
        self, model: PreTrainedModel, tower: Tower, cache: KVCache, reuses_prefixes: bool, routing: RoutingShape | None
    ) -> None:
        """With `routing`, it records the experts that the model chooses.

        Prompts that join together always share what they begin with. `reuses_prefixes` lets later ones share it too.
        """
        self.cache = cache
        self._model = model
        self._tower = tower
        self._reuses_prefixes = reuses_prefixes
        self._routing = routing

    @property
    def busy(self) -> bool:
        return bool(self.cache.busy_slots)

    @property
    def room(self) -> int:
        """Returns how many more groups may join now."""
        return len(self.cache.slots) - len(self.cache.busy_slots)

    def advance(self, joining: list[list[Sequence]]) -> None:
        """Gives the joining groups their first token, or if there are none, every sequence its next.

        The groups that don't fit into one pass get no token, and must join again.
        """
        self.cache.free_finished()  # groups may have been abandoned meanwhile
        if joining:
            self._prefill(self._place(joining))
        else:
            self._decode()
        if not self._reuses_prefixes:
            self.cache.forget()
        self.cache.free_finished()

    def _place(self, groups: list[list[Sequence]]) -> list[Placement]:
        placements = []
        tokens = 0
        for group in groups:
            placement = self.cache.place(group)
            placements.append(placement)
            tokens += placement.slot.used - placement.known
            if tokens >= PREFILL_TOKENS:
                break
        self.cache.make_room()
        return placements

    def _prefill(self, placements: list[Placement]) -> None:
        """Computes what is not known of the prompts, as one pack, and samples each sequence's first token."""
        model = self._model
        groups = [placement.slot.sequences for placement in placements]
        pieces = []
        starts = []  # the position of each piece's first token
        for placement, group in zip(placements, groups, strict=True):
            prompt = group[0].request.prompt
            pieces.append(prompt[placement.known :])
            known_media = prompt.media[: len(prompt.media) - len(pieces[-1].media)]
            starts.append(placement.known + self._tower.position_shift(model, known_media))
            shift = self._tower.position_shift(model, prompt.media)
            for sequence in group:
                sequence.position_shift = shift

        pack = ModelInput.joined(pieces)
        attention = Prefill(self.cache, placements, model.dtype)
        lengths = torch.tensor(attention.lengths)
        positions = attention.positions + torch.tensor(starts).repeat_interleave(lengths).to(model.device)
        inputs = {"input_ids": torch.tensor([pack.token_ids]).to(model.device), "position_ids": positions[None]}
        ends = (lengths.cumsum(0) - 1).to(model.device)  # each prompt's last place in the pack
        recording = Recording(self._routing)
        layout = {"grpo_attention": attention, "grpo_recurrence": self.cache.prefilling(placements)}
        with self._tower.showing(model, pack.media, inputs | recording.arguments, attention) as shown:
            logits = model(**shown, **layout, logits_to_keep=ends, use_cache=False).logits[0]

        entries = iter(recording.entries())
        for placement, length in zip(placements, attention.lengths, strict=True):
            experts = self.cache.note_experts(placement, list(itertools.islice(entries, length)))
            for sequence in placement.slot.sequences:
                sequence.experts = list(experts)
        _extend_each(groups, logits)

    def _decode(self) -> None:
        """Samples the next token of each unfinished sequence."""
        going = [branch for slot in self.cache.busy_slots for branch in slot.branches()]
        if not going:
            return
        step = DecodingStep(self.cache, going, self._model.dtype)
        recording = Recording(self._routing)
        layout = {"grpo_attention": step, "grpo_recurrence": self.cache.decoding(going)}
        output = self._model(**step.inputs, **layout, **recording.arguments, use_cache=False)
        for branch, entry in zip(going, recording.entries(), strict=False):
            for sequence in branch.sequences:
                sequence.experts.append(entry)
        _extend_each([branch.sequences for branch in going], output.logits[:, 0])


def _extend_each(by_row: list[list[Sequence]], logits: Tensor) -> None:
    """Takes the sequences that share each row of the logits, and draws a token for each of them."""
    sequences = list(itertools.chain(*by_row))
    if len(sequences) > len(by_row):
        rows = torch.tensor([row for row, sharing in enumerate(by_row) for _ in sharing])
        logits = logits.index_select(0, rows.to(logits.device, non_blocking=True))
    extend(sequences, logits)
