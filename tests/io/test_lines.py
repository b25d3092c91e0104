"""A large text file is parsed in byte ranges. The result must equal that of sequential parsing."""

import csv
import gzip
import io
import itertools
import os
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_sampling import Job
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers import lines
from gpu_sampling.io.writers import write_rows, zip_with_cells
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing.inputs import open_input, open_table
from gpu_sampling.utils.errors import InputError


def patch_range_size(n_bytes):
    return mock.patch.multiple(lines, _MIN_FILE_BYTES=0, _MAX_RANGE_BYTES=n_bytes)


def write_and_read_csv(table, path):
    write_rows(path, zip_with_cells([{"row": np.arange(table.n_rows)}], table))
    return list(csv.reader(io.StringIO(path.read_bytes().decode(), newline="")))


def read_table_contents(path, **options):
    """Return the results of every way to read the table at `path`, or the error message."""
    try:
        table = open_table(path, ReadOptions(**options))
    except InputError as error:
        return str(error)
    (fragment,) = table.fragments
    parsed_fields = [column.parsed_field for column in fragment.columns if column.parsed_field is not None]
    chunks = []
    if parsed_fields:
        for row_group in fragment.row_groups:
            chunks.extend(row_group.read_chunks(parsed_fields))
    numbers = [np.concatenate(column).astype(str).tolist() for column in zip(*chunks, strict=True)]
    cells = pa.Table.from_batches(table.iter_batches(), table.schema).to_pydict()
    subset = table.take_cells(np.arange(table.n_rows)[::-3]).to_pydict()
    return {
        "columns": fragment.columns,
        "warnings": fragment.warnings,
        "numbers": numbers,
        "cells": cells,
        "subset": subset,
        "output": write_and_read_csv(table, path.with_name("out.csv")),
    }


NUMBERS = st.sampled_from(
    ["", "NA", "nA", "-", " 7 ", "+3", "1e3", "5.", "-inf", "007", '"2.5"', "-999", "$4", "x"]
)
TEXTS = st.sampled_from(
    ["", " ", "é", '"a,b"', '"q""r"', '5" disk', "=1+1", "-x", "a;b", "a\tb", '"a\nb"', '"open']
)
LINES = st.sampled_from(
    ["", ",,", " ", "Total,1", "1,2,3,4", "1,a,2\r3,b,4", "\ufeff1,a,2", "Note: swapped,,"]
)
CHANGES = st.tuples(st.just(0), NUMBERS) | st.tuples(st.just(1), TEXTS) | st.tuples(st.none(), LINES)


@settings(max_examples=150, deadline=None)
@given(
    changes=st.dictionaries(st.integers(0, 79), CHANGES, max_size=2),
    prefix=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    has_final_newline=st.booleans(),
    n_bytes=st.integers(100, 900),
    missing=st.sampled_from([(), ("-999",), ("x",)]),
)
def test_range_parsing_matches_sequential_parsing(
    tmp_path_factory, changes, prefix, newline, has_final_newline, n_bytes, missing
):
    rows = [[f"{i * 0.37:.2f}", f"w{i % 3}", str(i * i % 17)] for i in range(80)]
    for row, (column, cell) in changes.items():
        if column is None:  # `cell` replaces the whole line
            rows[row] = [cell]
        else:
            rows[row][column] = cell
    content = prefix + newline.join(["x,word,k", *map(",".join, rows)])
    if has_final_newline:
        content += newline
    (path := tmp_path_factory.mktemp("lines") / "a.csv").write_bytes(content.encode())
    expected = read_table_contents(path, missing=missing)
    with patch_range_size(n_bytes):
        assert read_table_contents(path, missing=missing) == expected


