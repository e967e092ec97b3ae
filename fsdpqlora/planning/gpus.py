"""Lists the GPUs that a plan can name. Rates are the makers' dense bf16 peaks; links and shares are assumptions."""

import math
import re
from dataclasses import dataclass

from fsdpqlora.errors import UserError

# GB/s that an all-gather reaches.
PCIE = 10
NVLINK = 200
NETWORK = 10


@dataclass(frozen=True)
class GpuSpec:
    name: str
    gib: float  # as torch reports it
    tflops: float
    memory_gbps: float
    link_gbps: float = PCIE
    host_gbps: float = 20
    matmul_share: float = 0.75  # of its peak. A gaming card's tensor cores are slow enough to be kept busy
    int8_factor: int = 2  # its INT8 peak, as a multiple of `tflops`


GPUS = (
    GpuSpec("RTX 3090", 23.5, 71, 936, matmul_share=0.9, int8_factor=4),
    GpuSpec("RTX 4090", 23.5, 165.2, 1008, matmul_share=0.9, int8_factor=4),
    GpuSpec("RTX 5090", 31.3, 209.5, 1792, matmul_share=0.9, int8_factor=4),
    GpuSpec("RTX A5000", 23.5, 111, 768),
    GpuSpec("L4", 22, 121, 300),
    GpuSpec("A100 40GB", 39, 312, 1555, NVLINK),
    GpuSpec("A100", 79, 312, 2039, NVLINK),
    GpuSpec("H100 PCIe", 79, 756, 2000),
    GpuSpec("H100", 79, 989, 3350, NVLINK, 45),
    GpuSpec("H200", 139, 989, 4800, NVLINK, 45),
    GpuSpec("MI210", 63.9, 181, 1600, int8_factor=1),
)
# These only rank one split of a step against another.
UNKNOWN_GPU = GPUS[1]
CPU = GpuSpec("CPU", 0, 0.1, 10, 1, 10)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower().replace("rtx", " "))) - {"nvidia", "geforce", "amd", "sxm"}


def find_gpu(name: str) -> GpuSpec | None:
    return next((gpu_spec for gpu_spec in GPUS if _words(gpu_spec.name) <= _words(name)), None)


def named_gpu(name: str) -> GpuSpec:
    """Finds the GPU for `--gpu`. It refuses a word that is left over, which could mean another size."""
    if (gpu_spec := find_gpu(name)) and _words(name) <= _words(f"{gpu_spec.name} {math.floor(gpu_spec.gib) + 1}GB"):
        return gpu_spec
    raise UserError(
        f"--gpu {name} is not one of {', '.join(gpu_spec.name for gpu_spec in GPUS)}.", "Pass --gpu_memory instead."
    )
