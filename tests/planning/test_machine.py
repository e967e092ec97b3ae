"""What a run takes a GPU to have, with the driver's answers mocked."""

from contextlib import nullcontext
from unittest.mock import MagicMock, call

import pytest
import torch

from fsdpqlora import Config, UserError
from fsdpqlora.planning.hardware.machine import agree_on_machine, find_machine, staying_within
from fsdpqlora.system.resources import GIB

GPU = torch.device("cuda", 0)
ALONE = MagicMock(size=1, local_size=1, device=GPU, all_gather_object=lambda value: [value], together=nullcontext)


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    """A card of 40 GiB, of which others hold 3."""
    driver = MagicMock(mem_get_info=lambda _: (37 * GIB, 40 * GIB), memory_reserved=lambda _: 0)
    driver.get_device_name.return_value = "NVIDIA A100"
    monkeypatch.setattr(torch, "get_device_module", lambda _: driver)
    return driver


@pytest.mark.parametrize(
    ("flags", "for_tensors"),
    [({}, 35.85), ({"gpu_memory": 20}, 19.25), ({"gpu": "4090"}, 22.75), ({"gpu_memory": 39}, 35.85)],
)
def test_the_flags_make_a_real_gpu_smaller_and_never_larger(flags, for_tensors):
    machine = agree_on_machine(Config(**flags), ALONE)
    assert (machine.gpu_memory - machine.context) / GIB == pytest.approx(for_tensors)


@pytest.mark.parametrize(("in_use", "held_back"), [(0.5, 0), (0.85, 0.5), (3, 1)])
def test_more_is_held_back_on_a_card_that_others_use(driver, in_use, held_back):
    driver.mem_get_info = lambda _: (int((40 - in_use) * GIB), 40 * GIB)
    machine = agree_on_machine(Config(), ALONE)
    assert machine.held_back / GIB == pytest.approx(held_back)
    assert machine.context / GIB == pytest.approx(max(0.75, in_use + 0.15) + held_back)


def test_a_real_card_without_bf16_stays_so_under_another_name(driver):
    driver.is_bf16_supported.return_value = False
    assert not agree_on_machine(Config(gpu="4090"), ALONE).has_bf16


def test_a_plan_may_be_for_a_larger_one():
    assert find_machine(Config(gpu_memory=80), GPU, 1, 1, 0).gpu_memory == 80 * GIB


@pytest.mark.parametrize(
    ("flags", "shares"),
    [({}, []), ({"gpu_memory": 20.75}, [0.5, 1]), ({"gpu_memory": 39}, [pytest.approx(36.85 / 40), 1])],
)
def test_the_allocator_is_held_to_the_described_card_until_the_run_ends(driver, flags, shares):
    machine = agree_on_machine(config := Config(**flags), ALONE)
    with pytest.raises(UserError), staying_within(machine, config, GPU):
        raise UserError("it does not fit")
    assert driver.set_per_process_memory_fraction.call_args_list == [call(share, GPU) for share in shares]
