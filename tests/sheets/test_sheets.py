"""Round trips of sheets through openpyxl, the csv module and LibreOffice."""

import csv
import shutil
import subprocess

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from gpu_sampling.sheets.reading import read_sheet
from gpu_sampling.sheets.writing import write_sheet
from gpu_sampling.utils.errors import InputError

JOB_ID, ROWS = "001784e2", np.array([1234, 0, 7, 12])
CELLS = {
    "Row": ["007", "1784e2", "=1+1", "<r>é</r>"],
    "label": ["a,b", "two\nlines", "2024-01-31", "TRUE"],
    "score": ["1.5", "-2", "0.25", "300"],
    "card": [123456789012345678, 123456789012345679, 5, 6],
}
HEADER = ["row", "label", "kind", "Row_original", "label_original", "score", "card", "job"]


@pytest.fixture
def sheet(tmp_path):
    write_sheet(tmp_path / "sheet.xlsx", JOB_ID, ROWS, pa.table(CELLS))
    return tmp_path / "sheet.xlsx"


@pytest.fixture
def read_labels(tmp_path):
    def read_labels(content, **options):
        (tmp_path / "returned.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sheet(tmp_path / "returned.csv", JOB_ID, queried=ROWS, **options).labels

    return read_labels


def write_labels(path, labels):
    workbook = openpyxl.load_workbook(path)
    for i, label in enumerate(labels, 2):
        workbook.active.cell(i, 2, label)
    workbook.save(path)


def read_data_cells(path):
    columns = [*openpyxl.load_workbook(path).active.iter_cols(min_row=2, min_col=4, max_col=7)]
    assert "f" not in {cell.data_type for column in columns for cell in column}  # no cell is a formula
    return [[str(cell.value) for cell in column] for column in columns]


def test_xlsx_sheet_preserves_cells(sheet):
    worksheet = openpyxl.load_workbook(sheet).active
    assert [cell.value for cell in worksheet[1]] == HEADER
    assert [cell.value for cell in worksheet["A"][1:]] == [*ROWS]
    assert worksheet["F2"].value == 1.5
    assert read_data_cells(sheet) == [[*map(str, column)] for column in CELLS.values()]
    (dropdown,) = worksheet.data_validations.dataValidation
    assert (dropdown.formula1, str(dropdown.sqref)) == ('"yes,no"', "B2:B5")


def test_csv_sheet_preserves_cells(tmp_path):
    write_sheet(tmp_path / "sheet.csv", JOB_ID, ROWS, pa.table(CELLS))
    with (tmp_path / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == HEADER
    assert [row[3] for row in rows] == ["007", "1784e2", "'=1+1", "<r>é</r>"]
    assert read_sheet(tmp_path / "sheet.csv", JOB_ID, queried=ROWS).labels == {}


def test_oversized_xlsx_cell_is_truncated_with_marker(tmp_path):
    write_sheet(tmp_path / "sheet.xlsx", JOB_ID, ROWS[:1], pa.table({"note": ["x" * 40_000]}))
    assert openpyxl.load_workbook(tmp_path / "sheet.xlsx").active["D2"].value.endswith("for a spreadsheet]")


@pytest.mark.skipif(not shutil.which("soffice"), reason="LibreOffice is not installed")
def test_libreoffice_conversion_preserves_labels_and_cells(sheet, tmp_path):
    write_labels(sheet, [1, "No", None, True])
    for suffix in ("xlsx", "ods", "csv"):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        options = ["--headless", "--convert-to", suffix, "--outdir", tmp_path / "saved"]
        command = ["soffice", profile, *options, sheet]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        converted = read_sheet(tmp_path / "saved" / f"sheet.{suffix}", JOB_ID, queried=ROWS)
        assert converted.labels == {1234: 1, 0: 0, 12: 1}
    assert read_data_cells(tmp_path / "saved" / "sheet.xlsx") == read_data_cells(sheet)


@pytest.mark.parametrize(
    "content",
    [
        "row,label\n7,0\n1234,1\n0,\n",
        "\ufeffLabel ;ROW;job\r YES ;1.234;job-001784e2\rFalse;7,0;\r;;\r;Total;\r",
        'Round 1\n\nrow,label,note\n"1,234",1.0,"a\nb"\n7,n\n12\n',
        "row,label\n7,no\nrow,label\n1234,true\n7,0\n",
        "row\tlabel\tnote\n1234\t1\tcafé\n7\t0\t\n".encode("cp1252"),
        *("\ufeffrow\tlabel\r\n1234\t1\r\n7\t0\r\n".encode(name) for name in ("utf-16-le", "utf-16-be")),
        *("row,label\n1234,1\n7,0\n".encode(name) for name in ("utf-16-le", "utf-16-be")),
        "row,label,job\n1234,1,ask Ann\n7,0,job-001784e2 (checked)\n0,,job-done\n",
    ],
)
def test_sheet_format_variants_give_same_labels(read_labels, content):
    assert read_labels(content) == {1234: 1, 7: 0}


def test_custom_class_names_are_parsed_and_validated(read_labels):
    assert read_labels("row,label\n0,FRAUD\n7,ok\n12,1\n", class_names=("fraud", "OK")) == {0: 1, 7: 0, 12: 1}
    assert read_labels("row,label\n0,no\n7,yes\n", class_names=("no", "yes")) == {0: 1, 7: 0}
    with pytest.raises(InputError, match="B2 says '1'"):
        read_labels("row,label\n0,1\n", class_names=("no", "yes"))
    with pytest.raises(InputError, match="two different words"):
        read_labels("row,label\n0,1\n", class_names=("ok", "OK"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('note,row,label\n"a\nb",0,1\n\n,7,maybe\n', "Cell C4 says 'maybe'"),
        ("row,label\n0,0.5\n7,#N/A\n", r"(?s)B2 says '0.5'.*B3 says '#N/A'"),
        ("row,label\n7,1\n0,1\n7,no\n", "B4 says 'no' for row 7, but cell B2 says '1'"),
        ("row,label\n12,1\n", "B2 .* already has as 0"),
        ("row,label\n8,1\n", "A2 says '8', which is not a row"),
        ("row,label\n,1\n", "A2 is empty"),
        ("row,label,job\n7,,job-0000beef\n", "another job: cell C2"),
        ("row,label,Label\n7,1,0\n", "B1 and C1"),
        ('row,label,note\n7,1,"open\n0,1,\n', "unclosed quote"),
        ("row,answer\n7,1\n", "no header line"),
        ("", "no header line"),
    ],
)
def test_error_names_invalid_cell(read_labels, content, message):
    with pytest.raises(InputError, match=message):
        read_labels(content, known_labels={12: 0})


def test_ambiguous_row_number_is_resolved_by_queried_rows(tmp_path):
    (path := tmp_path / "returned.csv").write_text("row;label\n12.000;1\n")
    assert [read_sheet(path, JOB_ID, queried=[row]).labels for row in (12, 12_000)] == [{12: 1}, {12_000: 1}]
    with pytest.raises(InputError, match=r"A2 says '12\.000', which could be either"):
        read_sheet(path, JOB_ID, queried=[12, 12_000])


def test_labels_on_copied_tab_are_read(sheet):
    write_labels(sheet, ["yes"])
    workbook = openpyxl.load_workbook(sheet)
    workbook.copy_worksheet(workbook.active)["B3"] = "no"
    workbook.create_sheet("notes", 0)["A1"] = "read me"
    workbook.save(sheet)
    assert read_sheet(sheet, JOB_ID, queried=ROWS).labels == {1234: 1, 0: 0}
    with pytest.raises(InputError, match="Cell labels Copy!A3"):
        read_sheet(sheet, JOB_ID, queried=ROWS[:1])


@pytest.mark.parametrize("change", ["label", "unknown word", "truncation", "lock file"])
def test_sheet_that_may_contain_labels_is_not_overwritten(sheet, change):
    if change == "truncation":
        sheet.write_bytes(sheet.read_bytes()[:-50])
    elif change == "lock file":
        sheet.with_name("~$sheet.xlsx").touch()
    else:
        write_labels(sheet, [None, 0 if change == "label" else "hmm"])
    before = sheet.read_bytes()
    with pytest.raises(InputError, match="may hold labels"):
        write_sheet(sheet, JOB_ID, ROWS, pa.table(CELLS))
    assert sheet.read_bytes() == before


def test_na_and_nan_are_unanswered(tmp_path):
    (tmp_path / "s.csv").write_text("row,label\n0,1\n1,NA\n2,nan\n3,0\n")
    assert read_sheet(tmp_path / "s.csv", "a", queried=range(4)).labels == {0: 1, 3: 0}
