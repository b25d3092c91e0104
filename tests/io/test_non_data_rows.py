"""Totals, notes, merged cells and saved indexes are excluded; data that resembles them is kept."""

import io

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError

HEADER = "city,x,n\n"
ROWS_A = "a,1.5,2\na,2.25,7\na,4,1\n"
ROWS_B = "b,10.5,3\nb,3.25,5\nb,6,9\n"
X_VALUES = [1.5, 2.25, 4, 10.5, 3.25, 6]


def parse_cell(text):
    if text.replace(".", "").isdigit():
        return float(text)
    return text or None


def make_workbook(text, *merged_ranges):
    workbook = openpyxl.Workbook()
    for line in text.splitlines():
        workbook.active.append([parse_cell(cell) for cell in line.split(",")])
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


@pytest.fixture
def open_content(tmp_path):
    def open_content(content, **options):
        path = tmp_path / ("table.csv" if isinstance(content, str) else "table.xlsx")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_input(path, options=ReadOptions(**options))

    return open_content


def read_values(data, name="x"):
    features = data.source.take_rows(np.arange(data.source.n_rows)).dense
    return features[:, data.columns.output_sources.index(name)].tolist()


def read_cities(data):
    return data.table.take_cells(np.arange(data.table.n_rows))["city"].to_pylist()


NON_DATA_CASES = {
    "no label": ROWS_A + ROWS_B + ",27.5,27\n",
    "one column": ROWS_A + ROWS_B + ",27.5,\n",
    "total": ROWS_A + ROWS_B + "Total,27.5,27\n",
    "German": ROWS_A + ROWS_B + "Gesamtergebnis,27.5,27\n",
    "unknown total label": ROWS_A + ROWS_B + "Jumla,27.5,27\n",
    "multi-word label": ROWS_A + ROWS_B + "All cities,27.5,27\n",
    "a sum and a mean": ROWS_A + ROWS_B + "Total,27.5,4.5\n",
    "formulas never computed": ROWS_A + ROWS_B + "Total,,\n",
    "short total row": ROWS_A + ROWS_B + "Total,27.5\n",
    "total in first row": "Total,27.5,27\n" + ROWS_A + ROWS_B,
    "mean": ROWS_A + ROWS_B + "Average,4.58,4.5\n",
    "statistics": ROWS_A + ROWS_B + "Sum,27.5,27\nMean,4.58,4.5\nMax,10.5,9\n",
    "subtotals": ROWS_A + "Subtotal,7.75,10\n" + ROWS_B + "Subtotal,19.75,17\n",
    "one subtotal": ROWS_A + "Subtotal,7.75,10\n" + ROWS_B,
    "Excel's subtotals": ROWS_A
    + "a Ergebnis,7.75,10\n"
    + ROWS_B
    + "b Ergebnis,19.75,17\nGesamtergebnis,27.5,27\n",
    "unlabelled subtotals": ROWS_A + ",7.75,10\n" + ROWS_B + ",19.75,17\n,27.5,27\n",
    "source": ROWS_A + ROWS_B + "Source: ACME\n",
    "padded source": ROWS_A + ROWS_B + ",,\nSource: ACME,,\n,,\n",
    "source in two cells": ROWS_A + ROWS_B + "Source:,ACME,\n",
    "a sentence": ROWS_A + ROWS_B + "\nPrices exclude tax, fees, tips, and the like\n",
    "in a column of numbers": ROWS_A + ROWS_B + ",provisional,\n",
    "row count": ROWS_A + ROWS_B + "(6 rows affected)\n",
    "more notes than rows": ROWS_A + ROWS_B + "".join(f"Note: see page {i}\n" for i in range(8)),
    "totals and notes": ROWS_A + ROWS_B + "Total,27.5,27\n\n* rounded\nSource: ACME,,\n",
}


@pytest.mark.parametrize("serialize", [str, make_workbook])
@pytest.mark.parametrize("case", NON_DATA_CASES)
def test_totals_and_notes_are_excluded(open_content, case, serialize, caplog):
    data = open_content(serialize(HEADER + NON_DATA_CASES[case]))
    assert read_values(data) == X_VALUES
    assert read_cities(data) == list("aaabbb")
    assert "Gaps: none" in data.columns.describe_columns()
    assert "as totals or notes" in caplog.text


