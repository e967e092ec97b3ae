"""What a user does with a run that was trained on images: score it, ask it, serve it and merge it."""

import base64
import io
import json
import re

import openai
import PIL.Image
import pytest
import torch
from peft import PeftModel

import fsdpqlora
from fsdpqlora.cli import main
from fsdpqlora.generation.generator import Generator
from fsdpqlora.generation.probe import probe_cache_mode
from fsdpqlora.generation.request import Request
from fsdpqlora.generation.scheduling.replica import Limits
from scripts.support.vision_model import CONFIGS
from tests.images import support
from tests.images.support import ROWS, chat
from tests.serving.support import serving
from tests.support import oracle, toys
from tests.support.shortcuts import model_for_training

NAMES = {"wide.png": "Boat", "other.png": "Net", "tall.png": "Mast"}
DEVICE = f"--device={toys.DEVICE}"


@pytest.fixture(scope="module")
def harbour(ranks, seeing, tmp_path_factory):
    """The folder of some pictures, their table, and a run that tells them apart by their pixels alone."""
    folder = support.write_pictures(tmp_path_factory.mktemp("harbour"))
    (folder / "rows.csv").write_text("image,question,answer\n" + "".join(f"{a},What?,{b}\n" for a, b in NAMES.items()))
    flags = {"model_name": seeing("qwen3_vl"), "dataset": folder / "rows.csv", "output_dir": folder / "run"}
    flags |= {"device": toys.DEVICE, "precision": "fp32", "rows_per_step": 3, "max_steps": 40, "lr": 5e-3}
    ranks.call(1, fsdpqlora.train, fsdpqlora.Config(**flags, max_image_tokens=8))
    return folder


def generate(config):
    with model_for_training(config) as (job, _, model, world):
        asked = (
            [(document.tokens, document.images) for document in job.data.training.documents()] if world.is_main else []
        )
        requests = [Request(tokens[:-4, 0].tolist(), 4, images=images) for tokens, images in asked]
        mode = probe_cache_mode(model.spec)
        # One at a time in short chunks, and then all at once.
        limits = [
            Limits(1, 512, 140 if model.spec.pretrained.hf_config.model_type == "gemma4" else 11),
            Limits(8, 2048, 1024),
        ]
        return [Generator(model, world, mode, each, []).generate(requests) for each in limits]


@pytest.mark.gpu_check
@pytest.mark.quick("gemma3")
@pytest.mark.parametrize("family", CONFIGS)
def test_answers_equal_those_of_peft_from_pixels(on_ranks, seeing, started, pictures, family):
    base, start = seeing(family), started(family)
    flags = {"model_name": base, "init_adapter": start, "dataset": toys.write_jsonl(pictures / "rows.jsonl", ROWS)}
    rounds = on_ranks(toys.TWO, generate, flags | {"train_type": "lora", "template_tokens": "none"})[1][0]
    model, processor = oracle.with_adapter(support.plain_model(base), start), support.processor_of(base)
    for index, row in enumerate(ROWS):
        inputs = support.processed(processor, *row.values(), pictures)
        inputs |= {
            name: inputs[name][:, :-4]
            for name in inputs
            if name.endswith(("input_ids", "type_ids")) or name == "attention_mask"
        }
        options = {"eos_token_id": -1, "output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
        expected = torch.cat(model.generate(**inputs, **options).logits).log_softmax(-1).max(-1)
        for completions in rounds:
            assert completions[index].tokens == expected.indices.tolist()
            assert completions[index].logprobs == pytest.approx(expected.values.tolist(), abs=2e-4)


def test_eval_scores_from_the_pictures_and_shows_them(harbour, as_json, tmp_path):
    assert as_json("eval", harbour / "run", dataset=harbour / "rows.csv", output_dir=tmp_path)["exact_match"] == 1
    assert [line["images"] for line in toys.read_jsonl(tmp_path / "answers.jsonl")] == [[name] for name in NAMES]
    thumbnails = re.findall(r'<img [^>]*src="data:image/jpeg;base64,([^"]+)', (tmp_path / "report.html").read_text())
    assert {PIL.Image.open(io.BytesIO(base64.b64decode(each))).size for each in thumbnails} == {(40, 24), (16, 32)}


def test_generate_takes_an_image_or_a_table(harbour, capsys, tmp_path):
    assert main(["generate", str(harbour / "run"), DEVICE, "--prompt=What?", f"--image={harbour}/other.png"]) == 0
    assert capsys.readouterr().out == "Net\n"
    table = [f"--dataset={harbour}/rows.csv", f"--output={tmp_path}/answers.jsonl"]
    assert main(["generate", str(harbour / "run"), DEVICE, *table]) == 0
    assert all(NAMES[line["image"]] == line["completion"] for line in toys.read_jsonl(tmp_path / "answers.jsonl"))
    assert main(["generate", str(harbour / "run"), DEVICE, "--prompt=What?", "--image=gone.png"]) == 2
    assert "gone.png cannot be read" in capsys.readouterr().err


def test_chat_takes_an_image(harbour, monkeypatch, capsys):
    monkeypatch.chdir(harbour)
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("/image gone.png\n/image wide.png\nWhat?\n/clear\n/image 'other.png'\nWhat?\n")
    )
    assert main(["chat", "run", DEVICE]) == 0
    printed = capsys.readouterr()
    assert printed.out == "Boat\nNet\n" and "gone.png cannot be read" in printed.err


