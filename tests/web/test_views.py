"""The effect of each request of the labelling page on the stored job."""

import errno
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from cli_tools import (
    HEADER,
    IS_RARE,
    N_ROWS,
    fill_sheet,
    make_later_rows,
    make_table_rows,
    read_csv,
    read_stored_labels,
    write_csv,
)
from page_tools import TOKEN, PageClient

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job import context, evaluator, model_cache
from gpu_sampling.job import job as job_module
from gpu_sampling.job.dataset import opening
from gpu_sampling.job.job import get_context
from gpu_sampling.web import sessions
from gpu_sampling.web.app import create_app
from gpu_sampling.web.context import AppContext


def open_job():
    return gs.Job(directory="job")


def test_labels_are_persisted_and_only_displayed_rows_are_queried(client):
    rows = client.label_rows(24)
    job = open_job()
    assert job.labels == read_stored_labels() == {row: IS_RARE[row] for row in rows}
    assert len(set(rows)) == 24
    assert get_context(job).state.queried.tolist() == [*rows, client.row]
    assert len(client.context.prefetcher.rows) > 20
    assert {entry.annotator for entry in get_context(job).state.log} == {"Ada"}


def test_detector_is_retrained_every_five_labels(client):
    rows = client.label_rows(40)
    rounds = open_job().rounds
    assert [round_.labelled for round_ in rounds[:4]] == [4, 5, 5, 5]
    assert sum(round_.labelled for round_ in rounds) == 40
    assert rounds[-2].change is not None
    assert sum(round_.found for round_ in rounds) == IS_RARE[rows].sum()
    assert IS_RARE[rows].sum() > 40 * 2 * IS_RARE.mean()


def test_small_rounds_are_grouped_in_results(make_app):
    job = gs.Job("parts.csv", directory="job", random_state=0)
    for row in np.flatnonzero(~IS_RARE)[:25]:
        job.learn([row], [0])
    for row in job.audit(4):
        job.learn([row], [0])
    text = PageClient(make_app(), prefetch=False).load_view("results").text
    table = text.split("Progress by round")[1].split("</table>")[0]
    lines = re.findall(r"<tr>\s*<td>(.*?)</td>\s*<td>(\d+)", table)
    assert lines == [*((f"{n} to {n + 2}", "3") for n in range(1, 25, 3)), ("25", "1"), ("26 to 29", "4")]


def test_answers_are_not_blocked_by_training(client):
    client.prefetch = False
    with client.context.prefetcher.acquire_job("Training"):
        thread = threading.Thread(target=client.label_rows, args=[12], daemon=True)
        thread.start()
        thread.join(60)
        assert len(read_stored_labels()) == 12


def test_repeated_request_is_idempotent(client):
    first_row = client.row
    request = client.build_request("rare", kind="hot", note="look")
    next_row = client.load_view(*request).row
    assert next_row != first_row
    assert client.load_view(*request).row == next_row
    assert [entry[:5] for entry in get_context(open_job()).state.log] == [
        (first_row, True, "hot", "Ada", "look")
    ]
    assert '<option value="hot">' in client.text
    client.answer_row()
    undo_path = re.search(r'action="(undo/[^"]+)"', client.text)[1]
    client.load_view(undo_path, {}).load_view(undo_path, {})
    assert open_job().labels == {first_row: True}


def test_undo_spans_labels_skips_and_rounds(client):
    rows = [*client.label_rows(7), client.answer_row("skip")]
    displayed_row = client.row
    assert [client.undo_answer().row for _ in range(5)] == rows[:2:-1]
    assert list(open_job().labels) == rows[:3]
    assert read_stored_labels().keys() == set(rows[:3])
    assert client.label_rows(6) == [*rows[3:], displayed_row]
    assert open_job().rounds[-1].total_labelled == 9


