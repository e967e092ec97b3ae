"""A run replaces, deletes and publishes only what it wrote, and what it publishes says nothing of this machine."""

import json
import os
import random
import re
import shlex
import shutil
import socket
import stat
from pathlib import Path

import pytest

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.cli import main
from tests.support import hub, toys

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"lora_rank": 2, "lora_target_modules": "q_proj"}
NEEDED = "run.json metrics.jsonl loss.png tokenizer.json tokenizer_config.json chat_template.jinja adapter_config.json"
NEEDED += " adapter_model.safetensors model.safetensors best/notes.txt checkpoints/step-1/notes.txt checkpoints"
NEEDED += " checkpoints/step-3/model.bin .result.partial/a .best.previous/a config.json generation_config.json"
HARMLESS = "api_tokens.json deploy_config.json vocab.csv README.md tokenizer_notes.md my.model merges.txt .env .part-0"
HARMLESS += " .notes.7.partial checkpoints/notes.txt checkpoints/damaged-step-9/a checkpoints/step-x/a best.txt"
HARMLESS += " llama_pro_blocks_old.safetensors old_chat_template.txt .wandb-step checkpoints/.step-old/a"


def with_a_hub(config, read_only=False):
    with hub.accept_pushes("hf_token") as (address, state), hub.client_of(address, "unused"):
        os.environ["HF_TOKEN"] = "hf_token"
        state["read_only"] = read_only
        return fsdpqlora.train(config) | {"pushed": state["files"]}


def plant(folder, names):
    """Returns those that it could: none takes the place of a file that is there."""
    planted = {}
    for name in names:
        if not os.path.lexists(path := folder / name) and not path.parent.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            planted[path] = json.dumps({"secret": name}).encode()
            path.write_bytes(planted[path])
    return planted


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick("0")
def test_a_users_files_stay_unchanged_and_unpublished_or_the_run_is_refused(train, rows_file, tmp_path, seed):
    chance, folder, planted = random.Random(seed), tmp_path / "out", {}
    flags = chance.choice([SMALL, {"train_type": "full"}, {"train_type": "bnb_llama_pro"}])
    flags = flags | {"output_dir": folder, "eval_dataset": rows_file, "eval_samples": 1, "eval_steps": 1, "lr": 1e-3}
    flags |= {"save_steps": 1, "keep_checkpoints": 1, "hub_model_id": "org/mine", "through": with_a_hub}
    for stage in ({"max_steps": 1}, {"max_steps": 3}, {"max_steps": 2, "overwrite": True}):
        planted |= plant(folder, [*chance.sample(HARMLESS.split(), 6), *chance.sample(NEEDED.split(), 2)])
        before = snapshot(folder)
        try:
            pushed = train(**flags, **stage).record["pushed"]
        except UserError as error:
            assert snapshot(folder) == before
            for name in re.search("holds (.*), which this run would overwrite", str(error))[1].split(", "):
                planted = {path: content for path, content in planted.items() if not path.is_relative_to(folder / name)}
                (folder / name).rename(tmp_path / f"moved-{chance.random()}")
            pushed = train(**flags, **stage).record["pushed"]
        assert {path: path.read_bytes() for path in planted} == planted
        assert any(name.endswith(".safetensors") for name in pushed)
        assert not [name for name, content in pushed.items() if b'"secret"' in content]


@pytest.mark.parametrize(
    "name", ["run.json", "metrics.jsonl", "loss.png", "tokenizer.json", "adapter_model.safetensors"]
)
def test_a_taken_name_is_refused_even_with_overwrite(train, tmp_path, name):
    planted = plant(tmp_path / "out", [name])
    with pytest.raises(UserError, match=f"holds {name}, which this run would overwrite"):
        train(output_dir=tmp_path / "out", overwrite=True, max_steps=1, **SMALL)
    assert snapshot(tmp_path / "out") == planted


def test_a_format_1_folder_is_known_by_the_names_that_it_wrote(ranks, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format-1/model", tmp_path / "model")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-alpaca", tmp_path, dirs_exist_ok=True))
    written = {path.name for path in Path("run").iterdir() if path.is_file()}
    planted = plant(Path("run"), HARMLESS.split())
    flags = {"output_dir": "run", "device": "cpu", "prompt_format": "alpaca", "hub_model_id": "org/mine"}
    (record,) = ranks.call(1, with_a_hub, fsdpqlora.Config(**flags))
    assert record["pushed"].keys() == written | {"README.md"}
    assert b"secret" not in record["pushed"]["README.md"]
    flags |= {"model_name": "model", "dataset": "alpaca.jsonl", "overwrite": True}
    ranks.call(1, with_a_hub, fsdpqlora.Config(**flags, **SMALL))
    assert {path: path.read_bytes() for path in planted} == planted


