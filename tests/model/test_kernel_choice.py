from types import SimpleNamespace

import pytest
import torch

from fsdpqlora import UserError
from fsdpqlora.console import console
from fsdpqlora.model import kernel_choice
from fsdpqlora.model.bnb import BnbLinear


@pytest.fixture
def choose(monkeypatch):
    """Chooses as a GPU would whose check fails with `error`, beside a rank that reports `elsewhere`."""
    checked, shapes = [], [(64, 8), (64, 8), (8, 64)]

    def run(requested, error=None, elsewhere=None):
        def verify(kernels, kinds, dtype, device):
            checked.extend(kinds)
            if error:
                raise error

        monkeypatch.setattr(kernel_choice, "triton_kernels", lambda device: SimpleNamespace(name="triton"))
        monkeypatch.setattr(kernel_choice, "verify", verify)
        world = SimpleNamespace(device=torch.device("cuda"), gather=lambda own: [own, elsewhere], forget_memory_use=int)
        model = torch.nn.Sequential(*(BnbLinear(torch.nn.Linear(*shape), True, torch.bfloat16) for shape in shapes))
        with console(speaks=True, verbose=False):
            return kernel_choice.install_kernels(model, requested, torch.bfloat16, world), checked

    return run


def test_a_gpu_gets_triton_after_a_check_at_the_models_shapes(choose, capsys):
    assert choose("auto") == ("triton", [((8, 64), 4, False), ((64, 8), 4, False)])
    assert not capsys.readouterr().err


@pytest.mark.parametrize("trouble", [{"error": RuntimeError("no C compiler")}, {"elsewhere": "no C compiler"}])
def test_auto_falls_back_with_a_warning(choose, capsys, trouble):
    assert choose("auto", **trouble)[0] == "torch"
    assert "no C compiler" in capsys.readouterr().err


def test_triton_by_name_never_falls_back(choose):
    with pytest.raises(UserError, match=r"no C compiler.*--kernels torch"):
        choose("triton", RuntimeError("no C compiler"))
