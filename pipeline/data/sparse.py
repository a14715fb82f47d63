"""Rows of a SciPy or CuPy sparse matrix, as plain arrays on a device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from tallywood.data.columns import as_floats, as_numbers, blank_value
from tallywood.device import Device, to_host
from tallywood.kernels.records import Array

_ENTRY_BYTES, _ROW_BYTES = 32, 48  # with the scratch for checking, counting and binning them


def is_sparse(data: object) -> bool:
    return issparse(data) or type(data).__module__.startswith("cupyx.scipy.sparse")


def row_count(data: Any) -> int:
    return int(data.shape[0]) if is_sparse(data) else len(data)


def csr_rows(csr: Any, start: int, stop: int) -> Any:
    """A view of some rows. The libraries' own slices copy the entries, and slowly."""
    starts = csr.indptr[start : stop + 1]
    low, high = int(starts[0]), int(starts[-1])
    part = type(csr)((len(starts) - 1, csr.shape[1]), dtype=csr.dtype)
    part.data, part.indices, part.indptr = csr.data[low:high], csr.indices[low:high], starts - low
    return part


def working_row_bytes(matrix: Any) -> int:
    """What a row takes on average while its block is read."""
    return int(_ROW_BYTES + _ENTRY_BYTES * matrix.nnz // max(matrix.shape[0], 1))


def block_cuts(csr: Any, size: int) -> list[int]:
    """Where blocks of about `size` bytes begin and end, however unevenly the rows are filled."""
    starts, cuts = to_host(csr.indptr), [0]
    while (first := cuts[-1]) < csr.shape[0]:
        limit = min(int(starts[first]) + size // _ENTRY_BYTES, int(starts[-1]))
        fitting = int(starts.searchsorted(starts.dtype.type(limit), "right")) - 1
        cuts.append(max(first + 1, min(fitting, first + size // working_row_bytes(csr))))
    return cuts


@dataclass(frozen=True, eq=False)
class SparseRows:
    starts: Array  # int64[rows + 1], from 0
    places: Array  # int32[stored]: the columns, ascending within a row
    values: Array  # float32 or float64 [stored]

    @classmethod
    def of(cls, matrix: Any, device: Device) -> "SparseRows":
        csr = matrix.tocsr()
        starts = as_numbers(csr.indptr, device)
        stored = int(starts[-1])
        places, values = device.upload(csr.indices[:stored]), as_numbers(csr.data[:stored], device)
        # Kernels index with these, and the libraries' constructors do not check them.
        if (
            bool((starts[1:] < starts[:-1]).any() | (starts[0] != 0))
            or not len(places) == len(values) == stored
            or (stored and not 0 <= int(places.min()) <= int(places.max()) < matrix.shape[1])
        ):
            raise ValueError("The sparse matrix has indices outside its shape, or out of order")
        ascending = device.xp.ones(stored + 1, bool)
        ascending[1:-1] = places[1:] > places[:-1]
        ascending[starts] = True
        if not bool(ascending.all()):
            # A new matrix, so that the user's is left as it is and no cached flag is believed.
            csr = type(csr)((csr.data, csr.indices, csr.indptr), shape=csr.shape, copy=True)
            csr.sum_duplicates()
            starts, places = as_numbers(csr.indptr, device), device.upload(csr.indices)
            values = as_numbers(csr.data, device)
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

    def blanked(self, missing: float, device: Device) -> "SparseRows":
        return replace(self, values=blank_value(self.values, missing, device))

    def column_counts(self, width: int, device: Device) -> np.ndarray:
        if not len(self.places):
            return np.zeros(width, np.int64)
        return to_host(device.xp.bincount(self.places, minlength=width))

    def take(self, rows: Array, device: Device) -> "SparseRows":
        xp = device.xp
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = xp.concatenate([self.starts[:1], xp.cumsum(lengths)])
        chosen = (self.starts[rows] - starts[:-1])[row_of_entries(starts, device)]
        chosen += xp.arange(len(chosen))
        return SparseRows(starts, self.places[chosen], self.values[chosen])


def row_of_entries(starts: Array, device: Device) -> Array:
    if not device.is_gpu:  # CuPy's `repeat` takes no array of counts
        return np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    return device.xp.searchsorted(starts, device.xp.arange(int(starts[-1])), side="right") - 1
