"""Writes a model with LLaMA-Pro's new layers in it, for `train.py --llama_pro_path`.

The result is a plain transformers model that computes what the original does. Training does not need this step:
`--expansion_rate` makes the same layers while loading.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # like train.py, it runs from a checkout that is not installed

from fsdpqlora import Config, UserError


def expand(config: Config, folder: Path) -> list[int]:
    from fsdpqlora.model.expand import Expansion
    from fsdpqlora.model.files import read_json
    from fsdpqlora.model.match import match
    from fsdpqlora.model.model_format import write_model
    from fsdpqlora.model.pretrained import Pretrained
    from fsdpqlora.model.probe import find_layout
    from fsdpqlora.model.skeleton import build_skeleton
    from fsdpqlora.model.sources import read_whole
    from fsdpqlora.model.weights import list_tensors

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Give another --output_dir.")
    pretrained = Pretrained.open(config)
    files, original = pretrained.files, pretrained.architecture
    if read_json(files.folder / "config.json").get("quantization_config"):
        raise UserError(f"{files.name} is already quantized. Give it to train.py with --expansion_rate instead.")
    find_layout(original, config)
    expansion = Expansion.plan(original, config.expansion_rate)
    before, after = (
        build_skeleton(architecture, original.dtype, "eager", config.trust_remote_code)
        for architecture in (original, expansion.architecture(original))
    )
    sources = expansion.sources(match(before, list_tensors(files.fetch_weights()), files.name), before)
    folder.mkdir(parents=True, exist_ok=True)
    pretrained.tokenizer.save_pretrained(folder)
    write_model(folder, after, lambda name: read_whole(sources[name]), files)
    return expansion.new_layers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name", required=True, help="a hub id or a folder")
    parser.add_argument("--output_dir", required=True, type=Path)
    parser.add_argument("--expansion_rate", default=0.1, help="new layers as a share of the model's (0.1)")
    parser.add_argument("--revision")
    parser.add_argument("--trust_remote_code", action="store_true")
    flags = vars(parser.parse_args())
    folder = flags.pop("output_dir")
    try:
        new_layers = expand(Config(train_type="bnb_llama_pro", **flags), folder)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"The new layers are {new_layers}. Train them with --train_type bnb_llama_pro --llama_pro_path {folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
