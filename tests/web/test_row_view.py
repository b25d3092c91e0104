"""The display of a row against the distribution of the pool."""

import numpy as np
import pyarrow as pa
from cli_tools import HEADER, make_table_rows, write_csv
from page_tools import PageClient

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.web.row_view import RowViewCache

N_ROWS = 1000
LONG_TEXT = "The parcel came late, and the box was open at one end. " * 40


def build_row_view(columns, row, features=None):
    job = gs.Job(pa.table(columns), directory="job", random_state=0, features=features)
    return RowViewCache(get_context(job)).fetch_views([row])[row]


def test_outlier_fields_come_first_with_tail_fractions():
    rows = np.arange(N_ROWS)
    columns = {
        "id": rows,
        "median": (rows + 500) % N_ROWS,
        "colour": np.where(rows >= 980, "mauve", "grey"),
        "size": rows * 2.0,
        "incomplete": pa.array(rows, mask=rows > 969),
        "customer": [f"c{row % 300}" for row in rows],
        "note": [f"{LONG_TEXT}{row}" for row in rows],
        "vector": [[1.0, 2.0]] * N_ROWS,
    }
    view = build_row_view(columns, 995, list(columns)[1:])
    assert [(field.column, field.description) for field in view.outlier_fields] == [
        ("size", "in the highest 0.5%"),
        ("colour", "2% of rows"),
        ("incomplete", "3% of rows"),
    ]
    assert [field.column for field in view.other_fields] == ["note", "id", "median", "customer", "vector"]
    assert view.other_fields[0].cell == f"{LONG_TEXT}995"
    assert abs(view.other_fields[2].position - 0.5) < 0.02
    assert view.outlier_fields[0].position == 1


def test_extreme_constant_and_empty_columns_have_valid_positions():
    rows = np.arange(N_ROWS)
    columns = {
        "huge": np.where(rows % 2, 1e308, -1e308) / (1 + rows % 50),
        "infinite": np.where(rows, rows, np.inf),
        "nearly constant": np.where(rows > 10, 0, rows + 1),
        "constant": np.ones(N_ROWS),
        "empty": pa.nulls(N_ROWS),
    }
    view = build_row_view(columns, 0)
    for field in view.outlier_fields + view.other_fields:
        assert 0 <= field.position <= 1
        assert "nan" not in field.histogram_path
    assert [field.column for field in view.outlier_fields] == ["infinite", "nearly constant", "huge"]


def test_datetimes_are_compared_with_pool_distribution(make_app):
    lines = [
        [f"2024-01-{1 + row % 28:02d} {10 + row % 6}:{row % 60:02d}", f"{1 + row % 28}/02/2024"]
        for row in range(N_ROWS)
    ]
    lines[27][0], lines[28][1] = "2024-01-28 03:00", ""
    write_csv("times.csv", [["paid", "due"], *lines])
    context = make_app("times.csv").extensions["context"]
    (paid,), (due,), _ = context.fetch_views([27])[27]
    assert paid.position == 3 / 24
    assert paid.description == "0.1% near this hour"
    assert paid.histogram_path
    assert due.position == 1
    assert due.histogram_path
    view = context.fetch_views([28])[28]
    assert [field.column for field in view.outlier_fields] == ["due"]


def test_wide_row_collapses_extra_columns(make_app):
    X = np.random.default_rng(0).normal(size=(300, 500))
    X[5, 377] = 40
    np.save("wide.npy", X)
    client = PageClient(make_app("wide.npy"), prefetch=False).load_view("row/5")
    visible, collapsed = client.text.split("more columns")
    assert visible.count("<dt>") == 38
    assert collapsed.count("<dt>") == 462
    assert visible.split("<dt>")[1].startswith("column_378<")


def test_adjacent_rows_view_shows_file_name(make_app):
    write_csv("a.csv", [HEADER, *make_table_rows()[:400]])
    write_csv("b.csv", [HEADER, *make_table_rows()[400:]])
    text = PageClient(make_app(["a.csv", "b.csv"]), prefetch=False).load_view("adjacent/401").text
    assert "Data row 2 of" in text
    assert "b.csv" in text
    assert [row for row in range(600) if f"P{row:05d}" in text] == list(range(398, 405))
