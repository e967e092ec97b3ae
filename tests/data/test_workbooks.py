import re
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from fsdpqlora import UserError
from tests.support.reading import load, read

HEADER = ["prompt", "completion"]
ROWS = [HEADER, ["a", "b"], ["c", "d"], ["e", "f"]]
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
PHONE = "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"
SHOWN = [
    (2.5, "0", "3"),
    (-2.5, "0", "-3"),
    (0.125, "0.00", "0.13"),
    (1.005, "0.00", "1.01"),
    (-0.004, "0.00", "0.00"),
    (0.5, "#.0#", ".5"),
    (12.5, ".00", "12.50"),
    (7, "000", "007"),
    (0.125, "0%", "13%"),
    (0.256, "0.0#%", "25.6%"),
    (0.256, "+0.0%;-0.0%", "+25.6%"),
    (-0.256, "[Green]0.0%;[Red]-0.0%", "-25.6%"),
    (12.5, "0.0\\%", "12.5%"),
    (1234.5, "[$€-407]#,##0.00", "€1,234.50"),
    (-1234.5, "#,##0.00\\ [$€-407]", "-1,234.50 €"),
    (1234.5, "[$$-409]#,##0.00", "$1,234.50"),
    (999999.999, '"CHF" #,##0.00', "CHF 1,000,000.00"),
    (1234.5, ACCOUNTING, "$1,234.50"),
    (-1234.5, ACCOUNTING, "$(1,234.50)"),
    (0, ACCOUNTING, "$-"),
    (1234.5, openpyxl.styles.numbers.BUILTIN_FORMATS[44], "$1,234.50"),
    (0, '"up";"down";"flat; for now"', "flat; for now"),
    (-3, "0;@", "-3"),
    (1250000, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "1.3M"),
    (-5, '[>=1000]0.0,"K";0', "-5"),
    (2134, "00000\\-0000", "00000-2134"),
    (5551234, PHONE, "555-1234"),
    (5551234567, PHONE, "(555) 123-4567"),
    (12.5, '0.0 "kg"', "12.5 kg"),
    (12.5, 'General" kg"', "12.5 kg"),
    (0.5, "# ?/?", "1/2"),
    (-2.75, "# ??/??", "-2 3/4"),
    (1.5, "?/8", "12/8"),
    (99999.5, "0.00E+00", "1.00E+05"),
    (0.00001234, "##0.0E+0", "12.3E-6"),
    (1 / 3, "General", "0.333333333333333"),
    (0.00001, "General", "0.00001"),
    (1.5e17, "General", "150000000000000000"),
    (1.5, "@", "1.5"),
    (time(14, 30), "h:mm AM/PM", "2:30 PM"),
    (time(0, 5), "[$-409]hh:mm\\ AM/PM;@", "12:05 AM"),
    (time(0, 3, 25), "mm:ss", "03:25"),
    (time(0, 3, 5, 250_000), openpyxl.styles.numbers.BUILTIN_FORMATS[47], "03:05.3"),
    (time(9, 4, 59, 900_000), "h:mm:ss", "9:05:00"),
    (timedelta(hours=37, minutes=30), "[h]:mm", "37:30"),
    (timedelta(hours=-2), "[hh]:mm", "-02:00"),
    (timedelta(minutes=90, seconds=5), "[mm]:ss", "90:05"),
    (datetime(2024, 3, 4, 9, 30), "h:mm", "9:30"),
    (date(2024, 3, 1), "mmm-yy", "Mar-24"),
    (date(2024, 3, 4), "dddd", "Monday"),
    (date(2024, 3, 4), "d/m/yyyy", "2024-03-04"),
    (datetime(2024, 3, 4, 9, 30), "mm-dd-yy", "2024-03-04"),
    (datetime(2024, 3, 4, 9, 30), "d/m/yyyy h:mm", "2024-03-04 09:30:00"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


def sheet_of(rows, *merged, book=None, title="Sheet"):
    sheet = book.create_sheet(title) if book else openpyxl.Workbook().active
    for row in rows:
        sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    return sheet


def saved(sheet, path, *changes):
    """Saves a workbook, and then changes its XML to what other programs write."""
    sheet.parent.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: re.sub("<v ?/>|<v></v>", "<v/>", archive.read(name).decode()) for name in archive.namelist()}
    for old, new in changes:
        assert any(old in part for part in parts.values())
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return path


def pairs(path, **flags):
    return [(prompt.removeprefix("<s>"), target.removesuffix("</s>")) for prompt, target in read(path, **flags)]


def stats(path, **flags):
    return load(path, **flags).training.all_stats[0]


@pytest.mark.parametrize(("value", "number_format", "shown"), SHOWN, ids=str)
def test_a_cell_reads_as_excel_shows_it(path, value, number_format, shown):
    sheet = sheet_of([HEADER, ["a", value]])
    sheet["B2"].number_format = number_format
    assert pairs(saved(sheet, path)) == [("a", shown)]


@pytest.mark.parametrize("way", ["by hand", "by a filter", "in a group", "by its height", "in LibreOffice"])
def test_hidden_rows_are_left_out_and_counted(path, way):
    sheet = sheet_of([*ROWS, ["g", "#REF!"], [], ["i", "j"]])
    if way == "in a group":
        sheet.row_dimensions.group(4, 6, hidden=True)
    else:
        for row in (4, 5, 6):
            sheet.row_dimensions[row].hidden = True
    if way == "by a filter":
        sheet.auto_filter.ref = "A1:B7"
        sheet.auto_filter.add_filter_column(0, ["a", "c", "i"])
    spelling = {"by its height": 'ht="0"', "in LibreOffice": 'hidden="true"'}.get(way, 'hidden="1"')
    saved(sheet, path, ('hidden="1"', spelling))
    assert pairs(path) == [("a", "b"), ("c", "d"), ("i", "j")]
    assert stats(path).skipped == {"hidden row": 2}


def test_hidden_columns_are_left_out_and_named(path):
    sheet = sheet_of([["prompt", "context", "system", None, "completion"], ["a", "note", "=1+1", "#N/A", "b"]])
    sheet.column_dimensions.group("B", "D", hidden=True)
    sheet.column_dimensions.group("F", "XFD", hidden=True)
    assert pairs(saved(sheet, path)) == [("a", "b")]
    assert list(stats(path).warnings) == [f"Leaving out 3 hidden columns of {path}: D, context, system."]


def test_column_names_are_for_what_is_in_view(path):
    sheet = sheet_of([["Rows of May"], ["a", "note", "b"], ["c", "note", "d"], ["e", "note", "f"]], "A1:C1")
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[3].hidden = True
    assert pairs(saved(sheet, path), column_names=HEADER) == [("a", "b"), ("e", "f")]
    assert stats(path, column_names=HEADER).skipped == {"hidden row": 1, "merged heading": 1}


def test_a_merged_cell_fills_its_range(path):
    rows = [["context", *HEADER], ["Paris", "a", "b"], [None, "c"], [None, "e", "f"], [], ["Rome", "g", "h"]]
    sheet = sheet_of(rows, "A2:A5", "C2:C3")
    expected = [("Paris\n\na", "b"), ("Paris\n\nc", "b"), ("Paris\n\ne", "f"), ("Rome\n\ng", "h")]
    assert pairs(saved(sheet, path)) == expected
    sheet.row_dimensions[2].hidden = True
    assert pairs(saved(sheet, path)) == expected[1:]


def test_a_merged_cell_covers_the_texts_under_it(path):
    merge = '</sheetData><mergeCells><mergeCell ref="B2:B3"/></mergeCells>'
    assert pairs(saved(sheet_of(ROWS), path, ("</sheetData>", merge))) == [("a", "b"), ("c", "b"), ("e", "f")]


@pytest.mark.parametrize(
    ("rows", "merged", "headings"),
    [
        ([["Text"], *ROWS], ["A1:B1"], 0),
        ([["Rows of May"], [], *ROWS], ["A1:F2"], 0),
        ([HEADER, ["Part 1"], *ROWS[1:3], ["Part 2"], [], ROWS[3]], ["A2:B2", "A5:D6"], 2),
        ([["id", *HEADER], [1, "Part 1"], *([2, *row] for row in ROWS[1:])], ["B2:C2"], 1),
        ([[left, None, right] for left, right in ROWS], [f"{a}{n}:{b}{n}" for a, b in ("AB", "CD") for n in "1234"], 0),
        ([HEADER, [], ROWS[1], [], *ROWS[2:]], ["A1:A2", "B1:B2", "A3:A4", "B3:B4"], 0),
        ([[*HEADER, "About"], [None, None, "id", "date"], *ROWS[1:]], ["A1:A2", "B1:B2", "C1:D1"], 0),
        ([["id", "Rows"], [None, *HEADER], *([1, *row] for row in ROWS[1:])], ["A1:A2", "B1:C1"], 0),
    ],
    ids=["title", "tall title", "banners", "numbered banner", "wide", "tall", "two levels", "names below"],
)
def test_cells_that_are_merged_for_their_looks_make_no_examples(path, rows, merged, headings):
    assert pairs(saved(sheet_of(rows, *merged), path)) == [("a", "b"), ("c", "d"), ("e", "f")]
    assert stats(path).skipped == ({"merged heading": headings} if headings else {})


def test_a_merged_title_is_skipped_above_unknown_names_too(path):
    with pytest.raises(UserError, match=r"row 3: .*\n  en .*\n  de "):
        read(saved(sheet_of([["Words"], ["en", "de"], ["cat", "Katze"]], "A1:B1"), path))


@pytest.mark.parametrize(
    ("first", "rows", "state", "named"),
    [
        ("Sheet", [["Q", "A"], ["g", "h"]], "visible", "More"),
        ("Sheet", [["g", "h"]], "visible", "More"),
        ("train", ROWS, "visible", "More"),
        ("Sheet", ROWS, "hidden", "More (hidden)"),
        ("Sheet", [["Rows for a model"]], "visible", None),
    ],
)
def test_another_sheet_of_rows_is_named(path, first, rows, state, named):
    sheet = sheet_of(ROWS)
    sheet.title = first
    sheet_of(rows, book=sheet.parent, title="More").sheet_state = state
    found = stats(saved(sheet, path))
    expected = [f"These rows are from the sheet {first} of {path}, and not from {named}"] if named else []
    assert (found.rows, [warning.partition(". Choose")[0] for warning in found.warnings]) == (3, expected)


def test_two_sheets_without_headers_are_not_chosen_between(path):
    sheet = sheet_of(ROWS[1:])
    sheet_of(ROWS, book=sheet.parent, title="More")
    with pytest.raises(UserError, match="several sheets: Sheet, More"):
        read(saved(sheet, path), column_names=HEADER)


def with_formula(path, cell, *changes):
    sheet = sheet_of([[*HEADER, "id"], ["a", "=A1", 1], ["c", "d", "=A2", None, "=A3"]])
    blank = ('<c r="C3"><f>A2</f><v/></c>', '<c r="C3" t="str"><f>A2</f><v/></c>')
    return saved(sheet, path, ('<c r="B2"><f>A1</f><v/></c>', cell), blank, *changes)


@pytest.mark.parametrize(
    "cell", ['<c r="B2"><f>A1</f><v/></c>', '<c t="str"><f>A1</f></c>', '<c r="B2"><f>A1</f><v>0</v></c>']
)
def test_a_formula_without_a_saved_value_says_so(path, cell):
    with pytest.raises(UserError, match=r"row 2: a formula has no saved value.* in Excel and save it once"):
        read(with_formula(path, cell))
    assert pairs(path, on_bad_rows="skip") == [("c", "d")]


def test_it_matters_only_in_a_column_that_is_used(path):
    saved(sheet_of([[*HEADER, "length"], ["a", "b", "=LEN(B2)"]]), path)
    assert pairs(path) == [("a", "b")]
    with pytest.raises(UserError, match="row 2: a formula has no saved value"):
        read(path, filter="length < 9")


def test_a_hidden_header_still_names_the_columns(path):
    sheet = sheet_of([HEADER, ["a", "b"]])
    sheet.row_dimensions[1].hidden = True
    assert pairs(saved(sheet, path)) == [("a", "b")]


def test_a_formula_reads_as_its_saved_value(path):
    assert pairs(with_formula(path, '<c r="B2" t="str"><f>A1</f><v>b</v></c>')) == [("a", "b"), ("c", "d")]
    calculated = (' fullCalcOnLoad="1"', "")
    assert pairs(with_formula(path, '<c r="B2"><f>A1</f><v>0</v></c>', calculated)) == [("a", "0"), ("c", "d")]
