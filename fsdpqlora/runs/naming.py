"""Names a run's folder."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import Config, explicit_flags, is_non_default, result_flags
from fsdpqlora.runs.migrations import find_folder


def output_root() -> Path:
    return Path(os.environ.get("FSDPQLORA_OUTPUT") or "output").expanduser()


def folder_of(config: Config) -> Path:
    """Returns --output_dir, or else a name made of the flags that affect the result."""
    if config.output_dir:
        return Path(config.output_dir).expanduser()
    model = os.path.basename(os.path.abspath(config.llama_pro_path or config.model_name))

    def named_after(settings: dict[str, Any]) -> Path:
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        return output_root() / f"{model}-{digest[:8]}"

    # Leaving out the defaults keeps a run's name when a new flag is added.
    settings = {flag: getattr(config, flag) for flag in result_flags(config) if is_non_default(config, flag)}
    return find_folder(settings, explicit_flags(config), named_after)
