"""Says how the experts that a generator chose travel with a sample: as the input array `EXPERTS`.

An entry is the byte 1, and then the ids of each layer's experts. An id takes one byte, or two in a model with over 256
experts. A layer without experts has zeros. So a token of Qwen3-30B-A3B has 385 bytes.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from grpo.model.shape import expert_counts

EXPERTS = "grpo_experts"


@dataclass(frozen=True)
class RoutingShape:
    """Holds the sizes of a token's choice of experts."""

    layers: int  # all of the language model's
    used: int  # in each layer
    experts: int  # that a layer has

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self | None:
        """Returns None for a model that has no choice to make."""
        used, experts = expert_counts(config)
        return cls(config.get_text_config().num_hidden_layers, used, experts) if used < experts else None

    @property
    def id_bytes(self) -> int:
        return 1 if self.experts <= 256 else 2

    @property
    def entry_bytes(self) -> int:
        return 1 + self.layers * self.used * self.id_bytes

    def entries(self, chosen: NDArray[Any]) -> list[bytes]:
        """Returns an entry for each token of the ids [tokens, layers, used]."""
        ids = chosen.astype(f"<u{self.id_bytes}", order="C").reshape(len(chosen), self.layers * self.used)
        rows = np.pad(ids.view(np.uint8), ((0, 0), (1, 0)), constant_values=1)
        return [row.tobytes() for row in rows]
