"""A CUDA card, through CuPy."""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import cupy as cp
import numpy as np
from cupyx import empty_pinned

from tallywood.device.cpu import Device, Result, is_on_gpu
from tallywood.kernels import cuda
from tallywood.kernels.cpu.threads import spread
from tallywood.kernels.records import Array

_UPLOAD_BYTES = 16 * 2**20
_CACHED_BYTES = 128 * 2**20  # freed memory kept between calls, so that small ones stay quick
_STREAMS = threading.local()  # kept, since the pool reuses memory only within one stream
_UPLOADING = threading.Lock()


def _rmm_resources() -> dict[str, Any]:
    """RMM's current resource and those behind it, by class name; none if RMM is not in use."""
    rmm = sys.modules.get("rmm")
    resource = rmm.mr.get_current_device_resource() if rmm else None
    found = {}
    while resource is not None:
        found[type(resource).__name__] = resource
        resource = getattr(resource, "upstream_mr", None)
    return found


def _allocate(size: int) -> Any:
    kinds = _rmm_resources()
    if kinds and not any("Managed" in kind for kind in kinds):
        from rmm.allocators.cupy import rmm_cupy_allocator

        return rmm_cupy_allocator(size)
    return cp.cuda.MemoryPointer(cp.cuda.Memory(size), 0)


POOL = cp.cuda.MemoryPool(_allocate)


def _free_in_rmm_pool() -> int:
    """RMM does not say how much of its pool is free, so take it in parts until it runs out."""
    pool = _rmm_resources().get("PoolMemoryResource")
    size = pool.pool_size() if pool else 0
    part, taken = size // 32, []
    while part and pool and pool.pool_size() == size:
        try:
            taken.append(sys.modules["rmm"].DeviceBuffer(size=part))
        except MemoryError:
            break
    return part * len(taken)


def _pinned(size: int) -> np.ndarray:
    # Not from CuPy's pinned pool, which rounds sizes up to a power of two.
    memory = cp.cuda.PinnedMemory(max(size, 1), cp.cuda.runtime.hostAllocPortable)
    return np.frombuffer(cp.cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


@cache
def _upload_buffers() -> tuple[np.ndarray, np.ndarray]:
    return _pinned(_UPLOAD_BYTES), _pinned(_UPLOAD_BYTES)


def _copy_rows(start: int, stop: int, source: np.ndarray, target: np.ndarray) -> None:
    target[start:stop] = source[start:stop]


class Gpu(Device):
    is_gpu = True
    xp = cp
    kernels = cuda

    def __init__(self, threads: int, card: int | None) -> None:
        super().__init__(threads)
        self.card = cp.cuda.runtime.getDevice() if card is None else card
        self.name = f"cuda:{self.card}"

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), cp.cuda.Device(self.card), cp.cuda.using_allocator(POOL.malloc):
            try:
                yield
            finally:
                self.release_cache()

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        self.synchronize()
        streams = vars(_STREAMS)
        if self.name not in streams:
            streams[self.name] = self.side_stream()
        with streams[self.name]:
            try:
                yield
            finally:
                self.synchronize()

    def prepare_readers(self) -> None:
        # Importing cuDF sets CuPy's allocator, which a thread inside `active` may not do.
        if "cudf" not in sys.modules and find_spec("cudf"):

            def load() -> None:
                with cp.cuda.Device(self.card):
                    import_module("cudf")

            with ThreadPoolExecutor(1) as other:
                other.submit(load).result()

    def side_stream(self) -> Any:
        return cp.cuda.Stream(non_blocking=True)

    @contextmanager
    def forked(self, side: Any) -> Iterator[None]:
        main = cp.cuda.get_current_stream()
        if side is not None:
            side.wait_event(main.record())
        try:
            yield
        finally:
            if side is not None:
                main.wait_event(side.record())

    def upload(self, array: Array) -> Array:
        if is_on_gpu(array) or array.nbytes < 2**20:
            return cp.asarray(array)
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return self.upload(array.T).T
        target = cp.empty(array.shape, array.dtype)
        source = array.reshape(-1) if array.flags.c_contiguous else array
        slots = target.reshape(source.shape)
        row_bytes = source.nbytes // len(source)
        step = _UPLOAD_BYTES // row_bytes
        stream = cp.cuda.get_current_stream()
        with _UPLOADING:  # one buffer fills while the other crosses the bus
            for turn, first in enumerate(range(0, len(source), step)):
                part = source[first : first + step]
                staged = _upload_buffers()[turn % 2][: part.nbytes]
                staged = staged.view(part.dtype).reshape(part.shape)
                spread(_copy_rows, len(part), row_bytes / 40, part, staged)
                stream.synchronize()
                slots[first : first + step].set(staged, stream)
            stream.synchronize()
        return target

    def download(self, array: Array) -> Callable[[], np.ndarray]:
        host = array.get(out=empty_pinned(array.shape, array.dtype), blocking=False)
        copied = cp.cuda.get_current_stream().record()

        def arrived() -> Any:
            copied.synchronize()
            return host

        return arrived

    def staging(self, size: int) -> tuple[np.ndarray, Array]:
        host = _pinned(size)
        mapped = cp.cuda.UnownedMemory(host.ctypes.data, size, host, self.card)
        return host, cp.ndarray((size,), cp.uint8, cp.cuda.MemoryPointer(mapped, 0))

    def synchronize(self) -> None:
        cp.cuda.get_current_stream().synchronize()

    def release_cache(self) -> None:
        if POOL.free_bytes() > _CACHED_BYTES:
            POOL.free_all_blocks()

    def recorded(self, work: Callable[[], Result]) -> Callable[[], Result]:
        stream = cp.cuda.get_current_stream()
        graph: Any = None
        results: list[Result] = []
        held = []

        def hold(size: int) -> Any:
            # The graph goes on writing to CuPy's temporaries, so the pool must not lend them again.
            held.append(POOL.malloc(size))
            return held[-1]

        def replay() -> Result:
            nonlocal graph
            if not results:  # the first run compiles the kernels, which a capture cannot
                results.append(work())
                return results[0]
            if graph is None:
                stream.begin_capture()
                try:
                    with cp.cuda.using_allocator(hold):
                        work()
                finally:
                    graph = stream.end_capture()
            graph.launch(stream)
            return results[0]

        return replay

    def free_bytes(self) -> int:
        # Raw rows that were kept for a second pass go back to CuPy's own pool, out of our reach.
        theirs = cp.get_default_memory_pool()
        idle = theirs.free_bytes()
        if idle > _CACHED_BYTES and idle > cp.cuda.runtime.memGetInfo()[0] // 16:
            theirs.free_all_blocks()
        pooled = _free_in_rmm_pool()
        return int(cp.cuda.runtime.memGetInfo()[0] + POOL.free_bytes() + pooled)

    def identity(self) -> str:
        return str(cp.cuda.Device(self.card).pci_bus_id)
