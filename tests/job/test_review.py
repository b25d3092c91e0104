"""Reviews to a recall target, through `Job`."""

import logging

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.evaluation.strata import Audit
from gpu_sampling.job.job import get_context
from gpu_sampling.job.review import Review


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_pool(row_count=1200, visible_count=80, hidden_count=0, seed=0):
    """The hidden positives have the distribution of the normal rows."""
    X = np.random.default_rng(seed).normal(size=(row_count, 3))
    X[:visible_count, 0] += 6
    return X, np.arange(row_count) < visible_count + hidden_count


def make_orders(**settings):
    X, y = make_pool(**settings)
    frame = pd.DataFrame(X.round(4), columns=["amount", "weight", "age"])
    frame.insert(0, "order_id", [f"o{row:05d}" for row in range(len(y))])
    return frame, y


def run_review(job, y, target_recall=0.9, until=lambda status: status.can_stop):
    """Return the last status, and the rows read."""
    read_rows = []
    while not until(status := job.get_review_status(target_recall)):
        rows = job.audit(status.audit_size) if status.audit_size else job.pick(50, strategy="relevance")
        job.learn(rows, y[rows])
        read_rows += rows.tolist()
    return status, read_rows


def read_until_audit(job, y):
    return run_review(job, y, until=lambda status: status.audit_size)[0]


def test_review_certifies_its_target_without_reading_the_whole_pool():
    X, y = make_pool()
    status, rows = run_review(gs.Job(X, random_state=0), y)
    assert (status.found_count, status.read_count) == (y[rows].sum(), len(set(rows)))
    assert 0.9 <= status.recall.low <= status.found_count / y.sum()
    assert len(rows) < 600


def test_relevance_returns_the_top_scores_while_they_are_positive():
    X, y = make_pool(visible_count=300)
    job = gs.Job(X, random_state=0)
    job.learn(labelled := np.arange(0, 1200, 20), y[labelled])
    scores = job.detector.decision_function(X)
    scores[labelled] = -np.inf
    np.testing.assert_allclose(scores[job.pick(30, strategy="relevance")], np.sort(scores)[:-31:-1])


def test_relevance_explores_once_the_top_scoring_rows_are_negative():
    X, y = make_pool(5000, 40, 15)
    X[40:55, 1] -= 7
    job = gs.Job(X, random_state=0)
    job.learn(range(0, 40, 4), [1] * 10)
    for _ in range(5):
        job.learn(rows := job.pick(50, strategy="relevance"), y[rows])
    assert job.get_review_status().found_count == 55


def test_ranked_reading_alone_certifies_nothing():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    for _ in range(8):
        job.learn(rows := job.pick(100, strategy="relevance"), y[rows])
    status = job.get_review_status(0.8)
    assert not status.can_stop
    assert status.recall.low == pytest.approx(80 / (80 + 400))


def test_hidden_subclass_is_read_before_the_stop():
    X, y = make_pool(hidden_count=40)
    status, _ = run_review(gs.Job(X, random_state=0), y, 0.8)
    assert status.found_count >= 0.8 * y.sum()


def test_stop_is_wrong_in_at_most_5_percent_of_reviews_that_remove_hits():
    """Ranked reading follows every hit that it can remove. Recall starts just below the target."""
    row_count, found_count, run_count = 300, 36, 200
    job = gs.Job(make_pool(row_count)[0], random_state=0)
    job.learn(range(found_count), [1] * found_count)
    job.pick(0, strategy="relevance")
    context = get_context(job)
    start, equal_rows = context.state, context.get_review(context.state).equal_rows
    template = context.get_review(start).draw_audit(context.get_evaluator(), 1)
    entry, rng, wrong_count = start.log[0], np.random.default_rng(0), 0
    for _ in range(run_count):
        y = np.arange(row_count) < found_count
        y[rng.choice(np.arange(found_count, row_count), 11, replace=False)] = True
        state, is_read = start, np.arange(row_count) < found_count
        while not (review := Review(state, equal_rows, row_count)).compute_status(0.8).can_stop:
            unread = np.flatnonzero(~is_read)
            blocking_rows = review._evidence.blocking_rows
            if blocking_rows and len(blocking_rows[0]) < 40:
                rows = blocking_rows[0]
            else:
                rows = rng.permutation(unread)[:40]
                design = {"ranking": unread, "sizes": len(unread) - np.arange(len(rows))}
                audit = Audit(
                    rows.tolist(), template.strata, [], review_design=template.review_design | design
                )
                state = state.add_audit(audit, None, None)
            state = state.add_answers([entry._replace(row=int(r), label=bool(y[r])) for r in rows], False)
            is_read[rows] = True
        wrong_count += y[is_read].sum() < 0.8 * y.sum()
    assert 0 < wrong_count <= 0.05 * run_count


