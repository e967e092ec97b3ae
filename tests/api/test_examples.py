"""The examples, as users run them: scripts without a `__main__` guard, whose classes must reach two ranks."""

import csv
import json
import re
import shutil
import sys

import pytest
import torch
import yaml
from transformers import AutoTokenizer

from tests.support import oracle, toys
from tests.support.commands import ROOT, run

EXAMPLES = ROOT / "examples"
NOTEBOOK = """
import sys, nbclient, nbformat
notebook = nbformat.read("notebook.ipynb", 4)
notebook.cells[1].source = notebook.cells[1].source.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', sys.argv[1])
notebook.cells.append(nbformat.v4.new_code_cell("print(fsdpqlora.__file__)"))
nbclient.NotebookClient(notebook, timeout=300).execute()
print("".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ())))
"""


def run_example(name, folder, **flags):
    flags |= {"world_size": toys.TWO, "device": toys.DEVICE, "precision": "fp32", "output_dir": folder / "run"}
    (folder / "flags.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(flags, default=str))))
    result = run([sys.executable, EXAMPLES / name, folder / "flags.yaml"])
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", ["stop_at_target.py", "order_metric.py", "weighted_loss.py"])
def test_an_example_is_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 30


def test_no_item_and_no_city_occurs_twice_so_any_held_out_row_is_new():
    with (EXAMPLES / "orders.csv").open() as file:
        items, _, cities = zip(*(row["output"].split(" | ") for row in csv.DictReader(file)), strict=True)
    assert len(items) == len(set(items)) == len(set(cities)) == 200


@pytest.mark.slow
def test_the_callback(llama, tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}] * 2)
    flags = {"model_name": llama, "dataset": data, "eval_dataset": data, "train_type": "full", "lr": 3e-3}
    shown = run_example("stop_at_target.py", tmp_path, max_steps=200, **flags)
    lines = toys.read_jsonl(tmp_path / "run-stopped/metrics.jsonl")
    *earlier, last = (line["eval_loss"] for line in lines if "eval_loss" in line)
    record = json.loads((tmp_path / "run-stopped/run.json").read_text())
    assert last < 0.1 <= min(earlier) and record["status"] == "finished" and record["result_steps"] < 200
    assert shown.count(f"The loss is below 0.1 after step {record['steps']}.") == 1


@pytest.mark.slow
def test_the_metric(train, sounds, tmp_path):
    rows = [{"question": "cat", "answer": answer} for answer in ("Meow 1", "Meow 1 | count: 2", "item: cat")]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = {"dataset": data, "eval_dataset": data, "init_adapter": sounds, "lr": 0, "max_steps": 1}
    record = train(toys.TWO, metric=f"{EXAMPLES}/order_metric.py:right_fields", **flags).record
    assert record["eval_right_fields"] == (1 + 0.5 + 0) / 3


@pytest.mark.slow
@pytest.mark.gpu_check
def test_the_weighted_loss_takes_the_step_of_transformers_and_peft(llama, adapter, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    rows = []
    for answer in ("12 of 345", "none", "7", "a long answer with 1 digit", "2027"):
        ids = tokenizer.encode(f"Q: {answer}")
        rows.append({"input_ids": ids, "labels": [-100] * 4 + ids[4:]})
    flags = {"model_name": llama, "init_adapter": adapter, "dataset": toys.write_jsonl(tmp_path / "rows.jsonl", rows)}
    flags |= oracle.SGD | {"apply_gradient_clipping": False, "lr_scheduler": "constant"}
    run_example("weighted_loss.py", tmp_path, rows_per_step=5, batch_size=1, sharding_strategy="full_shard", **flags)

    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    losses, weights = [], []
    for row in rows:
        ids = torch.tensor(row["input_ids"], device=toys.DEVICE)
        losses.append(torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 3:-1], ids[4:], reduction="none"))
        weights += [5 if tokenizer.decode(token).isdigit() else 1 for token in row["input_ids"][4:]]
    assert set(weights) == {1, 5}
    loss = (torch.cat(losses) * torch.tensor(weights, device=toys.DEVICE)).sum() / sum(weights)
    loss.backward()
    oracle.sgd([weight for weight in model.parameters() if weight.requires_grad]).step()
    assert oracle.update_error(adapter, tmp_path / "run-digits", model) < 1e-4
    assert toys.read_jsonl(tmp_path / "run-digits/metrics.jsonl")[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.slow
def test_the_notebook_trains_scores_and_generates_from_an_installed_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fsdpqlora", source / "fsdpqlora", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "-q"]
    assert run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]).returncode == 0
    (wheel,) = tmp_path.glob("*.whl")
    assert run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel]).returncode == 0
    assert (tmp_path / "site/fsdpqlora/py.typed").exists()

    for name in ("notebook.ipynb", "orders.csv"):
        shutil.copy(EXAMPLES / name, tmp_path)
    base = toys.write_model(tmp_path / "base", max_position_embeddings=256)
    small = f"{str(base)!r}, world_size={toys.TWO}, dataset_samples=10, max_steps=2, max_new_tokens=4"
    result = run([sys.executable, "-c", NOTEBOOK, small], cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert result.returncode == 0, result.stderr
    shown = result.stdout
    assert f"on {toys.TWO} x" in shown and "right_city 0" in shown, "what the ranks print is in the notebook"
    assert "Steps seen: 2 " in shown and "Right city: 0.0 -> 0.0" in shown and re.search(r"^\[['\"].*\]$", shown, re.M)
    assert f"{tmp_path}/site/fsdpqlora/__init__.py" in shown and "Warning" not in shown
    assert (tmp_path / "output/notebook/eval-1/report.html").exists()
