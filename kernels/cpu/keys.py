"""Raw values as int64 keys in the same order.

Primitives take a table as `groups`: 2-D float32, float64 or int64 arrays of any strides, side by
side. NaN and the lowest int64 are missing.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import LARGEST_KEY, MISSING, Array

TILE = 1024  # rows that stay in cache while a kernel goes through their columns


@kernel
def float_key(value: Any) -> Any:
    bits = np.float64(value + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
    return bits ^ ((bits >> 63) & LARGEST_KEY)


@kernel
def key_of(value: Any, whole: bool) -> Any:
    if isinstance(value, np.int64):
        return value if whole or value == MISSING else float_key(np.float64(value))
    if value != value:
        return MISSING
    if not whole:
        return float_key(np.float64(value))
    if abs(value) >= 2.0**63:
        return LARGEST_KEY if value > 0 else MISSING + 1
    return np.int64(np.ceil(value))


def slice_columns(groups: Sequence[Array], start: int, stop: int) -> Iterator[tuple[Array, int]]:
    """The parts of the groups that hold features start to stop, each with its first feature."""
    first = 0
    for group in groups:
        width = group.shape[1]
        if first < stop and first + width > start:
            yield group[:, max(start - first, 0) : stop - first], max(first, start)
        first += width