def test_unlabelled_total_of_three_rows_is_excluded(open_content):
    assert read_values(open_content("city,x\na,1.5\nb,2.5\na,3.5\n,7.5\n")) == [1.5, 2.5, 3.5]


def test_zero_totals_are_excluded(open_content):
    data = open_content("city,x\na,2\na,-2\nSubtotal,0\nb,2.5\nb,1\nSubtotal,3.5\n")
    assert read_values(data) == [2, -2, 2.5, 1]
    assert read_values(open_content("city,x\na,1.5\nb,2\na,-3.5\nTotal,0\n")) == [1.5, 2, -3.5]


DATA_CASES = {
    "arithmetic sequence": "city,x,n\na,1,10\na,2,20\nb,3,30\n",
    "arithmetic sequence, missing value": "x,n\n1,5\n2,6\n3,\n",
    "repeated value after a zero sum": "x\n1234.56\n50\n-50\n1234.56\n",
    "two outliers": "x\n1\n3.956279e22\n1\n3.956282e22\n",
    "company named Total": HEADER + ROWS_A + "Total,5,5\n" + ROWS_B,
    "name starting with Total": HEADER + ROWS_A + ROWS_B + "Total Recall,5,5\n",
    "person named Max": HEADER + ROWS_A + ROWS_B + "Max,10.5,9\n",
    "Total as a category": HEADER + ROWS_A + "Total,5,5\n" + ROWS_B + "Total,6,1\n",
    "missing label": HEADER + ROWS_A + ROWS_B + ",5,5\n",
    "missing label, accidental sum": HEADER + ROWS_A + ",7.75,10\n" + ROWS_B + ",5,5\n" + ROWS_A,
    "small numbers, two accidental sums": "city,x\na,1\nb,-1\na,1\n,1\na,2\nb,-1\n,1\na,1\n",
    "category with one accidental sum": "city,x\na,1\nTotal,1\na,2\nTotal,5\nb,1\nTotal,3\na,1\n",
    "missing numbers": HEADER + ROWS_A + ROWS_B + "a,,\n",
    "new category, missing numbers": HEADER + ROWS_A + ROWS_B + "c,,\n",
    "multi-word category, missing number": "city,x\nBern,1.5\nOslo,2\nBern,4\nNew York,\n",
    "free text with colons": "note,x\nRe: lunch,1.5\nsee you,2\nok,4\nRe: the meeting,\n",
}


@pytest.mark.parametrize("case", DATA_CASES)
def test_data_resembling_totals_or_notes_is_kept(open_content, case):
    assert open_content(DATA_CASES[case]).table.n_rows == DATA_CASES[case].count("\n") - 1


@pytest.mark.parametrize("last_line", ["b", "b,7", "Zur", "a,1,2,3"])
def test_malformed_last_row_raises(open_content, last_line):
    with pytest.raises(InputError, match="line 8"):
        open_content(HEADER + ROWS_A + ROWS_B + last_line)


def test_totals_are_kept_on_request(open_content):
    for options in ({"tidy": False}, {"skip_footer": 0}):
        assert open_content(HEADER + NON_DATA_CASES["unlabelled subtotals"], **options).table.n_rows == 9


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 2**32), st.integers(8, 60), st.integers(0, 2), st.sampled_from(["", "Jumla", "Total"]))
def test_only_total_is_excluded_from_random_table(tmp_path_factory, seed, n, decimals, label):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("totals") / "table.csv"
    frame = pd.DataFrame({"city": rng.choice(list("ab"), n), "x": rng.uniform(100, 900, n)})
    total = pd.DataFrame({"city": [label], "x": frame.x.sum()})  # the sum before rounding
    for table in (frame, pd.concat([frame, total])):
        table.to_csv(path, index=False, float_format=f"%.{decimals}f")
        assert open_input(path).table.n_rows == n


