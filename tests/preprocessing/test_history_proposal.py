"""The proposal of `entity_columns` and `time_column`."""

import numpy as np
import pandas as pd
import pytest
from event_tools import HISTORY, make_events

import gpu_sampling as gs
from gpu_sampling.io.readers.parquet import ParquetRowGroup
from gpu_sampling.preprocessing.history_proposal import propose_history
from gpu_sampling.preprocessing.inputs import open_input

ROWS = np.arange(600)


def get_proposal(table, **settings):
    data = open_input(table, **settings)
    return {option.name: option.value for option in propose_history(data.table, data.columns)}


def make_table(**columns):
    return make_events()[["time", "amount"]].assign(**columns)


def test_description_has_exact_options():
    assert (
        gs.Job(make_events()).describe().endswith("entity_columns=['customer', 'shop'], time_column='time'")
    )


def test_proposal_is_not_applied():
    assert "History" not in gs.Job(make_events()).describe()


def test_job_with_history_has_no_proposal():
    assert "entity_columns" not in gs.Job(make_events(), **HISTORY).describe()


def test_table_without_timestamp_has_no_proposal():
    assert get_proposal(make_events().drop(columns="time")) == {}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("wallet_id", ROWS % 40),
        ("machineId", ROWS % 3),
        ("sensor", np.resize(["inlet", "outlet"], 600)),
        ("account no", 1000 + ROWS * 7 % 50),
        ("run", np.char.mod("valve/%d", ROWS // 30)),
    ],
)
def test_repeating_id_is_proposed(name, values):
    assert get_proposal(make_table(**{name: values})) == {"entity_columns": [name], "time_column": "time"}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("payment_id", np.char.mod("P%d", ROWS)),
        ("account_id", np.full(600, "A1")),
        ("quantity", ROWS % 40),
        ("sensor", ROWS % 40 + 0.5),
        ("priority", np.char.mod("P%d", ROWS % 4)),
        ("device_id", np.where(ROWS % 2, None, np.char.mod("D%d", ROWS))),
        ("tags", [[1, 2]] * 600),
    ],
)
def test_other_column_is_not_proposed(name, values):
    assert get_proposal(make_table(**{name: values})) == {}


def test_lines_of_one_order_are_not_events():
    orders = make_table(order_id=np.char.mod("N%d", ROWS))
    assert get_proposal(orders.iloc[ROWS // 4].reset_index(drop=True)) == {}


def test_id_with_few_values_yields_to_id_with_many():
    assert get_proposal(make_events().assign(status_id=ROWS % 3)) == HISTORY


def test_ignored_column_is_not_proposed():
    assert get_proposal(make_events(), ignore=["shop"])["entity_columns"] == ["customer"]


def test_datetime_index_is_proposed():
    events = make_events().set_index("time")
    assert get_proposal(events) == HISTORY
    assert "History" in gs.Job(events, **HISTORY).describe()


def test_timestamp_with_most_values_is_proposed():
    events = make_events()
    events.insert(0, "day", events["time"].dt.floor("D"))
    assert get_proposal(events) == HISTORY


def test_rarely_repeating_id_is_proposed_from_first_row_group(tmp_path, monkeypatch):
    rng, row_count = np.random.default_rng(0), 800_000
    times = pd.date_range("2024-01-01", periods=row_count, freq="s")
    columns = {"time": times, "user_id": rng.integers(0, 100_000, row_count), "size": rng.random(row_count)}
    pd.DataFrame(columns).to_parquet(tmp_path / "log.parquet", row_group_size=100_000)
    data, read_groups = open_input(tmp_path / "log.parquet"), []
    read_chunks = ParquetRowGroup.read_chunks

    def record_read(row_group, fields):
        read_groups.append(row_group)
        return read_chunks(row_group, fields)

    monkeypatch.setattr(ParquetRowGroup, "read_chunks", record_read)
    assert propose_history(data.table, data.columns)[0].value == ["user_id"]
    assert read_groups == [data.table.spans[0].row_group]
    assert len(data.table.spans) > 1
