"""Raw values to byte codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallywood.kernels.cpu.keys import TILE, key_of, slice_columns
from tallywood.kernels.cpu.threads import inlined, kernel, spread
from tallywood.kernels.records import MISSING, Array, Edges, row_bytes


@inlined
def code_of(value: Any, keys: Array, whole: bool, last: int) -> Any:
    key, code = key_of(value, whole), np.int64(0)
    for bit in range(7, -1, -1):
        code += np.int64(keys[np.uint64(code + (1 << bit) - 1)] < key) << bit
    return last if key == MISSING else code


@kernel
def _bin(
    start: int, stop: int, values: Array, first_feature: int, edges: Edges, codes: Array
) -> None:
    for tile in range(start, stop, TILE):
        for column in range(values.shape[1]):
            feature = first_feature + column
            keys, whole, last = edges.keys[feature], edges.whole[feature], edges.last_code[feature]
            for row in range(tile, min(tile + TILE, stop)):
                value = values[np.uint64(row), column]
                codes[np.uint64(row), feature] = code_of(value, keys, whole, last)


def bin_columns(groups: Sequence[Array], edges: Edges) -> Array:
    """uint8[rows, row_bytes(features)], padded with zeros."""
    rows, features = len(groups[0]), len(edges.whole)
    codes = np.zeros((rows, row_bytes(features)), np.uint8)
    parts = list(slice_columns(groups, 0, features))

    def fill(start: int, stop: int) -> None:
        for first in range(start, stop, 16 * TILE):
            for values, feature in parts:
                _bin(first, min(first + 16 * TILE, stop), values, feature, edges, codes)

    spread(fill, rows, 5 * features)
    return codes


@kernel
def _transpose(start: int, stop: int, codes: Array, columns: Array) -> None:
    for tile in range(start, stop, 256):
        for feature in range(len(columns)):
            for row in range(tile, min(tile + 256, stop)):
                columns[feature, np.uint64(row)] = codes[np.uint64(row), feature]


def transpose_codes(codes: Array, columns: Array) -> None:
    """Fills uint8[features, rows], which routing reads faster than it does rows."""
    spread(_transpose, len(codes), len(columns), codes, columns)
