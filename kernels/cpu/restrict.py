"""What restricts a boosted tree: its samples of rows and features, its leaves, and their bounds."""

import numpy as np

from tallywood.kernels.cpu.forest_rows import feature_at, stream
from tallywood.kernels.cpu.threads import kernel, run_each, share_out, spread
from tallywood.kernels.forest_records import ROW_STREAM
from tallywood.kernels.formulas import child_bounds, clip
from tallywood.kernels.records import Array, Lists, Restrictions, node_records


@kernel
def begin_tree(features: Array, rules: Restrictions) -> None:
    """Moves on to the next tree's key, and lists that tree's features in order."""
    keys, count = rules.keys, 0
    keys[2] = stream(keys[0], keys[1])
    keys[1] += 1
    for feature in range(len(features)):
        rules.left_out[feature] = feature_at(keys[2], feature, len(features)) >= len(rules.tallied)
        if not rules.left_out[feature]:
            for word in range(4):
                rules.tallied[count, word] = features[feature, word] if word < 3 else feature
            count += 1


@kernel
def _draw(
    start: int, stop: int, numbers: Array, key: int, odds: int, at: Array, away: int
) -> Array:
    drawn, count = np.empty(stop - start + 1, np.int32), 0
    for index in range(start, stop):
        row = np.uint64(index)
        inside = stream(key, ROW_STREAM + numbers[row]) & (2**62 - 1) < odds
        at[row] = 0 if inside else away
        drawn[np.uint64(count)] = index
        count += inside
    return drawn[:count]


@kernel
def _list(drawn: Array, first: int, low: Array, lists: Lists) -> None:
    words, listed_words = low.view(np.int64), lists.low.view(np.int64)
    for index in range(len(drawn)):
        position, row = np.uint64(first + index), np.uint32(drawn[index])
        lists.rows[position], listed_words[position, 0] = row, words[row, 0]


def sample_rows(
    numbers: Array, keys: Array, odds: int, low: Array, at: Array, lists: Lists
) -> None:
    """Lists each row with `odds` in 2^62. The others' `at` becomes its type's largest value."""
    drawn = spread(_draw, len(at), 3, numbers, keys[2], odds, at, np.iinfo(at.dtype).max)
    starts = np.cumsum([0, *map(len, drawn)])
    run_each(_list, [(rows, starts[share], low, lists) for share, rows in enumerate(drawn)])
    lists.segments[0, :2] = 0, starts[-1]


@kernel
def _count_terms(low: Array, segments: Array, out: Array) -> None:
    for start, count in segments[:, :2]:
        for index in range(start, start + count):
            row = np.uint64(index)
            out[row, 0], out[row, 1] = 0, low[row, 1] != 0


def count_terms(low: Array, segments: Array | None, out: Array) -> None:
    """Writes the term (0, 1) for each row that has a hessian, in the segments or else for all."""
    _count_terms(low, np.array([[0, len(low)]], np.int32) if segments is None else segments, out)


@kernel
def _renumber(start: int, stop: int, at: Array, count: int, homes: Array) -> None:
    for index in range(start, stop):
        row = np.uint64(index)
        node = np.uint64(at[row] * (at[row] < count))
        at[row] = homes[node] if len(homes) else np.int32(node)


def renumber(at: Array, count: int, homes: Array | None) -> None:
    """Sends rows that are at none of `count` nodes to the root, and others to their node's home."""
    table = np.empty(0, np.int32) if homes is None else homes
    run_each(_renumber, [(*share, at, count, table) for share in share_out(len(at), 1)])


@kernel
def _constrain(nodes: Array, directions: Array, limit: float, bounds: Array) -> None:
    for at in range(len(nodes) - 1, -1, -1):
        node = nodes[at]
        if node.feature >= 0:
            if node.left:
                node.left_value = nodes[node.left].value
                node.right_value = nodes[node.left + 1].value
            left, right = node.left_h * node.left_value, (node.h - node.left_h) * node.right_value
            node.value = (left + right) / node.h
    bounds[0, 0], bounds[0, 1] = -limit, limit
    for at in range(len(nodes)):
        node, lower, upper = nodes[at], bounds[at, 0], bounds[at, 1]
        node.value = clip(node.value, lower, upper)
        if node.feature >= 0:
            left, right = clip(node.left_value, lower, upper), clip(node.right_value, lower, upper)
            middle, rise = (left + right) / 2, float(directions[node.feature])
            first = child_bounds(lower, upper, middle, -rise)
            second = child_bounds(lower, upper, middle, rise)
            node.left_value, node.right_value = clip(left, *first), clip(right, *second)
            if node.left:
                bounds[node.left, 0], bounds[node.left, 1] = first
                bounds[node.left + 1, 0], bounds[node.left + 1, 1] = second


def constrain_leaves(nodes: Array, rules: Restrictions, limit: float) -> None:
    """Clips new leaf values to `limit`, and to the middle of each monotone split above them."""
    _constrain(node_records(nodes), rules.directions, limit, rules.bounds)
