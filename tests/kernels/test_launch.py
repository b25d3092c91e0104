import importlib

import kernel_cases as cases
import numpy as np
import pytest
from numpy import float32


def test_launch_rejects_invalid_arguments(cuda):
    get_kernel = importlib.import_module("gpu_sampling.backends.cuda.launch").get_kernel
    kernel = get_kernel("responsibilities", Value=np.dtype(float32), NORMALIZE=True, THREADS=256)
    xp = cuda.xp
    log_densities, out = xp.zeros((2, 8), float32), xp.zeros(8, float32)
    for invalid_array in (np.zeros((2, 8), float32), log_densities.astype(np.float64)):
        with pytest.raises(TypeError, match="log_densities must be a CuPy array of float32"):
            kernel.launch_grid(1, invalid_array, 8, 2, None, out)
    for invalid_array in (log_densities.T, log_densities.ravel()[1:]):
        with pytest.raises(ValueError, match="log_densities must be C-contiguous and aligned"):
            kernel.launch_grid(1, invalid_array, 8, 2, None, out)
    with pytest.raises(OverflowError):
        kernel.launch_grid(1, log_densities, 8, 2**31, None, out)
    with pytest.raises(ValueError, match="shorter"):
        kernel.launch_grid(1, log_densities, 8, 2, None)
    kernel.launch_grid(1, log_densities, 8, 2, None, out)
    assert log_densities.get() == pytest.approx(np.full((2, 8), 0.5))


def test_primitives_accept_array_views(cuda):
    X = cases.make_rows(301, 3, float32)
    on_device = cuda.xp.asarray(X)
    model = cases.make_rbf_model(5, 3, float32)
    for view in (np.s_[1:], np.s_[::2]):
        assert np.array_equal(cuda.compute_column_bounds(on_device[view])[0], X[view].min(axis=0))
        all_scores = cuda.compute_rbf_scores(on_device, model).get()
        cases.assert_close(cuda.compute_rbf_scores(on_device[view], model).get(), all_scores[view], float32)


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 64, "unroll": 8, "histogram_threads": 256, "rbf_row_registers": 128, "fused_warps": 8},
        {
            "threads": 128,
            "unroll": 1,
            "blocks_per_multiprocessor": 32,
            "rbf_row_registers": 32,
            "fused_warps": 1,
        },
    ],
)
def test_launch_parameters_do_not_change_results(cuda, override_tuning, settings):
    X = cases.make_rows(3001, 16, float32)
    keys = cases.make_keys(70_001, 38_416)
    with override_tuning(**settings):
        cases.check_bounds(cuda, X)
        cases.check_keys(cuda, X, 2)
        cases.check_counts(cuda, keys)
        cases.check_counts(cuda, keys, 38_416)
        cases.check_filter(cuda, keys, 5, 1 << 28)
        cases.check_rbf(cuda, X, cases.make_rbf_model(9, 16, float32))
        cases.check_expected_moments(cuda, X, cases.make_gaussians(4, 16, False), weighted=False)


@pytest.mark.kernels
def test_primitives_synchronize_only_to_download_results(emulated_cuda, gpu):
    X = emulated_cuda.xp.asarray(cases.make_rows(100, 16, float32))
    box = cases.make_box(np.full(16, -9, float32), np.full(16, 9, float32), 2)
    mixture = cases.make_gaussians(4, 16, False)
    keys = emulated_cuda.compute_box_keys(X, box)
    emulated_cuda.compute_rbf_scores(X, cases.make_rbf_model(9, 16, float32))
    emulated_cuda.compute_log_densities(X, mixture)
    assert gpu.n_synchronizations == 0
    emulated_cuda.compute_column_bounds(X)
    emulated_cuda.count_keys_by_histogram(keys, box.key_space)
    emulated_cuda.compute_expected_moments(X, mixture, None)
    assert gpu.n_synchronizations == 3


def test_upload_cache_is_keyed_by_content_dtype_and_shape(cuda):
    upload_array = importlib.import_module("gpu_sampling.backends.cuda.launch").upload_array
    values = np.zeros(4, float32)
    first = upload_array(values)
    assert upload_array(values.copy()) is first
    assert upload_array(values.view(np.int32)).dtype == np.int32
    assert upload_array(values.reshape(2, 2)).shape == (2, 2)
    values[0] = 1
    assert upload_array(values).get()[0] == 1
    assert first.get()[0] == 0