def test_unanswered_row_is_reassigned_but_skipped_row_is_not(client, make_app, monkeypatch):
    skipped_row = client.answer_row("skip")
    unanswered_row = client.row
    assert client.load_view("label").row == unanswered_row
    monkeypatch.setattr(sessions, "LEASE_TIMEOUT_SECONDS", 0)
    new_client = PageClient(make_app(), "Ada").load_view("home")
    assert new_client.row == unanswered_row
    assert skipped_row not in new_client.label_rows(10)
    assert skipped_row not in open_job().labels


def test_answer_is_not_acknowledged_when_disk_is_full(client, monkeypatch):
    def fail_fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first_row = client.answer_row()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        assert os.strerror(errno.ENOSPC) in client.expect_error(*client.build_request())
    second_row = client.answer_row()
    assert [entry.row for entry in get_context(open_job()).state.log] == [first_row, second_row]
    assert client.undo_answer().row == second_row
    assert client.undo_answer().row == first_row


def test_stale_labels_file_is_rewritten(client):
    client.label_rows(2)
    stale_content = Path("job/labels.csv").read_bytes()
    client.answer_row()
    Path("job/labels.csv").write_bytes(stale_content)
    assert len(open_job().labels) == len(read_stored_labels()) == 3


@pytest.mark.parametrize("separate_server", [False, True])
def test_row_is_exclusive_until_lease_expires(app, client, make_app, monkeypatch, separate_server):
    other_client = PageClient(make_app() if separate_server else app, "Bo").load_view("label")
    rows = [active.answer_row() for _ in range(8) for active in (client, other_client)]
    assert len({*rows, client.row, other_client.row}) == 18
    monkeypatch.setattr(sessions, "LEASE_TIMEOUT_SECONDS", 0)
    client.answer_row()
    assert client.row == other_client.row


def test_annotators_share_audit(client, make_app):
    client.label_rows(15)
    other_client = PageClient(make_app(), "Bo")
    client.load_view("audit", {"size": 5})
    other_client.load_view("audit")
    rows = [active.answer_row() for active in (client, other_client, client, other_client)]
    audit_rows = get_context(open_job()).state.audits[0].rows
    assert [*rows, client.row] == audit_rows
    assert "someone else" in other_client.text
    assert client.load_view("home").answer_row() == audit_rows[-1]
    assert "audit is finished" in other_client.load_view("audit").text


def test_dispute_is_recorded_and_resolved(app, client):
    row = client.answer_row("rare")
    other_client = PageClient(app, "Bo").load_view(f"row/{row}")
    other_client.answer_row("normal", note="only warm")
    assert open_job().disputes == {row: {"Ada": True, "Bo": False}}
    assert open_job().labels[row]
    assert "1 to decide" in client.load_view("label").text
    assert f"Decide row {row}" in other_client.text
    assert "answered again" in client.expect_error(f"undo/{row}", {})
    assert "only warm" in client.load_view(f"row/{row}").text
    client.answer_row("normal")
    assert not open_job().disputes
    assert not open_job().labels[row]
    assert len(get_context(open_job()).state.log) == 3


def test_sheets_work_while_page_is_open(client):
    rows = client.label_rows(3)
    assert main(["pick", "--job", "job", "--format", "csv", "-n", "30"]) == 0
    (sheet,) = Path("job").glob("sheet-*")
    rows += client.label_rows(10)
    sheet_labels = fill_sheet(sheet)
    assert main(["learn", str(sheet), "--job", "job", "--name", "Bo"]) == 0
    rows += client.label_rows(2)
    job = open_job()
    assert len(job.labels) == 45
    assert job.labels.keys() == {*rows, *sheet_labels}
    assert not get_context(job).state.unanswered_counts
    assert [round_.number for round_ in job.rounds] == list(range(1, len(job.rounds) + 1))
    assert sum(round_.labelled for round_ in job.rounds) == 45


