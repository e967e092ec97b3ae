"""What a model card offers, and what a push sends."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import fsdpqlora
from fsdpqlora import UserError
from fsdpqlora.export.hub import push_to_hub
from fsdpqlora.export.model_card import model_card, public_card
from fsdpqlora.export.redact import public_flags, public_record
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.naming import folder_of
from fsdpqlora.runs.record import read_record
from tests.support import hub, toys
from tests.support.reading import said


@pytest.fixture(scope="module")
def folder(ranks, llama, tmp_path_factory):
    top = tmp_path_factory.mktemp("published")
    data = toys.write_jsonl(top / "rows.jsonl", [{"messages": said("q", "a")}])
    flags = {"output_dir": top / "run", "device": toys.DEVICE, "precision": "fp32"}
    ranks.call(1, fsdpqlora.train, fsdpqlora.Config(model_name=llama, dataset=data, **flags))
    return top / "run"


@pytest.fixture
def record(folder):
    return read_record(folder)


@pytest.fixture
def pushes(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_token")
    with hub.accept_pushes("hf_token") as (address, state), hub.client_of(address, "unused"):
        yield state


def with_flags(record, **flags):
    return replace(record, config=replace(record.config, **flags))


def vllm_commands(card):
    return re.findall("^vllm serve .*", card, re.MULTILINE)


def test_the_adapter_is_served_with_its_template(folder, record, llama):
    adapter = f"--enable-lora --lora-modules adapter={folder} --chat-template {folder}/chat_template.jinja"
    card = (folder / "README.md").read_text()
    assert vllm_commands(card) == ["vllm serve merged", f"vllm serve {llama} {adapter} --tokenizer-mode hf"]
    assert "### User" not in card and "### " in (folder / "chat_template.jinja").read_text()

    facts = {"base_model": "org/base", "model_commit": "abc", "end_tokens": [7, 1]}
    card = model_card(replace(with_flags(record, lora_rank=48), **facts), "run")
    assert "org/base --revision abc " in card and "--max-lora-rank 64 " in card and '"stop_token_ids": [7, 1]' in card
    card = model_card(replace(record, has_own_template=False), "run")
    assert "--chat-template" not in card and "/v1/completions" in card
    card = public_card(folder, record, "org/mine", is_on_the_hub=True)
    assert "hf download org/mine --local-dir org/mine\nvllm serve" in card and " org/mine/chat_template.jinja" in card


@pytest.mark.parametrize(
    "flags",
    [
        {"add_tokens": "<a>"},
        {"template_tokens": "<|im_end|>"},
        {"train_type": "bnb_dora"},
        {"train_type": "bnb_llama_pro"},
        {"train_type": "hqq_lora"},
        {"expert_lora_rank": 2},
        {"tokenizer_name": "org/other"},
        {"lora_rank": 1024},
    ],
    ids=str,
)
def test_an_adapter_that_vllm_would_not_serve_whole_is_offered_only_merged(record, flags):
    assert vllm_commands(model_card(with_flags(record, **flags), "run")) == ["vllm serve merged"]


def test_an_escape_character_in_a_name_stays_text_in_the_card(record):
    name = "it's\x1b[2J\n\udcff"
    card = model_card(replace(with_flags(record, dataset=name), base_model=name), name)
    assert card.replace("\n", "").isprintable()
    shell = 'fsdpqlora() { printf \'%s\\0\' "$@"; }; vllm() { fsdpqlora "$@"; }\n'
    shell += "".join(re.findall("```sh\n(.*?)```", card, re.S))
    words = subprocess.check_output(["bash", "-c", shell], errors="surrogateescape").split("\0")
    assert words.count(name) == 3 and {f"--dataset={name}", f"{name}/chat_template.jinja"} <= set(words)


def in_folder_with_a_hub(config):
    with pytest.MonkeyPatch.context() as patch, hub.accept_pushes("hf_token") as (address, state):
        patch.chdir(Path(config.name))
        patch.setenv("HF_TOKEN", "hf_token")
        with hub.client_of(address, "unused"):
            return fsdpqlora.train(config) | {"pushed": state["files"]}


@pytest.mark.parametrize("train_type", ["lora", "full"])
@pytest.mark.quick("lora")
def test_a_push_holds_only_the_last_names_of_relative_paths(train, llama, tmp_path, train_type):
    shutil.copytree(llama, tmp_path / "acme/base")
    (tmp_path / "acme/held").mkdir()
    for name in ("rows.jsonl", "held/test.jsonl"):
        toys.write_jsonl(tmp_path / "acme" / name, [{"messages": said(name, "a")}])
    flags = {"model_name": "acme/base", "tokenizer_name": "./acme/base", "eval_dataset": "acme/held"}
    flags |= {"dataset": f"../{tmp_path.name}/acme/rows.jsonl", "output_dir": "acme/run", "train_type": train_type}
    run = train(through=in_folder_with_a_hub, name=str(tmp_path), hub_model_id="org/mine", max_steps=1, **flags)
    pushed = run.record["pushed"]
    assert [name for name, content in pushed.items() if b"acme" in content] == []
    assert json.loads(pushed["run.json"])["config"]["dataset"] == "rows.jsonl"


def test_hub_ids_stay_whole_and_an_edited_card_loses_its_paths(folder, record, tmp_path):
    datasets = ["org/rows", "gone/rows.jsonl", "a/b/c"]
    flags = public_flags(vars(record.config) | {"dataset": datasets, "output_dir": "org/out"})
    assert (flags["dataset"], flags["output_dir"]) == (["org/rows", "rows.jsonl", "c"], "out")
    named = with_flags(record, model_name="org/base", output_dir="org/mine", dataset=datasets)
    named = replace(named, base_model="org/base")
    assert public_record(replace(named, model_commit="abc")).base_model == "org/base"
    assert public_record(named).config.model_name == "base"
    (tmp_path / "README.md").write_text("From gone/rows.jsonl and a/b/c, not data/b/cat. Get org/mine.")
    assert public_card(tmp_path, named, "org/mine") == "From rows.jsonl and c, not data/b/cat. Get org/mine."


@pytest.mark.parametrize(
    ("flags", "fault", "again", "is_transient"),
    [({}, "down", "same command again", True), ({"overwrite": True}, "read_only", "without --overwrite", False)],
)
def test_a_push_that_fails_is_an_error_and_can_be_made_again(
    folder, tmp_path, pushes, flags, fault, again, is_transient
):
    config = fsdpqlora.Config(output_dir=shutil.copytree(folder, tmp_path / "run"), hub_model_id="org/mine", **flags)
    run = RunFolder(folder_of(config))
    run.record = run.read()
    pushes[fault] = True
    with pytest.raises(UserError, match=f"The push to org/mine failed .* safe in {tmp_path}/run.* {again}") as caught:
        push_to_hub(config, run)
    assert caught.value.is_transient == is_transient and run.read().pushed_to is None
    pushes[fault] = False
    assert push_to_hub(config, run).pushed_to == "org/mine"
    assert pushes["files"]["adapter_model.safetensors"] == (folder / "adapter_model.safetensors").read_bytes()
