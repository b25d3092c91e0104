"""A mock of cupy.ndarray, and NumPy's functions restricted to what CuPy accepts.

The mock wraps a NumPy array without subclassing it, so that, like the real one, it rejects implicit
conversion and host operands. The valid names and keywords are read from the installed CuPy.
"""

import inspect
import operator
import re
from functools import cache, partialmethod
from types import SimpleNamespace

import cupy as real_cupy
import numpy as np

from emulation.device import Device, gpu

# These accept host data, or shapes and indices. All others reject a host array or a list of numbers.
_HOST_INPUT_FUNCTIONS = {"array", "asarray", "asanyarray", "ascontiguousarray", "take", "put"}
_SHAPE_FUNCTIONS = {
    "empty",
    "zeros",
    "ones",
    "full",
    "reshape",
    "transpose",
    "tile",
    "split",
    "array_split",
    "pad",
}
_HOST_RESULT_FUNCTIONS = {
    "ndim",
    "shape",
    "size",
    "result_type",
    "can_cast",
    "shares_memory",
    "may_share_memory",
}

_UFUNC_METHODS = {
    "reduce": {"add", "multiply"},
    "accumulate": {"add", "multiply"},
    "reduceat": {"add"},
    "at": {"add", "subtract", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"},
}

# Callbacks that receive every call and its result. See real_cupy.
observers = []


def wrap_value(value):
    if isinstance(value, tuple | list):
        sequence_type = list if isinstance(value, list) else tuple
        return sequence_type(map(wrap_value, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic | int | float) else value


def unwrap_value(value, allow_host=False):
    if isinstance(value, tuple | list):
        return type(value)(unwrap_value(item, allow_host) for item in value)
    if isinstance(value, dict):
        return {key: unwrap_value(item, allow_host) for key, item in value.items()}
    if isinstance(value, slice):
        fields = value.start, value.stop, value.step
        return slice(*(int(field) if isinstance(field, ndarray) else field for field in fields))
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value._array if isinstance(value, ndarray) else value


@cache
def get_keywords(function):
    """The keywords of a CuPy function, or None for any. A compiled one has its signature in its docstring."""
    if isinstance(function, real_cupy.ufunc):
        return {"out", "dtype", "casting"}
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return {parameter.name for parameter in parameters}
    first_line = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    return set(re.findall(r"(\w+)(?:: [^,=]+)?\s*(?:=[^,]*)?(?:,|$)", first_line[1])) if first_line else None


def call_numpy(name, real_function, numpy_function, args, kwargs):
    """Call `numpy_function` in place of `real_function`, if CuPy would accept these arguments."""
    allowed = get_keywords(real_function)
    if allowed is not None and (unknown := kwargs.keys() - allowed):
        raise TypeError(f"CuPy's {name} has no keyword {unknown}")
    if "sort" in name and kwargs.get("kind") not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    accepts_host = name in _HOST_INPUT_FUNCTIONS
    if not accepts_host and name not in _SHAPE_FUNCTIONS:
        _reject_lists(args)
    if name == "searchsorted" and not isinstance(args[1], ndarray | int | float):
        raise NotImplementedError("Only python scalars or ndarrays are supported for v")
    out = kwargs.get("out")
    gpu.before_operation(name)
    with np.errstate(all="ignore"):
        result = numpy_function(*unwrap_value(args, accepts_host), **unwrap_value(kwargs, accepts_host))
    if name.startswith("as") and args and not isinstance(args[0], ndarray):
        result = np.array(result, result.dtype.newbyteorder("="))  # an upload is a copy
    if name in ("sort", "argsort", "unique"):  # a radix sort is double-buffered
        index_bytes = 8 if name == "argsort" else 0
        gpu.allocate_temporary(2 * args[0].size * (args[0].itemsize + index_bytes))
    if name not in _HOST_RESULT_FUNCTIONS:
        if out is not None:
            result = out
        elif args and result is unwrap_value(args[0], allow_host=True):
            result = args[0]
        else:
            result = wrap_value(result)
    return notify_observers(name, real_function, args, kwargs, result)


def notify_observers(name, real_function, args, kwargs, result):
    for observer in observers:
        observer(name, real_function, args, kwargs, result)
    return result


def _reject_lists(args):
    if any(isinstance(item, list) and not all(isinstance(x, ndarray) for x in item) for item in args):
        raise TypeError("Unsupported type <class 'list'>")


def _flush_subnormals(value):
    """CuPy compiles its kernels to treat float32 subnormals as zero."""
    if not isinstance(value, np.ndarray) or value.dtype != np.float32:
        return value
    subnormal = (np.abs(value) < np.finfo(np.float32).tiny) & (value != 0)
    return np.where(subnormal, value * 0, value) if subnormal.any() else value


class Ufunc:
    def __init__(self, name):
        self._name = name
        self._real_ufunc = getattr(real_cupy, name)
        self._numpy_ufunc = getattr(np, name)

    def __call__(self, *args, **kwargs):
        def apply_ufunc(*values, **options):
            inputs, outputs = values[: self._numpy_ufunc.nin], values[self._numpy_ufunc.nin :]
            return self._numpy_ufunc(*map(_flush_subnormals, inputs), *outputs, **options)

        return call_numpy(self._name, self._real_ufunc, apply_ufunc, args, kwargs)

    def __getattr__(self, method):
        real_method = getattr(self._real_ufunc, method)
        if self._name not in _UFUNC_METHODS.get(method, {self._name}):
            raise NotImplementedError(f"`cupy_{self._name}.{method}` is not supported yet")
        return lambda *args, **kwargs: call_numpy(
            method, real_method, getattr(self._numpy_ufunc, method), args, kwargs
        )


def make_mock_function(real_function, name, numpy_function):
    if isinstance(numpy_function, np.ufunc):
        return Ufunc(name)
    return lambda *args, **kwargs: call_numpy(name, real_function, numpy_function, args, kwargs)


def _get_index_arrays(index):
    parts = index if isinstance(index, tuple) else (index,)
    return [part for part in parts if isinstance(part, ndarray | np.ndarray | list)]


def _has_mask(index):
    return any(getattr(part, "dtype", None) == np.bool_ for part in _get_index_arrays(index))


class ndarray:
    __array_priority__ = 100
    __hash__ = None
    __slots__ = ("_array",)

    def __init__(self, array):
        if array.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {array.dtype}")
        gpu.track_allocation(array)
        self._array = array

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real_cupy.ndarray, name):
            raise AttributeError(f"cupy.ndarray has no attribute {name!r}")
        value = getattr(self._array, name)
        if not callable(value):
            return wrap_value(value) if isinstance(value, np.ndarray) else value
        method = getattr(real_cupy.ndarray, name), getattr(np.ndarray, name)
        return lambda *args, **kwargs: call_numpy(name, *method, (self, *args), kwargs)

    @property
    def flags(self):
        flags = self._array.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._array.ctypes.data)

    @property
    def device(self):
        return Device(0)

    @property
    def __cuda_array_interface__(self):
        return self._array.__array_interface__

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, **_):
        return self

    def get(self):
        gpu.before_operation("get")
        gpu.n_synchronizations += 1
        return notify_observers("get", real_cupy.ndarray.get, (self,), {}, self._array.copy(order="C"))

    def set(self, arr, stream):
        assert arr.shape == self.shape
        assert arr.dtype == self.dtype
        # Otherwise CuPy would copy through pageable memory.
        assert arr.flags.c_contiguous
        assert self.flags.c_contiguous
        stream.enqueue_copy(self._array, arr)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if not hasattr(real_cupy, ufunc.__name__):
            return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        return getattr(Ufunc(ufunc.__name__), method)(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        module = real_cupy.linalg if function.__module__ == "numpy.linalg" else real_cupy
        if not hasattr(module, function.__name__):
            return NotImplemented
        return call_numpy(function.__name__, getattr(module, function.__name__), function, args, kwargs)

    def __getitem__(self, index):
        if _get_index_arrays(index):
            gpu.before_operation("take")
        result = wrap_value(self._array[unwrap_value(index, allow_host=True)])
        return notify_observers(
            "masking" if _has_mask(index) else "indexing", operator.getitem, (self, index), {}, result
        )

    def __setitem__(self, index, value):
        if _get_index_arrays(index):
            gpu.before_operation("scatter")
        elif not isinstance(value, ndarray) and np.ndim(value):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        self._array[unwrap_value(index, allow_host=True)] = unwrap_value(value, allow_host=True)
        # A masked assignment of an array cannot be replayed: its length must equal the mask's true count.
        if not (_has_mask(index) and np.ndim(value)):
            notify_observers("assigning", operator.setitem, (self, index, value), {}, None)

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self):
        return ndarray, (self.get(),)

    def _convert_on_host(self, convert, *args):
        return convert(self.get(), *args)

    def _apply_operator(self, name, *others):
        return Ufunc(name)(self, *others)

    def _apply_reflected_operator(self, name, other):
        return Ufunc(name)(other, self)

    def _apply_in_place_operator(self, name, other):
        return Ufunc(name)(self, other, out=self)


for _convert in (bool, int, float, repr, str, format):
    setattr(ndarray, f"__{_convert.__name__}__", partialmethod(ndarray._convert_on_host, _convert))
for _name in ("item", "tolist", "tobytes"):
    setattr(ndarray, _name, partialmethod(ndarray._convert_on_host, operator.methodcaller(_name)))

_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "true_divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "matmul": "matmul",
    "xor": "bitwise_xor",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_OTHER_OPERATORS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "pos": "positive",
    "abs": "absolute",
    "invert": "invert",
}
for _operator, _name in (_ARITHMETIC | _OTHER_OPERATORS).items():
    setattr(ndarray, f"__{_operator}__", partialmethod(ndarray._apply_operator, _name))
for _operator, _name in _ARITHMETIC.items():
    setattr(ndarray, f"__r{_operator}__", partialmethod(ndarray._apply_reflected_operator, _name))
    setattr(ndarray, f"__i{_operator}__", partialmethod(ndarray._apply_in_place_operator, _name))