@pytest.mark.parametrize(
    ("command", "module", "function_name"),
    [
        ("pick -n 30", context, "query_rows"),
        ("pick -n 30 --audit", evaluator, "draw_audit"),
        ("learn imported.csv --any-row", context, "measure_model_change"),
        ("add more.csv", job_module, "create_part"),
        ("report --flags 30", model_cache, "Evaluator"),
        ("report --flags 30", opening, "open_input"),
    ],
)
def test_answers_and_concurrent_command_are_both_stored(client, monkeypatch, command, module, function_name):
    """The page submits three answers when the command first calls `function_name`."""
    original_function = getattr(module, function_name)
    rows = client.label_rows(30)
    imported_rows = sorted(set(range(N_ROWS)) - {*rows, client.row, *client.context.prefetcher.rows})[:5]
    write_csv("imported.csv", [["row", "label"], *([row, int(IS_RARE[row])] for row in imported_rows)])
    write_csv("more.csv", [HEADER, *make_later_rows(50)])
    client.prefetch = False
    client.context.job_context.store.lock_timeout_seconds = 0.01

    def label_then_call(*args, **kwargs):
        rows.extend(client.label_rows(3))
        monkeypatch.setattr(module, function_name, original_function)
        return original_function(*args, **kwargs)

    monkeypatch.setattr(module, function_name, label_then_call)
    format_flags = ["--format", "csv"] if command.startswith("pick") else []
    assert main([*command.split(), "--job", "job", *format_flags]) == 0
    job = open_job()
    queried = get_context(job).state.queried.tolist()
    labelled = rows + imported_rows if command.startswith("learn") else rows
    assert len(rows) == 33
    assert job.labels == read_stored_labels() == {row: IS_RARE[row] for row in labelled}
    assert len(set(queried)) == len(queried)
    assert client.row in queried
    assert sum(round_.labelled for round_ in job.rounds) == len(labelled)
    assert len(job.parts) == (2 if command.startswith("add") else 1)
    assert bool(get_context(job).state.threshold) == command.startswith("report")
    if command.startswith("pick"):
        (sheet,) = Path("job").glob("sheet-02*.csv")
        assert len(read_csv(sheet)) == len(get_context(job).state.batches[1].rows) > 20
    if "--audit" in command:  # its sampling frame excludes only the rows displayed before the command
        assert get_context(job).state.batches[0].rows == rows[:31]
        assert job.estimate().unanswered > 20


def test_audit_rows_are_ordered_and_results_require_completion(client):
    client.label_rows(30)
    client.load_view("audit", {"size": 12}).load_view("audit", {"size": 12})
    (audit,) = get_context(open_job()).state.audits
    assert "More like this" not in client.text
    assert "flag" not in client.text.lower()  # the detector's prediction would bias the answer
    rows = client.label_rows(11)
    assert "Rows left: 1." in client.expect_error("results")
    assert "Recall" not in client.load_view("plan").text
    assert "finished" in client.expect_error("download/page", {})
    assert [*rows, client.load_view("audit").answer_row()] == audit.rows
    assert "audit is finished" in client.text
    assert "Recall" in client.load_view("results").text
    job = open_job()
    assert job.estimate().audited == 12
    assert job.detector.training.label_count == 30
    # The row that was displayed when the audit was drawn has been released.
    assert set(get_context(job).state.queried.tolist()) == job.labels.keys()


def test_audit_answer_propagates_to_duplicates(make_app):
    write_csv("duplicates.csv", [["heat", "speed"], *([row % 30, row % 3] for row in range(N_ROWS))])
    client = PageClient(make_app("duplicates.csv"), "Ada").load_view("audit", {"size": 100})
    answer_count = 0
    while client.row is not None:
        client.answer_row("normal")
        answer_count += 1
    assert answer_count <= 30
    assert len(open_job().labels) == 100


def test_label_issues_exclude_audit_rows(make_app):
    job = gs.Job("parts.csv", directory="job", random_state=0)
    job.learn(range(300), IS_RARE[:300] ^ np.isin(np.arange(300), [27, 100]))
    audited = job.audit(20)
    job.learn(audited, ~IS_RARE[audited])
    client = PageClient(make_app(), "Ada")

    def get_label_issues():
        return set(map(int, re.findall(r"#row/(\d+)", client.load_view("label-issues").text)))

    assert get_label_issues() == {27, 100}
    client.load_view("row/27").answer_row("rare")
    client.load_view("row/100").answer_row("rare")
    assert not get_label_issues()
    assert open_job().labels[27]
    assert open_job().labels[100]