@pytest.mark.parametrize(
    "content",
    [
        "x;word\n" + "".join(f"{i},{i % 7}5;w{i % 3}\n" for i in range(90)),
        "x\tword\n" + "".join(f"{i},{i % 7}5\tw{i % 3}\n" for i in range(90)),
        "x,word\r" + "".join(f"{i}.5,w{i % 3}\r" for i in range(90)),
        ",x,word,\n" + "".join(f"{i},{i}.5,w{i % 3},\n" for i in range(90)),
        "word,x\n" + "".join(f"w{i % 3},{i}.25\n" for i in range(90)) + f"Total,{90 * 89 / 2 + 22.5}\n",
        "x\n" + "".join(f"{i}.5\n" if i % 9 else "\n" for i in range(90)),
        "".join(f"{i}.5,{i % 4}\n" for i in range(90)),
    ],
)
def test_range_parsing_supports_other_layouts(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    expected = read_table_contents(path)
    with patch_range_size(150):
        assert read_table_contents(path) == expected
    assert len(expected["numbers"][0]) in (80, 90)


def test_invalid_utf8_error_names_line(tmp_path):
    rows = [b"%d,w\n" % i for i in range(3000)]
    rows[2500] = b"1,\xe9\n"
    (path := tmp_path / "a.csv").write_bytes(b"x,word\n" + b"".join(rows))
    with patch_range_size(5000), pytest.raises(InputError, match="line 2,502"):
        open_input(path)


@pytest.fixture
def large_csv(tmp_path):
    X = np.random.default_rng(0).standard_normal((12_000, 5))
    np.savetxt(tmp_path / "a.csv", X, delimiter=",", header="a,b,c,d,e", comments="")
    return tmp_path / "a.csv", X


def test_cache_stores_numbers_and_source_supplies_text(tmp_path, large_csv):
    path, X = large_csv
    for _ in range(2):  # the second time from the cache
        data = open_input(path, cache=tmp_path / "cache")
        np.testing.assert_array_equal(data.source.take_rows(np.arange(len(X))).dense, X)
        assert data.table.take_cells([7])["c"].to_pylist() == [f"{X[7, 2]:.18e}"]
    assert sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) < 1.2 * X.nbytes


@pytest.mark.parametrize("cache", [None, "cache"])
def test_source_modified_after_parsing_raises(tmp_path, large_csv, cache):
    path, _ = large_csv
    table = open_input(path, cache=tmp_path / cache if cache else None).table
    path.write_bytes(path.read_bytes().replace(b"1", b"2"))
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match="changed while"):
        table.take_cells([7])
    path.unlink()
    with pytest.raises(InputError, match="no longer exists"):
        table.take_cells([7])


def test_open_job_accepts_source_rewritten_with_same_content(tmp_path, large_csv):
    path, X = large_csv
    for _ in range(2):  # the second time from the cache
        job = Job(path, directory=tmp_path / "job")
    path.write_bytes(path.read_bytes())
    os.utime(path, (1, 1))
    (row,) = job.pick(1)
    assert get_context(job).input.table.take_cells([row])["c"].to_pylist() == [f"{X[row, 2]:.18e}"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('1.5,"a,=1" b', '1.5,"a,=1 b"'),
        ('"1".5,w', "1.5,w"),
        ('1.5,5" disk', '1.5,"5"" disk"'),
        ("1.5\t,w", '"1.5\t",w'),
        ('"1.5","a,""b"""', '"1.5","a,""b"""'),
    ],
)
def test_only_unambiguous_lines_are_passed_through(tmp_path, line, expected):
    rows = [f"{i}.5,w{i % 3}" for i in range(80)]
    (path := tmp_path / "a.csv").write_text("\n".join(["x,word", *rows, line, *rows]))
    with patch_range_size(150):
        write_and_read_csv(open_table(path, ReadOptions()), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[81] == f"80,{expected}"


def test_cache_files_of_stale_and_abandoned_parses_are_deleted(tmp_path, large_csv):
    path, cache = large_csv[0], tmp_path / "cache"
    open_input(path, cache=cache)
    rows = path.read_text().splitlines()
    rows[9000] += "\n "
    path.write_text("\n".join(rows))
    with patch_range_size(1 << 18):
        assert open_input(path, cache=cache).table.n_rows == 12_000
    assert sorted(file.suffix for file in cache.iterdir()) == [".arrow", ".json"]


@pytest.mark.parametrize(
    ("failure", "expected_error"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "No space"), InputError)],
)
def test_interrupted_parse_leaves_no_cache_files(tmp_path, large_csv, failure, expected_error):
    new_file, calls = pa.ipc.new_file, itertools.count()

    def fail_on_fourth_call(*arguments):
        if next(calls) == 3:
            raise failure
        return new_file(*arguments)

    with (
        patch_range_size(1 << 17),
        mock.patch.object(pa.ipc, "new_file", fail_on_fourth_call),
        pytest.raises(expected_error),
    ):
        open_input(large_csv[0], cache=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_parallel_parsing_preserves_file_order(tmp_path):
    for i in range(12):
        n_rows = 0 if i == 4 else 100
        content = b"x,y\n" + b"".join(b"%d,1\n" % (100 * i + k) for k in range(n_rows))
        (tmp_path / f"{i:02}.csv.gz").write_bytes(gzip.compress(content))
    values = open_input(tmp_path, features=["x"]).source.take_rows(np.arange(1100)).dense[:, 0]
    assert values.tolist() == [*range(400), *range(500, 1200)]
