"""Runs fsdpqlora and TRL + PEFT + bitsandbytes in turns, on the same model, rows and settings, on one device.

Each run is a process of its own, and one clock times both sides: from the end of one optimizer step to the end of
the next. Tokens are real ones, without padding. The table has the medians over all timed steps, and over the rounds.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import resource
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

Rows = list[dict[str, list[int]]]
LR = 2e-4
DROPOUT = 0.1
WARM_UP_STEPS = 2


class Case(NamedTuple):
    side: str
    recomputes: bool | None  # None: the side's default
    one_row_at_a_time: bool = False
    padding_free: bool = False
    our_allocator: bool = False  # no setting of TRL's, but its user could set the same variables


CASES = {
    "ours-recompute": Case("ours", True),
    "peer-default": Case("peer", None),  # which recomputes every layer
    "ours-default": Case("ours", None),
    "peer-keep": Case("peer", False),
    "peer-keep-unpadded": Case("peer", False, padding_free=True),
    "tuned-peer": Case("peer", False, padding_free=True, our_allocator=True),
    "ours-single": Case("ours", None, one_row_at_a_time=True),
    "peer-keep-single": Case("peer", False, one_row_at_a_time=True),
}
RATIOS = {
    "both recomputing": ("ours-recompute", ["peer-default"]),
    "both at their defaults": ("ours-default", ["peer-default"]),
    "our defaults against the peer's best": ("ours-default", [name for name in CASES if name.startswith("peer")]),
    "that, with our allocator's settings given to the peer": ("ours-default", ["tuned-peer"]),
}


def train_in_this_process(rows: Sequence[object], folder: Path, rewards: Sequence[Any] = (), **flags: Any) -> None:
    """Trains on one rank that is this process, so that the clock's hooks and the peak memory see it."""
    import torch
    import torch.distributed as dist

    import fsdpqlora
    from fsdpqlora.distributed.rendezvous import backend_for

    dataset = folder / "rows.jsonl"
    dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
    backend = backend_for(torch.device("cuda" if on_gpu() else "cpu"))
    dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
    config = fsdpqlora.Config(dataset=str(dataset), output_dir=str(folder / "run"), save_model=False, **flags)
    fsdpqlora.train(config, rewards=rewards)
    dist.destroy_process_group()


def train_ours(case: Case, model: str, rows: Rows, arguments: argparse.Namespace, folder: Path) -> None:
    train_in_this_process(
        rows,
        folder,
        model_name=model,
        shuffle=False,
        rows_per_step=arguments.rows_per_step,
        batch_size=1 if case.one_row_at_a_time else arguments.rows_per_step,
        use_gradient_checkpointing=case.recomputes or "auto",
        lora_rank=arguments.lora_rank,
        lora_dropout=0 if arguments.expert_lora_rank else DROPOUT,
        expert_lora_rank=arguments.expert_lora_rank,
        lora_alpha=16,
        lr=LR,
        lr_scheduler="constant",
    )


def peer_model(name: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype = torch.bfloat16 if on_gpu() else torch.float32
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    place = {"": 0 if on_gpu() else "cpu"}
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, dtype=dtype, device_map=place)


def with_fp32_adapters(trainer: Any) -> Any:
    """Undoes TRL's cast to bf16 on a CPU, as most are slow in that."""
    for parameter in trainer.model.parameters() if not on_gpu() else ():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return trainer


