"""Names the files in a run's folder."""

import json
import re
from contextlib import suppress
from pathlib import Path

from fsdpqlora.system.files import read_json_or_empty

SIGNATURE = "Trained with fsdpqlora"  # in each card of ours
MANIFEST = "checkpoint.json"
REFERENCE = "reference.npz"
# The run's own account of itself, which grows while it trains. All else that it writes is its result.
LOGS = ("run.json", "metrics.jsonl", "loss.png", ".wandb-step", REFERENCE)
# Loaders look for weights under these names.
WEIGHTS = re.compile(
    r"(adapter_model|llama_pro_blocks|model|pytorch_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)


def own_code(folder: Path) -> set[str]:
    """Returns the modules that a model or tokenizer brings: those of its `auto_map`, and what they import."""
    maps = [read_json_or_empty(folder / name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
    modules = {folder / f"{module}.py" for module in re.findall(r'([\w-]+)\.\w+"', json.dumps(maps))}
    for module in list(modules):
        from transformers.dynamic_module_utils import get_relative_import_files

        with suppress(OSError):
            modules |= set(map(Path, get_relative_import_files(module)))
    return {module.name for module in modules if module.is_file()}