def test_positive_that_an_audit_finds_is_counted_and_learnt():
    X, y = make_pool(hidden_count=30)
    job = gs.Job(X, random_state=0)
    found_count = read_until_audit(job, y).found_count
    job.learn(rows := job.audit(400), y[rows])
    assert job.get_review_status().found_count == found_count + y[rows].sum() > found_count
    job.pick(1)
    assert not get_context(job).state.held_out_rows


def test_audit_without_labels_is_no_evidence():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    before = read_until_audit(job, y)
    job.audit(900)
    status = job.get_review_status(0.9)
    assert (status.can_stop, status.next_step, status.recall.low) == (False, "learn", before.recall.low)


def test_skipped_rows_count_as_missed_positives():
    X, y = make_pool()
    job, labels = gs.Job(X, random_state=0), np.where(np.arange(1200) < 20, None, y)
    with pytest.raises(gs.InputError, match="label the 20 rows with no label: 0, 1, 2"):
        run_review(job, labels)
    job.learn(range(20), y[:20])
    assert job.get_review_status(1).can_stop


def test_stratified_audit_is_no_evidence():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    for draw, size in ((job.pick, 40), (job.audit, 700)):
        job.learn(rows := draw(size), y[rows])
    status = job.get_review_status(0.8)
    assert (status.can_stop, status.audit_size) == (False, 0)


def test_audit_of_a_review_also_gives_estimates():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    run_review(job, y)
    positives = job.estimate().positives
    assert positives.low <= 80 <= positives.high < 100


def test_rows_that_differ_only_in_the_id_are_read_once_and_all_count():
    frame, y = make_orders(row_count=500, visible_count=30)
    frame = pd.concat([frame] * 3, ignore_index=True).assign(order_id=[f"o{n:05d}" for n in range(1500)])
    status, rows = run_review(gs.Job(frame, random_state=0), np.tile(y, 3))
    assert len({row % 500 for row in rows}) == len(rows)
    assert status.found_rows.tolist() == np.flatnonzero(np.tile(y, 3)).tolist()


@pytest.mark.parametrize("cells", [["a", "A"], [1_700_000_000.25, 1_700_000_000.5], [2**60, 2**60 + 1]])
def test_rows_that_differ_in_an_ignored_cell_are_both_read(cells):
    frame, _ = make_orders(row_count=100, visible_count=10)
    frame = pd.concat([frame.iloc[:, 1:].assign(extra=cell) for cell in cells], ignore_index=True)
    assert len(gs.Job(frame, ignore=["extra"]).pick(200, strategy="relevance")) == 200


def test_equal_rows_of_an_array_are_each_read():
    X, _ = make_pool(100, 10)
    assert len(gs.Job(np.tile(X, (2, 1))).pick(200, strategy="relevance")) == 200


def test_status_survives_reopening_sorting_and_other_columns():
    frame, y = make_orders(hidden_count=4)
    frame.to_csv("orders.csv", index=False)
    expected, _ = run_review(gs.Job("orders.csv", directory="job", random_state=0), y)
    frame.sort_values("age").to_csv("orders.csv", index=False)
    status = gs.Job(directory="job", ignore=["weight"]).get_review_status(0.9)
    assert status.to_json() == expected.to_json()


def test_added_rows_withdraw_the_certificate():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    run_review(job, y)
    job.add(make_pool(seed=1)[0])
    assert not job.get_review_status(0.3).can_stop
    assert run_review(job, np.tile(y, 2))[0].found_count >= 0.9 * 160


