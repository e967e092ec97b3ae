"""The command that `merge --adapter_only` prints, in a real llama-server, against transformers and PEFT."""

import json
import os
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from fsdpqlora.cli import main
from fsdpqlora.export.gguf_adapter.servable import SERVED_LAYERS
from scripts.checks.check_gguf import ask, llama_server, post, printed_command
from tests.export import test_servers
from tests.parity.test_families import ALONE, FLAT, VISION
from tests.support import oracle, toys
from tests.support.reading import said
from tests.support.templates import FOLDER

pytestmark = test_servers.pytestmark

# The converter knows no toy tokenizer, so this gives it the vocabulary, with a template and an end token of its own.
CONVERT_BASE = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, json

def set_vocab(self):
    saved = json.loads((self.dir_model / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"] | {token["content"]: token["id"] for token in saved["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    tokens += [f"<unused{index}>" for index in range(len(tokens), self.hparams["vocab_size"])]
    writer = self.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token.startswith("<") and token != "<" else 1 for token in tokens])
    writer.add_token_merges(["\\u0100 \\u0100"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.add_chat_template("{{ 'the template of the base' }}")

prepare_metadata = conversion.TextModel.prepare_metadata

def with_toy_vocabulary(self, vocab_only):
    self.set_vocab = lambda: set_vocab(self)
    prepare_metadata(self, vocab_only)

conversion.TextModel.prepare_metadata = with_toy_vocabulary
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
PROMPT = [0, *range(40, 250, 9)]
TOLERANCE = 0.02  # of a log-probability. llama.cpp's GELU is a table in fp16

KNOWN = FLAT | ALONE | toys.MIXTURES
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
QWEN_3_5 = toys.QWEN_3_5 | {"full_attention_interval": 2}
QWEN_3_5_MOE = KNOWN["qwen3_5_moe_text"] | QWEN_3_5
GEMMA_3 = {"head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 6}
GEMMA_4 = FLAT["gemma4_text"] | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "pad_token_id": 2}
GEMMA_4 |= {"moe_intermediate_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
LATENT_ATTENTION = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT_ATTENTION |= {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
LATENT_ATTENTION |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}


def with_vision(text, vision):
    text = {name: value for name, value in (toys.SIZES | text).items() if value is not ...}
    return {"text_config": text, "vision_config": vision}


SETTINGS = KNOWN | {
    "llama": {},
    "mistral": {"sliding_window": None},
    "smollm3": {"num_hidden_layers": 4},
    "qwen2": {},
    "gemma2": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8},
    "gemma3_text": GEMMA_3,
    "gemma3": with_vision(GEMMA_3, VISION | {"patch_size": 14}),
    "gemma4": with_vision(GEMMA_4, None),
    "gemma4_text": GEMMA_4,
    "qwen3_vl": with_vision({"head_dim": 32, "rope_parameters": MROPE}, QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5": with_vision(QWEN_3_5, QWEN_VISION),
    "qwen3_5_moe_text": QWEN_3_5_MOE,
    "qwen3_5_moe": with_vision(QWEN_3_5_MOE, QWEN_VISION),
    "qwen3_moe": toys.EXPERTS | {"norm_topk_prob": True},
    "phi3": {"original_max_position_embeddings": 128},
    "gpt2": FLAT["gpt2"] | {"n_inner": None, "n_ctx": 128},
    "nemotron_h": toys.NEMOTRON_H | {"rms_norm_eps": 1e-5},
    "deepseek_v3": LATENT_ATTENTION | {"moe_intermediate_size": 64, "scoring_func": "sigmoid"},
}


def write_base(folder, family):
    settings = SETTINGS[family]
    if "text_config" not in settings:
        return toys.write_model(folder, family, dtype=torch.float32, **settings)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.06)
    model.save_pretrained(folder)
    toys.byte_tokenizer().save_pretrained(folder)
    return folder


def convert_base(base):
    file = base.with_suffix(".gguf")
    options = [base, "--outfile", file, "--outtype", "f32"]
    options += ["--no-mtp"] if "qwen3_5" in (base / "config.json").read_text() else []
    command = [sys.executable, "-c", CONVERT_BASE, os.environ["LLAMA_CPP_DIR"], *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return file


def strengthen(folder):
    """Gives the adapter a large update, so that leaving out any layer's shows."""
    path = folder / "adapter_model.safetensors"
    torch.manual_seed(0)
    save_file({key: torch.randn_like(each) * 0.15 for key, each in load_file(path).items()}, path)


def exported(folder, base_file, capsys, *flags, kind="f32"):
    assert main(["merge", str(folder), f"--gguf={kind}", "--adapter_only", "--overwrite", *flags]) == 0
    return printed_command(capsys.readouterr().out, "llama-server").replace("BASE.gguf", str(base_file))


def served_logprobs(command):
    exact = "--cache-type-k f32 --cache-type-v f32 --flash-attn off --threads 1"
    with llama_server(f"{command} {exact}") as address:
        # The grammar keeps the sampled token from being half a character, for which no probabilities are sent.
        body = {"prompt": PROMPT, "n_predict": 1, "n_probs": toys.VOCABULARY, "grammar": 'root ::= "aa"'}
        (token,) = post(f"{address}/completion", body)["completion_probabilities"]
    found = {each["id"]: each["logprob"] for each in token["top_logprobs"]}
    return torch.tensor([found[index] for index in range(toys.VOCABULARY)])


def peft_model(base, folder):
    sees_images = "text_config" in json.loads((base / "config.json").read_text())
    auto_class = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
    return PeftModel.from_pretrained(auto_class.from_pretrained(base, attn_implementation="eager"), folder).eval()


@torch.no_grad()
def logprobs(model):
    return model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)


def logprobs_without(model, layer):
    scales = [
        module.scaling
        for name, module in model.named_modules()
        if name.endswith(f".{layer}") and hasattr(module, "scaling")
    ]
    before = [scale["default"] for scale in scales]
    for scale in scales:
        scale["default"] = 0
    without = logprobs(model)
    for scale, value in zip(scales, before, strict=True):
        scale["default"] = value
    return without


@pytest.mark.costly(group="gguf_adapter")
@pytest.mark.parametrize("family", SERVED_LAYERS)
def test_the_server_computes_what_peft_does(train, tmp_path, capsys, family):
    base = write_base(tmp_path / "base", family)
    targets = ",".join(SERVED_LAYERS[family]) if family == "deepseek_v3" else "all"
    flags = {"lora_rank": 4, "lora_alpha": 5.5, "lora_target_modules": targets, "expert_lora_rank": 0}
    folder = train(model_name=base, **toys.ONE_STEP | flags).folder
    strengthen(folder)
    served = served_logprobs(exported(folder, convert_base(base), capsys))
    model = peft_model(base, folder)
    error = (served - logprobs(model)).abs().max()
    assert error < TOLERANCE
    for layer in SERVED_LAYERS[family]:
        assert (served - logprobs_without(model, layer)).abs().max() > 5 * error, layer


def test_every_type_of_adapter_is_served(train, tmp_path, capsys):
    base = write_base(tmp_path / "base", "llama")
    folder = train(model_name=base, **toys.ONE_STEP | {"lora_rank": 32, "lora_alpha": 8}).folder
    strengthen(folder)
    base_file = convert_base(base)
    expected = logprobs(peft_model(base, folder))
    for kind, tolerance in {"f16": 0.02, "bf16": 0.1, "q8_0": 0.2}.items():
        assert (served_logprobs(exported(folder, base_file, capsys, kind=kind)) - expected).abs().max() < tolerance


def test_a_base_that_is_stored_quantized_needs_only_its_config(train, tmp_path, capsys):
    base = write_base(tmp_path / "base", "llama")
    folder = train(model_name=base, **toys.ONE_STEP | {"train_type": "qlora"}).folder
    strengthen(folder)
    (tmp_path / "4bit").mkdir()
    config = AutoConfig.from_pretrained(base).to_dict()
    config["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    (tmp_path / "4bit/config.json").write_text(json.dumps(config))
    served = served_logprobs(exported(folder, convert_base(base), capsys, f"--model_name={tmp_path}/4bit"))
    assert (served - logprobs(peft_model(base, folder))).abs().max() < TOLERANCE


def test_a_second_stage_keeps_the_scale_of_rslora(train, tmp_path, capsys):
    base = write_base(tmp_path / "base", "llama")
    start = oracle.write_random_adapter(tmp_path / "start", base)
    config = start / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    folder = train(model_name=base, init_adapter=start, train_type="lora", max_steps=1, lr=1e-9).folder
    served = served_logprobs(exported(folder, convert_base(base), capsys, f'--output_dir={tmp_path}/it\'s "a, b"'))
    assert (served - logprobs(peft_model(base, start))).abs().max() < TOLERANCE


ANSWERS = test_servers.ANSWERS
TURNS = "{% for m in messages %}{{ m.role[0] + ':' + m.content }}END{% endfor %}{{ 'a:' if add_generation_prompt }}"
# The template to train with, its prompt for the question Q, and other flags.
CHATS = {
    "a turn token that llama.cpp does not know": (TURNS.replace("END", "<over>"), "u:Q<over>a:", {}),
    "another end token": (
        "{{ bos_token }}" + TURNS.replace("END", "{{ eos_token }}"),
        "<s>u:Q<over>a:",
        {"eos_token": "<over>"},
    ),
    "the end token beside a turn token": (
        "{{ eos_token }}" + TURNS.replace("END", "<over>"),
        "</s>u:Q<over>a:",
        {},
    ),
    "thinking": ((FOLDER / "qwen3.jinja").read_text(), test_servers.TRAINED_PROMPTS["thinking"].format("Q"), {}),
    "no template": (None, "<s>Q", {}),
}


def write_chat_base(folder, template):
    tokenizer = toys.byte_tokenizer()
    tokenizer.add_tokens(["<over>", "<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    toys.write_model(folder, dtype=torch.float32, vocab_size=len(tokenizer), max_position_embeddings=512)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", CHATS)
def test_the_server_prompts_and_stops_as_the_run_was_trained(train, tmp_path, capsys, case):
    template, prompt, flags = CHATS[case]
    base = write_chat_base(tmp_path / "base", template)
    base_file = convert_base(base)
    rows = [{"messages": said(q, a)} if template else {"prompt": q, "completion": a} for q, a in ANSWERS.items()]
    flags = flags | {"max_steps": 60, "lr": 3e-3, "batch_size": 4, "template_tokens": "none", "train_type": "lora"}
    folder = train(model_name=base, dataset=toys.write_jsonl(tmp_path / "rows.jsonl", rows), **flags).folder
    (base / "model.safetensors").unlink()
    tokenizer = AutoTokenizer.from_pretrained(base)
    with llama_server(exported(folder, base_file, capsys, kind="f16")) as address:
        for question, answer in ANSWERS.items():
            text = post(f"{address}/apply-template", {"messages": said(question)})["prompt"]
            tokens = post(f"{address}/tokenize", {"content": text, "add_special": True})["tokens"]
            assert tokenizer.decode(tokens) == prompt.replace("Q", question)
            reply = ask(address, question)
            assert (reply["message"]["content"], reply["finish_reason"]) == (answer, "stop")


def test_a_template_for_tools_is_used_when_there_are_tools(train, tmp_path, capsys):
    default = TURNS.replace("END", "<over>")
    base = write_chat_base(
        tmp_path / "base", {"default": default, "tool_use": "{{ tools[0].function.name }}" + default}
    )
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"messages": said("q", "a")}])
    folder = train(model_name=base, dataset=data, template_tokens="none", **toys.ONE_STEP).folder
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}]
    with llama_server(exported(folder, convert_base(base), capsys)) as address:
        for more, prompt in (({}, "u:q<over>a:"), ({"tools": tools}, "clocku:q<over>a:")):
            assert post(f"{address}/apply-template", {"messages": said("q")} | more)["prompt"] == prompt
