"""Speed cases for a job: its ensemble, its rounds, each operation, and how their costs scale."""

import operator
import tempfile
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import dask.array
import dask.dataframe
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
from harness import Case
from scipy import stats
from skactiveml.classifier import SklearnClassifier
from skactiveml.pool import UncertaintySampling
from sklearn import ensemble, linear_model, metrics, mixture, svm
from sklearn.base import clone
from speed_sampling import format_title, make_pool

import gpu_sampling as gs
from gpu_sampling.evaluation.score_store import ScoreStore
from gpu_sampling.job.job import get_context
from gpu_sampling.job.store import JobStore

# Other input formats differ only in how they are read, which these operations measure.
READ_BOUND_FEATURES = {"start and first pick", "pick", "estimate", "add", "predict_proba", "explain 200 rows"}

MAX_GROWTH = 12.5  # in time or memory for ten times the work: linear, with a margin for noise


def is_rare(X):
    return X[:, 0] + X[:, 1] ** 2 > 5


def copy_with_attributes(original, **attributes):
    """Unlike `copy.copy`, it bypasses the pickling hooks, which drop the trained model."""
    assert attributes.keys() <= vars(original).keys(), f"unknown attribute in {list(attributes)}"
    result = object.__new__(type(original))
    result.__dict__ = vars(original) | attributes
    return result


def copy_job(job, **cache_attributes):
    """Return an in-memory copy of `job` that shares its trained model."""
    original = get_context(job)
    model_cache = copy_with_attributes(original.model_cache, _directory=None, **cache_attributes)
    model_cache.candidates = copy_with_attributes(model_cache.candidates, _directory=None)
    context = copy_with_attributes(original, model_cache=model_cache, directory=None, store=JobStore(None))
    with context.store.transaction(initial=original.store.read_snapshot()):
        return copy_with_attributes(job, _context=context)


def start_job(n_rows, n_columns):
    X = make_pool(n_rows, n_columns)
    y = is_rare(X)
    job = gs.Job(X, random_state=0)
    job.learn(np.flatnonzero(y)[:3], [1] * 3)  # so that every shape has a decision boundary to search
    for n in (40, 20):
        rows = job.pick(n)
        job.learn(rows, y[rows])
    return job, X, y


def iter_ensemble_cases():
    """The scikit-learn peer has the same members, fitted to the same rows, and each scores every row."""
    for shape in [(1000, 16), (500_000, 16), (100_000, 128), (10**7, 16)]:
        job, X, y = start_job(*shape)
        for _ in range(2):
            rows = job.pick(20)
            job.learn(rows, y[rows])
        detector, peers = job.detector, {}
        if len(X) < 10**7:
            labelled_rows = np.array(list(job.labels))
            training_rows = np.union1d(labelled_rows, np.flatnonzero(~y)[:300])
            peers["scikit-learn"] = make_sklearn_ensemble(X, y, labelled_rows, training_rows)
        first_stage = replace(detector, scorer=detector.scorer.first_stage)
        peers["first stage only"] = partial(first_stage.decision_function, X)

        def check_result(scores, _, y=y):
            assert metrics.roc_auc_score(y[:100_000], scores[:100_000]) > 0.9

        targets = {"scikit-learn": 10 if len(X) > 1000 else 1, "first stage only": 0.4}
        function = partial(detector.decision_function, X)
        yield Case(
            format_title("ensemble scores", X), function, peers, check_result, X.nbytes, targets=targets
        )


def make_sklearn_ensemble(X, y, labelled_rows, training_rows):
    large_type = "full" if X.shape[1] <= 40 else "diag"
    mixtures = [
        mixture.GaussianMixture(k, covariance_type=covariance_type, max_iter=5, reg_covar=0.03).fit(X[:4096])
        for k, covariance_type in ((1, "full"), (4, large_type), (16, large_type))
    ]

    def append_densities(rows):
        return np.column_stack([rows, *(model.score_samples(rows) for model in mixtures)])

    svms = [svm.SVC(C=10).fit(X[rows], y[rows]) for rows in (labelled_rows, training_rows)]
    others = [ensemble.ExtraTreesClassifier(64, n_jobs=-1), linear_model.LogisticRegression()]
    others = [model.fit(append_densities(X[training_rows]), y[training_rows]) for model in others]

    def compute_scores():
        augmented = append_densities(X)
        svm_scores = sum(model.decision_function(X) for model in svms)
        return svm_scores + sum(model.predict_proba(augmented)[:, 1] for model in others)

    return compute_scores


