"""`merge`, `generate` and the model card."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsdpqlora import cli
from fsdpqlora.cli import main
from fsdpqlora.export.model_card import public_card
from fsdpqlora.export.redact import public_copy
from fsdpqlora.runs.record import read_record
from tests.support import hub, oracle, toys
from tests.support.toys import ONE_STEP

MODELS = {
    "tied": {"tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2", "intermediate_size": ..., "num_key_value_heads": ...},
    "mixture": {"model_type": "mixtral", "num_local_experts": 3},
}
ANSWERS = {"cat": "Meow.", "dog": "Woof!"}


def command(*arguments):
    return main([*map(str, arguments), f"--device={toys.DEVICE}"])


@pytest.mark.parametrize(
    ("model", "flags", "part"),
    [
        (None, {"train_type": "qlora", "add_tokens": "<a>"}, ""),
        ("tied", {"train_type": "qlora", "add_tokens": "<a>"}, "checkpoints/step-2"),
        (None, {"train_type": "hqq_dora", "n_bits": 3}, "checkpoints/step-2"),
        ("tied", {"train_type": "hqq_dora"}, ""),
        (None, {"train_type": "bnb_llama_pro", "add_tokens": "<a>"}, ""),
        ("tied", {"train_type": "hqq_llama_pro", "add_tokens": "<a>"}, "checkpoints/step-2"),
        ("tied", {"train_type": "full", "add_tokens": "<a>"}, "checkpoints/step-2"),
        (None, {"train_type": "full", "eval_steps": 1}, "best"),
        ("gpt2", {"train_type": "bnb_dora"}, ""),
        ("gpt2", {"train_type": "lora"}, ""),
        ("mixture", {"train_type": "qlora"}, ""),
    ],
    ids=str,
)
@pytest.mark.quick("tied-{'train_type': 'full', 'add_tokens': '<a>'}-checkpoints/step-2")
def test_the_merged_model_gives_the_runs_loss(train, llama, rows, tmp_path, model, flags, part):
    base = toys.write_model(tmp_path / "base", **MODELS[model]) if model else llama
    rows = [
        {name: [*values, 258][-128:] if "add_tokens" in flags else values for name, values in row.items()}
        for row in rows
    ]
    data = toys.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(toys.TWO, model_name=base, dataset=data, eval_dataset=data, lr=3e-3, batch_size=6, max_steps=2, **flags)
    assert run.evaluations[-1] < run.evaluations[0] - 0.01
    assert command("merge", run.folder / part, "--output_dir", tmp_path / "merged") == 0
    oracle.assert_loss(oracle.plain_model(tmp_path / "merged"), rows, run.evaluations[-1])
    assert len(AutoTokenizer.from_pretrained(tmp_path / "merged")) == 258 + ("add_tokens" in flags)


def test_merging_into_the_original_equals_peft_and_nothing_is_replaced_unasked(train, llama, tmp_path, capsys):
    base, merged = shutil.copytree(llama, tmp_path / "base"), tmp_path / "merged"
    run = train(model_name=base, max_steps=1, lr=1e-2)
    base.rename(tmp_path / "moved")
    other = toys.write_model(tmp_path / "other", initializer_range=0.1)
    merge = ["merge", run.folder, "--model_name", tmp_path / "moved", "--output_dir", merged]
    assert command(*merge) == 0
    for arguments, message in (
        (merge, "--overwrite"),
        ([*merge, "--overwrite", "--output_dir", run.folder], "is not empty"),
        (["merge", run.folder, "--output_dir", tmp_path / "new"], "Pass --model_name"),
        ([*merge, "--overwrite", "--model_name", other], "does not have the weights"),
        (["merge", llama, "--output_dir", tmp_path / "new"], "has no run.json"),
        (["generate", "--prompt", "a"], "needs RUN_DIR"),
    ):
        assert (command(*arguments), message in capsys.readouterr().err) == (2, True)
    (merged / "mine.gguf").touch()
    assert command(*merge, "--overwrite", "--base=original", "--dtype=bf16") == 0
    assert (merged / "mine.gguf").exists()
    expected = oracle.with_adapter(oracle.plain_model(llama), run.folder).merge_and_unload().to("cpu", torch.bfloat16)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged).state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        (("prompt", "completion"), {"train_type": "hqq_dora"}),
        (
            ("instruction", "output"),
            {"train_type": "bnb_llama_pro", "lr": 3e-3, "adam_epsilon": 1e-5, "wd": 0.1, "context_length": 256},
        ),
        (("question", "answer"), {"add_tokens": "<end>", "chat_template": "own.jinja"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_two_answers_come_back_and_end(train, tmp_path, capsys, monkeypatch, columns, flags):
    monkeypatch.chdir(tmp_path)
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    (tmp_path / "own.jinja").write_text(template)
    data = toys.write_jsonl(
        tmp_path / "rows.jsonl", [dict(zip(columns, pair, strict=True)) for pair in ANSWERS.items()]
    )
    base = toys.write_model(tmp_path / "base", max_position_embeddings=256)
    run = train(model_name=base, dataset=data, batch_size=2, max_steps=50, **{"lr": 1e-2} | flags)
    (tmp_path / "own.jinja").unlink()

    def ask(*arguments):
        assert command("generate", run.folder, "--max_new_tokens=9", *arguments) == 0
        return capsys.readouterr().out

    for question, answer in ANSWERS.items():
        assert json.loads(ask("--prompt", question, "--json")) == {"text": answer, "stopped": True}
    assert ask("--prompt=cat") == "Meow.\n"
    # Without a seed, the sample is sometimes the end token alone, as the greedy answer is.
    sampled = ask("--prompt=cat", "--before", "--temperature=5", "--seed=1")
    assert "Meow" not in ask("--prompt=cat", "--before") != sampled
    assert json.loads(ask("--prompt=cat", "--json", "--max_new_tokens=2")) == {"text": "Me", "stopped": False}
    if "chat_template" in flags:
        assert command("merge", run.folder, "--output_dir=merged") == 0
        tokenizer = AutoTokenizer.from_pretrained("merged")
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": "dog"}], add_generation_prompt=True, return_tensors="pt"
        )
        output = oracle.plain_model("merged").generate(**prompt.to(toys.DEVICE), max_new_tokens=20)
        assert tokenizer.decode(output[0]) == "u:dog<end>a:Woof!<end>"


@pytest.mark.parametrize("flags", [{"train_type": "lora", "add_tokens": "<a>"}, {"train_type": "full"}], ids=str)
def test_the_cards_code_loads_the_result(train, rows, rows_file, flags):
    run = train(max_steps=1, lr=1e-3, eval_dataset=rows_file, **flags)
    card = (run.folder / "README.md").read_text()
    oracle.assert_loss(model_by_card(card), rows, run.evaluations[-1])
    assert f"| Evaluation loss | {run.evaluations[-1]:.5g} |" in card


@pytest.mark.slow
def test_the_cards_code_leaves_in_16_bits_what_the_run_did(train, tmp_path):
    base = toys.write_model(tmp_path / "base", "qwen3_5_text", **toys.QWEN_3_5, **toys.BNB_CPU_SIZES)
    run = train(model_name=base, max_steps=1)
    mixer = model_by_card((run.folder / "README.md").read_text()).get_decoder().layers[0].linear_attn
    kinds = [type(linear.base_layer).__name__ for linear in (mixer.in_proj_a, mixer.in_proj_b, mixer.in_proj_z)]
    assert kinds == ["Linear", "Linear", "Linear4bit"]


@pytest.mark.slow
def test_routers_stay_in_16_bits_whatever_the_experts_are_called(train, tmp_path):
    sizes = toys.BNB_CPU_SIZES | {"num_attention_heads": ..., "kv_channels": 32, "num_local_experts": 3}
    run = train(model_name=toys.write_model(tmp_path / "base", "jetmoe", **sizes), max_steps=1)
    layer = model_by_card((run.folder / "README.md").read_text()).get_decoder().layers[0]
    linears = (layer.mlp.router.layer, layer.self_attention.experts.router.layer, layer.self_attention.kv_proj)
    assert [type(linear.base_layer).__name__ for linear in linears] == ["Linear", "Linear", "Linear4bit"]


def follow_commands(card):
    lines = re.search("```sh\n(.*?)```", card, re.S)[1].splitlines()
    assert [command(*shlex.split(line)[1:]) for line in lines] == [0, 0]


def model_by_card(card):
    exec(re.search("```python\n(.*?)```", card, re.S)[1], loaded := {})
    return loaded["model"].to(toys.DEVICE).eval()


@pytest.mark.parametrize("train_type", ["hqq_lora", "bnb_llama_pro", "full"])
@pytest.mark.slow
def test_a_pushed_cards_commands_fetch_the_run(train, llama, rows, rows_file, tmp_path, monkeypatch, train_type):
    run = train(train_type=train_type, max_steps=1, lr=1e-3, eval_dataset=rows_file)
    record = read_record(run.folder)
    with public_copy(run.folder, record, public_card(run.folder, record, "org/toy")) as copy:
        pushed = shutil.copytree(copy, tmp_path / "pushed")
    shutil.copytree(llama, tmp_path / llama.name)  # a base that was a folder is looked for under its name
    shutil.rmtree(run.folder)
    monkeypatch.chdir(tmp_path)
    with hub.serve(pushed) as (address, _), hub.client_of(address, tmp_path / "cache"):
        follow_commands((pushed / "README.md").read_text())
    oracle.assert_loss(oracle.plain_model("merged"), rows, run.record["eval_loss"])


def test_what_is_no_run_or_has_no_room_is_refused_before_its_download(llama, tmp_path, monkeypatch, capsys):
    def refusal(name):
        assert command("generate", name, "--prompt=a") == 2
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    pushed = shutil.copytree(llama, tmp_path / "mine/pushed")
    with hub.serve(llama) as (address, downloaded), hub.client_of(address, tmp_path / "cache"):
        assert "has no run.json" in refusal("org/toy")
        assert "nor a run on the" in refusal("org/none")
        assert all("is not a folder. Pass" in refusal(name) for name in ("mine/typo", "output/demo"))
    assert not downloaded
    (pushed / "run.json").write_text("{}")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with hub.serve(pushed) as (address, downloaded), hub.client_of(address, tmp_path / "other cache"):
        assert "set HF_HOME" in refusal("org/toy")
    assert downloaded == ["run.json"]


@pytest.mark.parametrize(("model", "train_type"), [("mixture", "qlora"), ("own", "hqq_lora"), ("own", "lora")])
@pytest.mark.slow
def test_the_card_of_an_unusual_model_gives_the_runs_loss(
    train, rows, rows_file, tmp_path, monkeypatch, model, train_type
):
    monkeypatch.chdir(tmp_path)
    base = toys.write_model(tmp_path / "base", **MODELS.get(model, {}))
    if is_own := model == "own":
        toys.give_own_code(base)
    flags = {"train_type": train_type, "trust_remote_code": is_own, "eval_dataset": rows_file}
    run = train(model_name=base, max_steps=1, lr=1e-3, **flags)
    follow_commands(card := (run.folder / "README.md").read_text())
    oracle.assert_loss(model_by_card(card), rows, run.evaluations[-1])
    assert card.count("trust_remote_code=True") == 2 * is_own, "this process may know the code by now"


@pytest.mark.skipif(toys.DEVICE != "cpu", reason="a GPU's formats depend on the card")
def test_merge_writes_the_runs_compute_dtype_unless_told_another(train, tmp_path):
    run = train(precision="bf16_autocast", dataset="dummy", context_length=4, **ONE_STEP)
    for flags, dtype in (([], torch.bfloat16), (["--dtype=float16"], torch.float16)):
        assert cli.main(["merge", str(run.folder), f"--output_dir={tmp_path}/{dtype}", *flags]) == 0
        assert {each.dtype for each in load_file(tmp_path / f"{dtype}/model.safetensors").values()} == {dtype}


def test_code_in_a_runs_folder_runs_only_when_trusted(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # for its undoing: transformers adds that cache to the path
    folder = train(**ONE_STEP).folder
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\nclass OwnTokenizer(PreTrainedTokenizerFast):\n    pass\n"
    )
    path = folder / "tokenizer_config.json"
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    for command in (["merge", f"--output_dir={tmp_path}/merged"], ["generate", "--prompt=a", "--max_new_tokens=1"]):
        command += [str(folder), f"--device={toys.DEVICE}"]
        assert (cli.main(command), "--trust_remote_code" in capsys.readouterr().err) == (2, True)
        assert cli.main([*command, "--trust_remote_code"]) == 0
