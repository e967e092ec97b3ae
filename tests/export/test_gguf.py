"""How `merge --gguf` drives llama.cpp, with stand-ins. `test_servers.py` uses the real one."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import fsdpqlora
from fsdpqlora.cli import main
from fsdpqlora.data.encode import Encoder
from fsdpqlora.export.modelfile import modelfile
from fsdpqlora.export.serving import reasoning_options
from scripts.checks.check_gguf import printed_command
from tests.support import toys
from tests.support.reading import said
from tests.support.templates import FOLDER, tokenizer_with

PROGRAMS = {
    "convert_hf_to_gguf.py": """
if "--print-supported-models" in sys.argv:
    sys.exit(print("  - " + os.environ.get("KNOWS", "LlamaForCausalLM"), file=sys.stderr))
if "--mmproj" in sys.argv:
    if "BLIND" in os.environ:
        sys.exit("no such tower")
    shutil.copytree(sys.argv[1], os.environ["SEEN"])
    sys.exit(Path(sys.argv[4]).touch())
model, _, file, _, kind, _ = sys.argv[1:]
assert (Path(model) / "model.safetensors").exists()
if "HANGS" in os.environ:
    Path(os.environ["HANGS"]).symlink_to(str(os.getpid()))
    signal.pause()
tokenizer, template = ((Path(model) / name).read_text() for name in ("tokenizer.json", "chat_template.jinja"))
Path(file).write_text(json.dumps({"kinds": [kind], "tokenizer": tokenizer, "template": template}))
""",
    "convert_lora_to_gguf.py": """
import struct
adapter, _, base, _, file, _, kind = sys.argv[1:]
if "HANGS" in os.environ:
    Path(os.environ["HANGS"]).symlink_to(str(os.getpid()))
    signal.pause()
weights = (Path(adapter) / "adapter_model.safetensors").read_bytes()
tensors = weights.count(b"data_offsets") - ("SKIPS" in os.environ)
Path(file).write_bytes(struct.pack("<4sIQ", b"GGUF", 3, tensors) + weights)
""",
    "build/bin/llama-quantize": """
if sys.argv[1] == "--help":
    print("allowed quantization types\\n  15  or  Q4_K_M  :  4.58G\\n  24  or  IQ1_S   :  1.56 bpw")
    sys.exit(1)
if "FULL" in os.environ:
    sys.exit("no space left")
