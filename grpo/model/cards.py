"""Knows the common GPUs by their makers' figures, and by the names that people and drivers give them."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    """Describes one kind of GPU."""

    name: str
    gigabytes: float
    bfloat16: float | None  # dense TFLOP/s, summed in float32; None if it has no such instructions
    float32: float  # TFLOP/s
    bandwidth: float  # of its memory, in GB/s
    link: float  # to the node's other GPUs, in GB/s each way: NVLink, or else PCIe

    @property
    def bytes(self) -> float:
        return self.gigabytes * 1e9

    def flops(self, dtype: str) -> float:
        return 1e12 * (self.bfloat16 if self.bfloat16 and dtype == "bfloat16" else self.float32)


# A name that several have stands for the first of them, unless it comes with a size.
CARDS = (
    Card("B300", 270, 2250, 75, 7700, 900),
    Card("B200", 180, 2250, 75, 7700, 900),
    Card("GB200", 186, 2500, 80, 8000, 900),
    Card("H200", 141, 989, 67, 4800, 450),
    Card("H200 NVL", 141, 835, 60, 4800, 64),
    Card("GH200", 96, 989, 67, 4000, 150),
    Card("H100", 80, 989, 67, 3350, 450),
    Card("H100 PCIe", 80, 756, 51, 2000, 64),
    Card("H100 NVL", 94, 835, 60, 3900, 64),
    Card("H800", 80, 989, 67, 3350, 200),
    Card("H20", 96, 148, 44, 4000, 450),
    Card("A100", 80, 312, 19.5, 2039, 300),
    Card("A100", 40, 312, 19.5, 1555, 300),
    Card("A100 PCIe", 80, 312, 19.5, 1935, 32),
    Card("A100 PCIe", 40, 312, 19.5, 1555, 32),
    Card("A800", 80, 312, 19.5, 2039, 200),
    Card("L40S", 48, 362, 91.6, 864, 32),
    Card("L40", 48, 181, 90.5, 864, 32),
    Card("L20", 48, 119.5, 59.8, 864, 32),
    Card("L4", 24, 121, 30.3, 300, 32),
    Card("A40", 48, 150, 37.4, 696, 32),
    Card("A30", 24, 165, 10.3, 933, 32),
    Card("A10", 24, 125, 31.2, 600, 32),
    Card("A10G", 24, 70, 35, 600, 32),
    Card("RTX PRO 6000", 96, 504, 125, 1792, 64),
    Card("RTX 6000 Ada", 48, 364, 91.1, 960, 32),
    Card("RTX A6000", 48, 155, 38.7, 768, 32),
    Card("RTX A5000", 24, 111, 27.8, 768, 32),
    Card("RTX 5090", 32, 209.5, 104.8, 1792, 64),
    Card("RTX 4090", 24, 165, 82.6, 1008, 32),
    Card("RTX 3090", 24, 71, 35.6, 936, 32),
    Card("V100", 32, None, 15.7, 900, 150),
    Card("T4", 16, None, 8.1, 320, 16),
)

_SIZE = re.compile(r"(?<![A-Z\d.])(\d{1,4}(?:\.\d+)?) ?(GIB|GB|G)(?![A-Z\d])")
# Words that tell no two cards apart. A GH200's 480 GB are its host's.
_FILLING = re.compile(r"\b(NVIDIA|GEFORCE|TESLA|GPUS?|SXM\d?|HBM\w*|GENERATION|BLACKWELL|\w+ EDITION|480 ?GB)\b|RTX")


def card_named(text: str) -> Card | None:
    """Reads a name such as H100, a100-40gb or NVIDIA A100-SXM4-80GB. A size in it is taken at its word."""
    name, gigabytes = name_and_size(text)
    for spelling in (name, name.removesuffix("PCIE"), name.removesuffix("S")):
        named = [card for card in CARDS if name_and_size(card.name)[0] == spelling]
        if named:
            card = next((card for card in named if card.gigabytes == gigabytes), named[0])
            return replace(card, gigabytes=gigabytes or card.gigabytes)
    return None


def name_and_size(text: str) -> tuple[str, float | None]:
    """Returns the letters and digits that tell a card from others, and its gigabytes if the text has them."""
    words = _FILLING.sub(" ", re.sub(r"[-_]", " ", text.upper()))
    size = _SIZE.search(words)
    name = "".join(_SIZE.sub(" ", words).split())
    if not size:
        return name, None
    return name, float(size[1]) * (2**30 / 1e9 if size[2] == "GIB" else 1)
