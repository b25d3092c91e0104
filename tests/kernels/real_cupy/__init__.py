"""Replays the mock's calls in the real CuPy, without a GPU: `pytest -p real_cupy -m kernels ...`.

Importing this package stubs the CUDA driver for the entire process, so it must precede any import of CuPy.
"""

import importlib

from real_cupy import driver

driver.install_stubs()
replay = importlib.import_module("real_cupy.replay")
replay.install_hooks()
