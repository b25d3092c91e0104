"""History features in CuPy's namespace."""

import pytest
from history_tables import compute_matrix, fit_spec, make_events
from numpy.testing import assert_allclose

FRAME = make_events()


def test_device_features_match_cpu(cuda):
    spec = fit_spec(FRAME)
    assert_allclose(compute_matrix(spec, FRAME, device="cuda"), compute_matrix(spec, FRAME), atol=1e-4)


@pytest.mark.kernels
def test_features_are_computed_on_device(gpu):
    compute_matrix(fit_spec(FRAME), FRAME, device="cuda")
    assert gpu.n_synchronizations > 0
