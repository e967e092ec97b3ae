import weakref
from unittest.mock import Mock, patch

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoConfig, AutoModelForCausalLM

import fsdpqlora
from fsdpqlora.data.batch import worst_case_batch
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.model.adapters.apply import apply_adapters
from fsdpqlora.model.adapters.lora import AdapterSettings, Lora
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.context import ForwardContext, forward_context
from fsdpqlora.model.experts.layer import replace_experts
from fsdpqlora.model.hf.attention import VARLEN_ATTENTION
from fsdpqlora.model.hf.moe import find_experts
from fsdpqlora.model.parallel import activations
from fsdpqlora.model.parallel.activations import apply_checkpointing, offload_activations
from fsdpqlora.model.parallel.block import make_blocks
from fsdpqlora.model.parallel.host_memory import HOST, HostMemory
from fsdpqlora.model.parallel.memory_policy import evenly_spaced
from fsdpqlora.model.parallel.streams import CopyStream
from fsdpqlora.system.logging import console
from tests.support import toys
from tests.support.patches import spy
from tests.support.toys import ONE_STEP


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_frees_each_layers_input(llama, offload, reentrant):
    model, inputs = AutoModelForCausalLM.from_pretrained(llama), []
    blocks = make_blocks(model)
    apply_checkpointing(blocks, reentrant)
    offload_activations(blocks, range(2 * offload), 3, HostMemory(HOST), HOST)
    blocks[1].register_forward_pre_hook(lambda layer, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    loss = model(torch.tensor([[3, 4, 5]]), use_cache=False).logits.sum()
    assert (inputs[0]() is None) == offload
    loss.backward()
    assert blocks[0].mlp.up_proj.weight.grad.any()


def test_host_buffers_are_taken_once_for_the_largest_batch(llama):
    model, host = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), Mock(wraps=HostMemory(HOST))
    blocks = make_blocks(model)
    apply_checkpointing(blocks, reentrant=False)
    offload_activations(blocks, [0, 1], 9, host, HOST)
    for tokens in (2, 5, 9):
        model(torch.ones(1, tokens, dtype=torch.long), use_cache=False).logits.sum().backward()
    assert [call.args[0] for call in host.empty.call_args_list] == [[9 * 128 * 4]] * 2


def test_a_tensor_that_is_never_asked_for_outlives_its_copy():
    class Layer(torch.nn.Module):
        def forward(self, hidden):
            (hidden + 1).topk(1)  # whose node dies at once, as in DeepSeek's router
            return hidden.sin()

    block, copy_stream = Mock(layer=Layer()), Mock(wraps=CopyStream(HOST))
    arrivals, start = [], CopyStream(HOST).start
    copy_stream.start.side_effect = lambda pairs: (start(pairs), arrivals.append(object()), arrivals[-1])[-1]
    with patch("fsdpqlora.model.parallel.activations.CopyStream", return_value=copy_stream):
        offload_activations([block], [0], 3, HostMemory(HOST), HOST)
    out = block.layer(torch.ones(3, 4, requires_grad=True))
    arrivals.clear()
    out.sum().backward()
    assert len(arrivals) == 2 and set(arrivals) <= {call.args[0] for call in copy_stream.wait.call_args_list}


def test_offloaded_layers_are_spread_evenly():
    assert evenly_spaced(4, range(80)) == [0, 20, 40, 60]
    assert evenly_spaced(3, [1, 2, 5]) == [1, 2, 5]


def test_memory_that_cannot_be_pinned_is_used_as_it_is_with_one_warning(capsys):
    host, empty = HostMemory(torch.device("cuda")), torch.empty

    def refusing(*arguments, pin_memory=False, **keywords):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*arguments, **keywords)

    with console(is_main=True, verbose=False), patch.object(torch, "empty", refusing):
        assert [host.empty([size], torch.uint8).shape for size in (3, 4)] == [(3,), (4,)]
    assert capsys.readouterr().err.count("cannot be pinned") == 1


def counting_layers_that_offload(config):
    with spy(activations._ActivationOffloader, "_reserve") as pack:
        return fsdpqlora.train(config) | {"layers": len({id(call.args[0]) for call in pack.call_args_list})}


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's dry run would count too")
def test_activations_are_offloaded_when_asked(train):
    assert train(1, counting_layers_that_offload, use_activation_cpu_offload=True, **ONE_STEP).record["layers"] == 2


def noting_how_layers_are_recomputed(config):
    with spy(activations, "checkpoint") as checkpoint:
        return fsdpqlora.train(config) | {"ways": {call.kwargs["use_reentrant"] for call in checkpoint.call_args_list}}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_reentrant_when_asked(train, reentrant):
    flags = ONE_STEP | {"use_gradient_checkpointing": True, "reentrant_checkpointing": reentrant}
    assert train(1, noting_how_layers_are_recomputed, **flags).record["ways"] == {reentrant}


@pytest.mark.parametrize("offload", [False, True])
def test_several_forward_passes_may_come_before_their_backward_passes(llama, offload):
    """Each call keeps its own dropout keys and host buffers, so a layer can work through its tokens in slices."""
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32).requires_grad_(False).train()
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    adapters, _ = apply_adapters(model, names, AdapterSettings(4, 4, 0.5, (), Lora), torch.float32)
    for adapter in adapters.values():
        for weight in adapter.to_empty(device="cpu").parameters():
            torch.nn.init.normal_(weight, std=0.1)
    blocks = make_blocks(model)
    inputs = torch.randint(2, 99, (2, 1, 9))
    keys = torch.randint(2**31, (2, 9), dtype=torch.int32) | 1

    def loss_of(index):
        with forward_context(ForwardContext((), dropout_keys=keys[index])):
            return model(inputs[index], use_cache=False).logits.square().mean()

    weights = [weight for adapter in adapters.values() for weight in adapter.parameters()]
    expected = [torch.autograd.grad(loss_of(index), weights) for index in range(2)]
    apply_checkpointing(blocks, reentrant=False)
    offload_activations(blocks, range(2) if offload else [], 9, HostMemory(HOST), HOST)
    losses = [loss_of(index) for index in range(2)]
    torch.testing.assert_close([torch.autograd.grad(loss, weights) for loss in losses], expected)


def test_a_recomputed_mixture_skips_its_last_matmul_and_keeps_nothing_for_the_balancing_loss():
    architecture = AutoConfig.for_model("mixtral", **toys.SIZES | {"num_hidden_layers": 4, "num_local_experts": 3})
    model = AutoModelForCausalLM.from_config(architecture, attn_implementation=VARLEN_ATTENTION)
    replace_experts(model, find_experts(model), torch.float32)
    inputs, alive, products = [], [], []

    def note(module, given):
        alive.append(sum(not each.expired() for each in inputs))
        inputs.append(StorageWeakRef(given[0].untyped_storage()))

    def multiply(x, matrices, groups):
        products.append(tuple(matrices.shape[1:]))

    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(note)
        layer.mlp.experts.requires_grad_(False).kernels = Kernels(try_grouped_dense=multiply)
    apply_checkpointing(make_blocks(model), reentrant=False)
    ours = CausalLM(model, torch.float32, aux_loss_coef=0.1).train()
    output = ours(worst_case_batch(16, 8, 64).map(torch.tensor))
    (output.logprobs.sum() + output.aux_loss).backward()
    assert alive == [0] * 8
    assert (products.count((128, 2 * 176)), products.count((176, 128))) == (8, 4)
