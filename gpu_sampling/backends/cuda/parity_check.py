"""The CUDA backend with run-time parity checks: a kernel's first results are compared with the CPU's."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import cupy
import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.backends.array_utils import take_rows
from gpu_sampling.backends.cuda.launch import Kernel, record_launches
from gpu_sampling.backends.parity import PARITY_RULES, Arguments, ParityRule
from gpu_sampling.backends.types import Array
from gpu_sampling.utils.errors import DeviceError

SAMPLE_ROWS = 1000

# A longer block runs loops and addresses that a short one does not, so this much growth repeats the check.
_RECHECK_FACTOR = 16

# For each specialisation and device, the row count of the longest block that passed the parity check.
verified_row_counts: dict[tuple[Kernel, int], int] = {}


class CheckedBackend:
    def __init__(self, primitives: ModuleType) -> None:
        self._primitives = primitives

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._primitives, name)
        return partial(_run_with_parity_check, name, value) if name in PARITY_RULES else value


def _run_with_parity_check(name: str, primitive: Callable[..., Any], *arguments: Any) -> Any:
    with record_launches() as launched:
        result = primitive(*arguments)
    block, rule, device = arguments[0], PARITY_RULES[name], cupy.cuda.runtime.getDevice()
    row_counts = {kernel: verified_row_counts.get((kernel, device), 0) for kernel in launched}
    if all(len(block) < _RECHECK_FACTOR * row_count for row_count in row_counts.values()):
        return result
    with record_launches() as relaunched, np.errstate(all="ignore"):
        has_parity = _check_parity(name, primitive, arguments, result)
    if has_parity is False:
        kernel_names = ", ".join(sorted({kernel.name for kernel in launched}))
        raise DeviceError(
            f"The GPU's result differs from the CPU's in {kernel_names}, on {block.dtype} values of shape "
            f"{block.shape}. Please report this as a bug."
        )
    if has_parity:
        for kernel in launched & relaunched if rule.row_axis is None else launched:
            key = kernel, device
            verified_row_counts[key] = max(len(block), verified_row_counts.get(key, 0))
    return result


def _check_parity(name: str, primitive: Callable[..., Any], arguments: Arguments, result: Any) -> bool | None:
    """Whether `result` matches the CPU's on a sample of rows, or None if no sampled row is comparable."""
    rule, cpu_primitive, n_rows = PARITY_RULES[name], getattr(cpu, name), len(arguments[0])
    step = (n_rows // SAMPLE_ROWS - 1 | 1) if n_rows > SAMPLE_ROWS else 1  # odd, to cover every lane
    strided = slice((n_rows - 1) % step, None, step)
    indices = _find_comparable_rows(_download_slice(arguments[0], 0, strided), rule)
    if not len(indices):
        return None

    def download_sample(array: Array, axis: int) -> np.ndarray:
        return _download_slice(array, axis % array.ndim, strided).take(indices, axis)

    device_indices = [i for i, argument in enumerate(arguments) if isinstance(argument, cupy.ndarray)]
    sample = list(arguments)
    for i in device_indices:
        sample[i] = download_sample(arguments[i], axis=0 if i == 0 else -1)
    if not rule.invariant(result, n_rows, *sample):
        return False
    trial = rule.trial_arguments(*sample)
    if rule.row_axis is not None:
        return rule.has_parity(download_sample(result, rule.row_axis), cpu_primitive, trial)
    uploaded = (cupy.asarray(value) if i in device_indices else value for i, value in enumerate(trial))
    return rule.has_parity(primitive(*uploaded), cpu_primitive, trial)


def _download_slice(array: Array, axis: int, index: slice) -> np.ndarray:
    """Copy `index` along `axis` to the host, by a gather that CuPy compiles once for all layouts."""
    ranges = [np.arange(*index.indices(n)) if i == axis else np.arange(n) for i, n in enumerate(array.shape)]
    is_transposed = array.flags.f_contiguous
    offsets = np.ravel_multi_index(np.ix_(*ranges), array.shape, order="F" if is_transposed else "C")
    values = (array.T if is_transposed else array).ravel()
    return take_rows(values, offsets.ravel()).get().reshape(offsets.shape)


def _find_comparable_rows(rows: np.ndarray, rule: ParityRule) -> np.ndarray:
    """The indices of `rows`, except those so large that rounding decides whether their squares overflow."""
    if not rule.allows_rounding:
        return np.arange(len(rows))
    is_huge = np.isfinite(rows) & (np.abs(rows) > np.finfo(rows.dtype).max ** (1 / 3))
    return np.flatnonzero(~is_huge.reshape(len(rows), -1).any(axis=1))
