"""Every decoder that transformers has either takes the oracle's step or is refused by name.

Slow, and so not among the default tests: `pytest -m every_family -rs` runs it and lists the refusals.
"""

import re
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fsdpqlora import Config, UserError
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.replica import Limits
from fsdpqlora.model.hf.meta_model import init_on_meta
from fsdpqlora.model.probe import probe_model
from fsdpqlora.model.tiny_config import VOCABULARY, tiny_configs
from scripts.support.random_model import byte_tokenizer
from tests.support import oracle, toys
from tests.support.shortcuts import model_for_training

LAYERS = 4
# Those that have passed. One of these may neither be refused nor go untested.
SUPPORTED = set(Path(__file__).with_name("supported_model_types.txt").read_text().split())


def small_architectures(family):
    for tiny in tiny_configs(AutoConfig.for_model(family)):
        text = tiny.get_text_config()
        for name, value in vars(text).items():
            if re.search("drop|jitter", name) and type(value) is float:
                vars(text)[name] = 0.0
        shallow, depth = deepcopy(tiny), text.num_hidden_layers
        settings = vars(shallow.get_text_config())
        settings |= {name: v[:LAYERS] for name, v in settings.items() if isinstance(v, list) and len(v) == depth}
        with suppress(Exception):
            shallow.get_text_config().num_hidden_layers = min(depth, LAYERS)
            yield shallow
        yield tiny


def write_small_model(family, folder):
    """Starts from the default config, which may be incomplete or have a large vision tower."""
    with suppress(Exception):
        for architecture in small_architectures(family):
            with suppress(Exception):
                skeleton = init_on_meta(architecture, torch.float32, "eager", False)
                assert sum(weight.numel() for weight in skeleton.parameters()) < 5e7
                torch.manual_seed(0)
                AutoModelForCausalLM.from_config(architecture).save_pretrained(folder)
                model = oracle.plain_model(folder)
                assert oracle.mean_loss(model, [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}]).isfinite()
                byte_tokenizer().save_pretrained(folder)
                return model
    assert family not in SUPPORTED, "no small model could be made"
    pytest.skip("no small model could be made")


@pytest.mark.every_family
@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_family(train, tmp_path, family):
    if family.startswith("gemma4"):
        pytest.skip("transformers' own eager and sdpa gradients differ by 4e-3 here; test_families.py has a toy of it")
    if family.startswith("gemma3n"):
        pytest.skip("the last bit of its input moves its own logits by 1e-3 here")
    base = tmp_path / "base"
    plain = write_small_model(family, base)
    rows = [
        {"input_ids": ids, "labels": ids} for ids in (torch.randint(2, VOCABULARY, (n,)).tolist() for n in (21, 3, 9))
    ]
    flags = {"model_name": base, "dataset": toys.write_jsonl(tmp_path / "rows.jsonl", rows)}
    flags |= oracle.SGD | {"batch_size": 4 // toys.TWO, "router_aux_loss_coef": 0}
    try:
        run = train(toys.TWO, lora_rank=4, lora_alpha=4, **flags | {"lr": 0.1})
    except UserError as refusal:
        assert family not in SUPPORTED, refusal
        assert f"model_type {plain.config.model_type}" in str(refusal)
        pytest.skip(str(refusal))
    second = train(toys.TWO, init_adapter=run.folder, eval_dataset=flags["dataset"], **flags)
    odd = tuple(probe_model(plain.config, Config()).nonstandard_linears)
    model = oracle.with_adapter(oracle.dequantized_model(base, unless=lambda name: name.endswith(odd)), run.folder)
    oracle.assert_matches(second, run.folder, model, oracle.train(model, [rows], oracle.sgd))
    assert second.evaluations[0] == pytest.approx(second.steps[0]["loss"], rel=1e-4)


def generate_on_the_shards(config):
    with model_for_training(config) as (_, _, model, world):
        requests = [Request(list(range(3, 3 + length)), 4) for length in (21, 2, 9)]
        mode = probe_cache_mode(model.spec)
        return mode, model.spec.probe, Generator(model, world, mode, Limits(2, 128, 16), []).generate(requests)


@pytest.mark.every_family
@pytest.mark.parametrize("family", sorted(SUPPORTED))
def test_family_generates(on_ranks, tmp_path, family):
    if family == "doge":
        pytest.skip("in a new model its dynamic mask picks among tied keys, and picks differently for each length")
    write_small_model(family, base := tmp_path / "base")
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])
    flags = {"model_name": base, "dataset": data, "router_aux_loss_coef": 0}
    _, [(mode, probe, completions), *_] = on_ranks(toys.TWO, generate_on_the_shards, flags)
    print(f"{family} generates by {mode}")
    model = oracle.dequantized_model(base, unless=lambda name: name.endswith(tuple(probe.nonstandard_linears)))
    for completion in completions:
        ids = torch.tensor([completion.request.prompt + completion.tokens], device=toys.DEVICE)
        logprobs = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -4:].log_softmax(-1)
        assert completion.logprobs == pytest.approx(logprobs.gather(1, ids[0, -4:, None])[:, 0].tolist(), abs=1e-4)
