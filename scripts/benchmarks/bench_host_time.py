"""Times the Python of one Llama layer's forward and backward pass, which a GPU with few tokens waits for.

The real engine steps a model so narrow that its arithmetic takes no time. Triton's kernels are called but not launched.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from triton.runtime import JITFunction

from fsdpqlora import Config
from fsdpqlora.data.batch import worst_case_batch
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.distributed.world import World
from fsdpqlora.engine import set_up_job
from fsdpqlora.kernels.dispatch import triton_kernels
from fsdpqlora.kernels.fake import gpu_kernels
from fsdpqlora.kernels.gpu import dequantize, dropped_matmul
from fsdpqlora.model.build import assemble_from_files, parallelize_and_load
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.training.step import TrainStep
from scripts.support.random_model import write_random_llama

LAYERS = (2, 18)


def step_seconds(config: Config, world: World, rounds: int) -> float:
    """Returns the time of the fastest of so many steps."""
    job = set_up_job(config, world)
    spec = job.spec
    fused_norm = gpu_kernels(triton=True).rms_norm  # a CPU's is many operators
    model = assemble_from_files(spec, None, replace(triton_kernels(torch.device("meta")), rms_norm=fused_norm), world)
    parallelize_and_load(model, MemoryPolicy(), world)
    train_step = TrainStep(model, job.objective, job.optimizer, world)
    step = job.objective.dummy_step([worst_case_batch(2, 2, vocab_size=2)])
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        train_step.accumulate_gradients(1, step)
        times.append(time.perf_counter() - started)
        train_step.zero_grad()
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora_dropout", type=float, default=0.0)
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # it takes long to set up a small bf16 matmul
    config = Config(
        dataset="dummy",
        device="cpu",
        precision="bf16",
        lora_rank=2,
        lora_dropout=arguments.lora_dropout,
        context_length=8,
    )
    seconds = []
    # A GPU's wrappers take no detour for bf16.
    dequantize.needs_bf16_emulation = dropped_matmul.needs_bf16_emulation = lambda x_dtype, device: False
    with (
        tempfile.TemporaryDirectory() as folder,
        join_world(config) as world,
        patch.object(JITFunction, "run", _nothing),
    ):
        for layers in LAYERS:
            path = Path(folder, str(layers))
            write_random_llama(path, layers, width=32)
            seconds.append(step_seconds(replace(config, model_name=str(path)), world, arguments.rounds))
    print(f"{(seconds[1] - seconds[0]) / (LAYERS[1] - LAYERS[0]) * 1e3:.2f} ms per layer")


def _nothing(*arguments: object, **options: object) -> None:
    pass


if __name__ == "__main__":
    main()
