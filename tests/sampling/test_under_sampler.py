from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler

import gpu_sampling as gs

X, Y = gs.paper_pool(3000)
Y_MULTICLASS = np.where(Y, "rare", np.where(X[:, 1] > 0.8, "medium", "common"))


@pytest.mark.parametrize(
    ("strategy", "y"),
    [
        *((name, Y_MULTICLASS) for name in ("auto", "majority", "not minority", "not majority", "all")),
        ({"common": 200, "medium": 0}, Y_MULTICLASS),
        (lambda y: {0: len(y) // 10}, Y),
        (0.3, Y),
    ],
)
def test_class_counts_match_imbalanced_learn(strategy, y):
    sampler = gs.GridUnderSampler(sampling_strategy=strategy)
    reference = RandomUnderSampler(sampling_strategy=strategy)
    rows, labels = sampler.fit_resample(X, y)
    assert Counter(labels) == Counter(reference.fit_resample(X, y)[1])
    assert sampler.sampling_strategy_ == reference.sampling_strategy_
    assert np.array_equal(rows, X[sampler.sample_indices_])
    assert np.array_equal(labels, y[sampler.sample_indices_])


def test_majority_class_keeps_its_tails():
    def compute_mean_square(method):
        rows, labels = gs.GridUnderSampler(method=method, random_state=0).fit_resample(X, Y)
        return np.square(rows[labels == 0]).mean()

    assert compute_mean_square("adaptive") > 1.3 * compute_mean_square("srs")


def test_container_types_are_preserved():
    frame = pd.DataFrame(X, columns=["a", "b"], index=np.arange(3000)[::-1]).assign(site=["x", "y"] * 1500)
    sampler = gs.GridUnderSampler(random_state=0)
    rows, labels = sampler.fit_resample(frame, pd.Series(Y, frame.index))
    pd.testing.assert_frame_equal(rows, frame.iloc[sampler.sample_indices_])
    pd.testing.assert_index_equal(labels.index, rows.index)
    assert sampler.get_feature_names_out().tolist() == ["a", "b", "site"]
    assert sampler.fit_resample(pl.from_pandas(frame), pl.Series(Y))[0].equals(pl.from_pandas(rows))
    assert sampler.fit_resample(X.tolist(), Y.tolist())[0] == sampler.fit_resample(X, Y)[0].tolist()


def test_imbalanced_learn_pipeline():
    steps = StandardScaler(), gs.GridUnderSampler(random_state=0), gs.SVC()
    assert make_pipeline(*steps).fit(X, Y)[-1].shape_fit_ == (2 * Y.sum(), 2)
    assert cross_val_score(make_pipeline(*steps), X, Y, scoring="average_precision", cv=2).min() > 0.9


@pytest.mark.parametrize(
    ("strategy", "y", "message"),
    [
        ("minority", Y, "must be one of"),
        (0.5, Y_MULTICLASS, "for two classes"),
        (0.01, Y, "asks for 11700 rows of class 0"),
        ({2: 0}, Y, "of class 2; y has 0"),
        ("auto", Y * 0, "more than 1 class"),
    ],
)
def test_invalid_strategy_raises_error(strategy, y, message):
    with pytest.raises(gs.InputError, match=message):
        gs.GridUnderSampler(sampling_strategy=strategy).fit_resample(X, y)
