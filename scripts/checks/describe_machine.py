"""Prints what a bug report needs to say about this machine."""

import platform
import shutil
import subprocess
from importlib import metadata

import torch

PACKAGES = ("torch", "transformers", "bitsandbytes", "hqq", "peft", "trl")

if __name__ == "__main__":
    print(
        platform.platform(),
        "Python",
        platform.python_version(),
        "C compiler:",
        shutil.which("gcc") or shutil.which("clang"),
    )
    versions = {package.name: package.version for package in reversed(list(metadata.distributions()))}
    print(*(f"{name} {versions.get(name, 'is missing')}" for name in PACKAGES), sep=", ")
    print(
        "triton", ", ".join(d.version for d in metadata.distributions() if "triton" in d.name.lower()) or "is missing"
    )
    print(f"built for CUDA {torch.version.cuda}, HIP {torch.version.hip}; GPUs: {torch.cuda.device_count()}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB")
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=driver_version,pcie.link.gen.max,pcie.link.width.current"
        print(subprocess.run(["nvidia-smi", query, "--format=csv"], capture_output=True, text=True).stdout, end="")
