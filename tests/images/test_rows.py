"""Every shape of a row with images gives the tokens of the model's own processor, and bad input is named."""

import base64
import csv
import io
import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import PIL.Image
import pytest

from fsdpqlora.cli import main
from fsdpqlora.data.images.pixels import decode, portable_url
from scripts.support.vision_model import CONFIGS, write_noise
from tests.images import support
from tests.images.support import ROWS, chat
from tests.support import toys
from tests.support.commands import as_flags
from tests.support.reading import said

ASKED = chat("@Which boat?", "The red one.", images=["wide.png"])
TABLE = {"question": "Which boat?", "answer": "The red one."}


def with_part(part):
    return {"messages": said([part, {"type": "text", "text": "Which boat?"}], "The red one.")}


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


SHAPES = {
    "TRL": lambda _: ASKED,
    "TRL, unmarked": lambda _: {"messages": said(*TABLE.values()), "images": ["wide.png"]},
    "TRL, prompt and completion": lambda _: {
        "prompt": ASKED["messages"][:1],
        "completion": ASKED["messages"][1:],
        "image": "wide.png",
    },
    "Unsloth": lambda _: with_part({"type": "image", "image": "wide.png"}),
    "LlamaFactory": lambda _: {"messages": said("<image>Which boat?", "The red one."), "images": ["wide.png"]},
    "LLaVA": lambda _: {
        "conversations": [{"from": "human", "value": "<image>\nWhich boat?"}, {"from": "gpt", "value": "The red one."}],
        "image": "wide.png",
    },
    "Qwen-VL": lambda _: {"query": "<img>wide.png</img>Which boat?", "response": "The red one."},
    "OpenAI": lambda file: with_part({"type": "image_url", "image_url": {"url": data_url(file)}}),
    "a table": lambda _: TABLE | {"image": "wide.png"},
    "another name": lambda _: TABLE | {"Photo": " ./wide.png "},
    "spaces in the name": lambda file: (
        TABLE | {"photo": shutil.copy(file, file.with_name("a boat off the old pier.PNG")).name}
    ),
    "an absolute path": lambda file: TABLE | {"file_name": str(file)},
    "a Windows path": lambda _: TABLE | {"image": "..\\data\\wide.png"},
    "with its origin": lambda _: TABLE | {"image": "wide.png", "image_url": "https://example.com/wide.png"},
    "a data URL": lambda file: TABLE | {"image": data_url(file)},
    "base64": lambda file: TABLE | {"image": data_url(file).partition(",")[2]},
}


@pytest.fixture
def shown(as_json, seeing, pictures):
    """Returns what `data --json` says of some rows, or of a file."""

    def show(rows, family="qwen3_vl", **flags):
        dataset = toys.write_jsonl(pictures / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return as_json("data", model_name=seeing(family), dataset=dataset, **flags)

    return show


@pytest.fixture
def refusal(seeing, pictures, capsys):
    def refuse(rows, model=None, **flags):
        flags |= {"model_name": model or seeing("qwen3_vl"), "dataset": toys.write_jsonl(pictures / "rows.jsonl", rows)}
        assert main(["data", *as_flags(**flags)]) == 2
        return capsys.readouterr().err

    return refuse


def processors_ids(model, row, pictures):
    return support.processed(support.processor_of(model), *row.values(), pictures)["input_ids"][0].tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_processors_tokens(shown, seeing, pictures, shape):
    (example,) = shown([SHAPES[shape](pictures / "wide.png")])["examples"]
    assert example["input_ids"] == processors_ids(seeing("qwen3_vl"), ASKED, pictures)
    assert sum(label != -100 for label in example["labels"]) == len("The red one.") + 1


@pytest.mark.quick("mistral3", "idefics3")
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_gets_its_processors_tokens(shown, seeing, pictures, family):
    found = shown(ROWS, family, show=len(ROWS))
    expected = [processors_ids(seeing(family), row, pictures) for row in ROWS]
    assert sorted(example["input_ids"] for example in found["examples"]) == sorted(expected)
    assert found["images"] == 5


def test_a_csv_file_with_a_text_row_and_two_images(shown, seeing, pictures):
    with (pictures / "rows.csv").open("w", newline="") as file:
        lines = [["Image 1", "Image 2", "Question", "Answer"], ["wide.png", "tall.png", "a", "b"], ["", "", "c", "d"]]
        csv.writer(file, delimiter=";").writerows(lines)
    rows = [chat("@@a", "b", images=["wide.png", "tall.png"]), chat("c", "d")]
    found = [example["input_ids"] for example in shown(pictures / "rows.csv")["examples"]]
    assert sorted(found) == sorted(processors_ids(seeing("qwen3_vl"), row, pictures) for row in rows)


def test_a_caption_is_the_answer_to_its_image(shown, seeing, pictures):
    (example,) = shown([{"image": "wide.png", "caption": "A boat."}])["examples"]
    expected = chat("@", "A boat.", images=["wide.png"])
    assert example["input_ids"] == processors_ids(seeing("qwen3_vl"), expected, pictures)


def test_the_images_of_datasets_in_a_parquet_file(shown, seeing, pictures):
    rows = datasets.Dataset.from_list([TABLE | {"image": {"bytes": (pictures / "wide.png").read_bytes(), "path": "x"}}])
    rows.cast_column("image", datasets.Image()).to_parquet(pictures / "rows.parquet")
    (example,) = shown(pictures / "rows.parquet")["examples"]
    assert example["input_ids"] == processors_ids(seeing("qwen3_vl"), ASKED, pictures)


@pytest.mark.slow
def test_a_url_is_fetched_only_with_the_flag(shown, refusal, pictures, train, seeing):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=pictures)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [TABLE | {"image": f"http://127.0.0.1:{server.server_port}/wide.png"}]
        assert "--fetch_images" in refusal(rows) and not asked
        assert shown(rows, fetch_images=True)["examples"][0]["images"][0]["size"] == [40, 24]
        flags = {"eval_dataset": pictures / "rows.jsonl", "metric": "exact_match", "max_new_tokens": 1}
        flags |= {"model_name": seeing("qwen3_vl"), "dataset": pictures / "rows.jsonl", "max_steps": 1}
        run = train(fetch_images=True, **flags)
        asked.clear()
        assert main(["eval", str(run.folder), f"--device={toys.DEVICE}"]) == 2 and not asked
        assert main(["eval", str(run.folder), f"--device={toys.DEVICE}", "--fetch_images"]) == 0
        server.shutdown()


