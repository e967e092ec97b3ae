"""What lives on the host: pinned slabs, and an embedding."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import fsdpqlora
from fsdpqlora.model.context import ForwardContext, forward_context
from fsdpqlora.model.parallel.host_embedding import HostEmbedding
from fsdpqlora.model.parallel.host_memory import HOST, HostMemory, pack_slabs
from fsdpqlora.planning.planner import Planner
from tests.support import oracle, toys
from tests.support.patches import spy

MIB = 2**20


@pytest.mark.parametrize(
    "sizes",
    [[257 * MIB] * 78, [33 * MIB, 9 * MIB, 520_000, 16_400] * 80, [1100 * MIB] * 78],
    ids=lambda sizes: str(sizes[0]),
)
def test_buffers_just_over_a_power_of_two_waste_little(sizes):
    slabs = pack_slabs(sizes)
    assert all(size.bit_count() == 1 for size, _ in slabs)
    assert sorted(size for _, taken in slabs for size in taken.elements()) == sorted(sizes)
    assert sum(size for size, _ in slabs) < 1.1 * sum(sizes)


def test_reserved_buffers_share_slabs_and_do_not_overlap():
    host, counts = HostMemory(HOST), [300, 300, 7, 300, 1000]
    with spy(HostMemory, "_allocate") as allocate:
        host.reserve(4 * count for count in counts)
        slabs = allocate.call_count
        buffers = [host.empty([count], torch.float32).fill_(index) for index, count in enumerate(counts)]
        assert allocate.call_count == slabs < len(counts)
    assert [buffer.tolist() for buffer in buffers] == [[index] * count for index, count in enumerate(counts)]


def with_the_embedding_on_the_host(config):
    plan = Planner.plan

    def changed(*arguments):
        found = plan(*arguments)
        return replace(found, policy=replace(found.policy, embedding_on_host=True))

    with patch.object(Planner, "plan", changed), spy(HostEmbedding, "_host_ids") as look_up:
        return fsdpqlora.train(config) | {"looked_up": look_up.called}


@pytest.mark.gpu_check
def test_an_embedding_on_the_host_takes_the_oracles_step(train, llama, adapter, rows):
    flags = {"init_adapter": adapter, "batch_size": 6 // toys.TWO, "gradient_accumulation_steps": 2} | oracle.SGD
    run = train(toys.TWO, with_the_embedding_on_the_host, **flags)
    assert run.record["looked_up"] and run.record["plan"]["embedding_on_host"]
    model = oracle.with_adapter(oracle.dequantized_model(llama), adapter)
    oracle.assert_matches(run, adapter, model, oracle.train(model, [rows], oracle.sgd))


def counting_activation_buffers(config):
    with spy(HostMemory, "_allocate") as allocate:
        record = with_the_embedding_on_the_host(config)
    return record | {"buffers": [call.args[1] for call in allocate.call_args_list if call.args[2] == torch.uint8]}


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's dry run would count too")
def test_its_rows_leave_the_activations_their_reserved_buffers(train, tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", toys.token_rows([8] * 4))
    run = train(1, counting_activation_buffers, dataset=data, eval_dataset=data, use_activation_cpu_offload=True)
    assert run.record["buffers"] == [(2 * 8 * 128 * 4,)]


def test_ids_that_a_decoder_has_changed_are_read_back():
    embedding = torch.nn.Embedding(9, 4).requires_grad_(False)
    ids = torch.tensor([3, 1, 4])
    look_up = HostEmbedding(embedding, HOST)
    with forward_context(ForwardContext((3,), ids, host_input_ids=ids.numpy().copy(), input_version=ids._version)):
        for change in (lambda: ids[None], lambda: ids[None, 1:], lambda: ids[None] + 1, lambda: ids.add_(1)[None]):
            asked = change()
            assert torch.equal(look_up(asked), embedding.weight[asked])
