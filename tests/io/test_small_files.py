"""The fast paths for a pool of many small files give the results of the general code."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_sampling.io.cell_format import CellFormat
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.io.readers import delimited
from gpu_sampling.preprocessing import parsed_files
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.utils.errors import InputError

ROW_COUNT = 120
UNSAMPLED_LINES = [*range(25, 60), *range(85, ROW_COUNT + 1)]


def make_head(header, row, replacements=()):
    lines = [header, *[row] * ROW_COUNT]
    for index, line in dict(replacements).items():
        lines[index] = line
    return [f"{line}\n" for line in lines]


def describe_structure(detect, head):
    try:
        dialect, layout, cell_format = detect(head, ReadOptions(), "table.csv")
    except InputError as error:
        return str(error)
    return dialect.delimiter, bool(dialect.split), {**vars(layout), "body": None}, cell_format


def assert_same_structure(head):
    expected = describe_structure(delimited._detect_structure, head)
    assert describe_structure(delimited._inspect_head, head) == expected


@pytest.mark.parametrize(
    ("header", "row"), [("a,b", "1.5,-2"), ("a;b", "1,5;St. Ives"), ('"a"\t"b"', '7\t"x\ty"')]
)
def test_uniform_head_is_only_sampled(header, row):
    head = make_head(header, row)
    assert_same_structure(head)
    assert len(delimited._inspect_head(head, ReadOptions(), "table.csv").layout.body) < 50


@pytest.mark.parametrize(
    ("header", "row", "other_row"),
    [
        pytest.param("a;b", "1.5;2", "1,5;2", id="decimal mark is outvoted"),
        pytest.param("a,b", "1.5,2", '"1,5",2', id="decimal mark is outvoted in quotes"),
        pytest.param("a,b", "1,2", "1.5,2", id="only decimal mark"),
        pytest.param("a;b", "1;2", "1.234;2", id="ambiguous number"),
        pytest.param("a,b", "1,2", "1,2,3", id="wider rows"),
        pytest.param("a,b", "x,y", "a,z", id="first row recurs"),
    ],
)
def test_unsampled_lines_can_change_the_structure(header, row, other_row):
    head = make_head(header, row, dict.fromkeys(UNSAMPLED_LINES, other_row))
    assert_same_structure(head)


@pytest.mark.parametrize("lines", [dict.fromkeys(range(25, 60), ","), {25: '1,"x', 59: '1,x"'}])
def test_blank_and_multiline_rows_move_the_type_sample(lines):
    assert_same_structure(make_head("a,b", "1,x", lines | dict.fromkeys(range(85, ROW_COUNT + 1), "1,2")))


def test_delimiter_is_chosen_from_the_first_hundred_lines():
    assert_same_structure(["a;b,c\n", *["x;y,1\n"] * 99, *["x,1\n"] * 300])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(",;\t|"))
def test_sampled_head_matches_full_head(data, delimiter):
    cells = ["1", "1.5", "1,5", "1.234", "1.2.3", "", "x", "x;y", '"x,y"', '"1,5"', '"', 'x"', "$2.50", "NA"]
    rows = st.lists(st.sampled_from(cells), min_size=2, max_size=3).map(delimiter.join)
    plain_rows = st.sampled_from(["1 x", "1.5 2", "x 1,5"]).map(lambda row: row.replace(" ", delimiter))
    start, count = data.draw(st.integers(0, ROW_COUNT)), data.draw(st.sampled_from([1, 20, 35]))
    replacements = dict.fromkeys(range(ROW_COUNT + 1)[start : start + count], data.draw(rows))
    assert_same_structure(make_head(f"a{delimiter}b", data.draw(plain_rows), replacements))


@pytest.mark.parametrize("other_cell", ["4", "", "NA", "1e3", "5-", "1-2", "Anna", "1,000.5"])
def test_columns_parsed_together_match_columns_parsed_alone(other_cell):
    columns = [pa.array(["1.5", "-2"]), pa.array(["3", other_cell])]
    cell_format = CellFormat(".", True)
    expected = [cell_format.parse_numbers(cells) for cells in columns]
    np.testing.assert_equal(list(cell_format.parse_columns(columns)), expected)


@pytest.fixture
def pool(tmp_path):
    """Return a directory of 40 files in six formats, and their values."""
    values = np.random.default_rng(0).integers(-9999, 9999, (40, 100, 2)) / 100
    (directory := tmp_path / "pool").mkdir()
    for index, rows in enumerate(values):
        step = -1 if index % 6 == 1 else 1
        text = "".join(f"{a},{b}\n" for a, b in [("x", "y")[::step], *rows[:, ::step]])
        if index % 6 == 2:
            text = text.replace(",", ";").replace(".", ",")
        if index % 6 == 3:
            text = f"Monthly export\n{text}Source: the sales database\n"
        (directory / f"{index}.csv").write_text(text, "utf-16" if index % 6 == 4 else "utf-8")
    return directory, values.reshape(-1, 2)


def read_chunks(source):
    return [chunk.dense for partition in source.make_partitions(10**6) for chunk in partition.read_chunks()]


def test_small_files_keep_their_formats_and_share_chunks(pool, tmp_path):
    directory, expected = pool
    for _ in ("parsed", "cached"):
        chunks = read_chunks(open_input(directory, cache=tmp_path / "cache").source)
        np.testing.assert_array_equal(np.concatenate(chunks), expected)
        assert len(chunks) == 2


def test_resident_batches_stay_within_budget(pool, monkeypatch):
    directory, expected = pool
    monkeypatch.setattr(parsed_files, "_MAX_RESIDENT_BYTES", 50_000)
    data = open_input(directory)
    np.testing.assert_array_equal(np.concatenate(read_chunks(data.source)), expected)
    batches = data.table.spans[0].row_group.cache.resident.values()
    assert 0 < sum(cells.nbytes for columns in batches for cells in columns.values()) <= 50_000


def test_pickled_row_group_has_no_cells(pool):
    directory, expected = pool
    table = open_input(directory).table
    content = pickle.dumps(table.spans[0].row_group)
    assert len(content) < 2000
    ((cells,),) = pickle.loads(content).read_chunks([0])
    assert list(map(float, cells.to_pylist())) == expected[:100, 0].tolist()
