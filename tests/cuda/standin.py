"""A strict stand-in for the `cupy` module: NumPy's arithmetic, CuPy's rules, emulated kernels.

It refuses what CuPy refuses: host arrays among device arrays, silent conversion to the host, and
names or keywords that the installed CuPy lacks. It counts each time the host waits for the device.
"""

import functools
import inspect
import re
from types import SimpleNamespace

import cupy as real
import cupyx.scipy.fft
import numpy as np
import scipy.fft

from gpuot.backends.cupy.launch import THREADS, parameters
from tests.cuda import emulator

__version__ = f"{real.__version__} stand-in"

state = SimpleNamespace(
    reads=0,
    largest_read=0,
    device=0,
    memory=2**32,
    sanitizer=None,
    backward=False,
    launched=set(),
)
# These have a result whose shape depends on the data, so CuPy waits for the device.
WAITING = {"nonzero", "flatnonzero", "unique", "bincount", "quantile"}


def _read(size=1):
    state.reads += 1
    state.largest_read = max(state.largest_read, size)


def _unwrap(value, allow_host=False):
    if isinstance(value, ndarray):
        return value._data
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(
            _unwrap(each, allow_host) for each in value
        )
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'> in a device operation")
    return value


def _wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        if value.nbytes > state.memory:
            raise real.cuda.memory.OutOfMemoryError(value.nbytes, state.memory)
        return ndarray(np.asarray(value))
    return tuple(map(_wrap, value)) if isinstance(value, tuple | list) else value


@functools.cache
def _signature(model):
    """Compiled methods have their signature only in the first line of their docstring."""
    if inspect.isfunction(model):
        return inspect.signature(model)
    listed = re.match(r"[\w.]+\(self,? ?(.*)\)", getattr(model, "__doc__", None) or "")
    if listed is None or "*" in listed[1]:
        return None
    names = [part.split("=")[0].split()[-1] for part in listed[1].split(",") if part]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind, default=None) for name in names])


def _on_device(function, model):
    def call(*args, **kwargs):
        if (signature := _signature(model)) is not None:
            signature.bind(*args, **kwargs)
        if getattr(function, "__name__", "") in WAITING:
            _read()
        with np.errstate(all="ignore"):
            return _wrap(function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()}))

    return call


def _index(key):
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, ndarray) and part.dtype == bool for part in parts):
        _read()
    return _unwrap(key, allow_host=True)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, data):
        self._data, self.device = data, SimpleNamespace(id=state.device)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        getattr(getattr(real, ufunc.__name__), method)
        if method == "at":
            return ufunc.at(_unwrap(args[0]), _index(args[1]), _unwrap(args[2]))
        result = _on_device(getattr(ufunc, method), None)(*args, **kwargs)
        return kwargs["out"][0] if "out" in kwargs else result

    def __array_function__(self, function, types, args, kwargs):
        path = [*function.__module__.split(".")[1:], function.__name__]
        if function in (np.asarray, np.array):
            return asarray(*args, **kwargs)
        if function in (np.empty, np.empty_like):
            return _poisoned(_on_device(function, getattr(real, path[-1]))(*args, **kwargs))
        return _on_device(function, functools.reduce(getattr, path, real))(*args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        model, value = getattr(real.ndarray, name), getattr(self._data, name)
        if name == "astype":  # CuPy, too, returns the very same array
            return lambda dtype, order="K", copy=True: self._same(value(dtype, order, copy=copy))
        if name == "copy":  # its default order is C, as NumPy's
            return lambda order="C": _wrap(value(order))
        if name in ("item", "tolist"):
            return getattr(self.get(), name)
        return (
            _on_device(value, model)
            if callable(value)
            else value
            if name == "shape"
            else _wrap(value)
        )

    def _same(self, data):
        return self if data is self._data else _wrap(data)

    def __getitem__(self, key):
        return _wrap(self._data[_index(key)])

    def __setitem__(self, key, value):
        self._data[_index(key)] = _unwrap(value)

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def get(self):
        _read(self._data.size)
        return self._data.copy()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __reduce__(self):
        return asarray, (self.get(),)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, **options):
        return self._data.__dlpack__()


def _poisoned(array):
    array._data[...] = np.nan if array.dtype.kind == "f" else 113
    return array


def asarray(array, dtype=None):
    if isinstance(array, ndarray):
        return array.astype(dtype or array.dtype, copy=False)
    return _wrap(np.array(array, dtype))


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def empty(shape, dtype=float):
    return _poisoned(_wrap(np.empty(shape, dtype)))


def from_dlpack(array):
    return _wrap(np.from_dlpack(array))


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=int, total_bytes=int, free_all_blocks=int)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    model, value = getattr(real, name), getattr(np, name)
    return value if isinstance(value, type) else _on_device(value, model)


fft = SimpleNamespace(
    **{
        name: _on_device(getattr(scipy.fft, name), getattr(cupyx.scipy.fft, name))
        for name in set(cupyx.scipy.fft.__dict__) & set(scipy.fft.__all__)
    }
)
cuda = SimpleNamespace(
    memory=real.cuda.memory,
    Device=lambda device=None: SimpleNamespace(
        compute_capability="90", attributes={"MultiProcessorCount": 1}, synchronize=lambda: None
    ),
    runtime=SimpleNamespace(
        CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
        getDeviceCount=lambda: 1,
        getDevice=lambda: state.device,
        getDeviceProperties=lambda _: {"name": b"an emulator", "totalGlobalMem": state.memory},
        memGetInfo=lambda: (state.memory, state.memory),
    ),
)


class RawModule:
    def __init__(self, *, code, options):
        self.code = code

    def get_function(self, kernel):
        signature = parameters(self.code, kernel)

        def launch(grid, block, arguments):
            (blocks,), values = grid, _unwrap(arguments)
            if block != (THREADS,) or blocks < 1:
                raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
            for (name, dtype, pointer), value in zip(signature, values, strict=True):
                if (
                    value.dtype != dtype
                    or bool(value.ndim) != pointer
                    or not value.flags.c_contiguous
                ):
                    raise TypeError(f"{kernel}: a GPU would misread {name}")
            state.launched.add((self.code, kernel))
            emulator.run(self.code, kernel, blocks, values, state.sanitizer, state.backward)

        return launch
