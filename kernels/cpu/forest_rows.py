"""Lists of a page's drawn rows, in which each open node of a forest has a span.

`lists` is uint32[2, trees, page rows]; a node's children take its span in the other half.
`spans` is a host array, int64[nodes, 2]: a start in the flattened lists, and a count.
"""

from typing import Any

import numpy as np

from tallywood.kernels.cpu.fingerprint import mix
from tallywood.kernels.cpu.intrinsics import prefetch
from tallywood.kernels.cpu.threads import kernel, run_each, share_out, spread
from tallywood.kernels.forest_records import (
    MASK_WORDS,
    MASKED,
    ROW_BITS,
    ROW_STREAM,
    RULE,
    SHUFFLE_ROUNDS,
    SHUFFLE_STREAM,
    Rows,
    Rules,
)
from tallywood.kernels.records import Array

_ROW = 2**ROW_BITS - 1
_AHEAD = 12


@kernel
def stream(key: Any, index: Any) -> Any:
    """Word `index` of the SplitMix64 stream that starts at `key`."""
    return np.int64(mix(np.uint64(key) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)))


@kernel
def child_keys(keys: Array) -> Array:
    children = np.empty(2 * len(keys), np.int64)
    for child in range(len(children)):
        children[child] = stream(keys[child >> 1], child & 1)
    return children


@kernel
def feature_at(key: int, position: int, features: int) -> int:
    """A shuffle that needs no memory: it permutes a power of two until it lands on a feature."""
    bits = 2
    while 1 << bits < features:
        bits += 1
    while True:
        for turn in range(SHUFFLE_ROUNDS):
            word = stream(key, SHUFFLE_STREAM + turn)
            position = (position * (word & 0xFFFF | 1) + (word >> 16)) & ((1 << bits) - 1)
            position ^= position >> (bits >> 1)
        if position < features:
            offset = stream(key, SHUFFLE_STREAM + SHUFFLE_ROUNDS) & 0x3FFFFFFF
            return int((position + offset) % features)


@kernel
def goes_left(node: Array, code: int) -> Any:
    rule = node[RULE]
    if rule & 255 == MASKED:
        return node[len(node) - MASK_WORDS + (code >> 6)] >> (code & 63) & 1
    return np.int64(code <= rule & 255) | np.int64(code == rule >> 8 & 255)


@kernel
def add_row(cells: Array, code: int, weight: int, value: int, classes: int) -> None:
    cells[code, 0] += 1
    if classes:
        cells[code, 1 + value] += weight
    else:
        cells[code, 1] += weight
        cells[code, 2] += value


@kernel
def _draw(
    start: int, stop: int, numbers: Array, trees: Array, odds: Array, listed: Array, counts: Array
) -> None:
    for tree in range(start, stop):
        count = 0
        for row in range(len(numbers)):
            chance, draws = stream(trees[tree, 0], ROW_STREAM + numbers[row]) & (2**62 - 1), 0
            while draws < len(odds) and chance >= odds[draws]:
                draws += 1
            draws = max(draws, int(numbers[row] == trees[tree, 1]))
            listed[tree, count] = row | draws << ROW_BITS
            count += draws > 0
        counts[tree] = count


def draw(numbers: Array, trees: Array, odds: Array, lists: Array) -> Array:
    """Lists each tree's rows at the start of its first half, in any order, and counts them.

    `numbers` are the rows' places in the whole table. `trees` is int64[trees, 2]: a key, and a row
    that is always drawn. A row is drawn once for each of the `odds` that 62 random bits reach.
    """
    counts = np.empty(len(trees), np.int64)
    spread(_draw, len(trees), 10 * len(numbers), numbers, trees, odds, lists[0], counts)
    return counts


