"""The CuPy mock rejects what the real CuPy rejects. The end-to-end tests depend on that."""

import numpy as np
import pytest

HOST_ARRAY = np.arange(4.0)

INVALID_OPERATIONS = {
    "conversion to NumPy": lambda xp, a: np.asarray(a),
    "host operand": lambda xp, a: a + HOST_ARRAY,
    "host left operand": lambda xp, a: HOST_ARRAY * a,
    "host array in a function": lambda xp, a: xp.where(a > 1, HOST_ARRAY, a),
    "concatenating a host array": lambda xp, a: xp.concatenate([a, HOST_ARRAY]),
    "list as an operand": lambda xp, a: xp.maximum(a, [1, 2, 3, 4]),
    "indexing a host array": lambda xp, a: HOST_ARRAY[xp.arange(2)],
    "assigning to a host array": lambda xp, a: HOST_ARRAY.copy().__setitem__(slice(None), a),
    "assigning a host array to a slice": lambda xp, a: a.__setitem__(slice(None), HOST_ARRAY),
    "device scalar as an index": lambda xp, a: range(a.argmax()),
    "string dtype": lambda xp, a: xp.asarray(np.array(["a"])),
    "NumPy-only function": lambda xp, a: xp.errstate,
    "NumPy-only keyword": lambda xp, a: a.max(initial=0),
    "ufunc where keyword": lambda xp, a: xp.add(a, a, out=a, where=a > 1),
    "unsupported ufunc method": lambda xp, a: xp.maximum.reduce(a),
    "unsupported sort kind": lambda xp, a: xp.sort(a, kind="quicksort"),
    "searching for host values": lambda xp, a: xp.searchsorted(a, HOST_ARRAY),
    "NumPy's flags": lambda xp, a: a.flags.writeable,
}


@pytest.mark.kernels
@pytest.mark.parametrize("operation", INVALID_OPERATIONS)
def test_invalid_operation_raises(emulated_cuda, operation):
    """Not run on a GPU: it is harmless if the real CuPy accepts more than the mock."""
    on_device = emulated_cuda.xp.asarray(HOST_ARRAY)
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError, IndexError)):
        INVALID_OPERATIONS[operation](emulated_cuda.xp, on_device)


def test_results_remain_on_device(cuda):
    a = cuda.xp.asarray(HOST_ARRAY)
    for result in (a.sum(), a[0], np.sum(a), np.exp(a), np.float32(2) * a, a[np.array([1])], a.T @ a):
        assert isinstance(result, cuda.xp.ndarray)
