"""Hashes rows by value, whatever their columns' types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tallywood.kernels.cpu.keys import key_of
from tallywood.kernels.cpu.threads import kernel, spread
from tallywood.kernels.records import Array


@kernel
def mix(word: Any) -> Any:
    """SplitMix64's output function."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def _absorb(start: int, stop: int, values: Array, hashes: Array) -> None:
    for row in range(start, stop):
        state = hashes[row]
        for column in range(values.shape[1]):
            state = mix(state + np.uint64(key_of(values[row, column], False)))
        hashes[row] = state


def hash_rows(groups: Sequence[Array]) -> Array:
    """uint64[rows]."""
    hashes = np.ones(len(groups[0]), np.uint64)
    for values in groups:
        spread(_absorb, len(hashes), 3 * values.shape[1], values, hashes)
    return hashes
