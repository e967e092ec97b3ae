"""Times `fsdpqlora eval` beside PEFT + bitsandbytes answering the same prompts one at a time, and compares the answers.

Both clocks include loading the model, and ours the loss and the report too. Neither includes the imports.
"""

import argparse
import json
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from fsdpqlora import cli
from scripts.benchmarks.bench_peer import peer_model

MAX_NEW_TOKENS = 64
IMPORTED_LATE = (
    "fsdpqlora.commands.eval",
    "matplotlib.backends.backend_svg",
    "transformers.models.llama.modeling_llama",
)


def answer_by_peft(run: Path, prompts: list[str]) -> list[str]:
    record = json.loads((run / "run.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(run)
    model = PeftModel.from_pretrained(peer_model(record["base_model"]), run)
    answers = []
    for prompt in prompts:
        inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").to(model.device)
        with torch.no_grad():
            (ids,) = model.generate(
                **inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, eos_token_id=record["end_tokens"]
            )
        answers.append(str(tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a QLoRA run's folder")
    parser.add_argument("dataset")
    arguments = parser.parse_args()
    for module in IMPORTED_LATE:
        import_module(module)
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--dataset={arguments.dataset}", f"--output_dir={folder}", f"--max_new_tokens={MAX_NEW_TOKENS}"]
        started = time.perf_counter()
        if status := cli.main(["eval", str(arguments.run), *flags, "--json"]):
            raise SystemExit(status)
        ours = time.perf_counter() - started
        rows = [json.loads(line) for line in Path(folder, "answers.jsonl").read_bytes().splitlines()]
    started = time.perf_counter()
    answers = answer_by_peft(arguments.run, [row["prompt"] for row in rows])
    peer = time.perf_counter() - started
    same = sum(row["answer"].strip() == answer.strip() for row, answer in zip(rows, answers, strict=True))
    print(f"RESULT {ours:.1f} s against {peer:.1f}: {peer / ours:.2f} times as fast, {same} of {len(rows)} the same")


if __name__ == "__main__":
    main()
