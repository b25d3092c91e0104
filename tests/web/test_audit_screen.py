"""Stopping an audit, and an audit that finds the first positives, in Chromium."""

import numpy as np
import pytest
from cli_tools import IS_RARE
from page_tools import delay_responses, get_displayed_row, press_key
from playwright.sync_api import expect

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

pytestmark = pytest.mark.browser


@pytest.fixture
def job(working_directory):
    return gs.Job("parts.csv", directory="job", random_state=0)


def draw_audit(job, size, label_count=0):
    rows = job.audit(size).tolist()
    job.learn(rows[:label_count], IS_RARE[rows[:label_count]])
    return rows


def read_state(job):
    return get_context(job).store.read_snapshot().state


def train_detector(job, rows=range(120)):
    job.learn(rows, IS_RARE[rows])


def test_stop_unlocks_results_and_downloads(job, serve_job, open_tab):
    train_detector(job)
    rows = draw_audit(job, 100, 15)
    page = open_tab(f"{serve_job()}#audit")
    press_key(page)
    delay_responses(page)
    page.get_by_role("button", name="Stop the audit").dblclick()
    expect(page.locator("#view")).to_contain_text("stopped after 16 of its 100 rows")
    page.keyboard.press("5")
    expect(page.locator(".results")).to_contain_text("From an audit of 16 rows")
    with page.expect_download():
        page.get_by_role("button", name="Download the detector").click()
    assert read_state(job).audits[0].rows == rows[:16]


def test_unwanted_audit_is_stopped_from_results(job, serve_job, open_tab):
    train_detector(job)
    draw_audit(job, 100)
    page = open_tab(f"{serve_job()}#results")
    page.get_by_role("button", name="Stop the audit").click()
    expect(page.get_by_role("heading", name="Measure the detector")).to_be_visible()
    assert len(read_state(job).queried) == 120


def test_colleague_answer_counts_after_stop(job, serve_job, open_tab):
    train_detector(job)
    rows = draw_audit(job, 100, 15)
    url = f"{serve_job()}#audit"
    page = open_tab(url)
    assert get_displayed_row(page) == rows[15]
    other_page = open_tab(url)
    assert get_displayed_row(other_page) == rows[16]
    page.get_by_role("button", name="Stop the audit").click()
    page.get_by_role("link", name="Answer a skipped row").click()
    assert press_key(page) == rows[15]
    press_key(other_page)
    expect(other_page.locator("#view")).to_contain_text("The audit is finished")
    assert (job.estimate().audited, job.estimate().unanswered) == (17, 0)


def test_skipping_remaining_rows_stops_audit(job, serve_job, open_tab):
    train_detector(job)
    rows = draw_audit(job, 20, 16)
    page = open_tab(f"{serve_job()}#audit")
    for _ in range(4):
        press_key(page, "s")
    expect(page.locator("#view")).to_contain_text("stopped after 16 of its 20 rows")
    state = read_state(job)
    assert set(rows[16:]).isdisjoint({*state.queried.tolist(), *state.answered_rows})


def test_skipped_rows_are_offered_in_drawn_order(job, serve_job, open_tab):
    train_detector(job)
    rows = draw_audit(job, 20, 17)
    page = open_tab(f"{serve_job()}#audit")
    for key in ("s", None, "s"):
        press_key(page, key)
    page.keyboard.press("5")
    for row in (rows[17], rows[19]):
        page.get_by_role("link", name="Answer a skipped row").click()
        assert press_key(page) == row
    assert job.estimate().unanswered == 0


@pytest.mark.parametrize("label_count", [80, 100])
def test_label_screen_asks_before_training_on_audit(job, serve_job, open_tab, label_count):
    train_detector(job, np.flatnonzero(~IS_RARE)[:10])
    draw_audit(job, 100, label_count)
    page = open_tab(f"{serve_job()}#label")
    expect(page.locator("#view")).to_contain_text("discards its estimates")
    page.keyboard.press("Enter")
    assert job.estimate().audited == label_count
    page.get_by_role("button", name="Train on it").click()
    row = get_displayed_row(page)
    assert job.detector.training.label_count == 10 + label_count
    assert set(read_state(job).queried.tolist()) == {*job.labels, row}


def test_colleague_on_label_screen_does_not_end_audit(job, serve_job, open_tab):
    page = open_tab(f"{serve_job()}#label")
    get_displayed_row(page)
    draw_audit(job, 100, 80)
    press_key(page, "n")
    expect(page.locator("#view")).to_contain_text("stops the audit midway")
    assert job.estimate().audited == 80


def test_results_acknowledge_positives_of_audit(job, serve_job, open_tab):
    train_detector(job, np.flatnonzero(~IS_RARE)[:10])
    draw_audit(job, 100, 100)
    results = open_tab(f"{serve_job()}#results").locator(".results")
    expect(results).to_contain_text(f"Labels confirm {sum(job.labels.values())}")
    expect(results).not_to_contain_text("No positive has been found")
    expect(results).not_to_contain_text("until some rare ones turn up")