def test_a_format_1_run_whose_export_broke_off_resumes_and_claims_no_code(ranks, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format-1/model", tmp_path / "model")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-alpaca", tmp_path, dirs_exist_ok=True))
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"status": "failed", "result_steps": None}))
    Path("run/config.json").write_text('{"auto_map": {"AutoModel": "private.Net"}}')
    Path("run/private.py").touch()
    (record,) = ranks.call(1, fsdpqlora.train, fsdpqlora.Config(output_dir="run", device="cpu", prompt_format="alpaca"))
    assert record["result_steps"] == 2 and "private.py" not in record["files"]


def test_a_lost_record_gives_a_run_none_of_the_users_files(train, tmp_path):
    planted = plant(folder := tmp_path / "out", ["model.safetensors", "tokenizer.json"])
    train(max_steps=1, output_dir=folder, save_model=False, **SMALL)
    (folder / "run.json").unlink()
    train(max_steps=1, output_dir=folder, save_model=False, overwrite=True, **SMALL)
    assert {path: path.read_bytes() for path in planted} == planted


def test_a_run_whose_record_is_lost_still_knows_its_files(train):
    folder = train(max_steps=1, **SMALL).folder
    (folder / "run.json").write_text("{")
    assert "Resuming after step 1," in train(max_steps=2, output_dir=folder, **SMALL).output


@pytest.mark.parametrize("flags", [SMALL, {"train_type": "full"}, {"train_type": "bnb_llama_pro"}], ids=str)
@pytest.mark.quick("{'lora_rank': 2, 'lora_target_modules': 'q_proj'}")
def test_what_is_published_has_no_host_and_no_absolute_path(train, llama, rows_file, tmp_path, flags):
    flags = flags | {"eval_dataset": rows_file, "tokenizer_name": llama, "output_dir": tmp_path / "my run"}
    run = train(through=with_a_hub, hub_model_id="org/mine", max_steps=1, **flags)
    for name, content in run.record["pushed"].items():
        assert str(tmp_path.parent).encode() not in content, name
        assert json.dumps(socket.gethostname()).encode() not in content, name
    assert b"generate org/mine --prompt" in run.record["pushed"]["README.md"]
    usual = stat.S_IMODE((run.folder / "run.json").stat().st_mode)
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.folder.glob("*.safetensors")} == {usual}


def test_a_read_only_token_is_refused_before_training(train, tmp_path):
    with pytest.raises(UserError, match=r"refuses --hub_model_id org/mine to this token .403: No, Bearer"):
        train(through=ReadOnly(), hub_model_id="org/mine", output_dir=tmp_path / "out", **SMALL)
    assert not (tmp_path / "out").exists()


class ReadOnly:
    def __call__(self, config):
        return with_a_hub(config, read_only=True)


@pytest.mark.slow
def test_a_card_follows_the_run_until_it_is_edited(train):
    folder = train(max_steps=1, **SMALL).folder
    train(max_steps=2, output_dir=folder, **SMALL)
    written = (folder / "README.md").read_text()
    assert "| Steps | 2 of" in written
    (folder / "README.md").write_text(edited := f"{written}My own words.")
    for flags in ({"max_steps": 3}, {"max_steps": 1, "overwrite": True}):
        assert "left as it is" in train(output_dir=folder, **flags, **SMALL).output
        assert (folder / "README.md").read_text() == edited


@pytest.mark.slow
def test_the_card_has_true_settings_keeps_text_as_text_and_prints_an_answer(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = toys.write_jsonl(Path("a`b|c <img src=x>.jsonl"), [{"prompt": "Hi", "completion": "Ho"}] * 2)
    flags = {"dataset": data, "output_dir": "my run; ls", "max_steps": 30, "lr": 1e-2}
    flags["model_name"] = toys.write_model(tmp_path / "base", **toys.BNB_CPU_SIZES)
    card = (train(**flags, **toys.DEFAULTS | {"batch_size": 2}).folder / "README.md").read_text()
    commands, code, *_, settings = re.findall(r"```\w+\n(.*?)\n```", card, re.S)
    prose = re.sub(r"(?s)(`+).+?\1(?!`)", "", card)
    assert "<img" not in prose and "; ls" not in prose
    assert shlex.split(commands.splitlines()[0])[:3] == ["fsdpqlora", "generate", "my run; ls"]
    typed = dict(word[2:].split("=", 1) for word in shlex.split(settings.replace("\\\n", ""))[2:])
    assert typed.items() >= {"dataset": str(data), "batch_size": "2", "lr": "0.01", "max_steps": "30"}.items()
    assert not typed.keys() & {"wd", "seed", "adam_epsilon", "lr_scheduler", "grad_norm", "template_tokens"}
    exec(code.replace("Your question", "Hi"), {})
    assert capsys.readouterr().out == "Ho\n"


def test_merging_again_replaces_only_a_merges_own_files(train, tmp_path, capsys):
    merge = ["merge", str(train(max_steps=1, **SMALL).folder), f"--output_dir={tmp_path}/merged", "--device=cpu"]
    assert main(merge) == 0
    planted = plant(tmp_path / "merged", ["pytorch_model_old.bin", "adapter_config.json", "chat_template.jinja"])
    assert main([*merge, "--overwrite"]) == 0
    assert {path: path.read_bytes() for path in planted} == planted