def test_history_is_filtered_by_query_parameters(app, client):
    rare_row = client.answer_row("rare", kind="Hot spot")
    normal_row = client.answer_row("normal")
    skipped_row = PageClient(app, "Bo").load_view("label").answer_row("skip", note="no idea")
    for query, expected_rows in {
        "": [skipped_row, normal_row, rare_row],
        "text=ada": [normal_row, rare_row],
        "text=SPOT": [rare_row],
        "answer=skip&text=idea": [skipped_row],
        f"text={normal_row}": [normal_row],
        "limit=1": [skipped_row],
    }.items():
        text = client.load_view(f"history?{query}").text
        assert list(map(int, re.findall(r"#row/(\d+)", text))) == expected_rows


def test_similarity_search_queries_only_displayed_rows(client):
    first_row = client.row
    client.load_view("like", {"row": 7})
    assert "Like row 7: 1 of 10" in client.text
    rows = client.label_rows(3)
    assert IS_RARE[rows].all()
    assert len(get_context(open_job()).state.queried) == 5
    assert "free text" in client.expect_error("like", {"phrase": "hot"})
    assert "Search by" not in client.text
    assert "Like row" not in client.load_view("like", {}).text
    assert first_row not in open_job().labels


def test_phrase_search_displays_matching_rows(make_app):
    goods = np.resize(
        ["Weekly groceries", "Lunch for two", "Digital gift cards", "Return train ticket"], N_ROWS
    )
    statements = [f"{item} at {number} Harbour Road" for number, item in enumerate(goods)]
    write_csv("statements.csv", [["statement"], *zip(statements)])
    app = make_app("statements.csv")
    client = PageClient(app, "Ada").load_view("like", {"phrase": "gift card"})
    assert "Search by" in client.text
    assert "Like “gift card”: 1 of 10" in client.text
    assert all("gift cards" in statements[client.answer_row("normal")] for _ in range(3))


def test_search_from_audit_row_ends_audit(client):
    client.label_rows(5)
    job = open_job()
    rows = job.audit(20)
    job.learn(rows, IS_RARE[rows])
    client.load_view("like", {"row": client.row})
    assert open_job().estimate().audited == 20
    unqueried_row = np.setdiff1d(range(100), get_context(open_job()).state.queried)[0]
    assert "not picked" in client.expect_error(f"row/{unqueried_row}", {"answer": "rare"})
    client.load_view("like", {"row": rows[0]})
    assert open_job().estimate().audited == 0


def test_start_view_sets_columns_and_class_names(app):
    client = PageClient(app, "Ada").load_view("home")
    assert "an ID" in client.text
    assert not len(get_context(open_job()).state.queried)
    client.load_view(
        "start", {"rare": "faulty", "normal": "sound", "previous": [1, 2, 3, 4], "selected": [1, 2, 3]}
    )
    assert get_context(open_job()).input.columns.input_names == ["site", "heat", "speed"]
    assert "<span>faulty</span>" in client.load_view("label").text
    assert "different words" in client.expect_error("start", {"rare": "same", "normal": "Same"})
    client.load_view("start", {"rare": "hot", "normal": "sound"})
    assert main(["pick", "--job", "job", "--format", "csv"]) == 0
    assert "sheets use 'hot'" in client.expect_error("start", {"rare": "sound", "normal": "hot"})


def test_leakage_is_reported_and_resolved(make_app):
    lines = [[*cells, is_rare] for cells, is_rare in zip(make_table_rows(), IS_RARE, strict=True)]
    write_csv("leaky.csv", [[*HEADER, "scrapped"], *lines])
    gs.Job("leaky.csv", directory="job", random_state=0).learn(range(200), IS_RARE[:200])
    client = PageClient(make_app("leaky.csv"), "Ada")
    assert "give the answer away" in client.load_view("label").text
    assert "its switch" in client.expect_error("results")
    assert 'name="ignore" value="5"' in client.load_view("start").text
    assert "Recall" in client.load_view("start", {"ignore": 5}).load_view("results").text


