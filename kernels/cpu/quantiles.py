"""Each leaf's quantile of its rows' residuals: a radix select, from the keys' top byte down.

Leaf 3n is node n's own value, and 3n + 1 and 3n + 2 are its left and right values.
"""

import math

import numpy as np

from tallywood.kernels.cpu.keys import float_key
from tallywood.kernels.cpu.threads import kernel, run_each, share_out, spread
from tallywood.kernels.objective_records import Selection, leaf_values
from tallywood.kernels.records import LARGEST_KEY, Array

_ABSENT = np.empty(0)


@kernel
def _count(start: int, stop: int, rows: Array, unit: float, at: Selection, counts: Array) -> None:
    leaf, margin, target, weight = rows
    for index in range(start, stop):
        row = np.uint64(index)
        place = np.uint64(np.int64(leaf[row]) - at.first_leaf)
        if place >= np.uint64(len(counts)):
            continue
        key = float_key(target[row] - margin[row]) >> at.shift
        if at.shift == 56 or key >> 8 == at.prefix[place]:
            digit = np.uint64(key + 128 if at.shift == 56 else key & 255)
            counts[place, digit] += math.ceil(weight[row] * unit) if len(weight) else 1


def count_digits(
    leaf: Array, margin: Array, target: Array, weight: Array | None, unit: float, at: Selection
) -> None:
    """Adds the rows that match their leaf's prefix to `counts`, each as `weight` times `unit`."""
    rows = leaf, margin, target, _ABSENT if weight is None else weight
    shares = share_out(len(leaf), 4)
    parts = [at.counts, *(np.zeros_like(at.counts) for _ in shares[1:])]
    run_each(_count, [(*s, rows, unit, at, part) for s, part in zip(shares, parts, strict=True)])
    for part in parts[1:]:
        at.counts[...] += part


@kernel
def _choose(at: Selection, alpha: float, factor: float, values: Array) -> None:
    for place in range(len(at.counts)):
        counts, digit = at.counts[place], 0
        total = counts.sum()
        if not total:
            continue
        if at.shift == 56:
            at.rank[place] = min(max(math.ceil(alpha * total), 1), total)
        while counts[digit] < at.rank[place]:
            at.rank[place] -= counts[digit]
            digit += 1
        counts[:] = 0
        at.prefix[place] = digit - 128 if at.shift == 56 else at.prefix[place] * 256 + digit
        key = at.prefix[place]
        bits = key << at.shift if key >= 0 else (((key + 1) << at.shift) - 1) ^ LARGEST_KEY
        node, side = divmod(at.first_leaf + place, 3)
        values[node, side] = factor * np.int64(bits).view(np.float64)


def choose_digits(at: Selection, alpha: float, factor: float, nodes: Array) -> None:
    """Extends each prefix and clears `counts`. Leaves with rows get `factor` times the quantile,
    cut towards zero after the bytes found so far."""
    _choose(at, alpha, factor, leaf_values(nodes))


@kernel
def _add(start: int, stop: int, leaf: Array, values: Array, margin: Array) -> None:
    for row in range(start, stop):
        number = np.uint32(leaf[row])
        margin[row] += values[number // 3, number % 3]
        leaf[row] = 0.0


def add_by_leaf(leaf: Array, nodes: Array, margin: Array) -> None:
    """Adds each row's leaf to its margin, and clears `leaf`."""
    spread(_add, len(leaf), 2, leaf, leaf_values(nodes), margin)
