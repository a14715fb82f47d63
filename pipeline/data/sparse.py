"""Rows of a SciPy or CuPy sparse matrix, as plain arrays on a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from tallywood.data.columns import as_floats, as_numbers
from tallywood.device import Device
from tallywood.kernels.records import Array


def is_sparse(data: object) -> bool:
    return issparse(data) or type(data).__module__.startswith("cupyx.scipy.sparse")


def row_count(data: Any) -> int:
    return int(data.shape[0]) if is_sparse(data) else len(data)


@dataclass(frozen=True, eq=False)
class SparseRows:
    starts: Array  # int64[rows + 1], from 0
    places: Array  # int32[stored]: the columns
    values: Array  # float32 or float64 [stored]

    @classmethod
    def of(cls, matrix: Any, device: Device) -> "SparseRows":
        csr = matrix.tocsr()
        starts = as_numbers(csr.indptr, device)
        stored = int(starts[-1])
        places, values = device.upload(csr.indices[:stored]), as_numbers(csr.data[:stored], device)
        # Kernels index with these, and the libraries' constructors do not check them.
        if bool((starts[1:] < starts[:-1]).any() | (starts[0] != 0)) or (
            stored and not 0 <= int(places.min()) <= int(places.max()) < matrix.shape[1]
        ):
            raise ValueError("The sparse matrix has indices outside its shape, or out of order")
        values = values if values.dtype.kind == "f" else as_floats(values, device)
        contiguous = device.xp.ascontiguousarray
        return cls(contiguous(starts), contiguous(places, np.int32), contiguous(values))

    @classmethod
    def joined(cls, parts: Sequence["SparseRows"], device: Device) -> "SparseRows":
        join = device.xp.concatenate
        before = np.cumsum([0, *(len(part.places) for part in parts)]).tolist()
        ends = [part.starts[1:] + offset for part, offset in zip(parts, before, strict=False)]
        return cls(
            join([parts[0].starts[:1], *ends]),
            join([part.places for part in parts]),
            join([part.values for part in parts]),
        )

    def __getitem__(self, rows: slice) -> "SparseRows":
        first, last, _ = rows.indices(len(self.starts) - 1)
        low, high = int(self.starts[first]), int(self.starts[last])
        starts = self.starts[first : last + 1] - low
        return SparseRows(starts, self.places[low:high], self.values[low:high])

    def take(self, rows: Array, device: Device) -> "SparseRows":
        xp = device.xp
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = xp.concatenate([self.starts[:1], xp.cumsum(lengths)])
        chosen = (self.starts[rows] - starts[:-1])[row_of_entries(starts, device)]
        chosen += xp.arange(len(chosen))
        return SparseRows(starts, self.places[chosen], self.values[chosen])


def row_of_entries(starts: Array, device: Device) -> Array:
    return device.xp.searchsorted(starts, device.xp.arange(int(starts[-1])), side="right") - 1
