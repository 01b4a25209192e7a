"""The files that hold tables of labels: encodings, workbooks and limits."""

import zipfile

import openpyxl
import pytest

from fedflower import InputError
from fedflower.data.files import table_file
from fedflower.data.files.label_table import Spec, Table

ROWS = [["file", "label"], ["a.png", "oak"]]


def write_workbook(path, change=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if change:
        change(sheet)
    book.save(path)
    return path


def labels_in(path, options="", notes=None):
    rows = Table(path, Spec.parse(f"{path}{options}"), [] if notes is None else notes).rows()
    return [(row.file, row.label) for row in rows]


@pytest.mark.parametrize(
    ("encoding", "label", "said"),
    [
        ("utf-8", "✓✓✓", None),
        ("utf-8", "狐狸", None),
        ("utf-8-sig", "Föhre", None),
        ("utf-16", "狐狸", "utf-16"),
        ("cp1252", "maçã", "cp1252"),
        ("cp1252", "daño", "cp1252"),
    ],
)
@pytest.mark.parametrize("count", [1, 2000])
def test_the_encoding_is_found_and_named(tmp_path, encoding, label, said, count):
    path, notes = tmp_path / "l.csv", []
    path.write_text("file,label\n" + f"a.png,{label}\n" * count, encoding)
    assert labels_in(path, notes=notes) == [("a.png", label)] * count
    assert [note.split(" is read as ")[1].split(".")[0] for note in notes] == [said] * bool(said)


def test_any_other_encoding_can_be_named(tmp_path):
    (path := tmp_path / "l.csv").write_text("file,label\na.png,лиса", "cp1251")
    assert labels_in(path, ",encoding=cp1251") == [("a.png", "лиса")]
    with pytest.raises(InputError, match="unknown encoding"):
        labels_in(path, ",encoding=runes")


def test_a_workbook_is_read_as_it_looks(tmp_path):
    rows = [["Trees"], [], [None, "id", "label"], [None, 7, 1.0], [None, 8], [None, 9, 2]]
    path = write_workbook(
        tmp_path / "l.XLSX", lambda sheet: sheet.merge_cells("C4:C5"), Help=[["Hi"]], May=rows
    )
    assert labels_in(path) == [("7", "1"), ("8", "1"), ("9", "2")]


def test_two_sheets_of_labels_need_the_option(tmp_path):
    path = write_workbook(tmp_path / "l.xlsx", May=ROWS, June=[ROWS[0], ["b.png", "elm"]])
    with pytest.raises(InputError, match="sheet=May or sheet=June"):
        labels_in(path)
    assert labels_in(path, ",sheet=June") == [("b.png", "elm")]


@pytest.mark.parametrize(("name", "words"), [("l.xlsx", "as a workbook"), ("l.xls", "as CSV or")])
def test_what_is_no_workbook_is_refused(tmp_path, name, words):
    (tmp_path / name).write_text("file,label")
    with pytest.raises(InputError, match=words):
        labels_in(tmp_path / name)


@pytest.mark.parametrize(
    ("limit", "text", "words"),
    [
        ("MAX_BYTES", "file,label\n" + "a.png,oak\n" * 20, "100 bytes"),
        ("MAX_ROWS", "file,label\r" + "a.png,oak\r" * 101, "100 rows"),
        ("MAX_COLUMNS", "file,label" + ",x" * 100 + "\na.png", "100 columns"),
        ("MAX_CELLS", "file,label" + ",x" * 20 + "\na.png" * 5, "100 cells"),
        (None, "file,label\na.png," + "x" * 201, "200 characters"),
        (None, "file,label\na.png," + "[" * 100_000, "200 characters"),
        (None, "file,label\na.png," + "x" * 200_000, "field limit"),
    ],
    ids=range(7),
)
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit, text, words):
    if limit:
        monkeypatch.setattr(table_file, limit, 100)
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        labels_in(tmp_path / "l.csv")


def test_a_stray_cell_in_a_workbooks_far_corner_is_refused(tmp_path):
    path = write_workbook(tmp_path / "l.xlsx", lambda sheet: sheet.cell(1048576, 16384, 1), A=ROWS)
    with pytest.raises(InputError, match="reaches to row 1,048,576"):
        labels_in(path)


def test_a_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(table_file, "MAX_BYTES", 100_000)
    path = write_workbook(tmp_path / "l.xlsx", A=[ROWS[0], *[["a.png", "x" * 30_000]] * 9])
    with pytest.raises(InputError, match=r"bytes (of text|when unpacked)"):
        labels_in(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 30_000}</t></si></sst>")
        archive.writestr("xl/worksheets/sheet1.xml", '<c r="A1" t="s"><v>0</v></c>' * 9)
    with pytest.raises(InputError, match="bytes of text"):
        labels_in(path)
