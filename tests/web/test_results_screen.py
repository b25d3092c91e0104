"""The Results screen in Chromium: the threshold, the flagged rows and the downloads."""

import re
from pathlib import Path

import numpy as np
import pytest
from cli_tools import IS_RARE, read_csv
from page_tools import delay_responses, get_displayed_row, press_key
from playwright.sync_api import expect
from sklearn.naive_bayes import GaussianNB

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job import context
from gpu_sampling.job.job import get_context
from gpu_sampling.job.stored_learner import make_learner
from gpu_sampling.reports import files

pytestmark = pytest.mark.browser


class CustomBayes(GaussianNB):
    """A user-defined class, which cannot be serialised."""


@pytest.fixture
def job(working_directory):
    job = gs.Job("parts.csv", directory="job", random_state=0)
    job.learn(range(100), IS_RARE[:100])
    return job


@pytest.fixture
def open_results(serve_job, open_tab):
    def open_results():
        page = open_tab(f"{serve_job()}#results")
        page.wait_for_selector(".results")
        return page

    return open_results


def download_file(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    return download.value.path()


def read_threshold(job):
    return get_context(job).store.read_snapshot().state.threshold


def test_threshold_is_typed_as_number(job, open_results):
    page = open_results()
    delay_responses(page)
    page.get_by_label("Number of rows").fill("137")
    page.keyboard.press("Enter")
    expect(page.locator(".legend.flagged")).to_have_text("flagged now: 137 rows")
    page.get_by_role("button", name="Use the detector's own").click()
    expect(page.locator(".legend.flagged")).not_to_contain_text("137")
    assert read_threshold(job) is None


def test_threshold_refused_during_audit_is_not_saved(job, open_results):
    page = open_results()
    job.audit(20)
    page.get_by_role("button", name="Set the threshold").click()
    expect(page.locator("#error")).to_contain_text("when the audit is finished")
    assert read_threshold(job) is None


def test_invalid_flag_count_keeps_threshold(job, client):
    job.set_threshold(flags=40)
    assert "whole number" in client.expect_error("threshold", {"flags": "4.5"})
    assert job.estimate().flagged == 40


def test_refused_report_command_saves_no_threshold(job):
    Path("job/suspects.csv").write_text("row,verdict\n7,checked\n")
    assert main(["report", "--job", "job", "--flags", "30"]) == 2
    assert read_threshold(job) is None


def test_all_flagged_rows_are_downloaded_in_score_order(job, open_results, monkeypatch):
    monkeypatch.setattr(files, "_BATCH_ROWS", 128)
    job.set_threshold(flags=350)
    lines = read_csv(download_file(open_results(), "Download all flagged rows (350)"))
    scores = job.detector.decision_function("parts.csv")
    rows = [int(line["row"]) for line in lines]
    assert sorted(rows) == np.flatnonzero(scores > 0).tolist()
    assert np.diff(scores[rows]).max() < 1e-5
    assert [line["label"] for line in lines] == [f"{IS_RARE[row]:d}" if row < 100 else "" for row in rows]


def test_all_unlabelled_flagged_rows_are_offered(job, open_results):
    job.set_threshold(flags=350)
    count = job.detector.predict("parts.csv")[100:].sum()
    top_rows = job.suspects(2).tolist()
    page = open_results()
    page.get_by_role("button", name="Review the flagged rows").click()
    expect(page.locator("#row")).to_contain_text(f"Flagged rows: 1 of {count}")
    assert [press_key(page), press_key(page)] == top_rows


def test_skipped_suspect_is_unlisted_and_others_can_be_opened(job, open_results):
    page = open_results()
    page.get_by_role("button", name="Confirm them").click()
    skipped_row = press_key(page, "s")
    page.keyboard.press("5")
    buttons = page.locator(".suspects button")
    expect(buttons).to_have_count(20)
    listed_rows = list(map(int, buttons.all_inner_texts()))
    assert skipped_row not in listed_rows
    buttons.nth(4).click()
    assert get_displayed_row(page) == listed_rows[4]


def test_edited_suspects_file_blocks_no_download(job, open_results):
    edited = "row,verdict\n7,checked\n"
    Path("job/suspects.csv").write_text(edited)
    page = open_results()
    assert gs.load(download_file(page, "Download the detector")).training.label_count == 100
    assert "<h1>" in download_file(page, "Download the report").read_text("utf-8")
    assert len(read_csv(download_file(page, "Download the suspects"))) == 200
    assert Path("job/suspects.csv").read_text() == edited


def test_unstorable_learner_is_named_and_blocks_no_other_download(job, open_results, monkeypatch):
    monkeypatch.setattr(context, "restore_learner", lambda _, seed: make_learner(CustomBayes(), seed))
    page = open_results()
    page.get_by_role("button", name="Download the detector").click()
    expect(page.locator("#error")).to_contain_text("CustomBayes, cannot be stored")
    assert len(read_csv(download_file(page, "Download the suspects"))) == 200


def test_detector_without_positives_flags_nothing(job, open_results):
    job.set_threshold(flags=50)
    page = open_results()
    job.learn(range(100), [0] * 100)
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#error")).to_contain_text("has not learnt from a positive")
    page.reload()
    expect(page.locator(".results")).to_contain_text("it flags nothing")
    expect(page.get_by_role("slider")).to_have_count(0)
    assert not job.detector.predict("parts.csv").any()


def test_results_and_report_use_class_names(job, open_results):
    job.learn([7, 27], [1, 1], kinds=["hot", "worn"])
    assert main(["pick", "--job", "job", "-n", "1", "--positive", "faulty", "--negative", "sound"]) == 0
    rows = job.audit(40)
    job.learn(rows, IS_RARE[rows])
    page = open_results()
    expect(page.locator(".results")).to_contain_text("Faulty rows in the pool")
    assert not re.search(r"\b(rare|normal)\b", page.locator(".results").text_content(), re.IGNORECASE)
    assert "<h1>Faulty rows" in download_file(page, "Download the report").read_text("utf-8")