def train_peer(case: Case, model: str, rows: Rows, arguments: argparse.Namespace, folder: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    batch = 1 if case.one_row_at_a_time else arguments.rows_per_step
    base = peer_model(model)
    if case.our_allocator and not on_gpu():
        importlib.import_module("fsdpqlora.system.process").tune_heap(base.config.hidden_size)
    recomputing: dict[str, Any] = {} if case.recomputes is None else {"gradient_checkpointing": case.recomputes}
    settings = SFTConfig(
        output_dir=str(folder),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=arguments.rows_per_step // batch,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        max_length=None,
        padding_free=case.padding_free,
        learning_rate=LR,
        lr_scheduler_type="constant",
        use_cpu=not on_gpu(),
        bf16=on_gpu(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **recomputing,
    )
    lora = LoraConfig(
        r=arguments.lora_rank, lora_alpha=16, lora_dropout=DROPOUT, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    if rank := arguments.expert_lora_rank:
        lora.lora_dropout = 0
        lora.target_modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
        lora.target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
        lora.rank_pattern = dict.fromkeys(lora.target_parameters, rank)
    with_fp32_adapters(SFTTrainer(base, settings, train_dataset=Dataset.from_list(rows), peft_config=lora)).train()


def measure(case: Case, model: str, rows: Rows, arguments: argparse.Namespace) -> tuple[list[float], float, str]:
    """Returns each timed step's tokens/s, the peak in GiB, and the device's name."""
    import torch

    ends = time_optimizer_steps()
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        (train_ours if case.side == "ours" else train_peer)(case, model, rows, arguments, Path(folder))
    size = arguments.rows_per_step
    ends = ends[-arguments.steps - 1 :]
    steps = [rows[first : first + size] for first in range(WARM_UP_STEPS * size, len(rows), size)]
    tokens = [sum(len(row["input_ids"]) for row in step) for step in steps]
    speeds = [count / (end - start) for count, start, end in zip(tokens, ends[:-1], ends[1:], strict=True)]
    return speeds, peak_gib(), torch.cuda.get_device_name() if on_gpu() else f"{torch.get_num_threads()} CPU threads"


def peak_gib() -> float:
    import torch

    if on_gpu():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare_speeds(cases: list[str], measure_case: Callable[[str], tuple[float, float]], unit: str) -> None:
    """Runs each case in a process of its own. `measure_case` returns the case's speed and its peak in GiB."""
    speeds = {}
    for name in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            speeds[name], peak = worker.submit(measure_case, name).result()
        print(f"{name:<22}{speeds[name]:>8.3f} {unit}{peak:>8.2f} GiB", flush=True)
    peers = [speed for name, speed in speeds.items() if name.startswith("peer")]
    if peers and "ours-default" in speeds:
        print(f"RESULT our defaults against the peer's best: {speeds['ours-default'] / max(peers):.2f} times the peer")


def time_optimizer_steps() -> list[float]:
    """Returns a list that gets the time at which each optimizer step ends."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ends: list[float] = []

    def note_the_end(*_: object) -> None:
        if on_gpu():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_the_end)
    return ends


def on_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def import_libraries(case: Case) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    warnings.simplefilter("ignore", FutureWarning)
    if case.side == "ours" or case.our_allocator:
        importlib.import_module("fsdpqlora.system.process").set_torch_defaults()  # before torch's import, as in a rank
    importlib.import_module("fsdpqlora.engine" if case.side == "ours" else "trl.trainer.sft_trainer")


def make_rows(arguments: argparse.Namespace, model: str) -> Rows:
    count = (WARM_UP_STEPS + arguments.steps) * arguments.rows_per_step
    if arguments.rows:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)
        pairs = [
            (tokenizer.encode(f"Question: {row['question']}\nAnswer:"), tokenizer.encode(f" {row['answer']}"))
            for row in map(json.loads, arguments.rows.read_text().splitlines()[:count])
        ]
        pairs = [(prompt, [*answer, tokenizer.eos_token_id]) for prompt, answer in pairs]
    else:
        chance = random.Random(0)
        texts = [chance.choices(range(2, 258), k=chance.randint(*arguments.lengths)) for _ in range(count)]
        pairs = [(text[: len(text) // 3], text[len(text) // 3 :]) for text in texts]
    return [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in pairs]


def compare(model: str, arguments: argparse.Namespace) -> None:
    rows = make_rows(arguments, model)
    spawn = multiprocessing.get_context("spawn")
    speeds: dict[str, list[float]] = {}
    peaks: dict[str, list[float]] = {}
    for _ in range(arguments.rounds):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in arguments.cases}
            for started in [worker.submit(import_libraries, CASES[name]) for name, worker in workers.items()]:
                started.result()
            for name, worker in workers.items():
                try:
                    timed, peak, device = worker.submit(measure, CASES[name], model, rows, arguments).result()
                except RuntimeError as error:
                    if CASES[name].side == "ours" or "out of memory" not in str(error):
                        raise
                    print(f"{name} ran out of memory")
                else:
                    print(f"{name}: {statistics.median(timed):,.1f} tokens/s", flush=True)
                    speeds.setdefault(name, []).extend(timed)
                    peaks.setdefault(name, []).append(peak)
                worker.shutdown()
    medians = {name: statistics.median(timed) for name, timed in speeds.items()}
    tokens = sum(len(row["input_ids"]) for row in rows) / len(rows) * arguments.rows_per_step
    print(f"{device}, {tokens:,.0f} tokens a step\n{'':<20}{'tokens/s':>10}{'peak GiB':>10}")
    for name, speed in medians.items():
        print(f"{name:<20}{speed:>10,.1f}{statistics.median(peaks[name]):>10.2f}")
    for title, (ours, peers) in RATIOS.items():
        if ours in medians and (best := max((medians.get(peer, 0) for peer in peers), default=0)):
            print(f"RESULT {title}: {medians[ours] / best:.2f} times the peer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--shape", type=Path, help="a folder with a config.json, to give random weights in its place")
    parser.add_argument("--layers", type=int, help="of that shape. Default: all")
    parser.add_argument("--rows", type=Path, help="JSONL of `question` and `answer`, as GSM8K. Default: random tokens")
    parser.add_argument("--lengths", type=int, nargs=2, default=[512, 512], help="the range of random rows' lengths")
    parser.add_argument("--rows_per_step", type=int, default=4)
    parser.add_argument("--lora_rank", type=int, default=16)
    parser.add_argument("--expert_lora_rank", type=int, default=0, help="for an MoE without shared experts")
    parser.add_argument("--steps", type=int, default=5, help=f"timed, after {WARM_UP_STEPS} that are not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.shape:
            from scripts.support.random_model import write_random_model  # late, as every worker imports this file

            write_random_model(Path(scratch), arguments.shape, arguments.layers)
        compare(scratch if arguments.shape else arguments.model_name, arguments)


if __name__ == "__main__":
    main()
