"""The model card: what was trained, how it went, and how to load it."""

import os
import re
from contextlib import suppress
from pathlib import Path

import yaml

from .atomic import replacing
from .config import RECIPES, RESULT_FLAGS, Config
from .console import log
from .devices import precision_named
from .run_folder import Record

SIGNATURE = "Trained with fsdpqlora"
TRUST = ", trust_remote_code=True"
NF4 = """\
nf4 = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant={double_quant},
    bnb_4bit_compute_dtype="{dtype}",
)
"""


def write_card(folder: Path, record: Record, name: str) -> None:
    """`name` is where readers will find it. A README that is not ours stays."""
    path = folder / "README.md"
    if path.exists() and SIGNATURE.encode() not in path.read_bytes():
        log.warning(f"{path} is not a model card of ours, so none is written.")
        return
    with suppress(OSError), replacing(path) as file:
        file.write_text(_card(record, name), encoding="utf-8")


def rename_in_card(folder: Path, name: str) -> None:
    """For a result that is pushed. The rest stays, as the user or an earlier release wrote it."""
    with suppress(OSError, UnicodeError):
        text = (path := folder / "README.md").read_text(encoding="utf-8")
        if SIGNATURE in text and (found := re.search("^fsdpqlora generate (.+) --prompt", text, re.MULTILINE)):
            for old, new in zip(_mentions(found[1]), _mentions(name), strict=True):
                text = text.replace(old, new)
            with replacing(path) as file:
                file.write_text(text, encoding="utf-8")


def _mentions(name: str) -> tuple[str, ...]:
    calls = f"({name!r})", f"({name!r}{TRUST})", f"(base, {name!r})"
    return f"\n# {Path(name).name}\n", f"generate {name} --", f"merge {name} --", *calls


def write_merged_card(folder: Path, record: Record, base: str) -> None:
    config = record["config"]
    (folder / "README.md").write_text(
        f"{SIGNATURE} from `{config['llama_pro_path'] or config['model_name']}`, by {config['train_type']} for "
        f"{record['steps']:,} steps on `{config['dataset']}`, and merged into the {base} base. "
        "`AutoModelForCausalLM.from_pretrained` loads this folder.\n",
        encoding="utf-8",
    )


def _card(record: Record, name: str) -> str:
    config, base = record["config"], record["base_model"]
    recipe = RECIPES[config["train_type"]]
    header: Record = {
        "library_name": "peft" if recipe.adapter else "transformers",
        "pipeline_tag": "text-generation",
    }
    header |= {"tags": ["fsdpqlora", config["train_type"]]} | ({} if os.path.isabs(base) else {"base_model": base})
    results = {
        "Steps": f"{record['steps']:,} of {record['rows_per_step']} rows",
        "Last training loss": record.get("loss"),
        "Evaluation loss before training": record.get("first_eval_loss"),
        "Evaluation loss": record.get("eval_loss"),
        "Test loss": record.get("test_loss"),
        "Computed on": f"{record['world_size']} x {record['device_name']}, in {record['precision']}",
        "Prompt format": ", ".join(record["prompt_formats"]),
    }
    settings = {f"`--{flag}`": config[flag] for flag in RESULT_FLAGS if config[flag] != getattr(Config, flag)}
    settings |= {f"`--{flag}`": config[flag] for flag in ("lora_rank", "lora_alpha") if recipe.adapter}
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---\n",
            f"# {Path(name).name}\n",
            f"{SIGNATURE} from `{base}`, by {config['train_type']} on `{config['dataset']}`.\n",
            f"## Use\n\n{_usage(record, name)}",
            f"## Results\n\n{_table(results)}",
            f"## Settings\n\nThese differ from the defaults. `run.json` has all.\n\n{_table(settings)}",
        ]
    )


def _table(cells: Record) -> str:
    shown = {name: f"{value:.5g}" if isinstance(value, float) else value for name, value in cells.items()}
    return "| | |\n|-|-|\n" + "".join(f"| {name} | {value} |\n" for name, value in shown.items() if value is not None)


def _usage(record: Record, name: str) -> str:
    config, recipe = record["config"], RECIPES[record["config"]["train_type"]]
    dtype = str(precision_named(record["precision"]).compute).removeprefix("torch.")
    trust, flag = (TRUST, " --trust_remote_code") if config["trust_remote_code"] else ("", "")
    commands = f'fsdpqlora generate {name} --prompt "..."{flag}\nfsdpqlora merge {name} --output_dir merged{flag}\n'
    code = "from transformers import AutoModelForCausalLM, AutoTokenizer"
    if recipe.adapter and recipe.quantizer in (None, "bnb") and not record["quantized_experts"]:
        way, is_quantized = "as it was trained", recipe.quantizer == "bnb"
        code = f"from peft import PeftModel\n{code}{', BitsAndBytesConfig' * is_quantized}\n\n"
        code += NF4.format(double_quant=config["double_quant"], dtype=dtype) * is_quantized
        revision = f", revision={record['model_commit']!r}" * bool(record["model_commit"])
        arguments = f"{record['base_model']!r}{revision}{', quantization_config=nf4' * is_quantized}, dtype={dtype!r}"
        code += f"tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})\n"
        code += f"base = AutoModelForCausalLM.from_pretrained({arguments}{trust})\n"
        code += "base.resize_token_embeddings(max(len(tokenizer), base.config.vocab_size))\n" * bool(
            config["add_tokens"]
        )
        code += f"model = PeftModel.from_pretrained(base, {name!r})\n"
    else:
        way, folder = ("as it is", name) if recipe.trains_all else ("once it is merged", "merged")
        code += f"\n\ntokenizer = AutoTokenizer.from_pretrained({folder!r}{trust})\n"
        code += f"model = AutoModelForCausalLM.from_pretrained({folder!r}{trust})\n"
    ends = f"Its answers end with one of the tokens {record['end_tokens']}: give those as `eos_token_id`.\n"
    return f"```sh\n{commands}```\n\nIn transformers, {way}:\n\n```python\n{code}```\n\n{ends}"
