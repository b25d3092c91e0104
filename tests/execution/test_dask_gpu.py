"""Dask scans on the emulated GPU. The emulation is per process, so they use Dask's threaded scheduler."""

import importlib
import shutil

import numpy as np
import pytest

import gpu_sampling as gs
from gpu_sampling.execution import open_pool

da = pytest.importorskip("dask.array")
pytestmark = pytest.mark.kernels


@pytest.fixture
def cupy():
    if shutil.which("g++") is None or importlib.util.find_spec("cupy") is None:
        pytest.skip("the emulation requires g++, and CuPy as the reference for its API")
    with importlib.import_module("emulation").emulate_gpu():
        yield importlib.import_module("cupy")


@pytest.mark.parametrize("on_device", [False, True])
def test_dask_partitions_are_processed_on_gpu(cupy, labelled_pool, on_device):
    X = labelled_pool[0][:900]
    data = da.from_array(X, chunks=((300, 0, 600), 3))
    weights = np.linspace(1, 2, len(X))
    if on_device:
        data = data.map_blocks(lambda rows: cupy.asarray(rows), meta=X[:0])
        data._meta = cupy.asarray(X[:0])
    sample = gs.sample(data, 20, random_state=0, device="auto" if on_device else "cuda")
    assert sample.device == "cuda"
    assert sample.indices.tolist() == gs.sample(X, 20, random_state=0).indices.tolist()
    expected = gs.GaussianMixture(2, random_state=0).fit(X, sample_weight=weights)
    mixture = gs.GaussianMixture(2, random_state=0, device="cuda").fit(data, sample_weight=weights)
    np.testing.assert_allclose(mixture.means_, expected.means_, atol=1e-9)
    row_sums = list(open_pool(data, "cuda").map_blocks(lambda block: block.values.sum(axis=1)))
    np.testing.assert_allclose(np.concatenate(row_sums), X.sum(axis=1))
    densities = mixture.score_samples(data).to_delayed()[2].compute()
    assert isinstance(densities, cupy.ndarray if on_device else np.ndarray)
    np.testing.assert_allclose(cupy.asnumpy(densities), expected.score_samples(X)[300:])
