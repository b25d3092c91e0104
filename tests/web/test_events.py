"""Event tables on the labelling page: the proposal, earlier events and history features."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from event_tools import HISTORY, LARGE_ROW, find_earlier_rows, make_events
from page_tools import PageClient

import gpu_sampling as gs
from gpu_sampling.io.table import Table
from gpu_sampling.job.job import get_context
from gpu_sampling.preprocessing.history.events import EventReader
from gpu_sampling.web import event_index

EVENTS = make_events()


@pytest.fixture
def open_page(make_app):
    def open_page(events=EVENTS, **history):
        events.to_csv("events.csv", index=False)
        gs.Job("events.csv", directory="job", random_state=0, **history)
        return PageClient(make_app("events.csv"), prefetch=False)

    return open_page


def get_displayed_events(client, row):
    """Return the rows in each of the view's event tables."""
    sections = client.load_view(f"row/{row}").text.split('class="recent-events"')[1:]
    return [list(map(int, re.findall(r'data-event="(\d+)"', section))) for section in sections]


def get_stored_history():
    return get_context(gs.Job(directory="job")).input.columns.history


def test_start_view_proposes_history(open_page):
    assert "entity_columns=['customer', 'shop']" in html.unescape(open_page().load_view("start").text)


def test_start_view_proposes_nothing_without_timestamp(client):
    assert 'name="history"' not in client.load_view("start").text


def test_saving_start_view_leaves_history_off(open_page):
    open_page().load_view("start", {})
    assert get_stored_history() is None


def test_switch_enables_history(open_page):
    client = open_page()
    client.load_view(f"row/{LARGE_ROW}")
    client.load_view("start", {"history": "on"})
    assert get_stored_history().entity_columns == ("customer", "shop")
    assert len(get_displayed_events(client, LARGE_ROW)) == 2


def test_switch_disables_history(open_page):
    client = open_page(**HISTORY).load_view("start", {"had_history": ""})
    assert get_stored_history() is None
    assert get_displayed_events(client, LARGE_ROW) == []


def test_columns_and_history_change_together(open_page):
    client = open_page()
    client.load_view("start", {"history": "on", "previous": 3})
    assert client.context.encoding.input_names == ["time", "customer", "shop"]
    assert get_stored_history().value_columns == ()


@pytest.mark.parametrize("block_rows", [1 << 20, 64])
def test_earlier_events_match_reference(open_page, monkeypatch, block_rows):
    monkeypatch.setattr(event_index, "_BLOCK_ROWS", block_rows)
    views = open_page(**HISTORY).context.fetch_views(range(100))
    for row, view in views.items():
        expected = [[row, *find_earlier_rows(EVENTS, row, name)] for name in HISTORY["entity_columns"]]
        assert [series.rows for series in view.series] == expected


def test_single_series_shows_preceding_readings(open_page):
    client = open_page(time_column="time")
    assert get_displayed_events(client, 3) == [[3, *find_earlier_rows(EVENTS, 3)]]
    assert "Earlier readings" in client.text


def test_added_part_has_events_of_earlier_parts(open_page):
    client, added = open_page(**HISTORY), make_events(100, "2024-01-21", seed=1)
    added[added.columns[::-1]].to_parquet("added.parquet")
    gs.Job(directory="job").add("added.parquet")
    client.load_view("history")
    row = len(EVENTS) + LARGE_ROW
    expected = find_earlier_rows(pd.concat([EVENTS, added], ignore_index=True), row, "customer")
    assert min(expected) < len(EVENTS) <= max(expected)
    assert get_displayed_events(client, row)[0] == [row, *expected]


@pytest.mark.parametrize("column", ["time", "customer"])
def test_row_with_missing_key_has_no_earlier_events(open_page, column):
    events = EVENTS.assign(**{column: EVENTS[column].mask(EVENTS.index % 7 == 0)})
    client = open_page(events, **HISTORY)
    assert get_displayed_events(client, LARGE_ROW)[0] == []
    assert "None in this table" in client.text


def test_timeline_shows_most_unusual_value_column(open_page):
    events = EVENTS.assign(constant=1.5, noise=np.random.default_rng(0).random(len(EVENTS)), gap=np.nan)
    series = (
        open_page(events[events.columns[::-1]], **HISTORY)
        .context.fetch_views([LARGE_ROW])[LARGE_ROW]
        .series[0]
    )
    assert series.value_column == "amount"
    assert series.points[0] == [1, 1]
    assert series.points[-1][0] == 0


def test_table_without_numbers_has_flat_timeline(open_page):
    client = open_page(EVENTS.drop(columns="amount"), **HISTORY)
    assert {y for _, y in client.context.fetch_views([LARGE_ROW])[LARGE_ROW].series[0].points} == {0}


def test_unusual_history_feature_is_an_outlier_field(open_page):
    view = open_page(**HISTORY).context.fetch_views([LARGE_ROW])[LARGE_ROW]
    cells = [
        field.cell
        for field in view.outlier_fields
        if field.column.startswith("amount relative to this customer")
    ]
    assert 35 < float(cells[0].removesuffix("×")) < 55


def test_label_column_of_other_rows_is_hidden(open_page):
    client = open_page(**HISTORY)
    assert "cleared" not in client.load_view(f"row/{LARGE_ROW}").text
    assert "cleared" not in client.load_view(f"adjacent/{LARGE_ROW}").text


def test_view_does_not_depend_on_labels(open_page, make_app):
    before = open_page(**HISTORY).context.fetch_views(range(100, 120))
    gs.Job(directory="job").learn(range(100), EVENTS["label"][:100] == "confirmed")
    assert make_app("events.csv").extensions["context"].fetch_views(range(100, 120)) == before


def test_prefetched_audit_rows_need_no_read(open_page, monkeypatch):
    client = open_page(**HISTORY)
    client.load_view("audit", {"size": 79})
    client.context.prefetcher.refill_queue()
    monkeypatch.delattr(Table, "take_cells")
    for _ in range(10):
        client.answer_row("normal")
        assert "recent-events" in client.text


def test_index_is_reused(open_page, make_app, monkeypatch):
    expected = get_displayed_events(open_page(**HISTORY), LARGE_ROW)
    monkeypatch.delattr(EventReader, "iter_events")
    assert get_displayed_events(PageClient(make_app("events.csv"), prefetch=False), LARGE_ROW) == expected


def test_truncated_index_is_rebuilt(open_page, make_app):
    expected = get_displayed_events(open_page(**HISTORY), LARGE_ROW)
    next(Path("job").rglob("event_index-orders*")).write_bytes(b"")
    assert get_displayed_events(PageClient(make_app("events.csv"), prefetch=False), LARGE_ROW) == expected


def test_view_follows_change_of_windows_by_another_process(open_page):
    client = open_page(**HISTORY)
    gs.Job(directory="job").choose_columns(windows="2h,5d")
    gs.Job(directory="job")
    client.load_view("row/3")
    client.context.prefetcher.refill_queue()
    assert "5-day mean" in client.load_view("row/3").text
