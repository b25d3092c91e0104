"""The ID column, following a changed table, and rows that `add` is given twice."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from order_tools import (
    ID_FORMATS,
    get_labels_by_id,
    get_truth,
    label_rows,
    make_orders,
    save_table,
    shuffle_rows,
)

import gpu_sampling as gs
from gpu_sampling.io import row_ids
from gpu_sampling.io.cell_hashes import hash_columns

ORDERS = make_orders()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_job(data, orders=ORDERS, audit_size=0, **settings):
    job = gs.Job(data, directory="job", random_state=0, **settings)
    label_rows(job, orders, np.arange(50))
    label_rows(job, orders, job.pick(10))
    if audit_size:
        label_rows(job, orders, job.audit(audit_size))
    return job


def hash_cells(cells):
    return hash_columns(["a"], [pa.array(cells)])[0].tolist()


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ([1.5, None, 3.0, -0.0], ["1,50", "NA", "3", "0"]),
        (np.array([0.1, 2.7], np.float32), ["0.1", "2.7"]),
        ([True, False], ["TRUE", "false"]),
        ([2**60 + 1, 5], [str(2**60 + 1), "5"]),
        (pd.to_datetime(["2026-01-02 00:00", "2026-01-02 10:30"]), ["2026-01-02", "2026-01-02T10:30:00Z"]),
        (["=1+1", "é"], ["'=1+1", "e\u0301 "]),
    ],
)
def test_cell_hash_is_independent_of_the_format(typed, text):
    assert hash_cells(typed) == hash_cells(text)


@given(st.lists(st.from_regex(r"[-+ ]?[0-9a-f.,]{0,20}|inf|nan", fullmatch=True), min_size=1, max_size=6))
def test_cell_hash_is_independent_of_the_other_cells(cells):
    assert hash_cells(cells) == [hash_cells([cell])[0] for cell in cells]


def test_distinct_cells_have_distinct_hashes():
    cells = [
        *map(str, range(2**60, 2**60 + 500)),
        *map(str, range(500)),
        "ab",
        "ba",
        "0.5",
        "2026-01-02 10:00",
    ]
    assert len(set(hash_cells(cells))) == len(cells)


@pytest.mark.parametrize("id_format", ID_FORMATS)
def test_id_column_is_inferred(id_format):
    assert gs.Job(save_table(make_orders(id_format=id_format), "orders.csv")).id_column == "order_id"


def test_named_index_is_the_id_and_not_a_feature():
    job = gs.Job(ORDERS.rename(columns={"order_id": "reference"}).set_index("reference"))
    assert job.id_column == "reference"
    assert "reference" not in job.detector.feature_names_in_


def test_ignored_id_column_is_inferred():
    assert gs.Job(ORDERS, ignore=["order_id"]).id_column == "order_id"


def test_repeating_identifier_is_not_inferred(caplog):
    assert gs.Job(pd.concat([ORDERS, ORDERS[5:6]])).id_column is None
    assert "'A-00005' in both rows 5 and 600" in caplog.text


@pytest.mark.parametrize("max_keys", [100, 1 << 25])
@pytest.mark.parametrize(
    ("value", "message"), [("A-00003", "'A-00003' in both rows 3 and 9"), (None, "row 9")]
)
def test_explicit_id_column_is_refused_by_value(value, message, max_keys, monkeypatch):
    monkeypatch.setattr(row_ids, "_MAX_KEYS", max_keys)
    orders = ORDERS.copy()
    orders.loc[9, "order_id"] = value
    with pytest.raises(gs.InputError, match=message):
        gs.Job(orders, id_column="order_id", directory="job")
    assert not Path("job/job.json").exists()


def test_id_column_of_a_stored_job_can_be_changed():
    orders = ORDERS.assign(weight=np.random.default_rng(0).permutation(600) / 7)
    expected = get_labels_by_id(create_job(orders), orders)
    gs.Job(orders, directory="job", id_column="weight")
    shuffled = shuffle_rows(orders)
    job = gs.Job(shuffled.drop(columns="order_id"), directory="job")
    assert get_labels_by_id(job, shuffled) == expected


def test_labels_file_has_the_id_and_kind():
    gs.Job(ORDERS, directory="job").learn([7, 8], [1, 0], kinds=["=odd, one", None])
    lines = pd.read_csv("job/labels.csv", keep_default_na=False)
    assert lines.drop(columns="row_hash").values.tolist() == [
        [7, 1, "'=odd, one", "A-00007"],
        [8, 0, "", "A-00008"],
    ]


@pytest.mark.parametrize("id_format", ["code", "counter"])
def test_learn_refuses_the_id_column(id_format):
    orders = make_orders(2000, id_format=id_format)
    with pytest.raises(gs.InputError, match="import_labels"):
        gs.Job(orders).learn(orders["order_id"][:5], [0] * 5)


def test_learn_accepts_ids_that_are_positions():
    orders = ORDERS.assign(order_id=range(600))
    assert gs.Job(orders).learn(orders["order_id"][:5], [0] * 5).labelled == 5


@pytest.mark.parametrize("id_format", ID_FORMATS)
@pytest.mark.parametrize("new_path", ["orders.csv", "orders.parquet", None])
def test_job_follows_a_sorted_table(id_format, new_path, caplog):
    orders = make_orders(id_format=id_format)
    job = create_job(save_table(orders, "orders.csv"), orders, audit_size=60)
    expected, audited = get_labels_by_id(job, orders), job.estimate().audited
    shuffled = shuffle_rows(orders)
    job = gs.Job(save_table(shuffled, new_path) if new_path else shuffled, directory="job")
    assert get_labels_by_id(job, shuffled) == expected
    assert "Row numbers have changed" in caplog.text
    estimate = job.estimate()
    assert estimate.audited == audited
    assert estimate.positives.low <= 30 <= estimate.positives.high
    assert get_truth(shuffled)[job.suspects(3)].all() or sum(job.labels.values()) > 27


def test_followed_job_reopens_without_a_message(caplog):
    create_job(save_table(ORDERS, "orders.csv"))
    save_table(shuffle_rows(ORDERS), "orders.csv")
    expected = gs.Job(directory="job").labels
    caplog.clear()
    assert gs.Job(directory="job").labels == expected == dict(pd.read_csv("job/labels.csv").values[:, :2])
    assert not caplog.text


def test_conversion_to_xlsx_changes_no_cell(caplog):
    create_job(save_table(ORDERS, "orders.parquet"), audit_size=60)
    gs.Job(save_table(ORDERS, "orders.xlsx"), directory="job")
    assert "audits still hold" in caplog.text
    assert "other cells" not in caplog.text


@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize("position", [0, 5])
def test_new_column_can_become_a_feature(is_file, position, caplog):
    expected = create_job(save_table(ORDERS, "orders.csv") if is_file else ORDERS).labels
    orders = ORDERS.copy()
    orders.insert(position, "weight", np.random.default_rng(1).normal(size=600))
    job = gs.Job(save_table(orders, "orders.csv") if is_file else orders, directory="job", keep=["weight"])
    assert "New columns" in caplog.text
    assert job.labels == expected
    assert set(job.detector.feature_names_in_) == {"amount", "items", "shop", "placed", "weight"}
    assert (job.detector.predict(orders) == get_truth(orders)).mean() > 0.97


def test_audit_ends_if_unlabelled_rows_change(caplog):
    job, orders = create_job(ORDERS, audit_size=60), ORDERS.copy()
    orders.loc[np.setdiff1d(range(600), list(job.labels))[:3], "amount"] = 8.0
    assert gs.Job(orders, directory="job").estimate().audited == 0
    assert "labels now train" in caplog.text


def test_job_follows_appended_rows(caplog):
    expected = get_labels_by_id(create_job(ORDERS, audit_size=60), ORDERS)
    orders = shuffle_rows(pd.concat([ORDERS, make_orders(100, 600, seed=1)]))
    job = gs.Job(orders, directory="job")
    assert get_labels_by_id(job, orders) == expected
    assert job.estimate().audited == 0
    assert "700 rows, from 600" in caplog.text


def test_changed_column_is_named(caplog):
    create_job(ORDERS)
    gs.Job(ORDERS.assign(items=ORDERS["items"] + 1), directory="job")
    assert "other cells, in 'items'" in caplog.text


def test_job_follows_one_of_several_parts():
    later, job = make_orders(200, 600, seed=1), create_job(save_table(ORDERS, "first.csv"))
    job.add(save_table(later, "later.csv"))
    job.learn([607, 608], [1, 0])
    expected = get_labels_by_id(job, pd.concat([ORDERS, later]))
    save_table(later[::-1], "later.csv")
    assert get_labels_by_id(gs.Job(directory="job"), pd.concat([ORDERS, later[::-1]])) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda orders: shuffle_rows(orders).assign(order_id=orders["order_id"]), "rows with other cells"),
        (
            lambda orders: orders.drop(40).assign(order_id=orders["order_id"][:-1].values),
            "rows with other cells",
        ),
        (
            lambda orders: make_orders(seed=1).assign(items=orders["items"] // 60, shop="a"),
            "rows with other cells",
        ),
        (lambda orders: pd.concat([orders, orders[-1:]]), "'A-00599' in both rows"),
        (lambda orders: orders.replace({"A-00007": "A-00008", "A-00008": "A-00007"}), "with other cells"),
        (lambda orders: orders[1:], "no longer has the labelled 'A-00000'"),
        (lambda orders: pd.concat([orders, orders[:1]]), "'A-00000' in both rows"),
        (lambda orders: orders.drop(columns="order_id"), "lacks the ID column"),
        (lambda orders: orders.drop(columns="amount"), "has changed.*'amount'"),
    ],
)
def test_table_that_cannot_be_followed_changes_nothing(change, message):
    create_job(save_table(ORDERS, "orders.csv"))
    content = Path("job/job.json").read_bytes()
    save_table(change(ORDERS), "orders.csv")
    with pytest.raises(gs.InputError, match=message):
        gs.Job(directory="job")
    assert Path("job/job.json").read_bytes() == content


def test_open_job_is_refused_after_another_follows_the_table():
    job = create_job(ORDERS)
    gs.Job(shuffle_rows(ORDERS), directory="job")
    with pytest.raises(gs.InputError, match="Reopen"):
        job.learn([100], [0])


@pytest.mark.parametrize("directory", [None, "job"])
@pytest.mark.parametrize("path", [None, "all.csv", "all.parquet"])
def test_add_skips_the_rows_of_a_cumulative_export(directory, path):
    job, later = gs.Job(ORDERS, directory=directory), make_orders(200, 600, seed=1)
    cumulative = shuffle_rows(pd.concat([ORDERS, later]))
    addition = job.add(save_table(cumulative, path) if path else cumulative)
    assert (addition.skipped, addition.rows) == (600, range(600, 800))
    assert "Skipped 600 rows" in str(addition)
    job.import_labels(pd.DataFrame({"order_id": later["order_id"], "label": get_truth(later)}))
    assert sorted(job.labels) == list(range(600, 800))


def test_add_stops_using_a_counter_that_restarts(caplog):
    job = gs.Job(make_orders(id_format="counter"), directory="job")
    assert len(job.add(make_orders(id_format="counter", seed=1)).rows) == 600
    assert job.id_column is None
    assert "'order_id' is no longer used" in caplog.text


def test_add_refuses_a_repeated_explicit_id():
    job = gs.Job(ORDERS, id_column="order_id", directory="job")
    with pytest.raises(gs.InputError, match="'A-00599'"):
        job.add(make_orders(100, 599, seed=1))
    assert len(job.parts) == 1


@pytest.mark.parametrize("rows", [slice(100, 200), slice(0, 5000)])
def test_add_refuses_wholesale_repetition_without_ids(rows):
    X = np.random.default_rng(0).normal(size=(5000, 3))
    with pytest.raises(gs.InputError, match="counted twice"):
        gs.Job(X[:600]).add(X[rows])


@pytest.mark.parametrize("level_count", [2, 10, 25, 50])
def test_add_accepts_rows_that_repeat_by_chance(level_count):
    old, new = np.random.default_rng(0).integers(level_count, size=(2, 600, 2)).astype(float)
    assert len(gs.Job(old).add(new).rows) == 600


def test_followed_table_may_reorder_and_drop_columns():
    orders = ORDERS.assign(customer_id=np.arange(600) % 40, comment="")
    create_job(save_table(orders, "orders.csv"))
    save_table(orders[orders.columns[-2::-1]], "orders.csv")
    job = gs.Job(directory="job")
    assert "entity_columns=['customer_id'], time_column='placed'" in job.describe()
    job.choose_columns(entity_columns=["customer_id"], time_column="placed", ignore=["items"])
    assert set(job.detector.feature_names_in_) == {"amount", "shop", "placed", "customer_id"}


@pytest.mark.parametrize(("name", "expected"), [("UDI", "UDI"), ("index", "order_id")])
def test_first_of_two_identifiers_is_preferred_unless_it_is_a_row_number(name, expected):
    orders = pd.concat([pd.Series(range(600), name=name), ORDERS], axis=1)
    assert gs.Job(orders).id_column == expected
