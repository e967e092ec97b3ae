import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
import zipfile
from contextlib import suppress
from datetime import date, time
from pathlib import Path

import datasets
import lz4.frame
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from fsdpqlora import Config, UserError
from fsdpqlora.data.columns.roles import Columns
from fsdpqlora.data.readers.files import read_file
from fsdpqlora.data.readers.hub import HubRows
from fsdpqlora.data.readers.rows import BadRow, ReadOptions
from fsdpqlora.system.logging import console
from tests.support import hub
from tests.support.reading import load, read, shared_tokenizer
from tests.support.toys import write_jsonl

PAIRS = [("007", "NA"), ("null", "{{ name }}"), ('a "b", c; d\te', " two\n\nlines"), ("é €5", "42")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = [(f"<s>{prompt}", f"{completion}</s>") for prompt, completion in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def table(pairs=PAIRS, header=("prompt", "completion"), **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows([header, *pairs])
    return text.getvalue()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file, names=("data/rows.csv", "__MACOSX/._rows.csv")):
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, table())


def workbook(formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, form in dict(formats).items():
            sheet[cell].number_format = form
    return written(book.save)


FILES = {
    "lines.json": LINES,
    "lines.txt": LINES,
    "no-suffix": LINES.rstrip(),
    "blank.jsonl": "\n" + LINES.replace("\n", '\n \n{}\n{"prompt": null, "completion": ""}\n'),
    "number.jsonl": LINES.replace('"42"', "42"),
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "bare-utf16.jsonl": LINES.encode("utf-16-le"),
    "array.json": json.dumps(ROWS),
    "pretty.jsonl": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "rows.csv": table(),
    "ROWS.CSV": table(header=(" Prompt ", "COMPLETION"), quoting=csv.QUOTE_ALL),
    "excel.csv": ("sep=;\n" + table(delimiter=";") + ";\n;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "Export,of,the,day\nText\n,\n" + table(),
    "index.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "prompt", "completion")),
    "joined.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
    "rows.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.csv.bz2": bz2.compress(table().encode()),
    "rows.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "rows.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "rows.jsonl.lz4": lz4.frame.compress(LINES.encode()),
    "rows.zip": written(zipped),
    "rows.xlsx": workbook(Sheet=[("prompt", "completion"), *PAIRS]),
    "titled.XLSX": workbook(
        About=[["Rows for a model"]],
        Rows=[
            ["Export of May"],
            [],
            [None, "Prompt", "Completion"],
            [],
            *([None, *pair] for pair in PAIRS[:3]),
            [None, PAIRS[3][0], 42],
        ],
        Empty=[],
    ),
    "rows.parquet": written(lambda file: parquet.write_table(pa.Table.from_pylist(ROWS), file, row_group_size=3)),
    "rows.arrow": written(lambda file: feather.write_feather(pa.Table.from_pylist(ROWS), file)),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def targets(source, **flags):
    return [target.removesuffix("</s>") for _, target in read(source, **flags)]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    assert read(save(tmp_path / name, FILES[name])) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("one.json", json.dumps(ROWS[0], indent=2), ["NA"]),
        ("numbers.jsonl", '{"text": 1.50}\n{"text": 1e3}\n{"text": -0.0}', ["1.50", "1e3", "-0.0"]),
        ("unquoted.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"never closed\n3\tc', ['"Hi" she said', '"never closed', "c"]),
        ("a.parquet", written(lambda file: parquet.write_table(pa.table({"text": [42.0, 1.5]}), file)), ["42", "1.5"]),
        (
            "pandas.csv",
            table([[[{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]]], ["messages"]),
            ["b"],
        ),
        ("lists.jsonl", '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]\n' * 2, ["b", "b"]),
        ("typed.csv", 'prompt, completion\na, b\nc, "d,e"\n', ["b", "d,e"]),
        ("tight.csv", 'prompt, completion\na, b\nc,"d,e"\n', ["b", "d,e"]),
        ("header.csv", "prompt, completion\na, b\nc,d\n", [" b", "d"]),
        (
            "words.tsv",
            "prompt\tcompletion\nq\tImages, text, audio\nq\ta, b, c\nq\td, e, f",
            ["Images, text, audio", "a, b, c", "d, e, f"],
        ),
        ("kinds.csv", ",question,answer,kind\n0,q,a,math\n1,q,b,text\n", ["a", "b"]),
        ("joined.jsonl", '{"prompt": null, "completion": null, "text": "a"}', ["a"]),
        ("notes.txt", "[1] {a}\r\n\r\nb", ["[1] {a}\n\nb"]),
        ("nan.json", '[{"text": "a", "score": NaN},\n{"text": 1.50}]', ["a", "1.50"]),
        (
            "shown.xlsx",
            workbook(
                {"A2": "000", "A3": "0.00", "A4": "0%"},
                Sheet=[["text"], [7], [1.5], [0.25], [0.1 + 0.2], [date(2026, 5, 4)], [True]],
            ),
            ["007", "1.50", "25%", "0.3", "2026-05-04", "TRUE"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-8:] else "",
)
def test_other_files(tmp_path, name, content, expected):
    assert targets(save(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "a,b,c\n", "a.csv, line 8: the row has 3 cell"),
        ("a.csv", table() + "a\n", "a.csv, line 8: the row has 1 cell"),
        ("a.csv", table() + 'a,"b\nc,d\n', "a.csv, line 8: a quoted cell"),
        ("a.csv", "en,de\ncat,Katze\ntext,Schrift", r"line 2: .*\n  en .*\n  de "),
        ("a.tsv", 'prompt\tcompletion\nq\t"a\nq\tb\nq\t5"', "line 2: a quote here swallows"),
        ("a.csv", "Title\nde;en\na;b", r"line 3: .*\n  de .*\n  en "),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"\n"c": 1}]', "a.json, line 4: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "ends before its array"),
        (
            "a.json",
            '[\n{"text": "a"},\n{"text": null, "id": 1}, {"text": {}, "a": 1}, {"b": 1}]',
            "a.json, line 3: each text",
        ),
        ("a.json", json.dumps({"data": ROWS}), "several items under data"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cannot be read"),
        ("a.jsonl", gzip.compress(LINES.encode()), "compressed file's name"),
        ("a.parquet", FILES["rows.parquet"][:-9], "cannot be read"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.zip", written(lambda file: zipped(file, "ab")), "Unpack it"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "an .xlsx workbook"),
        ("a.xlsx", workbook(Sheet=[["prompt", "completion"], ["a", "#DIV/0!"]]), "a.xlsx, row 2: .* #DIV/0!"),
        ("a.xlsx", workbook(May=[["text"], ["a"]], June=[["text"], ["b"]]), "several sheets: May, June"),
        ("a.bin", bytes(range(256)), "is not text"),
        ("a.txt", "\n \n", "has no rows"),
    ],
    ids=lambda value: "",
)
def test_damage_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
@pytest.mark.quick("a.csv-text\\n%s")
def test_a_row_beyond_the_limit_is_refused(tmp_path, name, content):
    with pytest.raises(UserError, match=r"line \d: the row has over 33,554,432 characters"):
        read(save(tmp_path / name, content % ("a" * 35_000_000)))


@pytest.fixture
def small_limit(monkeypatch):
    for reader in ("arrow", "excel"):
        monkeypatch.setattr(f"fsdpqlora.data.readers.{reader}.MAX_CHARACTERS", 1000)
        monkeypatch.setattr(f"fsdpqlora.data.readers.{reader}.MAX_BYTES", 4000)
    monkeypatch.setattr("fsdpqlora.data.readers.excel.BLOCK", 500)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())], ids=str)
def test_the_limit_holds_for_each_row_of_arrow(tmp_path, small_limit, kind):
    rows = pa.table({"text": pa.array(["a", "b" * 1001, "€" * 1000, "c" * 5000], kind)})
    path = save(tmp_path / "a.arrow", written(lambda file: feather.write_feather(rows, file)))
    with pytest.raises(UserError, match=r"row 2: the row has over"):
        read(path)
    assert targets(path, on_bad_rows="skip") == ["a", "€" * 1000]


def test_the_limit_holds_for_nested_parquet_rows_and_for_a_workbooks_rows(tmp_path, small_limit):
    chats = pa.table({"messages": [[{"role": "user", "content": "a" * 600}] * count for count in (2, 1)]})
    book = workbook(Sheet=[["question", "answer"], ["a" * 600, "b" * 600]])
    for name, content in (("a.parquet", written(lambda file: parquet.write_table(chats, file))), ("a.xlsx", book)):
        with pytest.raises(UserError, match=r"row \d: the row has over"):
            read(save(tmp_path / name, content))


def test_an_enormous_cell_is_refused_before_the_library_loads_it(tmp_path, small_limit, monkeypatch):
    many = workbook(Sheet=[["text"], *([f"row {number}"] for number in range(400))])
    assert len(read(save(tmp_path / "many.xlsx", many))) == 400
    cells = written(lambda file: parquet.write_table(pa.table({"text": ["a" * 9000]}), file, compression="zstd"))
    book = workbook(Sheet=[["text"], ["a" * 9000]])
    monkeypatch.delattr(parquet.ParquetFile, "iter_batches")
    monkeypatch.delattr(openpyxl, "load_workbook")
    for name, content in (("a.parquet", cells), ("a.xlsx", book)):
        with pytest.raises(UserError, match="the row has over"):
            read(save(tmp_path / name, content))


def test_a_stray_quote_costs_only_its_own_row(tmp_path):
    assert targets(save(tmp_path / "a.csv", 'text\na\n"b\nc\nd\n'), on_bad_rows="skip") == ["a", "c", "d"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "£5"), ("cp1251", "Москва"), ("gbk", "北京"), ("cp949", "서울")]
)
def test_an_encoding_is_never_guessed(tmp_path, name, encoding, word):
    rows = [json.dumps({"text": text}, ensure_ascii=False) for text in ("a", "b", word)]
    contents = {"a.jsonl": "\n".join(rows), "a.json": "[" + ",\n".join(rows) + "]"}
    path = save(tmp_path / name, contents.get(name, f"text\na\n{word}").encode(encoding))
    with pytest.raises(UserError, match=f"{name}, line 3: .*--encoding"):
        read(path, on_bad_rows="skip")
    assert targets(path, encoding=encoding)[-1].endswith(word)


def test_a_sheet_is_a_split(tmp_path):
    path = save(tmp_path / "a.xlsx", workbook(Test=[["text"], ["b"]], Train=[["text"], ["a"]]))
    assert (targets(path), targets(path, dataset_split="test")) == (["a"], ["b"])
    for flags in ({"eval_split": "test"}, {"eval_dataset": path}):
        assert shared_tokenizer().decode(next(load(path, **flags).evaluation.documents()).tokens[1:2, 0]) == "b"


def test_an_encoding_leaves_unicode_files_alone(tmp_path):
    for name, encoding in (("a", "cp1251"), ("b", "utf-8"), ("c", "utf-8-sig"), ("d", "utf-16")):
        save(tmp_path / f"{name}.csv", "text\nМосква".encode(encoding))  # noqa: RUF001
    assert targets(tmp_path, encoding="cp1251") == ["Москва"] * 4


def test_numbers_and_times_read_as_a_workbook_shows_them(tmp_path):
    forms = {"A2": '"$"#,##0.00', "A3": "#,##0.00", "A4": "h:mm"}
    path = save(tmp_path / "a.xlsx", workbook(forms, Sheet=[["text"], [1234.5], [2 / 3], [time(9, 5)]]))
    assert targets(path) == ["$1,234.50", "0.67", "9:05"]


def test_ordinary_files_are_data_and_what_is_left_out_is_counted(tmp_path, capsys):
    for name in ("readme-first.txt", "README.md", "notes.rst", "scan.pdf", "~$rows.xlsx"):
        save(tmp_path / name, name)
    for name in ("testimonials.csv", "trainers.csv", "validity.csv"):
        save(tmp_path / name, f"text\n{name}")
    with console(is_main=True, verbose=False):
        assert targets(tmp_path) == ["readme-first.txt", "testimonials.csv", "trainers.csv", "validity.csv"]
    assert "Leaving out 2 files of" in capsys.readouterr().err


def test_evaluation_never_falls_back_on_the_rows_that_are_trained(tmp_path, local_hub):
    rows = save(tmp_path / "org/set/train.csv", "text\na\nb\n")
    for trained, evaluated in ((rows.parent, rows.parent), (rows, rows.parent), ("org/set", "org/set")):
        with pytest.raises(UserError, match=r"no validation or test split.* --eval_fraction"):
            load(trained, eval_dataset=evaluated)
    assert load("dummy", context_length=20, eval_dataset=rows.parent).evaluation.rows == 2
    save(rows.with_name("test.csv"), "text\nc\n")
    assert [load(source, eval_dataset=source).evaluation.rows for source in (rows.parent, "org/set")] == [1, 1]


def test_folders_and_patterns(tmp_path):
    for name in ("train-10", "train-2", "test", "valid_set", "more/mine_train", "other"):
        save(tmp_path / f"{name}.jsonl", json.dumps({"text": name}))
    save(tmp_path / "README.md", "no")
    assert targets(tmp_path) == ["more/mine_train", "train-2", "train-10"]
    assert targets(tmp_path, dataset_split="validation") == ["valid_set"]
    assert targets(tmp_path, dataset_split="other") == ["other"]
    assert targets(tmp_path, dataset_config="more") == ["more/mine_train"]
    assert targets(tmp_path / "t*.jsonl") == ["test", "train-2", "train-10"]
    assert load(tmp_path, eval_split="test").evaluation.tokens == len("test") + 2
    assert load("dummy", context_length=20, eval_dataset=tmp_path).evaluation.tokens == len("valid_set") + 2
    for source, flags, message in (
        (tmp_path, {"dataset_split": "x"}, "no x split"),
        (tmp_path / "*.csv", {}, "matches no"),
    ):
        with pytest.raises(UserError, match=message):
            load(source, **flags)


def test_each_text_file_of_a_folder_is_a_document(tmp_path, capsys):
    for name in ("a", "dev", "testament", "test"):
        save(tmp_path / f"{name}.txt", f"{name}\n\nend")
    with console(is_main=True, verbose=False):
        assert targets(tmp_path) == ["a\n\nend", "dev\n\nend", "testament\n\nend"]
    assert "train split: test.txt." in capsys.readouterr().err


def test_unlike_files_in_one_split_bring_a_warning(tmp_path, capsys):
    for name in ("train_sft-01", "train_sft-02", "train_gen-01"):
        save(tmp_path / f"{name}.jsonl", json.dumps({"text": name}))
    assert targets(tmp_path, dataset_split="train_gen") == ["train_gen-01"]
    with console(is_main=True, verbose=False):
        assert len(targets(tmp_path)) == 3
    assert "is all of train_gen-*.jsonl, train_sft-*.jsonl" in capsys.readouterr().err


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """`datasets` takes a folder in place of a hub id."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name in ("load_dataset", "load_dataset_builder"):

        def in_the_folder(hub_id, *more, real=getattr(datasets, name), **named):  # noqa: B008
            return real(str(tmp_path / hub_id), *more, cache_dir=tmp_path / "cache", **named)

        monkeypatch.setattr(datasets, name, in_the_folder)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_table_on_the_hub_stays_text(tmp_path, local_hub, streaming):
    save(tmp_path / "org/set/train.csv", "prompt,completion\na,007\nb,NA\nc,1.50\n")
    assert targets("org/set", streaming=streaming) == ["007", "NA", "1.50"]


NAMES = ["prompt", "completion"]
BARE = {
    "a.csv": table(PAIRS[1:], PAIRS[0]),
    "bars.csv": table(PAIRS[1:], PAIRS[0], delimiter="|"),
    "semicolons.csv": table(PAIRS[1:], PAIRS[0], delimiter=";"),
    "stated.csv": "sep=;\n" + table(PAIRS[1:], PAIRS[0], delimiter=";"),
    "ended.csv": "\n" + table(PAIRS[1:], PAIRS[0], lineterminator=",\n"),
    "a.tsv": table(PAIRS[1:], PAIRS[0], delimiter="\t"),
    "unicode.txt": table(PAIRS[1:], PAIRS[0], delimiter="\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(table(PAIRS[1:], PAIRS[0]).encode()),
    "a.xlsx": workbook(Sheet=PAIRS),
    "margins.xlsx": workbook(About=[["Rows for a model"]], Sheet=[[], *([None, *pair] for pair in PAIRS)]),
    "a.jsonl": "\n".join(map(json.dumps, PAIRS)),
    "a.json": json.dumps(PAIRS),
    "pretty.json": json.dumps(PAIRS, indent=2),
    "header.json": json.dumps([["Completion", "PROMPT"], *(pair[::-1] for pair in PAIRS)]),
}


@pytest.mark.parametrize("name", BARE)
def test_column_names_read_a_table_without_a_header_whole(tmp_path, name):
    path = save(tmp_path / name, BARE[name])
    assert read(path, column_names=NAMES) == EXPECTED
    assert not load(path, column_names=NAMES).training.all_stats[0].warnings


@pytest.mark.parametrize("name", FILES)
def test_column_names_leave_a_file_that_has_names_as_it_is(tmp_path, name):
    assert read(save(tmp_path / name, FILES[name]), column_names=NAMES) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "names", "expected"),
    [
        ("word.csv", "text,Schrift\ncat,Katze\n", NAMES, ["Schrift", "Katze"]),
        ("late.csv", "a,b\nquestion,answer\n", NAMES, ["b", "answer"]),
        ("inside.csv", 'a;"b\ntext\nc"\nd;e\n', NAMES, ["b\ntext\nc", "e"]),
        ("prose.csv", "So, a;b\nWell, c;d\n", NAMES, ["b", "d"]),
        ("prose.tsv", "1,5\tb\n2,5\td\n", NAMES, ["b", "d"]),
        ("sql.csv", "a,SELECT 1;\nb,SELECT 2;\n", NAMES, ["SELECT 1;", "SELECT 2;"]),
        ("typed.csv", "a, b\nc, d\n", NAMES, ["b", "d"]),
        ("long.csv", f'"{"a " * 200_000}",b\n', ["id", "text"], ["b"]),
        ("one.csv", 'a\n"b, c"\nd; e\n', ["text"], ["a", "b, c", "d; e"]),
        ("one.tsv", "a, b\nc, d\ne\n", ["text"], ["a, b", "c, d", "e"]),
        ("one.jsonl", '["a", 1.50]\n', NAMES, ["1.50"]),
        ("gap.xlsx", workbook(Sheet=[["a", None, "b"]]), ["prompt", "input", "completion"], ["b"]),
        ("known.csv", "id,Question,Answer\n1,a,b\n", NAMES, ["b"]),
        ("known.tsv", "id\ttext\n1\tb\n", NAMES, ["b"]),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-6:] else "",
)
def test_column_names_tell_a_header_and_a_delimiter_from_cells(tmp_path, name, content, names, expected):
    assert targets(save(tmp_path / name, content), column_names=names) == expected


def test_a_training_file_without_a_header_goes_with_an_evaluation_file_that_has_one(tmp_path):
    training, evaluation = save(tmp_path / "a.csv", "a,b\nc,d\n"), save(tmp_path / "b.csv", "Q,A\ne,f\n")
    data = load(training, eval_dataset=evaluation, column_names=["q", "a"], prompt_column="q", completion_column="a")
    assert (data.training.all_stats[0].rows, data.evaluation.rows) == (2, 1)


@pytest.mark.parametrize("name", [name for name in BARE if name not in ("ended.csv", "header.json")])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["text"], "has 2 columns, and --column_names has 1 name"),
        (["id", "n", *NAMES], "has 2 columns, and --column_names has 4 names"),
        (["text", "Text"], "has text twice"),
        (["text", " "], "an empty name"),
    ],
)
def test_wrong_column_names_are_refused(tmp_path, name, names, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, BARE[name]), column_names=names, on_bad_rows="skip")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\nc,d\ne,f,g\n", "line 3: the row has 3 cells and --column_names 2"),
        ("a.jsonl", '["a", "b"]\n["c"]', "line 2: the row has 1 cell, and the first has 2"),
        ("a.csv", "1,5;a\n2,5;b\n", "at ',' as well as at ';'"),
    ],
)
def test_rows_that_do_not_fit_the_column_names_are_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, content), column_names=NAMES)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES, "has rows that are not lists of cells"),
        ("a.parquet", FILES["rows.parquet"], "names its columns"),
        ("a.txt", "a, b\nc, d", "is plain text: its first line has no tab"),
        ("a.csv", "question,answer\na,b", "has a header"),
        ("a.xlsx", workbook(Sheet=[["question", "answer"], ["a", "b"]]), "has a header"),
    ],
    ids=lambda value: "",
)
def test_column_names_say_where_they_do_not_apply(tmp_path, name, content, cause):
    path = save(tmp_path / name, content)
    warnings = load(path, column_names=NAMES).training.all_stats[0].warnings
    assert list(warnings) == [f"--column_names does not apply to {path}, which {cause}."]


@pytest.mark.parametrize("streaming", [False, True])
def test_column_names_read_a_table_on_the_hub(tmp_path, local_hub, streaming):
    def rows(name, split):
        reading = ReadOptions(Columns(Config()).is_header, warn=warnings.append, column_names=NAMES)
        source = HubRows(name, None, (split,), streaming=streaming, may_lack_a_header=True)
        return [row for _, row in source.read(reading)]

    warnings = []
    save(tmp_path / "org/set/train.csv", BARE["a.csv"])
    save(tmp_path / "org/set/test.csv", table())
    assert (rows("org/set", "train"), rows("org/set", "test"), warnings) == (ROWS, ROWS, [])
    save(tmp_path / "org/wide/train.csv", "a,b,c\nd,e,f\n")
    with pytest.raises(UserError, match="org/wide has 3 columns, and --column_names has 2 names"):
        rows("org/wide", "train")
    save(tmp_path / "org/card/train.csv", table())
    features = [{"name": name, "dtype": "string"} for name in NAMES]
    save(tmp_path / "org/card/README.md", f"---\ndataset_info: {json.dumps({'features': features})}\n---\n")
    assert rows("org/card", "train") == ROWS
    assert warnings == ["--column_names does not apply to org/card, which names its columns."]


@pytest.mark.parametrize("streaming", [False, True])
def test_column_names_reach_each_split_on_the_hub(tmp_path, local_hub, streaming):
    save(tmp_path / "org/set/train.csv", BARE["a.csv"])
    save(tmp_path / "org/set/test.csv", table())
    flags = {"column_names": NAMES, "streaming": streaming}
    assert read("org/set", **flags) == EXPECTED
    assert load("org/set", eval_dataset="org/set", **flags).evaluation.rows == len(PAIRS)


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]}


@pytest.mark.parametrize(("status", "words"), [(503, "could not be downloaded"), (404, "could not be read")])
def test_a_hub_that_is_down_is_told_from_a_wrong_name(monkeypatch, status, words):
    class Handler(hub.Quiet):
        def do_GET(self):
            self.reply(status, {"X-Error-Code": "RepoNotFound"} if status == 404 else {}, b"")

        do_HEAD = do_POST = do_GET

    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's tries
    with hub.running(Handler) as address:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", address)
        with pytest.raises(UserError, match=words):
            read("org/rows")


@pytest.mark.parametrize("kind", ["parquet", "saved", "saved as JSON", "hub", "streamed hub"])
def test_a_call_gains_no_arguments_from_other_rows(tmp_path, local_hub, kind):
    rows, source = [calling(x=1), calling(y={"z": "w"}), calling(x=1.5)], tmp_path / "data"
    expected = read(write_jsonl(tmp_path / "rows.jsonl", rows))
    if kind.startswith("saved"):
        features = datasets.Features({"messages": datasets.List(datasets.Json())}) if "JSON" in kind else None
        train = datasets.Dataset.from_list(rows, features) if features else datasets.Dataset(pa.Table.from_pylist(rows))
        datasets.DatasetDict(train=train, test=train.select([0])).save_to_disk(source)
    else:
        save(tmp_path / "org/set/train.parquet", written(lambda f: parquet.write_table(pa.Table.from_pylist(rows), f)))
        source = tmp_path / "org/set/train.parquet" if kind == "parquet" else "org/set"
    assert read(source, streaming="streamed" in kind) == expected
    assert "null" not in str(expected)
    if "hub" in kind:
        with pytest.raises(UserError, match=r"org/set could not be read.*--dataset_split"):
            read(source, dataset_split="test", streaming="streamed" in kind)


def rows_in(name, content):
    with tempfile.TemporaryDirectory() as folder:
        found = read_file(save(Path(folder, name), content), ReadOptions(Columns(Config()).is_header))
        return [row for _, row in found]


CELLS = st.text(st.sampled_from('ab ,;|\t\n"\\{}[]é€\u2028😀'), max_size=12)
SOME_PAIRS = st.lists(st.tuples(CELLS.map("x{}".format), CELLS), min_size=1, max_size=6)
# Any other file is plain text once it no longer looks like rows.
NAMED_BY_KIND = sorted(name for name in FILES if "." in name and not name.endswith(".txt"))
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


@SEEDED
@given(
    SOME_PAIRS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), ENCODINGS, st.booleans()
)
def test_any_table_comes_back(pairs, delimiter, quoting, encoding, crlf):
    assume(delimiter != "\t" or not any("\t" in cell for pair in pairs for cell in pair))  # that is ambiguous
    text = table(pairs, delimiter=delimiter, quoting=quoting).replace("\n", "\r\n" if crlf else "\n")
    assert [(row["prompt"], row["completion"]) for row in rows_in("a.csv", text.encode(encoding))] == pairs


@SEEDED
@given(SOME_PAIRS, st.sampled_from([None, 0, 2]), st.booleans(), ENCODINGS, st.integers(0, 70_000))
def test_any_json_comes_back(pairs, indent, as_array, encoding, padding):
    rows = [{"prompt": prompt, "completion": [completion], "pad": "é" * padding} for prompt, completion in pairs]
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=False) for value in ([rows] if as_array else rows))
    assert rows_in("a.json", text.encode(encoding)) == rows


@SEEDED
@given(st.sampled_from(NAMED_BY_KIND), st.integers(0, 300), st.binary(max_size=3), st.integers(0, 3))
def test_damage_to_a_few_bytes_is_reported_or_costs_no_more_than_the_rows_it_touches(name, at, inserted, removed):
    content = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    intact = rows_in(name, content)
    try:
        rows = rows_in(name, content[:at] + inserted + content[at + removed :])
    except UserError as error:
        assert name in str(error)
        return
    if any(isinstance(row, BadRow) for row in rows):  # which stops a run
        return
    if [list(row) for row in rows[:1]] != [list(row) for row in intact[:1]]:  # the header was hit
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(content[:at] + inserted + content[at + removed :])
            with suppress(UserError):
                assert len(read(Path(folder, name))) >= len(PAIRS) - 1
        return
    assert sum(row not in rows for row in intact) <= 2
    assert abs(len(rows) - len(intact)) <= 1
