"""The real engine on fake tensors at 70B and 8B widths: its peak beside the plan's, its gathers, matmuls and waits."""

import math
from itertools import pairwise, product

import pytest

from tests.support import toys
from tests.support.commands import on_the_fake_accelerator

pytestmark = pytest.mark.slow

LAYERS = 4
RECOMPUTE = {"use_gradient_checkpointing": True}
SETTINGS = {
    "keep": {"use_gradient_checkpointing": False},
    "recompute": RECOMPUTE,
    "reentrant offload": RECOMPUTE | {"reentrant_checkpointing": True, "use_cpu_offload": True},
    "some offloaded": RECOMPUTE | {"offload_layers": 2, "use_activation_cpu_offload": True},
    "accumulate": RECOMPUTE | {"gradient_accumulation_steps": 2},
    "one card": RECOMPUTE | {"world_size": 1},
    "one card offload": RECOMPUTE | {"world_size": 1, "use_cpu_offload": True},
    "four cards": RECOMPUTE | {"world_size": 4},
    "ddp": RECOMPUTE | {"sharding_strategy": "ddp"},
    "gathered": RECOMPUTE | {"sharding_strategy": "shard_grad_op", "no_sync": True, "gradient_accumulation_steps": 2},
    "torch kernels": RECOMPUTE | {"kernels": "torch"},
    "hqq_dora": RECOMPUTE | {"train_type": "hqq_dora"},
    "int8": RECOMPUTE | {"int8_matmul": True},
    "slices": RECOMPUTE | {"slice_tokens": 512, "use_activation_cpu_offload": True},
    "lora": RECOMPUTE | {"train_type": "lora"},
    "llama_pro": RECOMPUTE | {"train_type": "bnb_llama_pro", "lora_rank": 16},
    "full": RECOMPUTE | {"train_type": "full", "lora_rank": 16},
}
GRID = list(product(("llama-2-70b", "llama-3.1-8b"), ((16, 512), (64, 512), (16, 2048), (64, 2048)), SETTINGS))
QUICK = [
    ("llama-2-70b", (16, 512), "recompute"),
    ("llama-2-70b", (64, 2048), "some offloaded"),
    ("llama-2-70b", (64, 512), "reentrant offload"),
    ("llama-2-70b", (16, 512), "one card offload"),
    ("llama-3.1-8b", (16, 2048), "keep"),
    ("llama-2-70b", (16, 2048), "int8"),
    ("llama-3.1-70b", (16, 32768), "long"),
    ("llama-3.1-70b", (16, 512), "short of memory"),
    ("gpt-oss-120b", (16, 2048), "some offloaded"),
    ("gpt-oss-120b", (16, 2048), "slices"),
    ("qwen3.5-122b-a10b", (16, 2048), "some offloaded"),
    ("llama-2-70b", (16, 2048), "full"),
    ("gpt-oss-120b", (16, 2048), "in place"),
    ("gpt-oss-120b", (16, 512), "in place, nothing recomputed"),
    ("deepseek-v3", (16, 2048), "in place from the disk"),
    ("llama-2-70b", (16, 512), "from the disk"),
]
# Not in the grid.
OTHER_SETTINGS = {
    "long": SETTINGS["slices"] | {"slice_tokens": 2048, "batch_size": 1, "offload_layers": 2},
    "in place": SETTINGS["some offloaded"] | {"expert_parallel": True},
    "in place, nothing recomputed": SETTINGS["keep"] | {"expert_parallel": True, "world_size": 4},
    "in place from the disk": SETTINGS["slices"] | {"slice_tokens": 2048, "batch_size": 4, "disk_layers": 3},
    "from the disk": RECOMPUTE | {"sharding_strategy": "ddp", "disk_layers": 2, "offload_layers": 1},
    "short of memory": {"gpu_memory": 7},
    "launches": {"use_gradient_checkpointing": False, "world_size": 1},
    "launches with dropout": {"use_gradient_checkpointing": False, "world_size": 1, "lora_dropout": 0.1},
}


def trace(folder, cases, layers):
    def flags(shape, size, setting):
        dense_layers = {"first_k_dense_replace": 1} if shape == "deepseek-v3" else {}
        model = {
            "model_name": toys.write_shape(folder / shape, shape, num_hidden_layers=layers, **dense_layers),
            "random_weights": True,
        }
        data = {"dataset": "dummy", "dataset_samples": 16, "batch_size": 2, "context_length": size[1]}
        return (
            model
            | data
            | {"lora_rank": size[0], "expert_parallel": "auto" if "in place" in setting else False}
            | (SETTINGS | OTHER_SETTINGS)[setting]
        )

    findings = on_the_fake_accelerator({case: flags(*case) for case in cases})
    for found in findings.values():
        assert "error" not in found, found["error"][-4000:]
    return findings


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return trace(tmp_path_factory.mktemp("shapes"), QUICK, LAYERS)


def excess(found):
    return sum(found["planned"].values()) / found["traced"] - 1


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_the_plan_is_never_below_the_peak_and_within_5_percent(quick, case):
    assert 0 <= excess(quick[case]) <= 0.05


@pytest.mark.whole_grid
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("setting", SETTINGS)
def test_so_it_is_over_the_whole_grid(tmp_path, setting):
    findings = trace(tmp_path, [case for case in GRID if case[2] == setting], 8)
    excesses = {case[:2]: round(excess(found), 4) for case, found in findings.items()}
    print(setting, excesses)
    assert all(0 <= excess(found) <= 0.05 for found in findings.values()), excesses