@kernel
def _tally(
    rows: Rows, listed: Array, key: int, first: int, features: int, classes: int, cells: Array
) -> None:
    codes, terms = rows
    chosen = np.empty(min(len(cells), features - first), np.int64)
    for slot in range(len(chosen)):
        chosen[slot] = feature_at(key, first + slot, features)
    for index in range(len(listed)):
        soon = listed[min(index + _AHEAD, len(listed) - 1)] & _ROW
        prefetch(codes, soon * codes.shape[1] + chosen[0])
        prefetch(terms, 2 * soon)
        row, draws = listed[index] & _ROW, np.int64(listed[index]) >> ROW_BITS
        weight, value = terms[row, 0] * draws, terms[row, 1] * (1 if classes else draws)
        for slot in range(len(chosen)):
            add_row(cells[slot], codes[row, chosen[slot]], weight, value, classes)


def _by_rows(spans: np.ndarray, nanoseconds_a_row: float) -> list[tuple[int, int]]:
    """Ranges of nodes with about as many rows each, one for each thread."""
    middles = np.cumsum(spans[:, 1]) - spans[:, 1] // 2 - 1
    shares = share_out(int(spans[:, 1].sum()), nanoseconds_a_row)
    cuts = [0, *np.searchsorted(middles, [stop for _, stop in shares[:-1]]).tolist(), len(spans)]
    return [(cuts[at], cuts[at + 1]) for at in range(len(shares))]


@kernel
def _tally_nodes(
    start: int, stop: int, rows: Rows, lists: Array, spans: Array, keys: Array, rest: Any
) -> None:
    first, features, classes, cells = rest
    for node in range(start, stop):
        listed = lists[spans[node, 0] : spans[node, 0] + spans[node, 1]]
        _tally(rows, listed, keys[node], first, features, classes, cells[node])


def tally(
    rows: Rows,
    lists: Array,
    spans: np.ndarray,
    keys: Array,
    first: int,
    features: int,
    rules: Rules,
    cells: Array,
) -> None:
    """Adds to int64[nodes, tried, bins, channels], for each node's features from `first` on."""
    inputs = rows, lists.reshape(-1), spans, keys, (first, features, rules.classes, cells)
    run_each(_tally_nodes, [(*share, *inputs) for share in _by_rows(spans, 3 * rules.tried)])


@kernel
def _partition(
    start: int, stop: int, columns: Array, lists: Array, spans: Array, nodes: Array, lefts: Array
) -> None:
    for at in range(start, stop):
        node, (first, count) = nodes[at], spans[at]
        codes = columns[node[RULE] >> 16 & 0xFFFF]
        moved = lists[(first + len(lists) // 2) % len(lists) :]
        low, high = 0, count - 1
        for index in range(first, first + count):
            left = goes_left(node, codes[lists[index] & _ROW])
            moved[low] = moved[high] = lists[index]
            low, high = low + left, high - 1 + left
        lefts[at] = low


def partition(columns: Array, lists: Array, spans: np.ndarray, nodes: Array) -> Array:
    """Moves each node's rows to the other half, the left child's first, and counts those."""
    lefts = np.empty(len(spans), np.int64)
    inputs = columns, lists.reshape(-1), spans, nodes, lefts
    run_each(_partition, [(*share, *inputs) for share in _by_rows(spans, 4)])
    return lefts


@kernel
def _gather(
    start: int, stop: int, rows: Rows, lists: Array, spans: Array, places: Array, rest: Any
) -> None:
    classes, out = rest
    for node in range(start, stop):
        for index in range(spans[node, 1]):
            item, place = lists[spans[node, 0] + index], places[node] + index
            row, draws = item & _ROW, np.int64(item) >> ROW_BITS
            for word in range(rows.codes.shape[1]):
                out.codes[place, word] = rows.codes[row, word]
            out.terms[place, 0] = rows.terms[row, 0] * draws
            out.terms[place, 1] = rows.terms[row, 1] * (1 if classes else draws)


def gather(
    rows: Rows, lists: Array, spans: np.ndarray, places: Array, rules: Rules, out: Rows
) -> None:
    """Copies each node's rows to `out` from its place on, weighted by their draws."""
    rows, out = (Rows(codes.view(np.int64), terms) for codes, terms in (rows, out))
    inputs = rows, lists.reshape(-1), spans, places, (rules.classes, out)
    run_each(_gather, [(*share, *inputs) for share in _by_rows(spans, 20)])