def make_round_case(n_rows, n_columns):
    job, X, y = start_job(n_rows, n_columns)
    rows, partial_labels = job.pick(20), np.full(n_rows, np.nan)
    partial_labels[get_context(job).state.queried] = y[get_context(job).state.queried]

    def learn_and_pick():
        job_copy = copy_job(job)
        job_copy.learn(rows, y[rows])
        return job_copy.pick(20)

    def check_result(picked, _):
        assert len(set(picked) - set(get_context(job).state.queried)) == 20

    learner = SklearnClassifier(svm.SVC(C=10, probability=True), classes=[0, 1])
    peers = {
        "scikit-activeml": partial(UncertaintySampling().query, X, partial_labels, learner, batch_size=20)
    }
    if n_rows >= 10**7:
        fitted = copy_job(job)
        fitted.learn(rows, y[rows])
        peers = {"one scoring scan": partial(fitted.detector.decision_function, X)}
    min_speedup = 15 if X.shape == (10**6, 16) else 5 if n_rows > 1000 else 1
    targets = {"scikit-activeml": min_speedup, "one scoring scan": 0.5}
    return Case(
        format_title("a job's round", X), learn_and_pick, peers, check_result, X.nbytes, targets=targets
    )


def iter_round_cases():
    for shape in [(1000, 16), (10**5, 16), (10**6, 2), (10**6, 16), (10**5, 128), (10**5, 768), (10**7, 16)]:
        yield make_round_case(*shape)


def make_mixed_frame(X):
    """Return ten numbers (one with missing values, one long-tailed), two categories, a date and a flag."""
    rng, n = np.random.default_rng(1), len(X)
    return (
        pd.DataFrame(X[:, :10].astype(np.float64))
        .add_prefix("x")
        .assign(
            x2=np.where(rng.random(n) < 0.1, np.nan, X[:, 2]),
            x3=np.exp(X[:, 3]),
            shop=np.array([f"shop {k}" for k in range(30)], object)[rng.zipf(1.5, n) % 30],
            channel=pd.Categorical.from_codes(rng.integers(4, size=n), ["web", "app", "till", "post"]),
            time=np.datetime64("2024-01-01", "s") + rng.integers(3 * 10**7, size=n).astype("m8[s]"),
            member=rng.random(n) < 0.3,
        )
    )


INPUT_CONVERTERS = {
    "": lambda X: X,
    "mixed pandas": make_mixed_frame,
    "mixed polars": lambda X: pl.from_pandas(make_mixed_frame(X)),
    "Dask array": lambda X: dask.array.from_array(X, chunks=(250_000, -1), name=False),
    "mixed Dask frame": lambda X: dask.dataframe.from_pandas(
        make_mixed_frame(X), chunksize=250_000
    ).persist(),
}


def label_rows(job, y, rows):
    job.learn(rows, y[rows], kinds=np.where(rows % 2, "odd", "even"))
    return job


def label_and_audit(job, y, n_picked=100, n_audited=200):
    label_rows(job, y, np.flatnonzero(y)[:3])
    for n in (40, n_picked - 40):
        label_rows(job, y, job.pick(n))
    return label_rows(job, y, job.audit(n_audited))


def make_new_rows_predicate(job, n):
    return lambda rows: len(set(rows) - set(job.labels)) == n


def copy_without_evaluator(job):
    """The copy has the trained model, but no cached scan results."""
    return copy_job(job, _evaluator=None, _score_store=ScoreStore(get_context(job).pool))


def make_job_operations(job, y):
    """Return each operation's function, its number of scans of the pool, and a predicate on its result."""
    rare_rows, n_rare = np.flatnonzero(y), y.sum()
    next_rows = copy_job(job).pick(20)
    make_copy, expect_new = partial(copy_without_evaluator, job), partial(make_new_rows_predicate, job)
    return {
        "pick": (lambda: make_copy().pick(20), 1, expect_new(20)),
        "pick like 1 row": (lambda: make_copy().pick(20, like=rare_rows[:1]), 1, expect_new(20)),
        "pick like 30 rows": (lambda: make_copy().pick(20, like=rare_rows[:30]), 1, expect_new(20)),
        "learn": (
            lambda: make_copy().learn(next_rows, y[next_rows]),
            0,
            lambda result: result.labelled == 20,
        ),
        "suspects": (lambda: make_copy().suspects(200), 1, expect_new(200)),
        "audit": (lambda: make_copy().audit(100), 1, expect_new(100)),
        "estimate": (
            lambda: make_copy().estimate().positives,
            1,
            lambda count: count.low <= n_rare <= count.high,
        ),
        "workload": (lambda: make_copy().workload(), 1, lambda table: table[-1].rows == len(y)),
        "plan_audit": (lambda: make_copy().plan_audit(), 1, lambda plan: len(plan) == 4),
        "500 flags": (lambda: make_copy().set_threshold(flags=500), 1, lambda result: result.flagged == 500),
        "recall of 0.8": (lambda: make_copy().set_threshold(recall=0.8), 1, lambda result: result.flagged),
        "guaranteed precision": (
            lambda: make_copy().set_threshold(precision=0.5, guaranteed=True),
            1,
            lambda result: result.precision.low >= 0.5,
        ),
        "kinds": (lambda: make_copy().review_kinds(), 1, lambda review: len(review.kinds) == 2),
    }


