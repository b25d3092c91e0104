"""Target leakage detection, and resolving it with `Job.choose_columns`."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.job import get_context

X, Y = gs.paper_pool(3000, 3)
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(coin=RNG.integers(2, size=3000))
RANDOM_MASK = RNG.random(3000) < 0.3
AMOUNTS = RNG.gamma(2, 50, 3000).round(2)
DATES = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(200, size=3000), unit="D"))
WORDS = ["customer", "called", "about", "card", "order", "item", "bank", "never", "received", "account"]
TEXTS = np.array([" ".join(words) for words in RNG.choice(WORDS, (3000, 9))], object)
IS_EXCEPTION = RNG.random(3000) < 0.005
LEAKING_COLUMNS = {
    "y": Y,
    "passed": Y == 0,
    "FraudFound_P": np.where(Y, -1.0, 1.0),
    "verdict": np.where(Y, np.where(RANDOM_MASK, "Yes", "yes"), "no"),
    "status": np.where(Y, "fraud", np.where(RANDOM_MASK, "cleared", "closed")),
    "ticked": np.where(Y, "x", None),
    "reviewed": np.where(RANDOM_MASK, np.nan, Y),
    "alert": np.where(Y, RNG.choice(list("ABCDEFGHIJKL"), 3000), "-"),
    "refund": np.where(Y, AMOUNTS, 0),
    "chargeback_date": DATES.where(Y == 1),
    "note": np.where(Y, TEXTS, None),
}
OTHER_OUTCOMES = {
    "missing for normal rows": np.where(Y, AMOUNTS, np.nan),
    "missing for positives": np.where(Y, np.nan, 1),
    "missing for positives, with a category": np.where(Y, None, "delivered"),
    "with exceptions among normal rows": np.where(Y | IS_EXCEPTION, AMOUNTS, 0),
    "with exceptions among positives": np.where(Y & ~RANDOM_MASK, AMOUNTS, 0),
    "recorded for few rows": np.where(RANDOM_MASK, np.where(Y, "fraud", "clean"), None),
    "two categories and a missing value": np.where(Y, "fraud", RNG.choice(["ok", "closed", None], 3000)),
    "case variants": np.where(Y, "yes", RNG.choice(["no", "No", "NO"], 3000)),
    "two texts": np.where(Y, TEXTS, RNG.choice(["ok", "no issue found"], 3000)),
    "sentinel date": DATES.where(Y == 1, pd.Timestamp("1900-01-01")),
}
STRONG_FEATURES = {
    "threshold": AMOUNTS + 1000 * Y,
    "threshold on a count": np.where(Y, RNG.integers(7, 12, 3000), RNG.poisson(0.5, 3000)),
    "word": np.where(Y, TEXTS + " bitcoin", TEXTS),
    "rare category": np.where(Y, "z", RNG.choice(list("abc"), 3000)),
    "rare category, skewed": np.where(Y, "z", RNG.choice(list("abc"), 3000, p=[0.8, 0.15, 0.05])),
    "rare category of some positives": np.where(Y & ~RANDOM_MASK, "z", "a"),
    "rare category with normal rows": np.where(Y | (RNG.random(3000) < 0.03), "z", "a"),
}


def run_rounds(job, rounds=(40, 20, 20, 20)):
    for row_count in rounds:
        rows = job.pick(row_count)
        job.learn(rows, Y[rows])
    return job


@pytest.mark.parametrize("name", LEAKING_COLUMNS)
def test_leaking_column_is_reported_and_can_be_ignored(name, caplog):
    job = run_rounds(gs.Job(FRAME.assign(**{name: LEAKING_COLUMNS[name]}), random_state=0))
    assert f"{name!r} mirrors the labels" in caplog.text
    assert len(job.labels) == 100
    for operation in (lambda: job.detector, job.estimate, lambda: job.audit(5), lambda: job.suspects(5)):
        with pytest.raises(gs.InputError, match=rf"choose_columns\(ignore=\['{name}'\]\)"):
            operation()
    job.choose_columns(ignore=[name])
    expected = gs.Job(FRAME, random_state=0)
    expected.learn(list(job.labels), list(job.labels.values()))
    assert job.detector.decision_function(FRAME).equals(expected.detector.decision_function(FRAME))


def find_leakage(table, rows=range(3000), labels=Y):
    job = gs.Job(table, random_state=0)
    job.learn(rows, labels[rows])
    return get_context(job).find_leakage()


@pytest.mark.parametrize("name", OTHER_OUTCOMES)
def test_outcome_column_is_reported(name):
    table = FRAME.assign(order_date=DATES[::-1].to_numpy(), outcome=OTHER_OUTCOMES[name])
    assert "column 'outcome' mirrors" in str(find_leakage(table, range(1500)))


@pytest.mark.parametrize("name", STRONG_FEATURES)
def test_strong_feature_is_not_reported(name):
    assert find_leakage(FRAME.assign(feature=STRONG_FEATURES[name]), range(1500)) is None


@pytest.mark.parametrize("name", ["threshold", "rare category"])
def test_few_normal_labels_do_not_make_a_feature_an_outcome(name):
    feature = STRONG_FEATURES[name]
    rows = np.r_[np.flatnonzero(Y), np.flatnonzero((Y == 0) & (feature.astype(str) != "c"))[:8]]
    assert find_leakage(FRAME.assign(feature=feature), rows) is None


def test_count_that_many_normal_rows_exceed_is_not_reported():
    """The labelled negatives are 0 by chance, as after a few queries near a known positive."""
    rng = np.random.default_rng(0)
    counts = np.where(np.arange(3000) % 10 < 3, rng.integers(1, 200, 3000), 0)
    job = gs.Job(np.column_stack([rng.normal(size=3000), counts]), random_state=0)
    job.learn(np.append(np.flatnonzero(counts)[:30], np.flatnonzero(counts == 0)[:15]), np.arange(45) < 30)
    assert job.detector.training.positive_count == 30


def test_sparse_measurement_in_some_early_positives_is_not_reported():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 25 == 0
    frequencies = np.where(y & (np.arange(3000) % 75 > 0), rng.random(3000), 0)
    job = gs.Job(np.column_stack([rng.normal(size=3000) + 2 * y, frequencies]), random_state=0)
    job.learn(range(300), y[:300])
    assert job.detector.training.positive_count == 12


def test_refund_is_reported_with_flipped_labels():
    labels = Y ^ (np.arange(3000) % 50 == 0)
    assert "'refund'" in str(find_leakage(FRAME.assign(refund=Y * AMOUNTS), range(1500), labels))


def test_array_column_is_reported_and_can_be_ignored():
    array = np.column_stack([X, Y * AMOUNTS])
    job = run_rounds(gs.Job(array, random_state=0))
    with pytest.raises(gs.InputError, match=r"choose_columns\(ignore=\['3'\]\)"):
        job.estimate()
    job.choose_columns(ignore=["3"])
    assert job.detector.n_features_in_ == 3


def test_indicator_in_an_array_is_not_reported():
    assert find_leakage(np.column_stack([X, Y]), range(300)) is None


def test_sparse_matrix_is_not_checked():
    assert find_leakage(sparse.csr_array(np.column_stack([X, Y * AMOUNTS])), range(300)) is None


@pytest.mark.parametrize("positive_count", [10, 25])
def test_leakage_is_detected_despite_label_noise(positive_count):
    job = gs.Job(FRAME.assign(y=Y))
    rows = np.r_[np.flatnonzero(Y)[:positive_count], np.flatnonzero(Y == 0)[: 100 - positive_count]]
    job.learn(rows, Y[rows] ^ np.isin(np.arange(100), [3, 60]))
    assert "'y'" in str(get_context(job).find_leakage())


def test_coincidences_and_strong_features_are_not_leakage():
    flags = pd.DataFrame(np.random.default_rng(1).random((3000, 200)) < 0.1).add_prefix("flag")
    job = gs.Job(pd.concat([FRAME, flags], axis=1).assign(sure=Y & RANDOM_MASK, score=Y * 9 + X[:, 0]))
    rows = np.r_[np.flatnonzero(flags.flag0)[:3], np.flatnonzero(~flags.flag0)[:17]]
    job.learn(rows, flags.flag0.to_numpy()[rows])
    assert get_context(job).find_leakage() is None
    job.learn(range(3000), Y)
    assert get_context(job).find_leakage() is None


@pytest.mark.parametrize("selection", [{"keep": ["y"]}, {"features": ["a", "y"]}, {"ignore": ["y"]}])
def test_column_selection_is_stored_and_seen_by_open_jobs(tmp_path, selection):
    frame = FRAME.assign(y=Y)
    job = run_rounds(gs.Job(frame, random_state=0, directory=tmp_path))
    labels = job.labels
    gs.Job(frame, directory=tmp_path, **selection)
    for resumed in (gs.Job(frame, directory=tmp_path), job):
        assert len(resumed.pick(5)) == 5
        assert resumed.labels == labels
        assert ("y" in resumed.detector.feature_names_in_) == ("ignore" not in selection)


def test_changing_features_releases_audit_labels():
    job = run_rounds(gs.Job(FRAME, random_state=0, ignore=["c"]), [40])
    for audit_size, selection, expected_audited in (
        (30, {"keep": ["a"]}, 30),
        (0, {"keep": ["c"]}, 0),
        (30, {}, 30),
    ):
        rows = job.audit(audit_size)
        job.learn(rows, Y[rows])
        job.choose_columns(**selection)
        assert job.estimate().audited == expected_audited
    assert len(job.labels) == 100
    assert job.detector.n_features_in_ == 4
    for invalid_selection in (
        {"ignore": ["typo"]},
        {"ignore": ["a"], "keep": ["a"]},
        {"ignore": list(FRAME)},
    ):
        with pytest.raises(gs.InputError):
            job.choose_columns(**invalid_selection)
    assert job.detector.n_features_in_ == 4


@pytest.mark.parametrize("flag", ["--ignore", "--keep"])
def test_cli_reports_and_resolves_leakage(tmp_path, monkeypatch, capsys, flag):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(y=Y, truth=Y).to_csv("pool.csv", index=False)
    assert main(["simulate", "pool.csv", "--label", "truth"]) == 2
    assert "--ignore y" in capsys.readouterr().err
    pd.DataFrame({"row": range(300), "label": Y[:300]}).to_csv("known.csv", index=False)
    assert main(["pick", "pool.csv", "--job", "job", "--ignore", "truth"]) == 0
    for arguments, exit_code in ((["learn", "known.csv", "--any-row"], 0), (["report"], 2)):
        assert main([*arguments, "--job", "job"]) == exit_code
        assert f"{flag} y" in capsys.readouterr().err
    assert main(["report", "--job", "job", flag, "y"]) == 0
    assert main(["report", "--job", "job"]) == 0
    assert ("y" in gs.load("job/detector.npz").feature_names_in_) == (flag == "--keep")
    assert len(gs.Job(directory="job").labels) == 300