content = json.loads(Path(sys.argv[1]).read_text())
Path(sys.argv[2]).write_text(json.dumps(content | {"kinds": [*content["kinds"], sys.argv[3]]}))
""",
    "build/bin/llama-tokenize": """
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_str(json.loads(Path(sys.argv[2]).read_text())["tokenizer"])
text = sys.stdin.buffer.read().decode().replace(os.environ.get("MISREADS", "\\0"), "?")
print(tokenizer.encode(text, add_special_tokens=False).ids)
""",
}


@pytest.fixture
def llama_cpp(tmp_path, monkeypatch):
    for name, code in PROGRAMS.items():
        path = tmp_path / "llama.cpp" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!{sys.executable}\nimport json, os, shutil, signal, sys\nfrom pathlib import Path\n{code}")
        path.chmod(0o755)
    monkeypatch.setenv("LLAMA_CPP_DIR", str(tmp_path / "llama.cpp"))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path / "llama.cpp"


@pytest.fixture(scope="module")
def run(ranks, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    data = toys.write_jsonl(folder / "rows.jsonl", [{"messages": said("q", "a")}])
    flags = {"output_dir": folder / "my run", "device": toys.DEVICE, "precision": "fp32"}
    ranks.call(1, fsdpqlora.train, fsdpqlora.Config(model_name=llama, dataset=data, **flags))
    return folder / "my run"


@pytest.fixture
def merge(run, tmp_path, capsys):
    def merged(kind, *flags):
        status = main(["merge", str(run), f"--gguf={kind}", f"--output_dir={tmp_path}/out", "--device=cpu", *flags])
        left = sorted(path.name for path in tmp_path.glob("out/*") if path.name != ".merged.json")
        return SimpleNamespace(status=status, left=left, said="".join(capsys.readouterr()))

    return merged


def test_one_file_and_a_modelfile_are_left(llama_cpp, merge, tmp_path, monkeypatch):
    done = merge("Q4_k_m")
    assert (done.status, done.left) == (0, ["Modelfile", "my-run-Q4_K_M.gguf"]) and "gives the run's" in done.said
    assert json.loads((tmp_path / "out" / done.left[1]).read_text())["kinds"] == ["f32", "Q4_K_M"]
    text = (tmp_path / "out/Modelfile").read_text()
    assert text.startswith("FROM ./my-run-Q4_K_M.gguf\n") and text.endswith('PARAMETER stop "</s>"\n')
    assert "{{ else }}### User:\n" in text and "\nPARSER passthrough\n" in text
    assert printed_command(done.said, "ollama run") == "ollama run my-run" and "tool" not in done.said

    monkeypatch.setenv("FULL", "1")
    assert merge("q4_k_m", "--overwrite").left == done.left  # a failure keeps the earlier file
    monkeypatch.setenv("MISREADS", "é")
    again = merge("q8_0", "--overwrite")
    assert again.left == ["Modelfile", "my-run-Q8_0.gguf"] and "warning: llama.cpp reads a sample as" in again.said


@pytest.mark.parametrize(
    ("kind", "lacking", "environment", "cause"),
    [
        ("q4_k_m", "convert_hf_to_gguf.py", {}, "git clone"),
        ("q4_k_m", "build/bin/llama-quantize", {}, "conda install"),
        ("q4_km", None, {}, "Did you mean q4_k_m"),
        ("iq1_s", None, {}, "importance matrix"),
        ("q4_k_m", None, {"KNOWS": "Other"}, "does not know LlamaForCausalLM"),
        ("q4_k_m", None, {"FULL": "1"}, "llama-quantize failed with status 1: no space left"),
        ("q4_k_m", None, {"MISREADS": "</s>"}, "does not read </s> as the run did"),
    ],
)
def test_what_is_wrong_is_named_and_nothing_is_left(llama_cpp, merge, monkeypatch, kind, lacking, environment, cause):
    if lacking:
        (llama_cpp / lacking).unlink()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    done = merge(kind)
    assert (done.status, done.left) == (2, []) and cause in done.said
    assert ("Converting" in done.said) == bool(environment.keys() & {"FULL", "MISREADS"})


def test_the_disk_must_hold_the_model_twice(llama_cpp, merge, run, monkeypatch):
    assert main(["merge", str(run), "--device=cpu"]) == 0
    size = Path(f"{run}-merged/model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1.5 * size))
    done = merge("q4_k_m")
    assert done.status == 2 and "on another disk" in done.said and "Converting" not in done.said


@pytest.mark.slow
def test_an_edited_modelfile_stays_and_the_new_one_is_printed(llama_cpp, merge, tmp_path):
    merge("q8_0")
    path = tmp_path / "out/Modelfile"
    written = path.read_text()
    path.write_text(edited := f"{written}PARAMETER temperature 0\n")
    for _ in range(2):
        done = merge("q8_0", "--overwrite")
        assert (done.status, path.read_text()) == (0, edited) and "has been edited" in done.said
        assert printed_command(done.said, "ollama create").endswith("/Modelfile.new")
        assert path.with_suffix(".new").read_text() == written
    path.with_suffix(".new").replace(path)
    assert merge("q8_0", "--overwrite").left == ["Modelfile", "my-run-Q8_0.gguf"]


def test_an_edit_is_found_in_a_merge_that_listed_no_checksums(llama_cpp, merge, tmp_path):
    def list_names_only():
        (tmp_path / "out/.merged.json").write_text(json.dumps({"files": left}))

    left = merge("q8_0").left
    list_names_only()
    assert merge("q8_0", "--overwrite").left == left
    list_names_only()
    os.utime(tmp_path / "out/.merged.json", (0, 0))
    (tmp_path / "out/Modelfile").write_text("mine")
    assert "Modelfile.new" in merge("q8_0", "--overwrite").left
    assert (tmp_path / "out/Modelfile").read_text() == "mine"


def test_an_edited_file_that_loaders_read_is_not_overwritten(run, tmp_path, capsys):
    command = ["merge", str(run), f"--output_dir={tmp_path}", "--device=cpu", "--overwrite"]
    assert main(command) == 0
    (tmp_path / "README.md").write_text("mine")
    assert (main(command), (tmp_path / "README.md").read_text()) == (0, "mine")
    (tmp_path / "chat_template.jinja").write_text("mine")
    assert (main(command), (tmp_path / "chat_template.jinja").read_text()) == (2, "mine")
    assert "chat_template.jinja in" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_a_merge_holds_its_folder_and_its_converter_ends_with_it(llama_cpp, merge, run, tmp_path, number, status):
    mark = tmp_path / "converter"
    command = [sys.executable, "-m", "fsdpqlora", "merge", run, "--gguf=q8_0", f"--output_dir={tmp_path}/out"]
    with subprocess.Popen([*command, "--device=cpu"], env=os.environ | {"HANGS": str(mark)}) as first:
        try:
            while not mark.is_symlink():
                assert first.poll() is None
                time.sleep(0.1)
            converter = psutil.Process(int(os.readlink(mark)))
            second = merge("q8_0", "--overwrite")
            assert second.status == 2 and "Another merge is writing" in second.said
            assert (tmp_path / "out/.merging/my-run/model.safetensors").exists()
        finally:
            first.send_signal(number)
    assert first.returncode == status
    with suppress(psutil.NoSuchProcess):
        while converter.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    assert number == signal.SIGKILL or not os.listdir(tmp_path / "out")
    assert merge("q8_0").left == ["Modelfile", "my-run-Q8_0.gguf"]


def test_an_escape_character_in_a_printed_command_stays_text(llama_cpp, merge, tmp_path):
    folder = tmp_path / "it's\x1b[2J\n"
    done = merge("q8_0", f"--output_dir={folder}")
    assert "\x1b" not in done.said
    for start, name in (("llama-server -m", "my-run-Q8_0.gguf"), ("ollama create my-run -f", "Modelfile")):
        word = printed_command(done.said, start).removeprefix(start)
        assert subprocess.check_output(["/bin/bash", "-c", f"printf %s {word}"]).decode() == str(folder / name)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "2+2=", "completion": "4"}, "q"),
        ({"text": "2+2=4"}, "q"),
        (
            {"instruction": "2+2", "input": "", "output": "4"},
            "Below is an instruction that describes a task. Write a response that appropriately completes the "
            "request.\n\n### Instruction:\nq\n\n### Response:",
        ),
    ],
    ids=["raw", "text", "alpaca"],
)
@pytest.mark.quick("text")
def test_a_base_without_a_template_gets_no_headings_that_it_never_saw(train, request, tmp_path, row, prompt):
    base = toys.write_model(tmp_path / "base", max_position_embeddings=256)
    folder = train(model_name=base, dataset=toys.write_jsonl(tmp_path / "rows.jsonl", [row]), **toys.ONE_STEP).folder
    request.getfixturevalue("llama_cpp")
    assert main(["merge", str(folder), "--gguf=q8_0", "--device=cpu"]) == 0
    text = Path(f"{folder}-gguf/Modelfile").read_text()
    assert "### User" not in text and all(part in text for part in prompt.split("\nq\n") if part != "q")
    template = json.loads(Path(f"{folder}-gguf/{folder.name}-Q8_0.gguf").read_text())["template"]
    asked = toys.byte_tokenizer().apply_chat_template(
        said("q"), chat_template=template, add_generation_prompt=True, tokenize=False
    )
    assert asked == f"<s>{prompt}"


def shipped(name, thinks):
    """The template as a run saves it, whose answers had reasoning or had none."""
    tokenizer = tokenizer_with(name)
    tokenizer.bos_token = "<bos>" if name.startswith("gemma4") else tokenizer.bos_token
    template = Encoder(fsdpqlora.Config(), tokenizer, 0, 0).template
    tokenizer.chat_template = template.with_defaults(template.mode(thinks))
    return Encoder(fsdpqlora.Config(), tokenizer, 0, 0).template


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "gemma4_v10", "nemotron_3_nano"])
def test_llama_server_is_told_the_trained_mode(name):
    assert reasoning_options(shipped(name, thinks=False)) == ["--reasoning", "off"]
    assert reasoning_options(shipped(name, thinks=True)) == ["--reasoning", "on"]


def test_ollama_is_offered_only_where_its_own_renderer_gives_the_trained_prompt():
    def written(architecture, name, thinks=False):
        return modelfile("m.gguf", architecture, shipped(name, thinks), "<s>", [])

    assert written("NemotronHForCausalLM", "nemotron_3_nano") is None
    assert written("Gemma4ForConditionalGeneration", "qwen3") is None
    gemma = written("Gemma4ForConditionalGeneration", "gemma4_v10")
    assert gemma.run_options == ["--think=false"] and "\nRENDERER gemma4-" in gemma.text
    assert written("Gemma4ForConditionalGeneration", "gemma4_v10", thinks=True).run_options == []
    assert "PARSER" not in written("GptOssForCausalLM", "gptoss").text


def test_tool_calls_are_left_to_llama_server(train, request, tmp_path, capsys):
    template = FOLDER / "qwen3.jinja"
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"messages": said("q", "a")}])
    folder = train(dataset=data, chat_template=template, **toys.ONE_STEP).folder
    request.getfixturevalue("llama_cpp")
    assert main(["merge", str(folder), "--gguf=q8_0", "--device=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "For tool calls, use llama-server" in printed
    assert printed_command(printed, "llama-server").endswith(".gguf --reasoning off")
