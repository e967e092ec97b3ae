"""The generator on the model as training holds it, against PEFT's `generate` on the dequantized weights."""

import math
import random
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsdpqlora.generation.caches import kv_cache
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.replica import Limits
from fsdpqlora.generation.shards import experts as local_experts
from tests.parity.test_families import ALONE, FLAT, takes_no_adapter
from tests.support import oracle, toys
from tests.support.patches import spy
from tests.support.shortcuts import model_for_training, take_steps

COMMON = random.Random(0).choices(range(2, 200), k=35)
PROMPTS = [[5], COMMON, *(COMMON + row["input_ids"] for row in toys.token_rows([2, 21, 9])), [9, 8, 7], [4] * 16]
NEW_TOKENS = [9, 3, 20, 1, 6, 12, 5]
REQUESTS = [Request(*pair) for pair in zip(PROMPTS, NEW_TOKENS, strict=True)]
ENDS = [toys.END, *range(0, 258, 23)]  # so that answers end at different lengths
# One at a time; chunks, and a cache that makes sequences wait; all at once.
LIMITS = [Limits(1, 128, 64), Limits(3, 112, 13), Limits(64, 1024, 512)]
SIX = {"num_experts": 6}
FAMILIES = {
    "llama": {},
    "qwen3_moe": toys.MIXTURES["qwen3_moe"] | SIX,
    "gpt_oss": toys.MIXTURES["gpt_oss"] | {"num_local_experts": 6},
    "mistral": FLAT["mistral"],
    "qwen3_5_text": toys.QWEN_3_5,
}
OTHERS = {name: sizes for name, sizes in (FLAT | ALONE | toys.MIXTURES).items() if name not in FAMILIES}


def generate(config, all_limits=LIMITS):
    with model_for_training(config) as (_, _, model, world), patch.object(kv_cache, "MAX_SCORES", 2**11):
        mode = probe_cache_mode(model.spec)
        rounds = [Generator(model, world, mode, limits, ENDS).generate(REQUESTS) for limits in all_limits]
        return mode, rounds


def assert_as_peft(model, rounds):
    """The log-probabilities must agree too, because a toy's greedy tokens survive small mistakes."""
    for index, request in enumerate(REQUESTS):
        ids = torch.tensor([request.prompt], device=toys.DEVICE)
        options = {"eos_token_id": ENDS, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=request.max_new_tokens, **options
        )
        expected = torch.cat(output.logits).log_softmax(-1).max(-1)
        for completions in rounds:
            assert completions[index].tokens == expected.indices.tolist()
            assert completions[index].logprobs == pytest.approx(expected.values.tolist(), abs=2e-4)


@pytest.fixture
def toy(tmp_path):
    def write(family, sizes=None, **adapter_settings):
        base = toys.write_model(tmp_path / "base", family, **(FAMILIES | OTHERS)[family] | (sizes or {}))
        has_experts = bool(oracle.expert_weights(oracle.plain_model(base)))

        def unless(name):
            return takes_no_adapter(name) or oracle.is_tiny(name)

        adapter = oracle.write_random_adapter(tmp_path / "adapter", base, unless, 2 * has_experts, **adapter_settings)
        return {"model_name": base, "init_adapter": adapter}

    return write


def peft_model(flags, base=oracle.dequantized_model):
    return oracle.with_adapter(base(flags["model_name"]), flags["init_adapter"])


@pytest.mark.gpu_check
@pytest.mark.parametrize("offloaded", [0, 2], ids=["resident", "offloaded"])
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick("llama-3-offloaded", "gpt_oss-2-offloaded", "qwen3_5_text-1-resident")
def test_greedy_answers_equal_pefts_at_any_batch_size(on_ranks, toy, family, size, offloaded):
    flags = toy(family)
    in_place = {"expert_parallel": True} if family in ("qwen3_moe", "gpt_oss") and size > 1 else {}
    _, results = on_ranks(size, generate, flags | in_place | {"offload_layers": offloaded})
    mode, rounds = results[-1]
    assert mode == ("paged", True, family != "qwen3_5_text")
    assert len({len(completion.tokens) for completion in rounds[0]}) > 3
    assert_as_peft(peft_model(flags), rounds)
    assert (rounds[-1][2].cached_tokens == 32) == mode.shares_prefixes


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_other_families_answer_as_peft_on_two_ranks(on_ranks, toy, family):
    flags = toy(family)
    _, [(mode, rounds), _] = on_ranks(2, partial(generate, all_limits=LIMITS[1:2]), flags)
    assert (mode.kind == "paged") == (family not in (*ALONE, "llama4_text"))
    assert (mode.kind == "none") == (family == "openai-gpt")
    assert_as_peft(peft_model(flags), rounds)


