"""Output files have the result columns, then the input columns. They are checked with other readers."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_sampling.io.writers import write_rows, zip_with_cells
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"])
def test_result_chunks_of_any_size_align_with_cells(tmp_path, name):
    frame = pd.DataFrame({"Score": np.arange(50) / 4, "score_original": 7, "kind": ["a,b", 'c"'] * 25})
    for i, rows in enumerate(np.split(np.arange(50), [9, 10])):
        frame.iloc[rows].to_parquet(tmp_path / f"{i}.parquet", index=False)
    chunks = np.split(np.arange(50), [4, 4, 30])
    results = ({"row": rows, "score": rows / 3, "flagged": rows > 9} for rows in chunks)
    write_rows(tmp_path / name, zip_with_cells(results, open_input(tmp_path).table))
    path = tmp_path / name
    separator = "\t" if "tsv" in name else ","
    written = pd.read_parquet(path) if "parquet" in name else pd.read_csv(path, sep=separator)
    assert list(written) == ["row", "score", "flagged", "Score_original_original", "score_original", "kind"]
    np.testing.assert_allclose(
        written.iloc[:, :3], [[row, row / 3, row > 9] for row in range(50)], rtol=1e-15
    )
    assert written.iloc[:, 3:].to_numpy().tolist() == frame.to_numpy().tolist()


@settings(max_examples=60)
@given(st.lists(st.none() | st.text(' ,;"\r\n\té0a', max_size=5).map("x{}".format), max_size=6))
def test_text_round_trips_through_csv_module(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("out") / "out.csv"
    write_rows(path, [({"row": np.arange(len(cells))}, pa.table({'a,"b': pa.array(cells, pa.string())}))])
    with path.open(newline="", encoding="utf-8") as file:
        assert [*csv.reader(file)] == [
            ["row", 'a,"b'],
            *([str(i), cell or ""] for i, cell in enumerate(cells)),
        ]


def test_formulas_are_escaped_and_numbers_are_not(capsys):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1,2", "\t=1"]
    non_formulas = ["-1.5", "+3e-2", "-", "007", "a=b"]
    write_rows(None, [({"row": np.arange(11)}, pa.table({"=name": formulas + non_formulas}))])
    written = [row[1] for row in csv.reader(io.StringIO(capsys.readouterr().out))]
    assert written == [f"'{cell}" for cell in ["=name", *formulas]] + non_formulas


def test_formula_after_invisible_character_is_escaped(capsys):
    prefixes = [c for c in map(chr, range(1, 0x3001)) if c.isspace() or c < " "]
    prefixes += ["\u200b", "\ufeff", "\n \xa0"]
    # One cell per table, so that each must pass the first-byte filter that is applied to a whole column.
    for cell in [*(f"{prefix}=1+1" for prefix in prefixes), "＝1+1"]:
        write_rows(None, [({"row": np.arange(1)}, pa.table({"x": [cell]}))])
        assert [*csv.reader(io.StringIO(capsys.readouterr().out, newline=""))][1] == ["0", f"'{cell}"]


def test_nested_timestamps_after_year_9999_are_written(tmp_path, capsys):
    timestamps = pa.array([253402300800000], pa.timestamp("ms"))  # the first day of the year 10,000
    nested = {
        "record": pa.StructArray.from_arrays([timestamps], ["at"]),
        "list": pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([timestamps], ["at"])),
        "map": pa.MapArray.from_arrays([0, 1], ["at"], timestamps),
    }
    pq.write_table(pa.table({"x": [1.5], **nested}), tmp_path / "far.parquet")
    write_rows(None, [({"row": np.arange(1)}, open_input(tmp_path / "far.parquet").table.take_cells([0]))])
    assert capsys.readouterr().out.count("10000-01-01 00:00:00") == 3


def test_failed_write_leaves_only_previous_output(tmp_path):
    def yield_batches_then_fail():
        yield from [({"row": np.arange(3)}, None)] * 9
        raise InputError("a shard is damaged")

    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(InputError, match="shard"):
        write_rows(path, yield_batches_then_fail())
    assert [*tmp_path.iterdir()] == [path]
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("in.csv", "is an input"),
        ("link.csv", "is an input"),
        ("no/out.csv", "missing"),
        ("out.xlsx", "unsupported suffix"),
        (".", "regular"),
    ],
)
def test_invalid_output_paths_raise(tmp_path, name, message):
    (source := tmp_path / "in.csv").write_text("x\n1\n")
    (tmp_path / "link.csv").symlink_to(source)
    with pytest.raises(InputError, match=message):
        write_rows(tmp_path / name, [({"row": np.arange(3)}, None)], inputs=[source])
    assert source.read_text() == "x\n1\n"
