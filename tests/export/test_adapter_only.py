"""What `merge --adapter_only` writes and refuses, with a stand-in for llama.cpp's converter."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch

from fsdpqlora.cli import main
from scripts.checks.check_gguf import printed_command
from tests.export import test_gguf
from tests.support import toys
from tests.support.reading import said

llama_cpp = test_gguf.llama_cpp
run = test_gguf.run
WRITTEN = ["chat_template.jinja", "my-run-F16-LoRA.gguf"]


@pytest.fixture
def export(tmp_path, capsys, request):
    def exported(folder, *flags, kind="f16"):
        request.getfixturevalue("llama_cpp")  # only now, as it empties the PATH
        kinds = [f"--gguf={kind}"] if kind else []
        status = main(["merge", str(folder), "--adapter_only", f"--output_dir={tmp_path}/out", *kinds, *flags])
        left = sorted(path.name for path in tmp_path.glob("out/*") if path.name != ".merged.json")
        return SimpleNamespace(status=status, left=left, said="".join(capsys.readouterr()))

    return exported


def test_the_adapter_is_written_without_the_weights_of_its_base(run, llama, export, tmp_path, monkeypatch):
    base = shutil.copytree(llama, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    done = export(run, f"--model_name={base}")
    assert (done.status, done.left) == (0, WRITTEN) and f"Replace BASE.gguf with a GGUF file of {base}" in done.said
    assert printed_command(done.said, "llama-server") == (
        f"llama-server -m BASE.gguf --lora {tmp_path}/out/{WRITTEN[1]} --chat-template-file {tmp_path}/out/{WRITTEN[0]}"
        " --override-kv tokenizer.ggml.eos_token_id=int:1,tokenizer.ggml.bos_token_id=int:0,"
        "tokenizer.ggml.add_bos_token=bool:true"
    )
    assert "--overwrite" in export(run).said
    monkeypatch.setenv("SKIPS", "1")
    again = export(run, "--overwrite", kind="f32")
    assert (again.status, again.left) == (2, WRITTEN) and "kept only 27 of the adapter's 28 tensors" in again.said


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        (None, [], "needs --gguf"),
        ("q4_k_m", [], "takes f32, f16, bf16, q8_0"),
        ("f16", ["--quantize=nf4"], "no use for --quantize"),
        ("f16", ["--base=original", "--dtype=bf16"], "no use for --base or --dtype"),
        ("f16", ["--weight_cache=false", "--device=cpu"], "no use for --weight_cache or --device"),
    ],
)
def test_a_flag_without_effect_is_refused(run, export, kind, flags, cause):
    done = export(run, *flags, kind=kind)
    assert (done.status, done.left) == (2, []) and cause in done.said


def test_a_missing_converter_is_named(run, llama_cpp, export):
    (llama_cpp / "convert_lora_to_gguf.py").unlink()
    done = export(run)
    assert done.status == 2 and "convert_lora_to_gguf.py" in done.said and "git clone" in done.said


def test_a_base_of_another_shape_is_refused(run, llama, export, tmp_path):
    config = json.loads((llama / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    done = export(run, f"--model_name={tmp_path}")
    assert (done.status, done.left) == (2, []) and "does not fit" in done.said


def with_base(family, **settings):
    return lambda path: {"model_name": toys.write_model(path / "base", family, **settings)}


def with_tokenizer(change):
    def flags(path):
        tokenizer = toys.byte_tokenizer()
        change(tokenizer)
        tokenizer.save_pretrained(path / "tokenizer")
        base = toys.write_model(path / "base", vocab_size=toys.VOCABULARY + 2)
        return {"model_name": base, "tokenizer_name": path / "tokenizer"}

    return flags


LATENT_MOE = toys.NEMOTRON_H | {"moe_latent_size": 32}
REFUSED = {
    "full": (lambda path: {"train_type": "full"}, "full trains whole layers"),
    "llama pro": (lambda path: {"train_type": "bnb_llama_pro", "expansion_rate": 0.5}, "trains whole layers"),
    "dora": (lambda path: {"train_type": "bnb_dora"}, "has no DoRA"),
    "hqq": (lambda path: {"train_type": "hqq_lora"}, "HQQ's weights"),
    "tokens": (lambda path: {"add_tokens": "<new>"}, "the embeddings of <new>"),
    "tokenizer": (with_tokenizer(lambda tokenizer: tokenizer.add_tokens(["<new>"])), "is not the base model's"),
    "experts": (with_base("qwen3_moe", **toys.EXPERTS), "or train with --expert_lora_rank 0"),
    "architecture": (with_base("gpt_neox", num_key_value_heads=...), "the model_type gpt_neox"),
    "layers": (
        lambda path: with_base("nemotron_h", **LATENT_MOE)(path) | {"expert_lora_rank": 0},
        "on fc1_latent_proj, fc2_latent_proj",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_a_run_that_cannot_be_served_whole_is_refused(train, export, tmp_path, case):
    flags, cause = REFUSED[case]
    done = export(train(max_steps=1, **flags(tmp_path)).folder)
    assert (done.status, done.left) == (2, []) and cause in done.said and "Leave out --adapter_only" in done.said


@pytest.mark.slow
def test_a_tokenizer_that_only_brings_a_template_is_accepted(train, export, tmp_path):
    def give_a_template(tokenizer):
        tokenizer.chat_template = "{% for message in messages %}[{{ message.content }}]</s>{% endfor %}"

    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"messages": said("q", "a")}])
    done = export(train(dataset=data, **toys.ONE_STEP, **with_tokenizer(give_a_template)(tmp_path)).folder)
    assert done.status == 0 and "[{{ message.content }}]" in (tmp_path / "out/chat_template.jinja").read_text()


@pytest.mark.slow
def test_an_end_token_that_the_server_would_show_is_named(train, export, tmp_path):
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": "a"}])
    done = export(train(dataset=data, eos_token="#", **toys.ONE_STEP).folder)
    assert "eos_token_id=int:4," in done.said and "Answers may end with the text '#'" in done.said


@pytest.mark.slow
def test_a_checkpoint_and_the_best_result_are_written_beside_the_run(train, rows_file, request):
    flags = {"max_steps": 3, "save_steps": 1, "eval_steps": 1, "eval_dataset": rows_file}
    folder = train(**toys.ONE_STEP | flags).folder
    request.getfixturevalue("llama_cpp")
    checkpoint = min(path.parent for path in folder.glob("checkpoint*/**/run.json"))
    written = {}
    for each in (folder, folder / "best", checkpoint):
        assert main(["merge", str(each), "--gguf=f32", "--adapter_only"]) == 0
        (file,) = Path(f"{folder}{'' if each == folder else f'-{each.name}'}-lora-gguf").glob("*.gguf")
        written[each] = safetensors.torch.load(file.read_bytes()[16:])
    for each in (folder, folder / "best"):
        saved = safetensors.torch.load_file(each / "adapter_model.safetensors")
        assert all(written[each][key].equal(saved[key]) for key in saved)
    assert written[checkpoint].keys() == saved.keys()
    assert not any(written[checkpoint][key].equal(written[folder][key]) for key in saved)


@pytest.mark.slow
def test_sigterm_leaves_no_file(llama_cpp, run, tmp_path):
    mark = tmp_path / "converter"
    flags = ["--gguf=f16", "--adapter_only", f"--output_dir={tmp_path}/out"]
    command = [sys.executable, "-m", "fsdpqlora", "merge", run, *flags]
    with subprocess.Popen(command, env=os.environ | {"HANGS": str(mark)}) as merge:
        try:
            while not mark.is_symlink():
                assert merge.poll() is None
                time.sleep(0.1)
        finally:
            merge.send_signal(signal.SIGTERM)
    assert merge.returncode == 75 and not os.listdir(tmp_path / "out")