def test_job_keeps_its_strategy_until_another_is_given():
    frame, y = make_orders()
    job = gs.Job(frame, directory="job", random_state=0)
    job.learn(labelled := np.arange(0, 1200, 10), y[labelled])
    job.learn(rows := job.pick(10, strategy="relevance"), y[rows])
    job = gs.Job(frame, directory="job")
    assert y[job.pick(20)].all()
    assert not y[job.pick(20, strategy="uncertainty")].all()


def test_no_round_of_a_review_says_settled():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    run_review(job, y)
    assert all(round_.more_labels_help and "settled" not in str(round_) for round_ in job.rounds)


def test_first_pick_says_that_certifying_is_costly(caplog):
    with caplog.at_level(logging.WARNING, "gpu_sampling"):
        gs.Job(make_pool()[0]).pick(10, strategy="relevance")
    assert "certifying 95% recall will take" in caplog.text


@pytest.mark.parametrize("value", [0, 95, -0.5, True, "0.9", float("nan")])
def test_invalid_target_is_refused(value):
    with pytest.raises(gs.InputError, match="`target_recall` must be above 0 and at most 1"):
        gs.Job(make_pool()[0]).get_review_status(value)


def test_unknown_strategy_is_refused():
    with pytest.raises(gs.InputError, match="`strategy` must be 'uncertainty' or 'relevance'; got 'top'"):
        gs.Job(make_pool()[0]).pick(5, strategy="top")


def make_orders_with_copies(copy_count, row=500):
    frame, y = make_orders(hidden_count=3)
    rows = np.append(np.arange(len(y)), np.full(copy_count, row))
    return frame.iloc[rows].assign(order_id=[f"o{n:05d}" for n in range(len(rows))]), y[rows]


def test_positives_skipped_within_an_audit_prevent_the_stop():
    X, y = make_pool(1000, 100, 6)
    job = gs.Job(X, random_state=0)
    job.learn(range(100), y[:100])
    job.pick(0, strategy="relevance")
    job.learn(rows := job.audit(890), np.where(y[rows], None, 0))
    assert not job.get_review_status(0.95).can_stop


def test_skipped_row_with_many_copies_is_the_next_step():
    frame, y = make_orders_with_copies(30, row=0)
    labels = np.where(np.isin(np.arange(len(y)), [0, *range(1200, 1230)]), None, y)
    job = gs.Job(frame, random_state=0)
    assert run_review(job, labels, until=lambda status: status.next_step != "pick")[0].next_step == "learn"


def test_audit_drawn_before_a_sheet_is_answered_loses_no_evidence():
    X, y = make_pool()
    job = gs.Job(X, random_state=0)
    job.learn(labelled := np.arange(0, 1200, 10), y[labelled])
    rows = np.append(job.pick(100, strategy="relevance"), job.audit(400))
    job.learn(rows, y[rows])
    assert job.get_review_status(0.9).can_stop


def test_edit_that_separates_equal_rows_withdraws_the_certificate():
    frame, y = make_orders_with_copies(200)
    frame.to_csv("orders.csv", index=False)
    run_review(gs.Job("orders.csv", directory="job", random_state=0), y)
    frame.iloc[1201:, 1] = np.linspace(-2, 8, 199)
    frame.to_csv("orders.csv", index=False)
    assert not gs.Job(directory="job").get_review_status(0.9).can_stop


def test_sorting_a_table_with_copies_keeps_removed_hits():
    frame, y = make_orders_with_copies(5, row=0)
    frame.to_csv("orders.csv", index=False)
    job = gs.Job("orders.csv", directory="job", random_state=0)
    job.learn(range(10, 1200, 10), y[10:1200:10])
    job.pick(0, strategy="relevance")
    job.learn(rows := job.audit(600), y[rows])
    expected, _ = run_review(job, y)
    frame[::-1].to_csv("orders.csv", index=False)
    assert gs.Job(directory="job").get_review_status(0.9).recall.low == expected.recall.low


def test_equal_rows_with_different_labels_are_each_read(caplog):
    job = gs.Job(make_orders_with_copies(50)[0], random_state=0)
    job.learn([500, 1200], [1, 0])
    assert job.get_review_status().found_count == 1
    assert "have different labels" in caplog.text
