"""How `merge --gguf` drives llama.cpp, with stand-ins. `scripts/checks/check_gguf.py` uses the real one."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import fsdpqlora
from fsdpqlora.cli import main
from fsdpqlora.data.encode import Encoder
from fsdpqlora.export.modelfile import modelfile
from tests.data.test_columns import said
from tests.support import toys
from tests.support.templates import served, tokenizer_with

PROGRAMS = {
    "convert_hf_to_gguf.py": """
if "--print-supported-models" in sys.argv:
    sys.exit(print("  - " + os.environ.get("KNOWS", "LlamaForCausalLM"), file=sys.stderr))
model, _, file, _, kind, _ = sys.argv[1:]
assert (Path(model) / "model.safetensors").exists()
Path(file).write_text(json.dumps({"kinds": [kind], "tokenizer": (Path(model) / "tokenizer.json").read_text()}))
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
        path.write_text(f"#!{sys.executable}\nimport json, os, sys\nfrom pathlib import Path\n{code}")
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
    assert as_ollama_asks(text, said("q")) == "### User:\nq\n\n### Assistant:\n"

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


def as_ollama_asks(text, messages, system=None):
    """Reads the few constructs of Go's templates that a Modelfile of ours has."""
    source = text.split('"""')[1]
    with_system, without, _, _, answer, _, end = re.split(r"\{\{ (?:else|end|range).*?}}", source)
    prompt = with_system.removeprefix("{{ if .System }}").replace("{{ .System }}", system) if system else without
    for message in messages:
        prompt += (
            answer.replace("{{ .Content }}", message["content"])
            if message["role"] == "assistant"
            else message["content"]
        )
    return re.sub(r'\{\{ (".*?") }}', lambda quoted: json.loads(quoted[1]), prompt + end)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "gptoss", "lfm2"])
def test_the_modelfiles_template_writes_a_servers_prompts(name):
    tokenizer = tokenizer_with(name)
    text = modelfile("m.gguf", Encoder(fsdpqlora.Config(), tokenizer, 0, 0).template, "<s>", [])
    for system in (None, "Be brief."):
        for messages in (said("q"), said(*"qarbs")):
            whole = ([{"role": "system", "content": system}] if system else []) + messages
            expected = tokenizer.decode(served(tokenizer, whole)).removeprefix("<s>")
            assert as_ollama_asks(text, messages, system) == expected
