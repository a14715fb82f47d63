"""The caller's arrays, of any library and shape, as flat NumPy or CuPy vectors and back."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from tallywood.device import Device, is_on_gpu, resolve_device, to_host
from tallywood.kernels.cpu.threads import THREADS
from tallywood.kernels.records import Array

_DLPACK_CUDA = (2, 13)  # device memory and managed memory


def _is_foreign(data: Any) -> bool:
    return not isinstance(data, np.ndarray) and not is_on_gpu(data) and hasattr(data, "__dlpack__")


def as_array(data: Any) -> Array:
    """A NumPy or CuPy array, wherever the data lies. An array's memory is shared, not copied."""
    if _is_foreign(data):
        on_gpu = data.__dlpack_device__()[0] in _DLPACK_CUDA
        return import_module("cupy" if on_gpu else "numpy").from_dlpack(data)
    return import_module("cupy").asarray(data) if is_on_gpu(data) else np.asarray(data)


class Space:
    """The device, shape, precision and array library of `x0`."""

    def __init__(self, x0: Any) -> None:
        self.x0 = as_array(x0)
        if self.x0.dtype.kind not in "biuf":
            raise TypeError(f"x0 must hold real numbers, not {self.x0.dtype}")
        self.shape, self.size = self.x0.shape, self.x0.size
        self.dtype = np.dtype("f4" if self.x0.dtype == np.float32 else "f8")
        if not self.size:
            raise ValueError("x0 is empty")
        if self.size >= 256**self.dtype.itemsize:
            raise ValueError("A float32 x0 must have fewer than 2^32 elements; use float64")
        name = f"cuda:{self.x0.device.id}" if is_on_gpu(self.x0) else "cpu"
        self.device: Device = resolve_device(name, THREADS.get(0) or CPU_COUNT)
        self.xp = self.device.xp
        self._from_dlpack = None
        if _is_foreign(x0):
            library = sys.modules.get(type(x0).__module__.partition(".")[0])  # PyTorch's way
            library = x0.__array_namespace__() if hasattr(x0, "__array_namespace__") else library
            self._from_dlpack = getattr(library, "from_dlpack", None)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Selects the card or the threads. The stream and the allocator stay the caller's."""
        with self.x0.device if self.device.is_gpu else self.device.active():
            yield

    def place(self, array: Array, name: str) -> Array:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
        return self.xp.asarray(array) if self.device.is_gpu else to_host(array)

    def index(self, flat: int) -> str:
        index = tuple(map(int, np.unravel_index(flat, self.shape)))
        return str(index if len(index) > 1 else flat)

    def flat_gradient(self, gradient: Any) -> Array:
        if not (isinstance(gradient, self.xp.ndarray) and gradient.dtype == self.dtype):
            gradient = self.place(as_array(gradient), "fun's gradient")
        if gradient.shape != self.shape and (gradient.size != self.size or gradient.ndim > 1):
            raise ValueError(f"fun's gradient has shape {gradient.shape}, but x0 has {self.shape}")
        return self.xp.ascontiguousarray(gradient, self.dtype).ravel()

    def present(self, vector: Array) -> Any:
        shaped = vector.reshape(self.shape)
        return self._from_dlpack(shaped) if self._from_dlpack else shaped
