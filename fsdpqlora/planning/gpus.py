"""The GPUs that a plan can name. Rates are the makers' dense bf16 peaks; links and shares are assumptions."""

import math
import re
from dataclasses import dataclass

from ..errors import UserError

PCIE, NVLINK = 10, 200  # GB/s that an all-gather reaches


@dataclass(frozen=True)
class Card:
    name: str
    gib: float  # as torch reports it
    tflops: float
    memory_gbps: float
    link_gbps: float = PCIE
    host_gbps: float = 20
    matmul_share: float = 0.75  # of its peak. A gaming card's tensor cores are slow enough to be kept busy


CARDS = (
    Card("RTX 3090", 23.5, 71, 936, matmul_share=0.9),
    Card("RTX 4090", 23.5, 165.2, 1008, matmul_share=0.9),
    Card("RTX 5090", 31.3, 209.5, 1792, matmul_share=0.9),
    Card("RTX A5000", 23.5, 111, 768),
    Card("L4", 22, 121, 300),
    Card("A100 40GB", 39, 312, 1555, NVLINK),
    Card("A100", 79, 312, 2039, NVLINK),
    Card("H100 PCIe", 79, 756, 2000),
    Card("H100", 79, 989, 3350, NVLINK, 45),
    Card("H200", 139, 989, 4800, NVLINK, 45),
    Card("MI210", 63.9, 181, 1600),
)
# These only rank one split of a step against another.
UNKNOWN_GPU, CPU = CARDS[1], Card("CPU", 0, 0.1, 10, 1, 10)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower().replace("rtx", " "))) - {"nvidia", "geforce", "amd", "sxm"}


def find_card(name: str) -> Card | None:
    return next((card for card in CARDS if _words(card.name) <= _words(name)), None)


def named_card(name: str) -> Card:
    """A word that is left over could mean another size."""
    if (card := find_card(name)) and _words(name) <= _words(f"{card.name} {math.floor(card.gib) + 1}GB"):
        return card
    raise UserError(f"--gpu {name} is not one of {', '.join(card.name for card in CARDS)}. Give --gpu_memory instead.")
