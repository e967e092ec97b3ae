"""Trains a large model of random weights from the disk, and prints the time and the RAM that its steps take.

    python -m scripts.benchmarks.bench_full_size examples/shapes/llama-2-70b --host_memory 15 --context_length 128

The weights are written straight into a temporary weight cache. Exits 1 if a CPU run exceeds its planned RAM.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdpqlora.commands.parser import parse_options
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.distributed.devices import claim_device
from fsdpqlora.model.cache.convert import Converter, quantized_state
from fsdpqlora.model.cache.describe import base_on_meta, manifest_of
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.load import LoadTarget, load_weights
from fsdpqlora.model.precision import choose_precision
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.files import cache_folder
from fsdpqlora.system.resources import GIB
from fsdpqlora.weights.cache.entry import Entry, layer_of
from fsdpqlora.weights.lazy import parts_of
from fsdpqlora.weights.random_init import random_sources
from scripts.support.resident_memory import TRAIN, resident_peaks

FLAGS = "--random_weights --weight_cache true --dataset dummy --rows_per_step 1 --max_steps 1 --log_to stdout"
FLAGS += " --save_model false --check_divergence false"


class QuickConverter(Converter):
    """Quantizes one matrix of each shape. Every other matrix gets those codes, rotated by another number of blocks."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._matrices: dict[Any, dict[str, Tensor]] = {}
        self._written = 0

    def write_module(self, target: LoadTarget, add: Callable[..., Any]) -> dict[str, Any]:
        stack: Any = target.module
        matrix, count = (stack.matrix, stack.matrices) if isinstance(stack, QuantizedExperts) else (stack, 1)
        if matrix.kind not in self._matrices:
            source = parts_of(target.source)[0]
            load_weights(
                [LoadTarget("", source, matrix.to_empty(device=self._device), "codes")], self._device, 1, 1, 1, None
            )
            self._matrices[matrix.kind] = {name: each.detach() for name, each in quantized_state(matrix).items()}
        shifts = range(self._written, self._written + count)
        self._written += count
        places = {}
        for name, like in quantized_state(stack).items():
            values = self._matrices[matrix.kind][name]
            parts = (values.roll(997 * shift, 0) if name == "codes" else values for shift in shifts)
            places[name] = add(like.shape, [values] if name.endswith("table") else parts)
        return places


def write_cache(arguments: list[str]) -> int:
    """Returns the bytes of the entry."""
    flags, _ = parse_options(arguments, "train", "", {})
    config = ModelConfig.of(flags)
    device = claim_device(flags.device, 0)
    pretrained = Pretrained.open(config)
    precision = choose_precision(config.precision, device)
    spec = ModelSpec(config, pretrained, probe_model(pretrained.hf_config, config), precision)
    model = base_on_meta(spec)
    entry = Entry(manifest_of(spec, model, device))
    sources = random_sources(model, config.seed, device)
    layers = sorted(set(map(layer_of, sources)))
    lock = entry.lock_for_writing(waits=True)
    with torch.no_grad():
        list(QuickConverter(spec, entry, layers, device).write(sources, layers))
    lock.release()
    return entry.written_bytes()


def report(run: Path, name: str, resident: int) -> bool:
    """Returns whether the run kept to the planned RAM."""
    record = json.loads((run / "run.json").read_text())
    plan = record["plan"]
    step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    print(
        f"RESULT streaming {plan['disk_layers']} of {plan['layers']} layers of {name} on {record['world_size']} x "
        f"{record['device_name']} in {record['precision']}{', with experts in place' * plan['expert_parallel']}"
        f"{'' if plan['prefetches'] else ', not prefetched'}: a step of {step['tokens']:,} tokens took "
        f"{step['tokens'] / step['tokens_per_second']:,.1f} s, with a loss of {step['loss']:.3f} and a gradient norm "
        f"of {step['grad_norm']:.3g}. The drive read {step.get('disk_gb_per_second', 0):.2f} GB/s. "
        f"RAM peaked at {resident / GIB:.2f} GiB, of {plan['host_gib']:.2f} planned"
    )
    return resident / GIB <= plan["host_gib"] or record["device"] != "cpu"  # a GPU's allowances are only assumed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.py.", allow_abbrev=False)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, help="Default: all")
    parser.add_argument("--set", type=json.loads, default={}, help="a JSON object of other changes to config.json")
    arguments, extra = parser.parse_known_args()
    described = json.loads((arguments.shape / "config.json").read_text()) | arguments.set
    described["num_hidden_layers"] = arguments.layers or described["num_hidden_layers"]
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:  # on the drive that real runs stream from
        os.environ["XDG_CACHE_HOME"] = scratch
        Path(scratch, "config.json").write_text(json.dumps(described))
        flags = ["--model_name", scratch, "--output_dir", f"{scratch}/run", *FLAGS.split(), *extra]
        started = time.perf_counter()
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # whose memory is free again before the run
            size = pool.submit(write_cache, flags).result()
        print(f"Wrote a cache of {size / 1e9:,.1f} GB in {time.perf_counter() - started:,.0f} s", flush=True)
        resident = resident_peaks([sys.executable, str(TRAIN), *flags]).total
        sys.exit(not report(Path(scratch, "run"), arguments.shape.name, resident))


if __name__ == "__main__":
    main()
