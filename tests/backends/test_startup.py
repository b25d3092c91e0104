""" "auto" chooses the GPU only for an input that repays its start-up."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from gpu_sampling import backends

CUDA_ERROR_NOT_INITIALIZED = 3
GPU = SimpleNamespace(name="cuda")


@pytest.fixture
def set_state(monkeypatch, tmp_path):
    """A function that mocks the driver, and fills the kernel cache with another library's cubin or ours."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(backends, "_load_checked_backend", lambda: GPU)

    def set_context_and_cache(has_context, is_cache_warm):
        def get_current_context(pointer):
            pointer._obj.value = 0x1000 if has_context else None
            return 0 if has_context else CUDA_ERROR_NOT_INITIALIZED

        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuCtxGetCurrent=get_current_context))
        (tmp_path / "0.cubin").write_bytes(b"\0.text.rbf_wide\0" if is_cache_warm else b"\0.text.cupy_add\0")

    return set_context_and_cache


@pytest.mark.parametrize(
    ("has_context", "is_cache_warm", "factor"),
    [(True, True, 1), (False, True, 5), (True, False, 21), (False, False, 25)],
)
def test_size_threshold_follows_documented_rule(set_state, has_context, is_cache_warm, factor):
    set_state(has_context, is_cache_warm)
    assert backends.choose_backend("auto", factor * 2**24 - 1).name == "cpu"
    assert backends.choose_backend("auto", factor * 2**24) is GPU


def test_device_input_and_explicit_cuda_ignore_startup_cost(set_state):
    set_state(False, False)
    assert backends.choose_backend("auto", 1, on_device=True) is GPU
    assert backends.choose_backend("cuda", 1) is GPU


def test_missing_cache_directory_is_cold(set_state, monkeypatch, tmp_path, caplog):
    set_state(True, True)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "missing"))
    with caplog.at_level("INFO", "gpu_sampling"):
        assert backends.choose_backend("auto", 2**24).name == "cpu"
    assert "about 5.25 s" in caplog.text


def test_missing_driver_is_reported_without_importing_cupy(monkeypatch, caplog):
    def fail_to_load(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", fail_to_load)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with caplog.at_level("INFO", "gpu_sampling"):
        assert backends.choose_backend("auto", 10**12).name == "cpu"
    assert "no NVIDIA driver" in caplog.text
    assert "cupy" not in sys.modules
