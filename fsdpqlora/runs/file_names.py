"""Names the files in a run's folder."""

import json
import re
from contextlib import suppress
from pathlib import Path

from fsdpqlora.system.files import read_json_or_empty

SIGNATURE = "Trained with fsdpqlora"  # marks every model card that fsdpqlora writes
MANIFEST = "checkpoint.json"
REFERENCE = "reference.npz"
SAMPLES = "eval_samples.jsonl"
ROLLOUTS = "rollouts.jsonl"
# These files grow during training. Every other file that a run writes belongs to its result.
LOGS = ("run.json", "metrics.jsonl", "loss.png", ".wandb-step", REFERENCE, SAMPLES, ROLLOUTS)
# Loaders look for weights under these names.
WEIGHTS = re.compile(
    r"(adapter_model|llama_pro_blocks|model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)


def own_code(folder: Path) -> set[str]:
    """Returns the files of a model's or tokenizer's custom code: the `auto_map` modules and their imports."""
    maps = [read_json_or_empty(folder / name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    modules = {folder / f"{module}.py" for module in re.findall(r'([\w-]+)\.\w+"', json.dumps(maps))}
    for module in list(modules):
        from transformers.dynamic_module_utils import get_relative_import_files

        with suppress(OSError):
            modules |= set(map(Path, get_relative_import_files(module)))
    return {module.name for module in modules if module.is_file()}
