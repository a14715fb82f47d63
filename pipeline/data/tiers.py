"""An array that lives on the device, in host memory or on disk, and can move between them."""

import math
import tempfile
import threading
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet, finalize

import numpy as np
from numpy.typing import DTypeLike

from tallywood.cluster.worker import Placement, address, dask_worker
from tallywood.device import Device, is_on_gpu, to_host
from tallywood.kernels.records import Array


class Tier(IntEnum):
    DEVICE = 0
    HOST = 1  # pinned when there is a GPU, whose kernels then read it across the bus
    DISK = 2

    @property
    def label(self) -> str:
        return self.name.lower()


class SpillFile:
    """A private file with no name, so that the system removes it however its process ends."""

    def __init__(self, placement: Placement) -> None:
        worker = dask_worker()
        default = tempfile.gettempdir() if worker is None else worker.local_directory
        self.folder = Path(placement.resources.on_worker().spill_dir or default).expanduser()
        self._file: BinaryIO | None = None
        self._size = 0
        self._lock = threading.Lock()

    @contextmanager
    def _at(self, offset: int) -> Iterator[BinaryIO]:
        try:
            with self._lock:
                if self._file is None:
                    self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    self._file = tempfile.TemporaryFile(dir=self.folder, prefix="tallywood-")  # noqa: SIM115
                    finalize(self, self._file.raw.close)
                self._file.seek(offset)
                yield self._file
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot spill to {self.folder}: {error.strerror}. Free space there, point "
                "tallywood.spill-dir at a larger disk, or raise tallywood.memory.host.",
            ) from error

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.raw.close()  # type: ignore[attr-defined]

    def reserve(self, size: int) -> int:
        with self._lock:
            self._size += size
            return self._size - size

    def write(self, offset: int, data: np.ndarray) -> int:
        """Returns the checksum."""
        with self._at(offset) as file:
            file.write(data.data)
            file.flush()
        return zlib.crc32(data.data)

    def read(self, offset: int, checksum: int, out: np.ndarray) -> None:
        with self._at(offset) as file:
            size = file.readinto(out.data)  # type: ignore[attr-defined]
        if size != out.nbytes or zlib.crc32(out.data) != checksum:
            raise OSError(
                f"A spilled page in {self.folder} is damaged. Check that disk, or point "
                "tallywood.spill-dir at another, and fit again with a new Dataset."
            )


_BUFFERS: WeakSet["Buffer"] = WeakSet()
_LEDGER = threading.Lock()


def held_bytes(device: Device) -> Counter[Tier]:
    """What this worker's buffers take of each tier of memory."""
    held: Counter[Tier] = Counter()
    owner = address()
    with _LEDGER:
        for buffer in _BUFFERS:
            same_memory = buffer.tier is not Tier.DEVICE or buffer.device.name == device.name
            if buffer.owner == owner and same_memory:
                held[buffer.tier] += buffer.nbytes
    return held


class Buffer:
    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, tier: Tier, device: Device, spill: SpillFile
    ) -> None:
        """Its contents are undefined until they are written."""
        self.shape, self.dtype, self.device, self._spill = shape, np.dtype(dtype), device, spill
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.owner = address()
        self._offset: int | None = None
        self._checksum: int | None = None
        self._allocate(tier)

    @classmethod
    def holding(cls, array: Array, tier: Tier, device: Device, spill: SpillFile) -> "Buffer":
        """Takes over a contiguous array that is on the device."""
        buffer = cls(array.shape, array.dtype, Tier.DISK, device, spill)
        buffer._fill(array, tier)
        return buffer

    def _allocate(self, tier: Tier) -> None:
        self.array: Array = None  # as kernels see it; None on disk
        self._host: np.ndarray | None = None
        if tier is Tier.DEVICE:
            self.array = self.device.xp.empty(self.shape, self.dtype)
        elif tier is Tier.HOST:
            self._host, mapped = self.device.staging(self.nbytes)
            self.array = self.shaped(mapped)
        self._enter(tier)

    def _enter(self, tier: Tier) -> None:
        self.tier = tier
        with _LEDGER:
            _BUFFERS.discard(self) if tier is Tier.DISK else _BUFFERS.add(self)

    def shaped(self, memory: Array) -> Array:
        return memory[: self.nbytes].view(self.dtype).reshape(self.shape)

    def _fill(self, array: Array, tier: Tier) -> None:
        flat = array.reshape(-1).view(np.uint8)
        if tier is Tier.DISK:
            self.write(to_host(flat))
            self._allocate(tier)
        elif tier is Tier.DEVICE:
            self.array, self._host = self.device.upload(array), None
            self._enter(tier)
        elif not self.device.is_gpu:
            self.array, self._host = array, flat
            self._enter(tier)
        else:
            self._allocate(tier)
            assert self._host is not None
            flat.get(out=self._host) if is_on_gpu(flat) else np.copyto(self._host, flat)

    def move(self, tier: Tier) -> None:
        if tier is self.tier:
            return
        self.device.synchronize()
        if self.tier is Tier.DISK:
            memory = np.empty(self.nbytes, np.uint8)
            self.read(memory)
            self._fill(self.shaped(memory), tier)
        else:
            self._fill(self.array if self._host is None else self.shaped(self._host), tier)

    def write(self, memory: np.ndarray) -> None:
        """Stores the first bytes of `memory` as the buffer's copy on disk."""
        if self._offset is None:
            self._offset = self._spill.reserve(self.nbytes)
        self._checksum = self._spill.write(self._offset, memory[: self.nbytes])

    def read(self, memory: np.ndarray) -> None:
        if self._offset is not None and self._checksum is not None:
            self._spill.read(self._offset, self._checksum, memory[: self.nbytes])