@pytest.mark.parametrize(("case", "recomputed"), list(zip(QUICK[:5], (6, 6, 7, 6, 0), strict=True)), ids=str)
def test_each_blocks_matmuls(quick, case, recomputed):
    events = quick[case]["events"]
    assert [events.count(["forward", block]) for block in range(LAYERS)] == [7 + recomputed] * LAYERS
    # Nothing needs the gradient of the first block's input, but reentrant checkpointing takes it.
    assert [events.count(["backward", block]) for block in range(LAYERS)] == [7 if recomputed == 7 else 4, 7, 7, 7]


@pytest.mark.parametrize("case", [case for case in QUICK[:5] if "one card" not in case[2]], ids=str)
def test_all_but_the_last_block_are_gathered_twice_and_before_the_compute_that_hides_it(quick, case):
    events = quick[case]["events"]
    turn = [index for index, event in enumerate(events) if event == ["forward", LAYERS - 1]][6] + 1
    for part, order in ((events[:turn], range(LAYERS)), (events[turn:], range(LAYERS)[::-1])):
        stays_gathered = order[0] == LAYERS - 1
        assert [block for kind, block in part if kind == "gather"] == list(order)[stays_gathered:]
        for block, following in pairwise(order):
            first_matmul = next(index for index, (kind, at) in enumerate(part) if kind != "gather" and at == block)
            assert part.index(["gather", following]) < first_matmul


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_the_host_never_waits(quick, case):
    """Fake tensors refuse to be read, so that only a blocking copy could."""
    assert quick[case]["waits"] == []


def test_slices_share_their_blocks_gathers_and_skip_the_last_matmul(quick):
    events = quick[QUICK[6]]["events"]
    assert [events.count(["gather", block]) for block in range(LAYERS)] == [2, 2, 2, 1]
    # Attention's four twice, and for each of 16 slices the MLP's three and then gate and up again.
    assert [events.count(["forward", block]) for block in range(LAYERS)] == [2 * 4 + 16 * (3 + 2)] * LAYERS


def test_the_embedding_leaves_a_gpu_that_is_short_of_memory(quick):
    assert quick[QUICK[7]]["embedding_on_host"]


def test_every_rank_issues_the_same_collectives_for_experts_in_place(tmp_path):
    """The ranks have examples of different lengths, and the last has none."""
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([900, 40, 7]))
    flags = {"model_name": toys.write_shape(tmp_path, "gpt-oss-120b", num_hidden_layers=3), "random_weights": True}
    flags |= {"dataset": str(data), "world_size": 4} | OTHER_SETTINGS["in place"]
    first, *others = on_the_fake_accelerator({rank: flags | {"rank": rank} for rank in (0, 2, 3)}).values()
    for found in (first, *others):
        assert "error" not in found, found["error"][-4000:]
        assert found["collectives"] == first["collectives"]
        assert excess(found) >= 0
    exchanged = [shapes for _, shapes in first["collectives"] if [900, 2880] in shapes]
    assert len(exchanged) == 3 * (2 + 3)  # the tokens and the outputs, and then the tokens and two gradients
    largest = max(math.prod(shape) for _, shapes in first["collectives"] for shape in shapes)
    assert largest < 128 * 2880 * 2880 / 8  # the words of the smaller projection's codes


@pytest.mark.parametrize("in_place", [False, True])
def test_a_mixtures_launches_do_not_grow_with_its_experts(tmp_path, in_place):
    def flags(experts):
        shape = toys.write_shape(tmp_path / str(experts), "qwen3-30b-a3b", num_hidden_layers=2, num_experts=experts)
        data = {"dataset": "dummy", "batch_size": 2, "context_length": 512}
        return {"model_name": shape, "random_weights": True, "expert_parallel": in_place} | data

    few, many = on_the_fake_accelerator({experts: flags(experts) for experts in (8, 256)}).values()
    assert "error" not in few | many, (few | many)["error"][-4000:]
    assert (few["launches"], few["waits"], many["waits"]) == (many["launches"], [], [])


def test_layers_that_share_keys_and_values_are_traced(tmp_path):
    """Gemma-4-E2B's widths. The layers that store keys and values are not the first of their kinds."""
    types = ["sliding_attention", "full_attention"] * 4
    shape = toys.write_shape(tmp_path, "gemma-4-e2b", num_hidden_layers=8, num_kv_shared_layers=4, layer_types=types)
    flags = {"model_name": shape, "random_weights": True, "dataset": "dummy", "batch_size": 2, "context_length": 2048}
    findings = on_the_fake_accelerator({name: flags | SETTINGS[name] for name in ("keep", "recompute")})
    for found in findings.values():
        assert "error" not in found, found["error"][-4000:]
        assert 0 <= excess(found) <= 0.05


def test_a_layer_takes_at_most_110_launches(tmp_path):
    cases = [("llama-3.1-8b", (16, 512), setting) for setting in ("launches", "launches with dropout")]
    few, more = (trace(tmp_path / str(layers), cases, layers) for layers in (2, 3))
    launches = [more[case]["launches"] - few[case]["launches"] for case in cases]
    print("Launches without dropout and with it:", launches)
    assert all(60 < count <= 110 for count in launches)