BAD = {
    "missing": (TABLE | {"image": "gone.png"}, "gone.png cannot be read"),
    "not an image": (TABLE | {"image": "text.png"}, "text.png is not an image"),
    "cut short": (TABLE | {"image": "short.png"}, "short.png is damaged"),
    "a folder": (TABLE | {"image": "."}, "is not a file"),
    "a sliver": (TABLE | {"image": "sliver.png"}, "sliver.png (900 x 2 pixels) is refused"),
    "too many pixels": (TABLE | {"image": "huge.png"}, "huge.png has over"),
    "32 bits": (TABLE | {"image": "float.tif"}, "float.tif has 32-bit values"),
    "a part too many": (chat("@@a", "b", images=["wide.png"]), "2 image parts and 1 image"),
    "a mark too few": ({"messages": said("<image>a", "b"), "images": ["wide.png"] * 2}, "1 <image> mark and 2 images"),
    "a mark alone": ({"messages": said("<image>a", "b"), "images": []}, "1 <image> mark and 0 images"),
    "in an answer": (chat("a", "@b", images=["wide.png"]), "image"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_is_named_by_its_row(refusal, pictures, case):
    (pictures / "text.png").write_text("no picture")
    (pictures / "short.png").write_bytes((pictures / "wide.png").read_bytes()[:200])
    write_noise(pictures / "sliver.png", (900, 2), 0)
    PIL.Image.new("F", (8, 8), 0.5).save(pictures / "float.tif")
    if case == "too many pixels":
        PIL.Image.new("1", (2**14, 2**13 + 1)).save(pictures / "huge.png")
    row, cause = BAD[case]
    good = TABLE | {"image": "wide.png"} if "image" in row else ASKED
    message = refusal([good, row])
    assert "rows.jsonl, line 2" in message and cause in message


UNCLEAR = {
    "other images": ({"image": "wide.png", "reference": "tall.png"} | TABLE, "image, reference all hold images"),
    "a short question": ({"image": "wide.png", "Field": "total", "answer": "9"}, "--prompt_column Field"),
    "a class's number": ({"image": "wide.png", "label": 2}, "--completion_column label"),
    "several captions": ({"image": "wide.png", "caption": ["A boat.", "A ship."]}, "--completion_column caption.0"),
}


@pytest.mark.parametrize("case", UNCLEAR)
def test_an_unclear_table_is_refused(refusal, case):
    row, advice = UNCLEAR[case]
    assert advice in refusal([row, row])


def test_images_are_not_left_out_unnoticed(refusal):
    answers = ["A boat.", "A net.", "A mast."]
    rows = [{"photo": f"IMG_{number}", "question": "What?", "answer": each} for number, each in enumerate(answers)]
    assert "may name their images" in refusal(rows)
    assert "N/A cannot be read" in refusal([TABLE | {"img": name} for name in ("wide.png", "N/A", "N/A")])
    assert "Write <image>" in refusal([TABLE | {"image": "wide.png"}], prompt_template="{{ image }} {{ question }}")


def test_a_second_column_of_images_joins_the_first(shown):
    (example,) = shown([TABLE | {"image_2": "tall.png", "image": "wide.png"}])["examples"]
    assert [image["name"] for image in example["images"]] == ["wide.png", "tall.png"]


def test_templates_give_a_fixed_question_and_a_classs_name(shown, seeing, pictures):
    flags = {"prompt_template": "<image>Which boat?", "completion_template": "{{ ['None.', 'The red one.'][label] }}"}
    (example,) = shown([{"image": "wide.png", "label": 1}], **flags)["examples"]
    assert example["input_ids"] == processors_ids(seeing("qwen3_vl"), ASKED, pictures)


def test_rows_without_an_image_get_the_same_format(shown):
    rows = [{"image": name, "prompt": "What?", "completion": "A boat."} for name in ("", "wide.png")]
    assert shown(rows, prompt_format="trl")["format"] == "chat"


def test_an_ignored_column_leaves_the_text(shown, pictures):
    assert "images" not in shown([SHAPES["LLaVA"](None)], ignore_columns="image")


def test_a_model_that_cannot_see_says_so(refusal, llama):
    assert "line 1: it has image" in (message := refusal([TABLE | {"image": "wide.png"}], llama))
    assert "cannot see" in message and "--ignore_columns image" in message


@pytest.mark.parametrize("family", ["qwen3_vl", "mistral3"])
def test_a_row_is_never_cut_inside_an_image(shown, seeing, pictures, family):
    row = chat("a", "b", "@c", "d", images=["wide.png"])
    whole = processors_ids(seeing(family), row, pictures)
    places = [at for at, token in enumerate(whole) if token == 258]
    (example,) = shown([row], family, context_length=places[-2])["examples"]
    assert 258 not in example["input_ids"] and example["input_ids"] == whole[: len(example["input_ids"])]


@pytest.mark.quick("qwen3_vl")
@pytest.mark.parametrize(
    ("family", "most"),
    [("qwen3_vl", 6), ("mistral3", 6), ("idefics3", 6), ("idefics3", 1), ("gemma4", 70), ("llama4", 12)],
    ids=["qwen3_vl", "mistral3", "idefics3", "idefics3, a smaller tile", "gemma4", "llama4"],
)
def test_the_cap_scales_an_image_down(shown, pictures, family, most):
    write_noise(pictures / "large.png", (200, 120), 0)
    rows = [TABLE | {"image": "large.png"}]
    free, capped = shown(rows, family), shown(rows, family, max_image_tokens=most)
    assert 0 < capped["most_image_tokens"] <= most < free["most_image_tokens"]
    assert (capped["shrunk_images"], capped["image_sizes"]) == (1, {"256": 1})


def test_a_cap_below_a_models_only_size_is_refused(refusal, seeing):
    assert "takes 9 tokens" in refusal([ASKED], seeing("gemma3"), max_image_tokens=4)


def test_data_shows_sizes_tokens_and_shrinking(seeing, pictures, capsys):
    flags = {"model_name": seeing("qwen3_vl"), "dataset": toys.write_jsonl(pictures / "rows.jsonl", ROWS)}
    assert main(["data", *as_flags(**flags, max_image_tokens=8)]) == 0
    printed = capsys.readouterr().out
    assert "4 of 5 are scaled down" in printed and "wide.png: 40 x 24 pixels, 6 tokens, scaled down" in printed


def test_one_question_about_many_images_is_many_prompts(shown, pictures):
    for number in range(20):
        write_noise(pictures / f"{number}.png", (8, 8), number)
    rows = [{"image": f"{number // 2}.png", "question": "What?", "answer": f"Boat {number}"} for number in range(40)]
    trained = shown(rows, eval_fraction=0.25, show=40)["examples"]
    names = [example["images"][0]["name"] for example in trained]
    assert 24 <= len(names) < 40 and all(names.count(name) == 2 for name in names)


def test_a_changed_file_is_read_again(shown, pictures):
    assert shown([ASKED])["most_image_tokens"] == 15
    write_noise(pictures / "wide.png", (16, 16), 0)
    assert shown(pictures / "rows.jsonl")["most_image_tokens"] == 4


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_pixels_are_those_that_people_see():
    image = PIL.Image.fromarray(np.array([[0, 100, 200]], np.uint8))
    (exif := PIL.Image.Exif())[0x0112] = 6
    expected = {
        saved(image, exif=exif): [[0], [100], [200]],
        saved(image, transparency=0): [[255, 100, 200]],
        saved(PIL.Image.fromarray(np.array([[0, 25700, 65535]], np.uint16))): [[0, 100, 255]],
        saved(image.convert("CMYK"), "TIFF"): [[0, 100, 200]],
    }
    for content, grey in expected.items():
        assert np.array(decode(content, ""))[..., 1].tolist() == grey
        sent = PIL.Image.open(io.BytesIO(base64.b64decode(portable_url(content).partition(",")[2])))
        assert np.array(sent.convert("RGB"))[..., 1].tolist() == grey


def test_text_rows_do_not_need_the_processor(as_json, tmp_path, seeing):
    (model := tmp_path / "model").mkdir()
    for file in seeing("qwen3_vl").iterdir():
        (model / file.name).write_bytes(b"{" if "processor" in file.name else file.read_bytes())
    found = as_json("data", model_name=model, dataset=toys.write_jsonl(tmp_path / "rows.jsonl", [TABLE]))
    assert "images" not in json.dumps(found)
