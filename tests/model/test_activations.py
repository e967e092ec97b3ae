import weakref
from unittest.mock import Mock, patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from fsdpqlora.console import console
from fsdpqlora.model.activations import offload_activations, recompute
from fsdpqlora.model.blocks import make_blocks
from fsdpqlora.model.placement import spread
from fsdpqlora.model.transfer import HOST, CopyLane, HostMemory


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_offloading_frees_each_layers_input(llama, offload, reentrant):
    model, inputs = AutoModelForCausalLM.from_pretrained(llama), []
    blocks = make_blocks(model)
    recompute(blocks, reentrant)
    offload_activations(blocks, range(2 * offload), 3, HostMemory(HOST), HOST)
    blocks[1].register_forward_pre_hook(lambda layer, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    loss = model(torch.tensor([[3, 4, 5]]), use_cache=False).logits.sum()
    assert (inputs[0]() is None) == offload
    loss.backward()
    assert blocks[0].mlp.up_proj.weight.grad.any()


def test_host_buffers_are_taken_once_for_the_largest_batch(llama):
    model, host = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), Mock(wraps=HostMemory(HOST))
    blocks = make_blocks(model)
    recompute(blocks, reentrant=False)
    offload_activations(blocks, [0, 1], 9, host, HOST)
    for tokens in (2, 5, 9):
        model(torch.ones(1, tokens, dtype=torch.long), use_cache=False).logits.sum().backward()
    assert [call.args[0] for call in host.empty.call_args_list] == [[9 * 128 * 4]] * 2


def test_a_tensor_that_is_never_asked_for_outlives_its_copy():
    class Layer(torch.nn.Module):
        def forward(self, hidden):
            (hidden + 1).topk(1)  # whose node dies at once, as in DeepSeek's router
            return hidden.sin()

    block, lane = Mock(layer=Layer()), Mock(wraps=CopyLane(HOST))
    arrivals, start = [], CopyLane(HOST).start
    lane.start.side_effect = lambda pairs: (start(pairs), arrivals.append(object()), arrivals[-1])[-1]
    with patch("fsdpqlora.model.activations.CopyLane", return_value=lane):
        offload_activations([block], [0], 3, HostMemory(HOST), HOST)
    out = block.layer(torch.ones(3, 4, requires_grad=True))
    arrivals.clear()
    out.sum().backward()
    assert len(arrivals) == 2 and set(arrivals) <= {call.args[0] for call in lane.wait.call_args_list}


def test_offloaded_layers_are_spread_evenly():
    assert spread(4, range(80)) == [0, 20, 40, 60]
    assert spread(3, [1, 2, 5]) == [1, 2, 5]


def test_memory_that_cannot_be_pinned_is_used_as_it_is_with_one_warning(capsys):
    host, empty = HostMemory(torch.device("cuda")), torch.empty

    def refusing(*arguments, pin_memory=False, **keywords):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*arguments, **keywords)

    with console(speaks=True, verbose=False), patch.object(torch, "empty", refusing):
        assert [host.empty([size], torch.uint8).shape for size in (3, 4)] == [(3,), (4,)]
    assert capsys.readouterr().err.count("cannot be pinned") == 1
