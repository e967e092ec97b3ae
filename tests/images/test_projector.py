"""`merge --gguf` of a model that can see, with a stand-in for llama.cpp. `check_digits` runs the real one."""

import pytest
import torch

from fsdpqlora.cli import main
from scripts.checks.check_gguf import printed_command
from tests.export.test_gguf import llama_cpp  # noqa: F401
from tests.images import support
from tests.images.support import ROWS
from tests.support import toys

FILES = ["mmproj-run0-F32.gguf", "run0-Q8_0.gguf"]


@pytest.fixture
def export(train, seeing, pictures, tmp_path, monkeypatch, capsys, request):
    def exported(family, rows=ROWS, **flags):
        run = train(
            model_name=seeing(family), dataset=toys.write_jsonl(pictures / "rows.jsonl", rows), max_steps=1, **flags
        )
        request.getfixturevalue("llama_cpp")
        monkeypatch.setenv("KNOWS", type(support.plain_model(seeing(family))).__name__)
        monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
        status = main(["merge", str(run.folder), "--gguf=q8_0", f"--output_dir={tmp_path}/out", "--device=cpu"])
        return status, sorted(path.name for path in tmp_path.glob("out/[!.]*")), "".join(capsys.readouterr())

    return exported


def test_the_server_gets_the_projector_and_the_runs_cap(export, tmp_path):
    status, files, said = export("qwen3_vl", max_image_tokens=8)
    assert (status, files) == (0, FILES)
    assert f"--mmproj {tmp_path}/out/{FILES[0]} --image-min-tokens 1 --image-max-tokens 8" in printed_command(
        said, "llama-server"
    )


@pytest.mark.slow
def test_a_tower_for_smaller_tiles_gives_the_trained_features(export, seeing, tmp_path):
    assert export("idefics3", max_image_tokens=1)[:2] == (0, FILES)
    fitted, base = support.plain_model(tmp_path / "seen"), support.plain_model(seeing("idefics3"))
    assert (fitted.config.vision_config.image_size, base.config.vision_config.image_size) == (8, 16)
    pixels = torch.randn(1, 1, 3, 8, 8, device=toys.DEVICE)
    torch.testing.assert_close(*(each.model.get_image_features(pixels).pooler_output for each in (fitted, base)))


@pytest.mark.slow
@pytest.mark.parametrize(("data", "expected"), [(ROWS, (2, [])), (ROWS[-1:], (0, ["Modelfile", FILES[1]]))])
def test_only_a_run_without_images_can_do_without_the_projector(export, monkeypatch, data, expected):
    monkeypatch.setenv("BLIND", "1")
    status, files, said = export("qwen3_vl", data)
    assert (status, files) == expected and "no such tower" in said