def test_top_rows_are_labelled_and_files_downloaded(client):
    client.label_rows(25)
    suspects = re.findall(r'name="row" value="(\d+)"', client.load_view("results").text)
    assert client.load_view("suspects", {"row": suspects}).label_rows(2) == list(map(int, suspects[:2]))
    for file_key, name in {"detector": "d.npz", "suspects": "s.csv", "page": "r.html"}.items():
        with client.send_request(f"download/{file_key}", {}) as response:
            Path(name).write_bytes(response.data)
    assert (gs.load("d.npz").predict("parts.csv") == IS_RARE).mean() > 0.98
    assert len(read_csv("s.csv")) == 200
    assert "<h1>" in Path("r.html").read_text()


def test_threshold_is_set_and_reset(client):
    client.label_rows(25)
    default_flag_count = open_job().estimate().flagged
    slider_steps = re.findall(r'name="flags" value="(\d+)"', client.load_view("results").text)
    (step,) = (step for step in open_job().workload([50]) if not step.current)  # ties may drop rows
    assert str(step.rows) in slider_steps
    assert 45 <= step.rows <= 50
    assert "flagged now: 50 rows" in client.load_view("threshold", {"flags": 50}).text
    assert open_job().detector.predict("parts.csv").sum() == 50
    target = {"measure": "precision", "percent": 80}
    assert "needs an audit" in client.expect_error("threshold", target | {"guaranteed": "on"})
    client.load_view("threshold", target)
    assert get_context(open_job()).state.threshold["level"] == 0.8
    client.load_view("threshold", target | {"reset": ""})
    assert open_job().estimate().flagged == default_flag_count


def test_rows_added_by_another_job_can_be_audited(client):
    client.label_rows(15)
    write_csv("later.csv", [HEADER, *make_later_rows(100)])
    other_job = open_job()
    other_job.add("later.csv")
    audit_rows = other_job.audit(2, part=1).tolist()
    client.prefetch = False
    assert [client.load_view("audit").answer_row("normal"), client.answer_row("normal")] == audit_rows
    assert client.load_view("audit", {"size": 3, "part": 1}).row >= N_ROWS


def test_exhausted_pool_rejects_audit_and_shows_exact_results(make_app):
    write_csv("few.csv", [HEADER, *make_table_rows()[:12]])
    client = PageClient(make_app("few.csv"), "Ada").load_view("label")
    assert sorted(client.label_rows(12)) == list(range(12))
    assert "Every row" in client.text
    assert "No row is left" in client.expect_error("audit", {"size": 5})
    assert "Exact" in client.load_view("results").text


def test_progress_is_reported_while_loading():
    app_context, responses = AppContext(), []
    client = create_app(app_context, TOKEN)[0].test_client()

    def open_job_and_send_requests():
        job = gs.Job("parts.csv", directory="job")
        responses.extend(client.get(f"/{path}?token={TOKEN}") for path in ("status", "label"))
        return job

    app_context.load_job(open_job_and_send_requests)
    assert responses[0].json["description"] == "Reading the table"
    assert responses[0].json["done"] == N_ROWS
    assert "data-retry" in responses[1].text


@pytest.mark.parametrize(
    ("path", "form", "expected_status"),
    [
        (f"row/{N_ROWS}", None, 404),
        (f"adjacent/{10**30}", None, 404),
        ("row/3", {"answer": "maybe"}, 400),
        ("row/3", {"answer": "rare", "note": "x" * 2001}, 409),
        ("like", {"row": -1}, 400),
        ("audit", {"size": "many"}, 409),
        ("audit", {"size": 10**9}, 409),
        ("download/job.json", {}, 404),
    ],
)
def test_invalid_request_leaves_job_unchanged(app, path, form, expected_status):
    before = Path("job/job.json").read_bytes()
    assert PageClient(app, "Ada", prefetch=False).send_request(path, form).status_code == expected_status
    assert Path("job/job.json").read_bytes() == before