def make_data_operations(job, data, directory):
    """Like `make_job_operations`, for the operations that take rows as input."""
    detector = job.detector
    n_rows = get_context(job).pool.n_rows
    path = Path(directory, "detector.npz")
    head = data[:200] if isinstance(data, np.ndarray | dask.array.Array) else data.head(200)

    def save_and_load():
        detector.save(path)
        return gs.load(path)

    return {
        "start and first pick": (
            lambda: gs.Job(data, random_state=0).pick(40),
            2,
            lambda rows: len(rows) == 40,
        ),
        "add": (lambda: copy_without_evaluator(job).add(data), 1, lambda added: not added.columns),
        "predict_proba": (
            lambda: np.asarray(detector.predict_proba(data)),
            1,
            lambda probabilities: probabilities.shape == (n_rows, 2),
        ),
        "in_range": (lambda: np.asarray(detector.in_range(data)), 1, lambda in_range: in_range.mean() > 0.98),
        "drift": (lambda: detector.drift(data), 1, lambda drift: not drift.columns),
        "explain 200 rows": (
            lambda: detector.explain(head),
            0,
            lambda attributions: len(attributions) == 200,
        ),
        "save and load": (save_and_load, 0, lambda loaded: loaded.training == detector.training),
    }


def make_check(predicate):
    def check_result(result, _):
        assert predicate(result), result

    return check_result


def iter_operation_cases(n_rows, input_format="", selected_names=None):
    """On a large pool, the target for an operation is twice the scoring time for each scan that it needs."""
    X = make_pool(n_rows, 16)
    data, y = INPUT_CONVERTERS[input_format](X), is_rare(X)
    job = label_and_audit(gs.Job(data, random_state=0), y)
    detector, peer = job.detector, "one scoring scan"
    scoring = {peer: lambda: np.asarray(detector.decision_function(data))}
    with tempfile.TemporaryDirectory() as directory:
        operations = make_job_operations(job, y) | make_data_operations(job, data, directory)
        for name, (function, n_scans, predicate) in operations.items():
            if selected_names is None or name in selected_names:
                peers, targets = (scoring, {peer: 0.5 / n_scans}) if n_scans and n_rows > 1000 else ({}, {})
                name = ", ".join(filter(None, [name, f"{n_rows:,} rows", input_format]))
                yield Case(name, function, peers, make_check(predicate), targets=targets)


def iter_learner_cases(n_rows=500_000):
    """Compare a converted user classifier with the same model's native scoring."""
    X = make_pool(n_rows, 16)
    y = X[:, 0] + X[:, 1] ** 2 + make_pool(n_rows, 1)[::-1, 0] > 5
    learners = {
        "a random forest": ensemble.RandomForestClassifier(n_jobs=-1, random_state=0),
        "LightGBM": lightgbm.LGBMClassifier(min_child_samples=5, verbose=-1, random_state=0),
    }
    for name, learner in learners.items():
        job = label_and_audit(gs.Job(X, random_state=0, learner=learner), y, 300)
        training_rows, positive = get_context(job).state.get_training_labels()
        rows = copy_job(job).pick(20)
        reference = clone(learner).fit(X[training_rows], positive)
        partial_labels = np.full(n_rows, np.nan)
        partial_labels[training_rows] = positive

        def check_result(scores, results, y=y):
            (probabilities,) = results.values()
            assert metrics.roc_auc_score(y, scores) > metrics.roc_auc_score(y, probabilities[:, 1]) - 0.02

        peers = {"native predict_proba": partial(reference.predict_proba, X)}
        function = partial(job.detector.decision_function, X)
        yield Case(format_title(f"scores of {name}", X), function, peers, check_result)
        wrapped = SklearnClassifier(learner, classes=[0, 1])
        peers = {
            "scikit-activeml": partial(UncertaintySampling().query, X, partial_labels, wrapped, batch_size=20)
        }
        function = partial(run_round, job, y, rows)
        check_round = make_check(make_new_rows_predicate(job, 20))
        yield Case(format_title(f"a round with {name}", X), function, peers, check_round)