LAYOUTS = {
    "ddp": ("llama", 3, {"sharding_strategy": "ddp"}),
    "ddp-moe": ("qwen3_moe", 2, {"sharding_strategy": "ddp", "offload_layers": 1}),
    "shard_grad_op": ("llama", 2, {"sharding_strategy": "shard_grad_op"}),
    "gathered-experts": ("gpt_oss", 2, {"expert_parallel": False}),
    "gathered-experts-offloaded": ("qwen3_moe", 3, {"expert_parallel": False, "offload_layers": 2}),
    "disk": ("llama", 1, {"disk_layers": 2}),
    "disk-moe": ("gpt_oss", 1, {"disk_layers": 2}),
    "disk-in-place": ("qwen3_moe", 2, {"expert_parallel": True, "disk_layers": 1, "offload_layers": 1}),
    "single-scales": ("llama", 3, {"double_quant": False}),
    "hqq": ("llama", 3, {"train_type": "hqq_lora"}),
    "dora": ("llama", 3, {"train_type": "bnb_dora", "offload_layers": 1}),
    "lora": ("llama", 3, {"train_type": "lora", "offload_layers": 1}),
    "lora-moe": ("gpt_oss", 2, {"train_type": "lora", "offload_layers": 1}),
    "lora-gpt2": ("gpt2", 2, {"train_type": "lora"}),
    "int8-and-slices": ("llama", 2, {"int8_matmul": True, "slice_tokens": 8, "use_activation_cpu_offload": True}),
    "triton": ("llama", 2, {"kernels": "triton"}),
}


@pytest.mark.gpu_check
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick("ddp")
def test_any_way_of_training_holds_a_model_that_generates(on_ranks, toy, weight_cache, layout):
    family, size, settings = LAYOUTS[layout]
    flags = toy(family, use_dora=layout == "dora")
    _, results = on_ranks(
        size, partial(generate, all_limits=LIMITS[2 if layout == "triton" else 1 :]), flags | settings
    )
    through = oracle.through_hqq if layout == "hqq" else None
    base = partial(oracle.dequantized_model, double_quant=layout != "single-scales", through=through)
    assert_as_peft(peft_model(flags, oracle.plain_model if layout.startswith("lora") else base), results[-1][1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_full_fine_tune_generates_from_its_shards(on_ranks, toy, family):
    base = toy(family)["model_name"]
    _, results = on_ranks(2, generate, {"model_name": base, "train_type": "full"})
    assert_as_peft(oracle.plain_model(base), results[0][1])


def generate_between(model, world):
    Generator(model, world, probe_cache_mode(model.spec), LIMITS[1], ENDS).generate(REQUESTS[:3])


@pytest.mark.parametrize(
    "family, size, flags",
    [
        ("llama", 2, {"offload_layers": 1, "lora_dropout": 0.2, "slice_tokens": 16}),
        ("llama", 1, {"disk_layers": 2, "int8_matmul": True, "use_activation_cpu_offload": True}),
        ("llama", 2, {"train_type": "full", "precision": "bf16"}),
        ("llama", 2, {"train_type": "bnb_dora", "sharding_strategy": "ddp", "precision": "bf16_autocast"}),
        ("gpt_oss", 2, {"expert_parallel": True, "disk_layers": 1}),
        ("qwen3_5_text", 2, {"sharding_strategy": "shard_grad_op", "add_tokens": "<new>"}),
    ],
    ids=["offloaded", "disk", "full", "dora", "in-place", "hybrid"],
)
@pytest.mark.quick("offloaded")
def test_generating_between_steps_changes_no_bit_of_training(on_ranks, tmp_path, weight_cache, family, size, flags):
    base = toys.write_model(tmp_path / "base", family, **FAMILIES[family])
    flags = flags | {"model_name": base, "max_steps": 3, "lr": 1e-2}
    plain, interrupted = (
        on_ranks(size, function, flags)[1][0]
        for function in (take_steps, partial(take_steps, between_steps=generate_between))
    )
    assert [step["loss"] for step in plain.steps] == [step["loss"] for step in interrupted.steps]
    assert all(np.array_equal(weight, interrupted.adapter[name]) for name, weight in plain.adapter.items())


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves(args) if torch.is_tensor(each)]
        if "c10d" in operator.namespace and tensors[0].is_floating_point():  # steps travel as pickled bytes
            self.shapes.append(tuple(tensors[-1].shape))
        return operator(*args, **(kwargs or {}))


def count_traffic(config):
    """Returns the shapes that rank 0 sends, and the experts that it copies, while it decodes one sequence's token."""
    with model_for_training(config) as (_, _, model, world):
        generator = Generator(model, world, probe_cache_mode(model.spec), LIMITS[2], [])
        if not world.is_main:
            return generator.follow()
        with generator.leading() as scheduler:
            scheduler.add(Request(COMMON, 7))
            scheduler.step()
            with Collectives() as collectives, spy(local_experts, "_fetch") as fetch:
                while scheduler.is_busy:
                    scheduler.step()
        copies = [call.args[:2] for call in fetch.call_args_list]
        largest = max((math.prod(source.shape) for source, _ in copies), default=0)
        return collectives.shapes, [
            sum(map(len, runs)) for source, runs in copies if math.prod(source.shape) == largest
        ]


@pytest.mark.parametrize("family, size", [("llama", 2), ("llama", 3), ("gpt_oss", 2), ("qwen3_moe", 3)])
@pytest.mark.quick("gpt_oss-2")
def test_no_weight_crosses_between_ranks_while_decoding(on_ranks, toy, family, size):
    flags = toy(family, {"num_local_experts": 12} if family == "gpt_oss" else {}) | {"offload_layers": 2}
    _, [(shapes, copied), *_] = on_ranks(
        size, count_traffic, flags | ({"expert_parallel": True} if family == "gpt_oss" else {})
    )
    # For each of 6 tokens and 2 layers: q, k and v; attention; o; and then two for an MLP, or one for experts.
    assert len(shapes) == 6 * 2 * (5 if family == "llama" else 4)
    assert all(rows == 1 and width <= 2 * toys.SIZES["intermediate_size"] for rows, width in shapes)
    assert set(copied) <= {1, 2} and bool(copied) == (family != "llama")
