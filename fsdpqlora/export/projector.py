"""Makes llama.cpp see an image at the size that a run trained on. Its "projector" file holds the whole vision tower."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fsdpqlora.data.images.processor import SETTINGS_FILES, ImageProcessor
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.system.atomic import write_json
from fsdpqlora.system.files import read_json

POSITIONS = "vision_model.embeddings.position_embedding.weight"


def can_see(run: TrainedRun) -> bool:
    """Returns whether the model has a tower, and the processor's settings that llama.cpp's converter reads."""
    pretrained = run.spec.pretrained
    return bool(pretrained.image_processor) and any(map(pretrained.files.fetch_file, SETTINGS_FILES))


def server_options(processor: ImageProcessor) -> list[str]:
    """Returns the options for a family whose size of image llama-server chooses by itself."""
    settings = processor.settings
    if "max_soft_tokens" in settings:  # Gemma 4 scales every image to about this size
        return ["--image-max-tokens", str(settings["max_soft_tokens"])]
    if "merge_size" in settings:  # Qwen
        pixels = (settings["patch_size"] * settings["merge_size"]) ** 2
        least, most = (max(1, settings["size"][edge] // pixels) for edge in ("shortest_edge", "longest_edge"))
        return ["--image-min-tokens", str(least), "--image-max-tokens", str(most)]
    return ["--image-max-tokens", str(processor.max_tokens)] if "patch_size" in settings else []


def fit_tower_to_tiles(model: Path) -> None:
    """Edits a merged SmolVLM whose tiles are smaller than its tower's, the only size that llama.cpp takes."""
    config = read_json(model / "config.json")
    vision: dict[str, Any] = config.get("vision_config", {})
    settings = read_json(model / SETTINGS_FILES[1]) if (model / SETTINGS_FILES[1]).exists() else {}
    tile = settings.get("max_image_size", {}).get("longest_edge")
    if not tile or tile >= vision.get("image_size", 0):
        return
    before, after = (size // vision["patch_size"] for size in (vision["image_size"], tile))
    # transformers gives each patch of a smaller tile the position of the patch that it begins in.
    chosen = torch.bucketize(torch.arange(after) * (1 / after), torch.arange(1 / before, 1, 1 / before), right=True)
    for path in model.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            key = next((key for key in file.keys() if key.endswith(POSITIONS)), None)  # noqa: SIM118
        if key:
            tensors = load_file(path)
            tensors[key] = tensors[key].unflatten(0, (before, before))[chosen][:, chosen].flatten(0, 1)
            save_file(tensors, edited := path.with_suffix(".edited"), {"format": "pt"})
            edited.replace(path)
    write_json(model / "config.json", config | {"vision_config": vision | {"image_size": tile}})
