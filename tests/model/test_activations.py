import weakref
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups
from transformers import AutoModelForCausalLM

import fsdpqlora
from fsdpqlora.kernels import reference
from fsdpqlora.model import kernel_choice
from fsdpqlora.model.activations import offload_activations, recompute
from tests.toys import DEVICE

LAYERS = 2


def count_work(config):
    matmul = Mock(side_effect=reference.matmul)
    with (
        patch.object(kernel_choice, "TORCH_KERNELS", replace(kernel_choice.TORCH_KERNELS, matmul=matmul)),
        patch.object(groups, "foreach_all_gather", side_effect=groups.foreach_all_gather) as gather,
    ):
        fsdpqlora.train(config)
    frozen = [call for call in gather.call_args_list if any(not p.sharded_param.requires_grad for p in call.args[0])]
    return sum(not call.args[2] for call in matmul.call_args_list), len(frozen)


@pytest.mark.parametrize(
    ("flags", "recomputed"),
    [({}, 6), ({"reentrant_checkpointing": True}, 7), ({"use_gradient_checkpointing": False}, 0)],
)
def test_matmuls_and_gathers_of_a_micro_step(ranks, llama, rows_file, tmp_path, flags, recomputed):
    config = fsdpqlora.Config(
        model_name=llama, dataset=rows_file, output_dir=tmp_path, max_steps=1, kernels="torch", device=DEVICE, **flags
    )
    assert ranks.call(2, count_work, config) == [((7 + recomputed) * LAYERS, 2 * LAYERS)] * 2


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_frees_each_layers_input(llama, offload, reentrant):
    model, inputs = AutoModelForCausalLM.from_pretrained(llama), []
    recompute(model, reentrant)
    if offload:
        offload_activations(model)
    model.model.layers[1].register_forward_pre_hook(
        lambda layer, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    loss = model(torch.tensor([[3, 4, 5]]), use_cache=False).logits.sum()
    assert (inputs[0]() is None) == offload
    loss.backward()
    assert model.model.layers[0].mlp.up_proj.weight.grad.any()
