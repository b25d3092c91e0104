"""Which row the page assigns next: overlap rows, requested rows and prefetched rows. No browser is used."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest
from cli_tools import IS_RARE
from page_tools import PageClient
from sklearn.metrics import cohen_kappa_score

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.agreement import describe_agreement
from gpu_sampling.job.job import get_context


@pytest.fixture
def job(app):
    return gs.Job(directory="job")


def open_with_overlap(app, annotator, percent=100):
    return PageClient(app, annotator).load_view("labeling-settings", {"overlap": percent})


def list_history_rows(client, query=""):
    return list(map(int, re.findall(r"#row/(\d+)", client.load_view(f"history?{query}").text)))


def test_overlap_fraction_is_met(app, job):
    job.learn(range(40), IS_RARE[:40], by="Ada")
    rows = open_with_overlap(app, "Bo", 25).label_rows(15)
    assert sum(row < 40 for row in rows) == pytest.approx(10, abs=1)


@pytest.mark.parametrize("annotator", ["ADA", ""])
def test_overlap_row_needs_another_named_annotator(app, job, annotator):
    job.learn([7], [1], by="Ada")
    assert open_with_overlap(app, annotator).row != 7


def test_overlap_row_goes_to_one_second_annotator(app, job):
    job.learn([7], [1], by="Ada")
    client = open_with_overlap(app, "Bo")
    assert open_with_overlap(app, "Cy").row != 7
    assert client.answer_row() == 7
    assert open_with_overlap(app, "Di").row != 7


def test_skipped_overlap_row_keeps_label_and_goes_to_another_annotator(app, job):
    job.learn([7], [1], by="Ada")
    client = open_with_overlap(app, "Bo")
    client.answer_row("skip")
    assert client.row != 7
    assert job.labels == {7: True}
    assert open_with_overlap(app, "Cy").row == 7


def test_first_answer_is_hidden_from_history_and_after_undo(app, job):
    job.learn([7], [1], by="Ada")
    client = open_with_overlap(app, "Bo")
    assert not list_history_rows(client)
    client.load_view("label").answer_row()
    assert "Ada" not in client.undo_answer().text


def test_agreement_uses_independent_labels(app, job):
    first, second = np.random.default_rng(0).random((2, 60)) < [[0.3], [0.5]]
    job.learn(range(30), first[:30], by="Ada")
    job.learn(range(60), second, by="Bo")
    job.learn(range(60), first, by="ada")
    job.learn(range(60), first, by="Bo", decide=True)
    text = html.unescape(PageClient(app).send_request("download/page", {}).text)
    assert f"agreed on {np.sum(first == second)} of 60 rows" in text
    assert f"kappa is {cohen_kappa_score(first, second):.2f}" in text


def test_kappa_is_undefined_for_one_class(job):
    for annotator in ("Ada", "Bo"):
        job.learn([1, 2], [0, 0], by=annotator)
    assert "undefined" in describe_agreement(get_context(job).state)


@pytest.mark.parametrize("percent", [-1, 101, "nan"])
def test_invalid_overlap_is_rejected(client, percent):
    assert "0 to 100" in client.expect_error("labeling-settings", {"overlap": percent})


def test_invalid_overlap_flag_is_rejected(capsys):
    assert main(["label", "parts.csv", "--job", "job", "--overlap", "20"]) == 2
    assert "from 0 to 1; got 20" in capsys.readouterr().err


def test_rows_after_search_are_queried_with_its_labels(client):
    prefetcher = client.context.prefetcher
    client.load_view("like", {"row": 7}).label_rows(10)
    expected_rows = get_context(gs.Job(directory="job")).propose_rows(5).tolist()
    assert expected_rows != prefetcher.rows[:5]
    assert client.label_rows(6)[1:] == expected_rows  # the first was displayed before the search


def test_prefetched_rows_are_discarded_when_review_starts(client):
    client.label_rows(12)
    service, prefetcher = client.context.service, client.context.prefetcher
    with service.transaction():
        service.state = replace(service.state, target_recall=0.9)
    assert not prefetcher.rows
    prefetcher.refill_queue()
    assert prefetcher.rows[:5] == client.context.job_context.propose_rows(5).tolist()


def test_skipped_suspect_is_offered_once_per_request(client, job):
    client.load_view("suspects", {"row": [7, 27]}).answer_row("skip")
    assert client.row == 27
    client.load_view("suspects", {"row": [7, 27]})
    assert client.label_rows(2) == [7, 27]
    assert job.labels == {7: True, 27: True}


def test_skipped_rows_are_listed_in_order(client):
    rows = [client.answer_row("skip") for _ in range(3)]
    assert list_history_rows(client, "answer=skip") == rows


def test_label_issues_omit_rows_that_await_second_label(app, job):
    job.learn(range(300), IS_RARE[:300] ^ (np.arange(300) == 27), by="Ada")
    assert "#row/27" in open_with_overlap(app, "Ada").load_view("label-issues").text
    assert "#row/27" not in PageClient(app, "Bo").load_view("label-issues").text
