"""Checks the RAM, the disks, the compiler and the hub."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
import psutil

from fsdpqlora.commands.doctor.finding import Finding, problem_from, warn_if
from fsdpqlora.config.flags import is_non_default
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.errors import UserError, counted, first_line
from fsdpqlora.system.resources import GIB, free_memory, usable_cores
from fsdpqlora.weights.cache.listing import cached_source_files, weights_folder
from fsdpqlora.weights.cache.storage import free_bytes
from fsdpqlora.weights.locate import ModelFiles

SHARED_MEMORY = Path("/dev/shm")
WEIGHTS_OF_70B = 140 * GIB


def check_memory(gpus: int) -> Iterator[Finding]:
    free = free_memory()
    wanted = 4 * GIB * (gpus + 1)
    total = psutil.virtual_memory().total
    detail = f"{free / GIB:.1f} GiB are free for this container, of the host's {total / GIB:.1f}"
    fix = "Stop other programs or rent more. `fsdpqlora plan` says what a run needs."
    yield warn_if(free < wanted, "ram", f"{detail}; {counted(usable_cores(), 'core')}", fix)
    if SHARED_MEMORY.is_dir():
        shared = shutil.disk_usage(SHARED_MEMORY).free
        fix = "NCCL needs shared memory between GPUs: start the container with --shm-size=1g."
        yield warn_if(gpus > 1 and shared < GIB // 2, "shared_memory", f"{shared / GIB:.2f} GiB are free", fix)


def check_disks(output_dir: str | None) -> Iterator[Finding]:
    places = (
        ("model_disk", hub.constants.HF_HUB_CACHE, WEIGHTS_OF_70B, "A 70B model takes 140 GiB", "set HF_HOME to"),
        ("output_disk", output_dir or "output", 4 * GIB, "A 70B adapter takes 3 GiB", "pass --output_dir"),
    )
    for check, name, wanted, reason, way in places:
        path = Path(name).expanduser().absolute()
        existing = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            yield Finding(check, "problem", f"{existing} cannot be written to", f"To fix that, {way} another folder.")
            continue
        free = shutil.disk_usage(existing).free
        fix = f"{reason}. If you need that much, {way} a larger disk."
        yield warn_if(free < wanted, check, f"{free / GIB:,.0f} GiB are free at {path}", fix)


def check_compiler() -> Finding:
    """Looks for a C compiler as Triton does, and tries the header that Triton includes."""
    fix = "Triton needs a C compiler, or a GPU runs slower kernels: apt install gcc python3-dev"
    if not (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return Finding("compiler", "warning", "there is no gcc or clang, and CC is not set", fix)
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_paths()['include']}", "-x", "c", "-"]
    try:
        tried = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("compiler", "warning", f"{compiler} does not run ({first_line(error)})", fix)
    verdict = "cannot compile" if tried.returncode else "compiles"
    return warn_if(tried.returncode != 0, "compiler", f"{compiler} {verdict} against Python.h", fix)


def _check_room(files: ModelFiles) -> Finding:
    if files.commit and cached_source_files(files.name, files.commit):
        return Finding("hub", "ok", f"{files.name} is available, and has an entry in the weight cache")
    try:
        files.check_room()
    except UserError as error:
        if free_bytes(weights_folder()) < sum(files.download_sizes().values()) / 4:  # not even 4 of the 16 bits fit
            raise
        return Finding(
            "hub", "warning", error.cause, "The weight cache alone may fit: `fsdpqlora plan` gives its size."
        )
    return Finding("hub", "ok", f"the files of {files.name} are available")


def check_hub(config: ModelConfig) -> Finding:
    if is_non_default(config, "model_name"):
        try:
            files = ModelFiles.locate(config)
            return _check_room(files)
        except UserError as error:
            return problem_from("hub", error)
    endpoint = hub.constants.ENDPOINT
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url("openai-community/gpt2", "config.json"), timeout=10)
    except hub.errors.RepositoryNotFoundError:
        pass  # a mirror that lacks this model is still reachable
    except Exception as error:  # the hub's client passes on the errors of its HTTP layer
        fix = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or train from folders."
        return Finding("hub", "warning", f"{endpoint} does not answer ({first_line(error)})", fix)
    fix = "Gated models such as Llama need a token: run `hf auth login` or set HF_TOKEN."
    token = "a token is set" if hub.get_token() else "no token is set"
    return warn_if(not hub.get_token(), "hub", f"{endpoint} answers, and {token}", fix)
