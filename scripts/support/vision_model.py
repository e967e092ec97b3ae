"""Writes a tiny vision-language model of random weights with its processor, and pictures to ask it about."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers as hf

from scripts.support.random_model import END, START, byte_tokenizer

TOKENS = ["<image>", "<boi>", "<eoi>", "<video>", "<pad>", "<fake_token_around_image>", "<global-img>", "<break>"]
TOKENS += ["<end_of_utterance>", "<|video|>", "<|patch|>", "<|image|>", "<|image_start|>", "<|image_end|>"]
TOKENS += ["<audio>", "<boa>", "<eoa>"]
IMAGE, BOI, EOI, VIDEO, PAD = range(258, 263)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ': ' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
TEXT = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "vocab_size": 258 + len(TOKENS)}
TEXT |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": PAD}
TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"out_hidden_size": 128, "num_position_embeddings": 16}
QWEN_TOKENS = {"video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
MROPE = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA_NET |= {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"shared_expert_intermediate_size": 64}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 16, "use_bidirectional_attention": "vision"}
GEMMA_4 |= {"vocab_size_per_layer_input": TEXT["vocab_size"]}
LLAMA_4_TOWER = {"image_size": 16, "intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}
CONFIGS: dict[str, dict[str, Any]] = {
    "idefics3": {
        "text_config": {"model_type": "llama"},
        "vision_config": TOWER | {"image_size": 16},
        "scale_factor": 2,
    },
    "llava": {
        "text_config": {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 12},
    },
    "mistral3": {
        "text_config": {"model_type": "mistral"},
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 64, "head_dim": 16},
    },
    "qwen3_vl": QWEN_TOKENS
    | {"text_config": {"rope_parameters": MROPE}, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    "qwen3_5": QWEN_TOKENS | {"text_config": DELTA_NET, "vision_config": QWEN_TOWER},
    "qwen3_5_moe": QWEN_TOKENS | {"text_config": DELTA_NET | EXPERTS, "vision_config": QWEN_TOWER},
    "gemma3": {"text_config": SLIDING, "vision_config": TOWER | {"image_size": 24}, "mm_tokens_per_image": 9},
    "gemma4": {
        "text_config": SLIDING | GEMMA_4,
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
    },
    "llama4": {
        "text_config": {"num_local_experts": 2, "intermediate_size_mlp": 64},
        "vision_config": TOWER | LLAMA_4_TOWER | {"vision_output_dim": 32},
    },
}


def write_vision_model(folder: Path, family: str, **text: Any) -> Path:
    """No weight is at its default, so one that fails to load shows."""
    torch.manual_seed(0)
    settings = CONFIGS[family] | {"text_config": TEXT | CONFIGS[family]["text_config"] | text}
    config = hf.AutoConfig.for_model(family, **settings)
    processor = _processor(family)
    config.image_token_id = processor.tokenizer.convert_tokens_to_ids("<|patch|>") if family == "llama4" else IMAGE
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.06)
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _processor(family: str) -> Any:
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.pad_token = "<pad>"
    named = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>", "video_token": "<video>"}
    named |= {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"} if family == "gemma4" else {}
    tokenizer._set_model_specific_special_tokens(named)
    tokenizer.init_kwargs |= named

    def with_template(image: str = "<image>") -> dict[str, Any]:
        return {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("IMAGE", image)}

    if family == "idefics3":
        images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return hf.Idefics3Processor(images, image_seq_len=4, **with_template())
    if family == "llava":
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
        counting = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return hf.LlavaProcessor(images, **counting, **with_template())
    if family == "mistral3":
        images = hf.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=4)
        named = {"image_token": "<image>", "image_break_token": "<break>", "image_end_token": "<eoi>"}
        return hf.PixtralProcessor(images, patch_size=4, spatial_merge_size=2, **named, **with_template())
    if family == "gemma3":
        images = hf.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        return hf.Gemma3Processor(images, image_seq_length=9, **with_template("<boi>"))
    if family == "gemma4":
        images = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=140)
        others = {"feature_extractor": hf.Gemma4AudioFeatureExtractor(), "video_processor": hf.Gemma4VideoProcessor()}
        return hf.Gemma4Processor(image_processor=images, **others, **with_template())
    if family == "llama4":
        images = hf.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=4)
        return hf.Llama4Processor(images, patch_size=4, **with_template("<|image|>"))
    images = hf.Qwen2VLImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 2**16}, patch_size=4)
    videos = hf.Qwen3VLVideoProcessor()
    return hf.Qwen3VLProcessor(images, video_processor=videos, **with_template("<boi><image><eoi>"))


def write_noise(path: Path, size: tuple[int, int], seed: int) -> Path:
    """Writes a picture of a few random colours, which differ from seed to seed even when it is scaled down."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    PIL.Image.fromarray(colours).resize(size).save(path)
    return path
