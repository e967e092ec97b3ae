"""Trains and merges each base, and tries the result in transformers 4.57 and in llama.cpp's converter.

    pip install --target OLD --no-deps 'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers>=0.22,<0.23'
    python -m scripts.checks.check_merge --old_transformers OLD --llama_cpp CHECKOUT BASE ...

The merged model must give the run's tokens and loss in both versions of transformers, and convert to a GGUF file with
the vocabulary, scores and sizes that its base converts to. Exits 1 if one does not.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
ROWS = [
    {"question": "When is high tide in Oban?", "answer": "At 6:45, and it's 3.9 m."},
    {"question": "Où est le café ?", "answer": "Près du port.\n\n  北京 😀"},
]
# Prints each row's tokens, and the loss over the run's own targets.
IN_TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, rows, examples = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
chats = [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows]
ids = [tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] for chat in chats]
counts = [sum(label != -100 for label in example["labels"]) for example in examples]
losses = [model(**{key: torch.tensor([values]) for key, values in example.items()}).loss.item() for example in examples]
print(json.dumps([ids, sum(loss * count for loss, count in zip(losses, counts)) / sum(counts)]))
"""


def output_of(*arguments: Any, python_path: Path = ROOT) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(python_path)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command[:3])} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def converted(folder: Path, file: Path, llama_cpp: Path, old: Path) -> dict[str, Any]:
    """Returns all that the GGUF file says, but for its names and its chat template."""
    output_of(llama_cpp / "convert_hf_to_gguf.py", folder, "--outfile", file, python_path=old)
    sys.path.insert(0, str(llama_cpp / "gguf-py"))
    reader = __import__("gguf").GGUFReader(file)
    found = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(("general.", "GGUF."))}
    found.pop("tokenizer.chat_template", None)
    return found | {"tensors": {tensor.name: tensor.shape.tolist() for tensor in reader.tensors}}


def check(base: str, scratch: Path, llama_cpp: Path, old: Path) -> bool:
    data = scratch / "rows.jsonl"
    merged = scratch / "merged"
    data.write_text("\n".join(map(json.dumps, ROWS)))
    flags = ["--model_name", base, "--dataset", data, "--eval_dataset", data, "--device", "cpu"]
    examples = json.loads(output_of("-m", "fsdpqlora", "data", *flags, "--json"))["examples"]
    output_of("-m", "fsdpqlora", "train", *flags, "--output_dir", scratch / "run")
    output_of("-m", "fsdpqlora", "merge", scratch / "run", "--output_dir", merged)
    record = json.loads((scratch / "run/run.json").read_text())
    results = {}
    for version, python_path in (("5", ROOT), ("4.57", old)):
        arguments = "-c", IN_TRANSFORMERS, merged, json.dumps(ROWS), json.dumps(examples)
        ids, loss = json.loads(output_of(*arguments, python_path=python_path))
        results[f"tokens in {version}"] = ids == [example["input_ids"] for example in examples]
        results[f"loss in {version}"] = abs(loss - record["eval_loss"]) < 1e-4 * loss
    if record["model_commit"]:
        from huggingface_hub import snapshot_download

        base = snapshot_download(base, revision=record["model_commit"], allow_patterns=["config.json"])
    before, after = (
        converted(folder, scratch / f"{index}.gguf", llama_cpp, old)
        for index, folder in enumerate((Path(base), merged))
    )
    # The end token is the one that was trained, which the base's files need not name.
    results["GGUF's end token"] = after.pop("tokenizer.ggml.eos_token_id") in record["end_tokens"]
    del before["tokenizer.ggml.eos_token_id"]
    differing = [key for key in before | after if before.get(key) != after.get(key)]
    results[f"GGUF as its base's {' '.join(differing)}".strip()] = not differing
    print(
        f"{record['base_model']}: " + ", ".join(f"{name} {'ok' if ok else 'FAILED'}" for name, ok in results.items()),
        flush=True,
    )
    return all(results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bases", nargs="+", help="hub ids or folders of small models")
    parser.add_argument("--old_transformers", type=Path, required=True, help="a folder that has transformers 4.57")
    parser.add_argument("--llama_cpp", type=Path, required=True, help="a checkout of llama.cpp")
    arguments = parser.parse_args()
    passed = True
    for base in arguments.bases:
        with tempfile.TemporaryDirectory() as scratch:
            passed &= check(base, Path(scratch), arguments.llama_cpp, arguments.old_transformers)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