@pytest.mark.slow
def test_python_takes_an_image(harbour):
    content = [{"type": "image", "image": PIL.Image.open(harbour / "other.png")}, {"type": "text", "text": "What?"}]
    with fsdpqlora.load(harbour / "run", device=toys.DEVICE) as model:
        assert model.generate([[{"role": "user", "content": content}]]) == ["Net"]


@pytest.mark.slow
def test_a_server_takes_data_urls_and_never_its_own_files(harbour, as_json, tmp_path):
    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        reply = server.client().chat.completions.create(
            model="run", temperature=0, messages=[{"role": "user", "content": content}]
        )
        return reply.choices[0].message.content

    with serving(harbour / "run") as server:
        assert ask(f"data:image/png;base64,{base64.b64encode((harbour / 'other.png').read_bytes()).decode()}") == "Net"
        for url in (f"{harbour}/other.png", f"file://{harbour}/other.png", f"{server.url}/models", "data:;base64,AAAA"):
            with pytest.raises(openai.BadRequestError, match=r"data URL|not an image"):
                ask(url)
        scored = as_json("eval", endpoint=server.url, dataset=harbour / "rows.csv", output_dir=tmp_path)
        assert scored["exact_match"] == 1


def answers_by(model, processor, harbour):
    for name in NAMES:
        inputs = support.processed(
            processor, *chat("@What?", images=[name]).values(), harbour, add_generation_prompt=True
        )
        new = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        yield processor.decode(new, skip_special_tokens=True)


def test_the_adapter_and_the_merge_see_in_transformers(harbour, seeing, tmp_path):
    adapted = PeftModel.from_pretrained(
        oracle.dequantized_model(support.plain_model(seeing("qwen3_vl"))), harbour / "run"
    )
    assert list(answers_by(adapted, support.processor_of(harbour / "run"), harbour)) == list(NAMES.values())
    assert main(["merge", str(harbour / "run"), f"--output_dir={tmp_path}/merged", "--dtype=fp32", DEVICE]) == 0
    merged, processor = support.plain_model(tmp_path / "merged"), support.processor_of(tmp_path / "merged")
    assert list(answers_by(merged, processor, harbour)) == list(NAMES.values())
    assert processor.image_processor.size["longest_edge"] == 8 * 8**2  # the run's cap, in pixels
    assert json.loads((harbour / "run/run.json").read_text())["image_tokens"] == 8


@pytest.mark.slow
def test_the_model_cards_code_runs(harbour, monkeypatch, capsys, tmp_path):
    code = re.search(r"```python\n(.*?)```", (harbour / "run/README.md").read_text(), re.S)[1]
    monkeypatch.chdir(harbour)
    exec(code.replace("picture.jpg", "other.png").replace("Your question", "What?"), {})
    assert capsys.readouterr().out.strip() == "Net"
