"""The arguments of `Job.learn`, and the label log."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.job.label_index import EMPTY_INDEX
from gpu_sampling.job.label_log import LabelEntry, get_effective_entry

X, Y = gs.paper_pool(1000, 2)


def test_log_records_subclasses_annotators_and_corrections(tmp_path):
    job = gs.Job(X, directory=tmp_path)
    job.learn([1, 2, 3, 4, 5], [1, 1, 1, 0, 1], kinds=["scan", " scan", "flood", "normal", np.nan], by="Ada")
    assert job.kinds == {"scan": 2, "flood": 1}
    assert job.learn([1, 2], [1, 1], by="Ada").labelled == 0
    job.learn([3], [0], by="Bo", decide=True)
    job.learn([5], [1], kinds=["worm"])
    job = gs.Job(X, directory=tmp_path)
    assert job.kinds == {"scan": 2, "worm": 1}
    assert len(job.rounds) == 2
    assert len(get_context(job).state.log) == 7
    history = [entry for entry in get_context(job).state.log if entry.row == 3]
    actual = [(entry.label, entry.subclass, entry.annotator, entry.round) for entry in history]
    assert actual == [(1, "flood", "Ada", 1), (0, None, "Bo", 2)]
    assert datetime.fromisoformat(history[0].time) <= datetime.fromisoformat(history[1].time)


def test_dispute_keeps_the_label_and_undo_reverts_one_entry():
    first, corrected = LabelEntry(7, True, annotator="Ada"), LabelEntry(7, False, annotator="Ada")
    dispute, undo = LabelEntry(7, True, annotator="Bo", action="dispute"), LabelEntry(7, None, action="undo")
    log = [first, corrected, dispute]
    assert get_effective_entry(log) == corrected
    assert EMPTY_INDEX.update_log(log).active[7][-1] == dispute
    for undo_count, expected in enumerate([corrected, first, None, None], 1):
        assert EMPTY_INDEX.update_log(log + [undo] * undo_count).effective.get(7) == expected


@pytest.mark.parametrize("corrupt_content", [b"", b"PK\x03\x04 and no more", None])
def test_labels_load_without_audit_archives(tmp_path, caplog, corrupt_content):
    job = gs.Job(X, random_state=0, directory=tmp_path)
    for query in (job.pick, job.audit):
        rows = query(40)
        job.learn(rows, Y[rows])
    for path in (tmp_path / "archives").iterdir():
        if corrupt_content is None:
            path.unlink()
        else:
            path.write_bytes(corrupt_content)
    reopened = gs.Job(X, directory=tmp_path)
    assert reopened.labels == job.labels
    assert reopened.estimate().audited == 0
    assert "audit-02.npz is missing or damaged" in caplog.text


SHUFFLED_INDEX = np.random.default_rng(0).permutation(1000)
ROWS = np.array([900, 3, 41, 7, 500])
LABELS = np.arange(1000) % 3 == 0


@pytest.mark.parametrize(
    "index", [range(1000), SHUFFLED_INDEX, SHUFFLED_INDEX + 5000, [f"r{i}" for i in SHUFFLED_INDEX]]
)
def test_series_is_aligned_by_its_index(index):
    frame, y = pd.DataFrame(X, index=index), pd.Series(LABELS, index=index)
    sheet = pd.DataFrame({"row": ROWS, "label": LABELS[ROWS]}, index=[9, 4, 6, 1, 0])
    mask = pd.Series(np.isin(np.arange(1000), ROWS), index=index)
    for rows, labels in (
        (ROWS, y.iloc[ROWS]),
        (ROWS, y.iloc[ROWS].sort_index()),
        (ROWS, pd.Series(LABELS[ROWS])),
        (sheet.row, sheet.label),
        (sheet.row, sheet.label.sort_values()),
        (mask[::-1] if index is not SHUFFLED_INDEX else mask, y[mask][::-1]),
    ):
        job = gs.Job(frame)
        job.learn(rows, labels)
        assert job.labels == {row: LABELS[row] for row in ROWS}


def test_mismatched_series_index_raises():
    y = pd.Series(LABELS, index=SHUFFLED_INDEX)
    for pool, labels in ((pd.DataFrame(X, index=SHUFFLED_INDEX), y[ROWS]), (X, pd.Series(LABELS)[ROWS + 1])):
        job = gs.Job(pool)
        with pytest.raises(gs.InputError, match="iloc"):
            job.learn(ROWS, labels)
        assert not job.labels
    job.learn(ROWS, pd.Series(LABELS)[np.sort(ROWS)])
    assert job.labels == {row: LABELS[row] for row in ROWS}
