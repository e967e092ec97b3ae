import pytest
import torch

from fsdpqlora.kernels import dispatch
from tests.support.toys import DEVICE


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    return dispatch.TORCH_KERNELS if request.param == "torch" else dispatch.triton_kernels(torch.device(DEVICE))
