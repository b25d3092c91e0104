"""`import_labels`, `export_labels` and `label_column`."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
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
from gpu_sampling.job import label_exchange
from gpu_sampling.job.job import get_context
from gpu_sampling.job.label_log import LabelEntry
from gpu_sampling.job.learning import record_answers

ORDERS = make_orders()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_labels(orders=ORDERS, count=60, words=(1, 0)):
    lines = orders[:count][::-1]
    return pd.DataFrame({"order_id": lines["order_id"], "label": np.where(get_truth(lines), *words)})


def get_expected_labels(count=60):
    return dict(enumerate(get_truth(ORDERS)[:count]))


@pytest.mark.parametrize("id_format", ID_FORMATS)
@pytest.mark.parametrize("path", [None, "old.csv", "old.parquet"])
def test_labels_are_matched_by_id(id_format, path):
    orders = make_orders(id_format=id_format)
    job, labels = gs.Job(orders), make_labels(orders)
    assert job.import_labels(save_table(labels, path) if path else labels).labelled == 60
    assert job.labels == get_expected_labels()


@pytest.mark.parametrize("convert", [pl.from_pandas, lambda labels: labels.set_index("order_id")])
def test_other_frames_are_imported(convert):
    job = gs.Job(ORDERS)
    job.import_labels(convert(make_labels()))
    assert job.labels == get_expected_labels()


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (("Yes", "no "), {}),
        (("Fraud", "ok"), {"positive": "fraud"}),
        (("fraud", "ok"), {"negative": "OK"}),
        (("fraud", "ok"), {"positive": "fraud", "negative": "ok"}),
        ((0, 1), {"positive": 0}),
        ((0, 1), {"negative": 1}),
        ((-1, 1), {"positive": -1}),
        ((2, 1), {"positive": 2}),
        ((1, -1), {"negative": "-1"}),
    ],
)
def test_class_words(words, names):
    job = gs.Job(ORDERS)
    job.import_labels(make_labels(words=words), **names)
    assert job.labels == get_expected_labels()


def test_values_other_than_the_negative_are_kinds():
    job, labels = gs.Job(ORDERS), make_labels(count=4).assign(label=["-", "disk", "net", "disk"])
    job.import_labels(labels, negative="-")
    assert job.kinds == {"disk": 2, "net": 1}


@pytest.mark.parametrize("names", [{}, {"positive": "fraud"}, {"negative": "fine"}])
def test_unknown_words_are_refused(names):
    labels = make_labels(count=3).assign(label=["fraud", "ok", "unsure"])
    with pytest.raises(gs.InputError, match="'unsure'"):
        gs.Job(ORDERS).import_labels(labels, **names)


def test_unknown_id_rejects_the_whole_import():
    job, labels = gs.Job(ORDERS[1:]), make_labels()
    with pytest.raises(gs.InputError, match=r"1 of the 60.*'A-00000'"):
        job.import_labels(labels)
    assert not job.labels
    assert job.import_labels(labels, skip_unknown=True).labelled == 59


def test_conflict_within_the_table_is_refused():
    with pytest.raises(gs.InputError, match=r"conflicting.*'A-00003'"):
        gs.Job(ORDERS).import_labels(pd.DataFrame({"order_id": ["A-00003"] * 2, "label": [0, 1]}))


def test_conflict_with_the_job_needs_correct():
    job = gs.Job(ORDERS)
    job.learn([3], [1])
    with pytest.raises(gs.InputError, match=r"'A-00003'.*correct=True"):
        job.import_labels(make_labels())
    assert job.labels == {3: True}
    assert job.import_labels(make_labels(), correct=True).corrected == 1


def test_ids_without_their_leading_zeros_are_matched(caplog):
    orders = make_orders(id_format="leading zeros")
    job = gs.Job(orders)
    job.import_labels(pd.read_csv(save_table(make_labels(orders), "old.csv")))
    assert job.labels == get_expected_labels()
    assert "leading zeros" in caplog.text


def test_ids_that_differ_only_in_leading_zeros():
    job = gs.Job(ORDERS[:3].assign(order_id=["7", "07", "8"]), id_column="order_id")
    with pytest.raises(gs.InputError, match="'7' in row 0 and '07' in row 1"):
        job.import_labels(pd.DataFrame({"order_id": [7], "label": [1]}))
    job.import_labels(pd.DataFrame({"order_id": ["07"], "label": [1]}))
    assert job.labels == {1: True}


def test_rounded_ids_are_refused():
    orders = make_orders(id_format="18 digits")
    with pytest.raises(gs.InputError, match="rounded"):
        gs.Job(orders).import_labels(make_labels(orders).astype({"order_id": float}))


def test_ids_of_other_rows_are_refused():
    last_month = make_orders(seed=1)[:60].assign(label=0)
    with pytest.raises(gs.InputError, match="rows with other cells"):
        gs.Job(ORDERS).import_labels(last_month, skip_unknown=True)


def test_table_without_a_key_is_refused():
    with pytest.raises(gs.InputError, match="ID column 'order_id'"):
        gs.Job(ORDERS).import_labels(make_labels().rename(columns={"order_id": "key"}))


def test_rows_without_ids_are_matched_by_their_cells():
    cells = ORDERS.drop(columns="order_id")
    job = gs.Job(cells)
    job.import_labels(shuffle_rows(cells.assign(label=get_truth(ORDERS))[:60]))
    assert job.labels == get_expected_labels()


def test_too_many_labels_are_refused(monkeypatch):
    monkeypatch.setattr(label_exchange, "MAX_IMPORTED_LABELS", 59)
    with pytest.raises(gs.InputError, match="60 labels; the limit is 59"):
        gs.Job(ORDERS).import_labels(make_labels())


def list_entries(job, orders):
    state = get_context(job).state
    entries = [entry for entries in state.active_entries.values() for entry in entries]
    return {(orders["order_id"].iloc[entry.row], *entry[1:-1]) for entry in entries}


@pytest.mark.parametrize("id_format", ID_FORMATS)
@pytest.mark.parametrize("path", ["out.csv", "out.parquet", "out.xlsx"])
def test_export_is_read_back_whole(id_format, path):
    orders = make_orders(id_format=id_format).assign(kind="own", note="own")
    job = gs.Job(orders)
    job.learn(range(40), get_truth(orders)[:40], kinds=["=big"] * 20 + [None] * 20, by="Ada")
    job.learn([7], [0], by="Bo")
    record_answers(get_context(job), [LabelEntry(47, True, note='+1, "sure"\nvery')], decide=False)
    job.export_labels(path)
    shuffled = shuffle_rows(orders)
    new_job = gs.Job(shuffled)
    new_job.import_labels(path)
    assert list_entries(new_job, shuffled) == list_entries(job, orders)
    assert list(new_job.disputes.values()) == [{"Ada": True, "Bo": False}]
    assert job.import_labels(path).labelled == 0


def test_export_marks_audit_rows_and_has_the_cells():
    job = gs.Job(ORDERS, random_state=0)
    label_rows(job, ORDERS, np.arange(40))
    label_rows(job, ORDERS, audit_rows := job.audit(30))
    job.export_labels("out.parquet")
    lines = pd.read_parquet("out.parquet")
    assert set(lines["row"][lines["audit"] == 1]) == set(audit_rows)
    assert lines[ORDERS.columns].equals(ORDERS.iloc[lines["row"]].reset_index(drop=True))


@pytest.mark.parametrize("id_format", ["leading zeros", "18 digits"])
def test_export_survives_a_spreadsheet_that_rounds_ids(id_format):
    orders = make_orders(id_format=id_format)
    job = gs.Job(orders)
    label_rows(job, orders, np.arange(60))
    job.export_labels("out.csv")
    text = re.sub(r"(?<=,)\d{8,18}(?=,)", lambda match: f"{float(match[0]):.6G}", Path("out.csv").read_text())
    Path("saved.csv").write_text(text)
    new_job = gs.Job(shuffled := shuffle_rows(orders))
    new_job.import_labels("saved.csv")
    assert get_labels_by_id(new_job, shuffled) == get_labels_by_id(job, orders)


@pytest.mark.parametrize("has_id", [True, False])
def test_labels_file_is_imported_into_a_sorted_table(has_id):
    columns = ORDERS.columns if has_id else ORDERS.columns.drop("order_id")
    job = gs.Job(save_table(ORDERS[columns], "orders.csv"), directory="job")
    label_rows(job, ORDERS, np.arange(60))
    shuffled = shuffle_rows(ORDERS)
    new_job = gs.Job(shuffled[columns].assign(**({"weight": shuffled["items"] / 3} if has_id else {})))
    new_job.import_labels("job/labels.csv")
    assert get_labels_by_id(new_job, shuffled) == get_labels_by_id(job, ORDERS)


def test_labels_file_of_an_array_is_imported_into_its_reverse():
    X = np.random.default_rng(0).normal(size=(100, 3))
    gs.Job(X, directory="job").learn([0, 5], [1, 0])
    job = gs.Job(X[::-1])
    job.import_labels("job/labels.csv")
    assert job.labels == {99: True, 94: False}


@pytest.mark.parametrize("path", ["orders.csv", "notes.csv", "job/labels.csv"])
def test_export_overwrites_no_other_file(path):
    job = gs.Job(save_table(ORDERS, "orders.csv"), directory="job")
    job.learn([1], [0])
    Path("notes.csv").write_text("mine")
    content = Path(path).read_bytes()
    with pytest.raises(gs.InputError):
        job.export_labels(path)
    assert Path(path).read_bytes() == content


def make_partly_labelled(orders, count=60):
    return orders.assign(
        verdict=np.where(np.arange(len(orders)) < count, np.where(get_truth(orders), "bad", "ok"), "")
    )


def test_label_column_is_imported_and_never_queried():
    job = gs.Job(make_partly_labelled(ORDERS, 500), label_column="verdict", positive="bad", random_state=0)
    assert job.labels == get_expected_labels(500)
    assert "verdict" not in job.detector.feature_names_in_
    assert min(*job.pick(40), *job.audit(40)) >= 500


def test_label_column_applies_to_added_parts_and_keeps_corrections():
    settings = {"directory": "job", "label_column": "verdict", "positive": "bad"}
    gs.Job(make_partly_labelled(ORDERS), **settings).learn([0], [1])
    job = gs.Job(make_partly_labelled(ORDERS), **settings)
    job.add(make_partly_labelled(make_orders(100, 600, seed=1), 10))
    assert job.labels == get_expected_labels() | {0: True} | {600 + i: i == 7 for i in range(10)}


def test_import_that_answers_a_biased_part_of_an_audit_ends_it():
    job = gs.Job(ORDERS, random_state=0)
    label_rows(job, ORDERS, np.arange(40))
    job.audit(40)
    job.import_labels(make_labels(count=300))
    assert job.estimate().audited == 0


def test_import_can_answer_an_audit():
    job = gs.Job(ORDERS, random_state=0)
    label_rows(job, ORDERS, np.arange(40))
    job.import_labels(make_labels(ORDERS.iloc[job.audit(40)[:-2]]))
    assert job.estimate().audited == 38


def test_imported_positives_do_not_inflate_the_estimates():
    rng = np.random.default_rng(0)
    y = np.arange(6000) % 30 == 0
    X, ratios = rng.normal(size=(6000, 4)) + 1.3 * y[:, None], []
    for seed in range(3):
        job = gs.Job(X, random_state=seed)
        job.learn(rng.choice(np.flatnonzero(y), 100, replace=False), [1] * 100)
        job.learn(rows := job.audit(100), y[rows])
        ratios.append(job.estimate().positives.value / y.sum())
    assert 0.75 < np.mean(ratios) < 1.3


@pytest.mark.parametrize("seed", range(4))
def test_labels_from_one_region_do_not_flag_the_rest_of_the_pool(seed):
    X = np.random.default_rng(seed).normal(size=(6000, 4))
    y = (X[:, 0] > 1.6) & (X[:, 1] > -1.5)
    job, alerts = gs.Job(X, random_state=0), np.argsort(-X[:, 0])[:300]
    job.learn(alerts, y[alerts])
    assert job.detector.predict(X).sum() < 2 * y.sum()


@pytest.mark.parametrize("path", ["job/labels.csv", "out.csv"])
def test_labels_are_matched_by_their_cells_after_a_renumbering(path):
    orders = ORDERS.assign(a=1, b=2, c=3, d=4, e=5)
    job = gs.Job(orders, directory="job")
    label_rows(job, orders, np.arange(60))
    job.export_labels("out.csv")
    shuffled = shuffle_rows(orders)
    new_job = gs.Job(shuffled.assign(order_id=orders["order_id"]))
    new_job.import_labels(path)
    assert get_labels_by_id(new_job, shuffled) == get_labels_by_id(job, orders)


def test_constant_columns_are_no_evidence_of_the_same_row():
    constants = dict.fromkeys("abcdefg", 1)
    with pytest.raises(gs.InputError, match="rows with other cells"):
        gs.Job(ORDERS.assign(**constants)).import_labels(
            make_orders(seed=1)[:60].assign(label=0, **constants)
        )


def test_corrected_cells_do_not_prevent_an_import():
    lines = ORDERS[:60].assign(label=get_truth(ORDERS)[:60], shop="closed")
    lines.loc[3, "items"] = 0
    assert gs.Job(ORDERS).import_labels(lines).labelled == 60


def test_unknown_id_in_an_export_is_refused():
    job = gs.Job(ORDERS)
    label_rows(job, ORDERS, np.arange(60))
    job.export_labels("out.csv")
    with pytest.raises(gs.InputError, match="lacks: 'order_id' is 'B'"):
        gs.Job(ORDERS).import_labels(pd.read_csv("out.csv").replace("A-00003", "B"))


def test_ids_cut_to_15_digits_are_refused_although_they_exist():
    job = gs.Job(make_orders(3000, id_format="18 digits"))
    with pytest.raises(gs.InputError, match="rounded"):
        job.import_labels(pd.DataFrame({"order_id": ["900000000000001000"], "label": [1]}))


def test_one_stays_positive_beside_a_named_positive():
    job = gs.Job(ORDERS)
    job.import_labels(make_labels(count=2).assign(label=["fraud", "1"]), positive="fraud")
    assert job.labels == {0: True, 1: True}


def test_kind_and_note_are_imported_although_the_pool_has_such_columns():
    job = gs.Job(ORDERS.assign(kind=ORDERS["shop"]))
    job.import_labels(make_labels(count=1).assign(label=1, kind="theft", note="seen"))
    job.import_labels(make_labels(count=1).assign(label=1, labeller="Ada"))
    assert get_context(job).state.effective_entries[0][1:5] == (True, "theft", "Ada", "seen")


def test_new_values_of_the_label_column_are_imported_from_a_changed_or_cumulative_table():
    gs.Job(make_partly_labelled(ORDERS), directory="job", label_column="verdict", positive="bad")
    job = gs.Job(save_table(make_partly_labelled(ORDERS, 80), "orders.csv"), directory="job")
    assert job.labels == get_expected_labels(80)
    job.add(make_partly_labelled(pd.concat([ORDERS, make_orders(100, 600, seed=1)]), 100))
    assert job.labels == get_expected_labels(100)
