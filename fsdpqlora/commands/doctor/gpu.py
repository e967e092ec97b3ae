"""Checks the driver, each GPU and the kernels."""

import shutil
import subprocess
from collections.abc import Iterator

import torch

from fsdpqlora.commands.doctor.finding import Finding, problem_from, warn_if
from fsdpqlora.distributed.devices import choose_device_type, claim_device
from fsdpqlora.errors import UserError
from fsdpqlora.kernels.dispatch import triton_kernels
from fsdpqlora.kernels.quantized_weight import WeightKind
from fsdpqlora.kernels.random_inputs import RandomInputs
from fsdpqlora.kernels.verify import verify, verify_flash_attention
from fsdpqlora.model.parallel.host_memory import HostMemory
from fsdpqlora.model.precision import choose_precision
from fsdpqlora.model.quantization.bnb import BnbLinear
from fsdpqlora.model.select_kernels import explain_triton_error, flash_attention_works
from fsdpqlora.planning.hardware.links import time_host_copy
from fsdpqlora.system.resources import GIB

OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
SLOW_GBPS = 5


def check_driver(requested: str) -> tuple[Finding, str]:
    """Returns the finding, and the device type for the remaining checks."""
    cuda = torch.version.cuda
    driver = _nvidia_driver()
    detail = f"torch {torch.__version__}"
    if cuda:
        detail += f" for CUDA {cuda}"
    if driver:
        detail += f", driver {driver}"
    needed = OLDEST_DRIVER.get(int(cuda.split(".")[0]), 0) if cuda else 0
    if requested != "cpu" and driver and int(driver.split(".")[0]) < needed and not torch.cuda.is_available():
        fix = "Update the driver. With driver 525 or newer and no RTX 50 card, torch's cu126 build also works."
        return Finding("driver", "problem", f"{detail}, but that build needs driver {needed} or newer", fix), "cpu"
    try:
        return Finding("driver", "ok", detail), choose_device_type(requested)
    except UserError as error:
        return problem_from("driver", error), "cpu"


def _nvidia_driver() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        version = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout.split("\n")[0].strip()
    except subprocess.TimeoutExpired:
        return None
    return version if version.split(".")[0].isdigit() else None


def check_gpu(kind: str, index: int) -> Iterator[Finding]:
    try:
        device = claim_device(kind, index)
        module = torch.get_device_module(kind)
    except UserError as error:
        yield problem_from("gpu", error)
        return
    free, total = module.mem_get_info(device)
    detail = f"{index}: {module.get_device_name(device)}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"
    yield warn_if(total - free > 1.5 * GIB, "gpu", detail, "Stop the programs that nvidia-smi lists.")
    if free < GIB:
        return
    host = HostMemory(device)
    speed = time_host_copy(device, host)
    detail = f"{index}: {speed:.1f} GB/s from {'pinned' if host.pins else 'unpinned'} host memory"
    fix = "Offload will be slow. Avoid it, or use a slot with more PCIe lanes."
    yield warn_if(speed < SLOW_GBPS or not host.pins, "bandwidth", detail, fix)


def check_kernels(device: torch.device) -> Finding:
    try:
        BnbLinear.check_library(device)
    except UserError as error:
        return problem_from("kernels", error)
    if device.type == "cpu":
        return Finding("kernels", "ok", "bitsandbytes works; a CPU needs no Triton")
    inputs = RandomInputs(choose_precision("auto", device).compute, device)
    try:
        verify(triton_kernels(device), [WeightKind((1024, 1024), 4, affine) for affine in (False, True)], inputs)
    except Exception as error:  # training also falls back on any error
        fix = "Install the Triton that came with this torch, and a C compiler. Until then, slower kernels are used."
        return Finding("kernels", "warning", f"the Triton kernels do not work ({explain_triton_error(error)})", fix)
    flash = (
        "FlashAttention works"
        if flash_attention_works(inputs, verify_flash_attention)
        else "attention runs document by document"
    )
    return Finding("kernels", "ok", f"bitsandbytes works, the Triton kernels match their references; {flash}")
