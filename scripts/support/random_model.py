"""Writes a model of random weights with a byte-level tokenizer, for checks that must need no network."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

START = 0
END = 1
VOCABULARY = 258


def byte_tokenizer() -> Any:
    """Returns one with a token for each byte, and a start token that it adds by itself, as Llama's does."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def write_random_llama(folder: Path, layers: int, width: int) -> int:
    """Writes a bf16 checkpoint with Llama 3's proportions, a file a layer.

    Returns the number of weights to quantize.
    """
    heads = max(4, width // 128)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=VOCABULARY,
        bos_token_id=START,
        eos_token_id=END,
    )
    return _write_weights(folder, config)


def write_random_model(folder: Path, shape: Path, layers: int | None) -> None:
    """Does the same for the model that the config.json in `shape` describes."""
    depth = {"num_hidden_layers": layers} if layers else {}
    _write_weights(folder, AutoConfig.from_pretrained(shape, bos_token_id=START, eos_token_id=END, **depth))


def _write_weights(folder: Path, config: Any) -> int:
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in AutoModelForCausalLM.from_config(config).state_dict().items()}
    # Layers share their values, which makes writing a large model as quick as the disk.
    values = torch.randn(max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16)
    values *= config.hidden_size**-0.5
    files = {
        name: f"layer-{name.split('.')[2]}.safetensors" if ".layers." in name else "rest.safetensors" for name in shapes
    }
    for file in set(files.values()):
        tensors = {
            name: values[: shape.numel()].view(shape).clone() if len(shape) > 1 else values.new_ones(shape)
            for name, shape in shapes.items()
            if files[name] == file
        }
        save_file(tensors, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(shape.numel() for name, shape in shapes.items() if ".layers." in name and len(shape) == 2)
