"""Every category can be sampled and learned, and a detector file contains no category names."""

import hashlib
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.preprocessing.inputs import open_input


def make_frame(counts, seed=0):
    """Category n has counts[n] rows."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(sum(counts), 3)), columns=list("abc"))
    names = [f"shop-{n}x" for n in range(len(counts))]
    return frame.assign(shop=rng.permutation(np.repeat(names, counts)))


def draw_zipf_counts(n_categories, skew):
    weights = np.arange(1, n_categories + 1) ** -float(skew)
    return np.random.default_rng(n_categories).multinomial(40_000, weights / weights.sum()).tolist()


def compute_average_precision_after_100_labels(frame, y, seed, n_seed_positives=0):
    job = gs.Job(frame, random_state=seed)
    job.learn(np.flatnonzero(y)[:n_seed_positives], [1] * n_seed_positives)
    for row_count in (40, 20, 20, 20):
        rows = job.pick(row_count)
        job.learn(rows, y[rows])
    return average_precision_score(y, job.detector.decision_function(frame))


@pytest.mark.parametrize(
    "counts",
    [
        [9] * 32,
        [9] * 33,
        [5] * 64,
        [5] * 513,
        [3] * 10_000,
        [300] * 100 + [4] * 200,
        draw_zipf_counts(500, 1),
    ],
)
def test_categories_have_unique_codes_in_few_outputs(counts):
    frame = make_frame(counts)[["shop"]]
    opened = open_input(frame)
    X = opened.source.take_rows(np.arange(len(frame))).dense
    distinct = pd.DataFrame(np.packbits(X == 1, axis=1)).drop_duplicates()
    assert distinct.index.equals(frame.drop_duplicates().index)
    assert X.shape[1] <= 64
    assert X.any(axis=0).all()
    assert not opened.columns.find_unseen_rows(X).any()
    for j, name in enumerate(opened.columns.output_names):
        if "#" not in name:
            np.testing.assert_array_equal(X[:, j], frame.shop == name.removeprefix("shop="))


@pytest.mark.parametrize("skew", [0, 1])
@pytest.mark.parametrize("n_categories", [40, 100, 500])
def test_rare_category_is_sampled_at_high_cardinality(n_categories, skew):
    frame = make_frame([5, *draw_zipf_counts(n_categories, skew)])
    source = open_input(frame).source
    draws = [gs.sample(source, 100, random_state=seed).indices for seed in range(10)]
    # 100 random rows would include one of its five rows 1.2% of the time.
    assert sum((frame.shop[rows] == "shop-0x").any() for rows in draws) >= 7


@pytest.mark.parametrize(("n_common", "n_rare"), [(100, 16), (100, 45), (100, 90), (10, 20)])
def test_rare_category_is_found_when_others_are_rarer(n_common, n_rare):
    frame = make_frame([50] + [20] * n_rare + [20_000 // n_common] * n_common)
    y = (frame.shop == "shop-0x").to_numpy()
    assert compute_average_precision_after_100_labels(frame, y, 0) > 0.95


@pytest.mark.parametrize("n_categories", [500, 4000])
def test_category_is_learned_from_one_positive(n_categories):
    frame = make_frame([40] + [20_000 // n_categories] * n_categories)
    y = (frame.shop == "shop-0x").to_numpy()
    assert compute_average_precision_after_100_labels(frame, y, 0, n_seed_positives=1) > 0.95


def train_detector(frame, y):
    job = gs.Job(frame, random_state=0)
    job.learn(range(200), y[:200])
    return job.detector


def test_saved_detector_has_salted_hashes_and_equal_scores(tmp_path):
    frame = make_frame([300] + [10] * 150)
    detector = train_detector(frame, frame.shop == "shop-0x")
    stored_hashes = []
    new_rows = frame.assign(shop=["elsewhere", *frame.shop[1:]])
    for is_reloaded in (False, False, True):
        source = gs.load(tmp_path / "d.npz") if is_reloaded else detector
        source.save(tmp_path / "d.npz")
        with zipfile.ZipFile(tmp_path / "d.npz") as file:
            content = b"".join(map(file.read, file.namelist()))
        assert b"shop-" not in content
        assert hashlib.blake2b(b"shop-0x", digest_size=12).hexdigest().encode() not in content
        loaded = gs.load(tmp_path / "d.npz")
        stored_hashes.append(set(loaded.columns.features[-1].categories))
        np.testing.assert_array_equal(
            loaded.decision_function(new_rows), detector.decision_function(new_rows)
        )
        assert not loaded.in_range(new_rows)[0]
    assert not stored_hashes[0] & stored_hashes[1]


def test_formula_escaped_output_scores_like_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    categories = ["-A", "A", "=B", "+C", "@D", " -E", "\t F", "'G", "G", "\n=H", "\xa0=I", "'-J"]
    frame = pd.DataFrame({"x": np.linspace(0, 1, 240), "group": categories * 20})
    detector = train_detector(frame, frame.group == "-A")
    detector.save("d.npz")
    frame.to_parquet("pool.parquet")
    assert main(["score", "d.npz", "pool.parquet", "-o", "scored.csv"]) == 0
    assert "'-A" in (tmp_path / "scored.csv").read_text()
    assert "12 levels" in detector.columns.describe_columns()
    np.testing.assert_allclose(detector.decision_function("scored.csv"), detector.decision_function(frame))


def test_categories_are_normalized_to_nfc():
    towns = [unicodedata.normalize(form, town) for form in ("NFC", "NFD") for town in ("Köln", "서울")]
    encoding = open_input(pd.DataFrame({"town": towns * 5})).columns
    assert encoding.features[0].categories == ("K\xf6ln", "\uc11c\uc6b8")
