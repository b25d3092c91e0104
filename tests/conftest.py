import importlib.util
import os
import signal
from contextlib import suppress

import postgresql_server
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# bench/gpu_check.py runs the tests that need a GPU where hypothesis may not be installed.
with suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


@pytest.fixture
def set_block_size(monkeypatch):
    """A function that sets the values per block and the thread count of scans."""

    def set_block_size(values, threads=2):
        monkeypatch.setenv("GPU_SAMPLING_BLOCK_VALUES", str(values))
        monkeypatch.setenv("GPU_SAMPLING_THREADS", str(threads))

    return set_block_size


@pytest.fixture(scope="session")
def sql_drivers():
    for name in ("adbc_driver_sqlite", "adbc_driver_postgresql"):
        if importlib.util.find_spec(name) is None:
            skip_unless_ci(f"{name} is not installed")


@pytest.fixture(scope="session")
def onnx_runtime():
    if importlib.util.find_spec("onnxruntime") is None:
        skip_unless_ci("onnxruntime is not installed")
    return importlib.import_module("onnxruntime")


@pytest.fixture(scope="session")
def postgresql_uri(sql_drivers):
    """The URI of a server on 127.0.0.1, with its password. Tests share it, so each names its own tables."""
    if postgresql_server.find_binary_directory() is None:
        skip_unless_ci("PostgreSQL is not installed")
    with postgresql_server.run_server() as uri:
        yield uri


def skip_unless_ci(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, so this restores Python's handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
