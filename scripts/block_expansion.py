"""Writes a model with LLaMA-Pro's new layers in it, for `train.py --llama_pro_path`.

The result is a plain transformers model that computes what the original does. Training does not need this step:
`--expansion_rate` makes the same layers while loading.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # like train.py, it runs from a checkout that is not installed

from fsdpqlora import Config, UserError
from fsdpqlora.config.sections import ModelConfig


def expand(config: ModelConfig, folder: Path) -> list[int]:
    from fsdpqlora.export.hf_model import config_changes, write_model
    from fsdpqlora.export.hf_tokenizer import write_models_tokenizer
    from fsdpqlora.model.adapters.llama_pro import Expansion
    from fsdpqlora.model.hf.meta_model import init_on_meta
    from fsdpqlora.model.hf.pretrained import Pretrained
    from fsdpqlora.model.hf.weight_mapping import FileLayout, map_weights
    from fsdpqlora.model.probe import probe_model
    from fsdpqlora.system.files import read_json
    from fsdpqlora.weights.lazy import read_full
    from fsdpqlora.weights.quantized_files import group_quantized_tensors
    from fsdpqlora.weights.readers import list_tensors

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder.", "Pass another --output_dir.")
    pretrained = Pretrained.open(config)
    files = pretrained.files
    original = pretrained.hf_config
    if read_json(files.folder / "config.json").get("quantization_config"):
        raise UserError(f"{files.name} is already quantized.", "Pass it to train.py with --expansion_rate instead.")
    probe_model(original, config)
    expansion = Expansion.of(original, config.expansion_rate)
    model = init_on_meta(original, original.dtype, "eager", config.trust_remote_code)
    stored = group_quantized_tensors(list_tensors(files.fetch_weights()), {})
    sources = expansion.expand_sources(map_weights(model, stored, files.name), model)
    layout = expansion.expand_layout(FileLayout.of(model, stored), model)
    changes = config_changes(original, expansion.expand_config(original))
    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder, layout, lambda name: read_full(sources[name]), files, changes, original.dtype)
    write_models_tokenizer(folder, pretrained, None, [], config.trust_remote_code)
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
        new_layers = expand(ModelConfig.of(Config(train_type="bnb_llama_pro", **flags)), folder)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"The new layers are {new_layers}. Train them with --train_type bnb_llama_pro --llama_pro_path {folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