def test_nested_subtotals_across_batches(open_content):
    rng, lines, expected = np.random.default_rng(0), [], []
    for region in "NS":
        start = len(expected)
        for city in "abc":
            cents = rng.integers(1, 9999, 60_000).tolist()
            expected += cents
            lines += [*(f"{region},{city},{x},1" for x in cents), f"{region},{city} Total,{sum(cents)},60000"]
        lines.append(f"{region} Total,,{sum(expected[start:])},180000")
    content = "\n".join(["region,city,x,n", *lines, f"Grand Total,,{sum(expected)},360000"])
    assert read_values(open_content(content)) == expected


@pytest.mark.parametrize("serialize", [str, make_workbook])
@pytest.mark.parametrize(
    "notes",
    [
        [",,", ",,check this", ",,and this"],
        [",,Notes", ",,Rates are yearly", ",,ask Ann"],
        [",", ",", ",odd"],
        [",Note: in euros", ",before tax"],
        [",,,", ",,Rate,0.19", ",,Fee,5"],
        [",,"] * 6 + [",,runs on", ",,below the table"],
    ],
)
def test_note_column_is_excluded(open_content, serialize, notes):
    rows = (HEADER + ROWS_A + ROWS_B).splitlines()
    rows += [",,"] * (len(notes) - len(rows))
    empty_note = "," * notes[0].count(",")
    notes = notes + [empty_note] * (len(rows) - len(notes))
    lines = [row + note for row, note in zip(rows, notes, strict=True)]
    data = open_content(serialize("\n".join(lines)))
    assert data.columns.input_names == ["city", "x", "n"]
    assert read_values(data) == X_VALUES


def test_full_column_after_empty_column_is_kept(open_content):
    assert open_content("x,,y\n1.5,,2\n3,,4.5\n7,,1\n").columns.input_names == ["x", "y"]


def test_merged_cells_are_filled(open_content):
    text = "Sales\ncity,measures,\n,x,n\na,1.5,2\n,2.25,\n,4,\nb,10.5,3\n,3.25,5\n,6,\nSource: ACME"
    content = make_workbook(text, "A1:C1", "A2:A3", "B2:C2", "A4:A6", "C4:C6", "A7:A9", "B9:C9", "A10:C10")
    data = open_content(content)
    assert read_cities(data) == list("aaabbb")
    assert read_values(data) == X_VALUES
    assert read_values(data, "n") == [2, 2, 2, 3, 5, 6]


FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "y"])
FILTERED = FRAME[FRAME.x > 0]
INDEXED_FRAMES = {
    "filtered": FILTERED,
    "resampled": FRAME.sample(300, replace=True, random_state=0),
    "MultiIndex": pd.concat({"a": FILTERED, "b": FILTERED}),
    "no names": FILTERED.set_axis([0, 1], axis=1),
}


@pytest.mark.parametrize(
    ("method", "suffix"),
    [("to_csv", "csv"), ("to_excel", "xlsx"), ("to_parquet", "parquet"), ("to_feather", "feather")],
)
@pytest.mark.parametrize("case", INDEXED_FRAMES)
def test_saved_index_is_excluded(tmp_path, case, method, suffix):
    path = tmp_path / f"table.{suffix}"
    getattr(INDEXED_FRAMES[case], method)(path)
    data = open_input(path)
    np.testing.assert_allclose(
        data.source.take_rows(np.arange(data.source.n_rows)).dense, INDEXED_FRAMES[case]
    )
    assert "(a saved index)" in data.columns.describe_columns()
    scored = open_input(path, columns=type(data.columns).from_column_count(2))
    np.testing.assert_allclose(scored.source.take_rows(np.arange(3)).dense, INDEXED_FRAMES[case][:3])


def test_round_tripped_and_dask_indexes_are_excluded(tmp_path):
    round_tripped = pd.read_csv(io.StringIO(FILTERED.to_csv()))
    round_tripped_twice = pd.read_csv(io.StringIO(round_tripped[::2].to_csv()))
    assert open_input(round_tripped_twice).columns.input_names == ["x", "y"]
    pytest.importorskip("dask.dataframe").from_pandas(FILTERED, npartitions=2).to_parquet(tmp_path)
    for data in (tmp_path, pl.read_parquet(tmp_path)):
        assert open_input(data).columns.input_names == ["x", "y"]
    source = open_input(tmp_path, features=["__null_dask_index__"]).source
    assert source.take_rows(np.arange(1)).dense == FILTERED.index[0]
