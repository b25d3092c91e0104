"""A test that requests `cuda` runs twice: under emulation (-m kernels) and on a real GPU (-m gpu)."""

import importlib.util
import os
import shutil
from unittest.mock import patch

import pytest

from gpu_sampling.backends import load_cuda_backend
from gpu_sampling.utils.errors import DeviceError


@pytest.fixture
def gpu():
    """The emulated GPU, for tests that configure it or read its counters."""
    if shutil.which("g++") is None or importlib.util.find_spec("cupy") is None:
        pytest.skip("the emulation requires g++, and CuPy as the reference for its API")
    with importlib.import_module("emulation").emulate_gpu() as emulated_gpu:
        yield emulated_gpu


@pytest.fixture
def emulated_cuda(gpu):
    return load_cuda_backend()


@pytest.fixture(
    params=[pytest.param("emulated", marks=pytest.mark.kernels), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def cuda(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated_cuda")
    try:
        return load_cuda_backend()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def override_tuning():
    """The context manager that overrides the launch parameters of the backend under test."""
    return lambda **changes: patch.multiple("gpu_sampling.backends.cuda.tuning.tuning", **changes)


def pytest_collection_modifyitems(config, items):
    if "cuml" not in config.getoption("markexpr"):
        for item in items:
            if item.get_closest_marker("cuml"):
                item.add_marker(pytest.mark.skip(reason="opt in with -m cuml"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("kernels") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"A kernel test must not be skipped when CI=true. {report.longrepr[2]}"
    return report
