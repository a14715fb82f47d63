"""Reads one code of a dense or a sparse page. Numba chooses by the type, as it compiles."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from tallywood.kernels.records import PackedCodes


def code_at(columns: Any, feature: Any, row: Any) -> Any:
    """`columns` is uint8[features, rows] of any strides, PackedCodes or SparseCodes."""
    return columns[feature, row]


def _packed_code_at(columns: Any, feature: Any, row: Any) -> Any:
    return np.int64(columns.pairs[np.uint64(feature >> 1), row]) >> 4 * (np.int64(feature) & 1) & 15


def _sparse_code_at(columns: Any, feature: Any, row: Any) -> Any:
    home, wanted = np.int64(columns.homes[feature]), np.int64(feature)
    if home >= 0:
        return np.int64(columns.slab[row, np.uint64(home)])
    at = columns.starts[row]
    size = columns.starts[np.int64(row) + 1] - at
    while size > 1:
        half = size >> 1
        at += half * (np.int64(columns.entries[np.uint64(at + half)]) >> 8 <= wanted)
        size -= half
    entry = np.int64(columns.entries[np.uint64(at)]) if size else -1
    return entry & 255 if entry >> 8 == wanted else ~home


def _choose(columns: Any, feature: Any, row: Any) -> Any:
    if isinstance(columns, types.Array):
        return code_at
    return _packed_code_at if columns.instance_class is PackedCodes else _sparse_code_at


overload(code_at)(_choose)
