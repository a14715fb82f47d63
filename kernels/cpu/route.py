"""Sends rows down a growing tree. Rows never move: each holds the number of its node."""

from typing import Any

import numpy as np

from tallywood.kernels.cpu.codes import code_at
from tallywood.kernels.cpu.threads import kernel, run_each, share_out, spread
from tallywood.kernels.records import Array, Lists, Step, node_records

_AT_ROOT = np.empty(0, np.uint8)
_TILE = 1024


@kernel
def _goes_right(mask: Array, code: Any) -> Any:
    return 1 - ((np.int64(mask[code >> 5]) >> (code & 31)) & 1)


@kernel
def _descend(
    start: int, stop: int, columns: Array, at: Array, nodes: Array, step: Step, few: bool
) -> tuple[Array, Array]:
    """Moves rows to their children. Returns those in a smaller child, and each pair's count."""
    span = len(step.pair_of)
    # For each node of the span, and one that stands for all others: feature, left child, and
    # the smaller side. A node that does not split has 0, 0 and a side that no row takes.
    rules = np.zeros((span + 1, 4), np.int64)
    rules[:, 2] = 2
    masks = np.zeros((span + 1, 8), np.uint32)
    for entry in range(span):
        pair, node = step.pair_of[entry], nodes[step.first_parent + entry]
        if pair >= 0 and node.feature >= 0:
            rules[entry, 0], rules[entry, 1] = node.feature, step.first_child + 2 * pair
            rules[entry, 2] = 2 * node.left_h > node.h
            for word in range(8):
                masks[entry, word] = node.mask[word]
    picked = np.empty(stop - start + 1, np.int32)
    count = moving = 0
    for index in range(start, stop if few else start):  # finding them first is then quicker
        rule = min(np.uint64(np.int64(at[np.uint64(index)]) - step.first_parent), np.uint64(span))
        picked[np.uint64(moving)] = index
        moving += rules[rule, 1] != 0
    for turn in range(moving if few else stop - start):
        index = picked[np.uint64(turn)] if few else start + turn
        row = np.uint64(index)
        here = np.int64(at[row])
        rule = min(np.uint64(here - step.first_parent), np.uint64(span))
        code = code_at(columns, np.uint64(rules[rule, 0]), row)
        side = 1 - ((np.int64(masks[rule, code >> 5]) >> (code & 31)) & 1)
        at[row] = rules[rule, 1] + side if rules[rule, 1] else here
        picked[np.uint64(count)] = index
        count += side == rules[rule, 2]
    counts = np.zeros(len(step.pairs), np.int64)
    for index in range(count):
        counts[np.uint64((at[np.uint32(picked[index])] - step.first_child) >> 1)] += 1
    return picked[:count], counts


@kernel
def _place(counts: Array, nodes: Array, step: Step, spans: Array, segments: Array) -> None:
    """Gives each child its span of list positions, and turns `counts` into the threads' cursors."""
    for pair in range(len(step.pairs)):
        parent = step.pairs[pair, 0]
        start, size = spans[parent, 0], spans[parent, 1]
        count = 0
        for share in range(len(counts)):
            counts[share, pair], count = start + count, count + counts[share, pair]
        left, side = step.first_child + 2 * pair, int(2 * nodes[parent].left_h > nodes[parent].h)
        spans[left + side, 0], spans[left + side, 1] = start, count
        spans[left + 1 - side, 0], spans[left + 1 - side, 1] = start + count, size - count
        segments[pair, 0], segments[pair, 1] = start, count


@kernel
def _list(
    picked: Array, cursors: Array, at: Array, first_child: int, low: Array, lists: Lists
) -> None:
    words, listed_words = low.view(np.int64), lists.low.view(np.int64)
    for index in range(len(picked)):
        row = np.uint32(picked[index])
        pair = np.uint64((at[row] - first_child) >> 1)
        position = np.uint64(cursors[pair])
        cursors[pair] += 1
        lists.rows[position], listed_words[position, 0] = row, words[row, 0]


def route(
    columns: Array, low: Array, nodes: Array, step: Step, at: Array, spans: Array, lists: Lists
) -> None:
    """Moves the rows of the step's parents to their children, and lists the smaller children.

    `columns` is uint8[features, rows] of any strides, or SparseCodes. `spans` (int32[nodes, 2])
    holds where each node's list may lie, as a start and a size; the caller sets the root's.
    """
    records = node_records(nodes)
    few = bool(spans[step.pairs[:, 0], 1].sum() < 0.75 * len(at))
    jobs = [(*share, columns, at, records, step, few) for share in share_out(len(at), 4)]
    picked, counts = zip(*run_each(_descend, jobs), strict=True)
    cursors = np.array(counts)
    _place(cursors, records, step, spans, lists.segments)
    rest = at, step.first_child, low, lists
    run_each(
        _list, [(rows, cursor.copy(), *rest) for rows, cursor in zip(picked, cursors, strict=True)]
    )


@kernel
def _add_leaves(
    start: int, stop: int, columns: Array, nodes: Array, at: Array, margin: Array
) -> None:
    # Rows with further to go take one level a turn, so that their loads overlap.
    walking = np.empty((_TILE + 1, 2), np.uint32)
    for tile in range(start, stop, _TILE):
        size, first = min(_TILE, stop - tile), True
        while size:
            count = 0
            for index in range(size):
                row = np.uint64(tile + index) if first else np.uint64(walking[index, 0])
                begin = np.uint32(at[row]) if len(at) else np.uint32(0)
                node = nodes[begin if first else walking[index, 1]]
                if node.feature < 0:
                    margin[row] += node.value
                    continue
                side = _goes_right(node.mask, code_at(columns, np.uint32(node.feature), row))
                if node.left:
                    walking[count, 0], walking[count, 1] = row, node.left + side
                    count += 1
                else:
                    margin[row] += (node.left_value, node.right_value)[side]
            size, first = count, False
    at[start:stop] = 0


def add_leaves(columns: Array, nodes: Array, at: Array | None, margin: Array) -> None:
    """Walks each row from its node (or the root) to its leaf, adds that, and resets `at`."""
    begin = _AT_ROOT if at is None else at
    cost = 20 if at is None else 4
    spread(_add_leaves, len(margin), cost, columns, node_records(nodes), begin, margin)
