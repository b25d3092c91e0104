"""A detector is written with the keys of the format 2 samples, so renaming a field cannot change a file."""

import lzma
from pathlib import Path

import numpy as np
import pytest

import gpu_sampling as gs
from gpu_sampling.utils.serialization import read_archive

SAMPLES = Path(__file__).parent / "version_2"


def flatten_keys(value, path=""):
    """Map each leaf's key path to its value."""
    if not isinstance(value, dict | list) or not value:
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        leaf_path: leaf
        for key, item in items
        for leaf_path, leaf in flatten_keys(item, f"{path}/{key}").items()
    }


def unpack_sample(sample_path, output_directory):
    content = sample_path.read_bytes()
    path = output_directory / "sample.npz"
    path.write_bytes(lzma.decompress(content) if sample_path.suffix == ".xz" else content)
    return path


@pytest.mark.parametrize("sample_path", sorted(SAMPLES.glob("detectors/*.npz*")), ids=lambda path: path.name)
def test_resaved_detector_has_the_same_keys_and_values(sample_path, tmp_path):
    path = unpack_sample(sample_path, tmp_path)
    gs.load(path).save(tmp_path / "new.npz")
    expected = flatten_keys(read_archive(path) | {"version": 3})
    actual = flatten_keys(read_archive(tmp_path / "new.npz"))
    assert actual.keys() == expected.keys()
    np.testing.assert_equal(actual, expected)


def test_newly_trained_detector_has_the_released_keys(tmp_path):
    X = np.load(SAMPLES / "array" / "X.npy")
    job = gs.Job(X, random_state=0)
    job.learn(np.arange(100), np.arange(100) % 10 == 7)
    job.detector.save(tmp_path / "new.npz")
    sample = read_archive(unpack_sample(SAMPLES / "detectors" / "forest.npz.xz", tmp_path))
    ensemble_sample = read_archive(unpack_sample(SAMPLES / "detectors" / "embedding.npz.xz", tmp_path))
    sample["scorer"]["model"] = ensemble_sample["scorer"]["model"]
    assert flatten_keys(read_archive(tmp_path / "new.npz")).keys() == flatten_keys(sample).keys()
