"""Lists the GPUs that a plan can name. TFLOP/s are the makers' dense 16-bit peaks. The other figures are assumed."""

import math
import re
from dataclasses import dataclass

from fsdpqlora.errors import UserError


@dataclass(frozen=True)
class Links:
    """Holds the speeds of a machine's links, in GB/s."""

    gather_gbps: float  # of an all-gather between the GPUs of one machine
    host_gbps: float  # of a copy from pinned host memory
    network_gbps: float = 10  # of an all-gather across machines


PCIE = {16: Links(10, 20), 8: Links(5, 11), 4: Links(2.5, 5.5)}  # by the lanes of PCIe 4
PCIE_3 = PCIE[8]  # 16 lanes, each half as fast
NVLINK_GBPS = 200


@dataclass(frozen=True)
class GpuSpec:
    name: str
    gib: float  # as torch reports it
    tflops: float
    memory_gbps: float
    links: Links = PCIE[16]
    matmul_share: float = 0.75  # of `tflops`. A gaming card's slower tensor cores are easier to keep busy
    int8_factor: int = 2  # its INT8 peak, as a multiple of `tflops`
    has_bf16: bool = True


GPUS = (
    GpuSpec("RTX 3090", 23.5, 71, 936, matmul_share=0.9, int8_factor=4),
    GpuSpec("RTX 4090", 23.5, 165.2, 1008, matmul_share=0.9, int8_factor=4),
    GpuSpec("RTX 5090", 31.3, 209.5, 1792, matmul_share=0.9, int8_factor=4),
    GpuSpec("RTX A5000", 23.5, 111, 768),
    GpuSpec("RTX A6000", 47.4, 154.8, 768),
    GpuSpec("RTX PRO 6000", 94.9, 503.8, 1792),
    GpuSpec("T4", 14.6, 65, 320, PCIE_3, matmul_share=0.5, has_bf16=False),  # its limit of 70 W lowers its clock
    GpuSpec("V100 32GB", 31.7, 112, 900, PCIE_3, has_bf16=False),
    GpuSpec("V100", 15.7, 112, 900, PCIE_3, has_bf16=False),
    GpuSpec("A10G", 22, 70, 600),
    GpuSpec("L4", 22, 121, 300),
    GpuSpec("L40S", 44.4, 362, 864),
    GpuSpec("A100 40GB", 39, 312, 1555, Links(NVLINK_GBPS, 20)),
    GpuSpec("A100", 79, 312, 2039, Links(NVLINK_GBPS, 20)),
    GpuSpec("H100 PCIe", 79, 756, 2000),
    GpuSpec("H100", 79, 989, 3350, Links(NVLINK_GBPS, 45)),
    GpuSpec("H200", 139, 989, 4800, Links(NVLINK_GBPS, 45)),
    GpuSpec("MI210", 63.9, 181, 1600, int8_factor=1),
)
# The planner uses these two specs only to compare ways of splitting a step.
UNKNOWN_GPU = GPUS[1]
CPU = GpuSpec("CPU", 0, 0.1, 10, Links(1, 10))
BRAND_WORDS = {"nvidia", "geforce", "tesla", "blackwell", "amd", "sxm"}


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower().replace("rtx", " "))) - BRAND_WORDS


def find_gpu(name: str) -> GpuSpec | None:
    return next((gpu_spec for gpu_spec in GPUS if _words(gpu_spec.name) <= _words(name)), None)


def named_gpu(name: str) -> GpuSpec:
    """Returns the GPU that `--gpu` names. An unmatched word is refused, because it could mean another memory size."""
    if gpu_spec := find_gpu(name):
        # A card is sold as up to a tenth more GB than the GiB that torch reports.
        sizes = {f"{size}gb" for size in range(math.ceil(gpu_spec.gib), math.floor(1.1 * gpu_spec.gib) + 1)}
        if _words(name) <= _words(gpu_spec.name) | sizes:
            return gpu_spec
    names = ", ".join(gpu_spec.name for gpu_spec in GPUS)
    raise UserError(f"--gpu {name} is not one of {names}.", "Pass --gpu_memory instead.")