def run_round(job, y, rows):
    return label_rows(copy_without_evaluator(job), y, rows).pick(20)


def make_drift_case(n_rows=10**6):
    X = make_pool(n_rows, 16)
    detector = label_and_audit(gs.Job(X, random_state=0), is_rare(X)).detector
    shifted = X[::-1] + np.eye(16, dtype=X.dtype)[5]

    def check_result(drift, results):
        assert drift.columns == [str(j) for j in np.flatnonzero(results["SciPy's ks_2samp"].pvalue < 1e-4)]

    peers = {"SciPy's ks_2samp": partial(stats.ks_2samp, X[:8192], shifted)}
    return Case(format_title("drift of one column", X), partial(detector.drift, shifted), peers, check_result)


def iter_feature_cases():
    for n_rows, input_format in [(1000, ""), (10**6, ""), (10**6, "mixed pandas"), (10**6, "Dask array")]:
        yield from iter_operation_cases(n_rows, input_format)
    frames = [(1000, "mixed pandas"), (10**6, "mixed polars"), (10**6, "mixed Dask frame")]
    for n_rows, input_format in frames:
        yield from iter_operation_cases(n_rows, input_format, selected_names=READ_BOUND_FEATURES)
    yield make_drift_case()
    yield from iter_learner_cases()


def make_saved_job(directory, rows=50_000, columns=16, labels=100, parts=1):
    """The rows are divided equally among the parts."""
    X = make_pool(rows, columns)
    y, (first, *others) = is_rare(X), np.array_split(X, parts)
    path = Path(tempfile.mkdtemp(dir=directory), "pool.npy")
    np.save(path, first)
    job = gs.Job(path, random_state=0, directory=path.with_name("job"))
    for part in others:
        job.add(part)
    return label_and_audit(job, y, labels, labels), X, y


def make_stages(saved_job, X, y):
    """Return each stage's function and a predicate on its result. None modifies the job directory."""
    detector, job = saved_job.detector, copy_job(saved_job)
    rows = copy_job(job).pick(20)

    def compute_results():
        copy = copy_without_evaluator(job)
        return copy.estimate(), copy.workload(), copy.plan_audit(), copy.suspects(200), copy.review_kinds()

    return {
        "reopening": (
            lambda: gs.Job(directory=get_context(saved_job).directory.path).labels,
            partial(operator.eq, saved_job.labels),
        ),
        "a round": (partial(run_round, job, y, rows), make_new_rows_predicate(job, 20)),
        "an audit": (lambda: copy_without_evaluator(job).audit(100), make_new_rows_predicate(job, 100)),
        "results": (compute_results, lambda result: result[0].rows == len(y)),
        "explaining 50 rows": (
            partial(detector.explain, X[:50]),
            lambda attributions: len(attributions) == 50,
        ),
        "adding 500 rows": (lambda: copy_job(job).add(X[:500] + 0.01), lambda added: len(added.rows) == 500),
    }


def measure_peak_allocation(function):
    """Unlike resident memory, this does not depend on the allocations of earlier calls."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def make_growth_case(name, function, predicate, smaller):
    def check_result(result, _):
        assert predicate(result), result
        peaks = measure_peak_allocation(function), measure_peak_allocation(smaller)
        assert peaks[0] < MAX_GROWTH * peaks[1], peaks

    peer = "a tenth of that"
    return Case(name, function, {peer: smaller}, check_result, targets={peer: round(1 / MAX_GROWTH, 2)})


def iter_growth_cases():
    """From a saved 50,000 × 16 job with 100 picked and 100 audited labels, scale one dimension tenfold."""
    sizes = {"rows": [500_000], "columns": [160, 1600], "labels": [1000, 10_000], "parts": [10, 100]}
    with tempfile.TemporaryDirectory() as directory:
        baseline = make_stages(*make_saved_job(directory))
        for dimension, counts in sizes.items():
            smaller = baseline
            for count in counts:
                larger = make_stages(*make_saved_job(directory, **{dimension: count}))
                for name, (function, predicate) in larger.items():
                    yield make_growth_case(
                        f"{name}, {count:,} {dimension}", function, predicate, smaller[name][0]
                    )
                smaller = larger
