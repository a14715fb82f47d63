"""Splits a forest's nodes by impurity: large ones from histograms, small ones to the end."""

import math
from typing import Any

import numpy as np

from tallywood.kernels.cpu.forest_rows import add_row, feature_at, goes_left, stream
from tallywood.kernels.cpu.threads import (
    Function,
    kernel,
    kernel_for,
    register_formula,
    run_each,
    share_out,
    spread,
)
from tallywood.kernels.forest_records import (
    FORMULAS,
    GAIN,
    MASK_WORDS,
    MASKED,
    NO_SPLIT,
    RULE,
    SUMS,
    Rows,
    Rules,
    deviation,
    imbalance,
    logarithm,
)
from tallywood.kernels.records import CATEGORICAL, NUMERIC_WITH_MISSING, Array

_FEW_ROWS = 12  # sorting so many codes is quicker than looking through all bins

for _formula in FORMULAS:
    register_formula(_formula)


def _borrowing(function: Function) -> Function:
    """A kernel that allocates nothing, and so need not count references to its arrays."""
    return kernel_for(_nrt=False)(function)


@_borrowing
def _weight(sums: Array, rules: Rules) -> Any:
    weight = 0
    for channel in range(1, 1 + max(rules.classes, 1)):
        weight += sums[channel]
    return weight


@_borrowing
def _is_open(sums: Array, rules: Rules) -> bool:
    present = 0
    for channel in range(1, 1 + rules.classes):
        present += sums[channel] > 0
    return bool(present != 1 and sums[0] >= max(rules.min_split, 2 * rules.min_leaf))


@kernel
def _information(part: float, weight: float, total: float, whole: float) -> float:
    if part == 0:
        return 0.0
    mantissa, exponent = math.frexp(part * whole / (weight * total))
    return part * logarithm(mantissa, float(exponent))


@_borrowing
def _gain(left: Array, total: Array, weight: int, rules: Rules) -> float:
    if min(left[0], total[0] - left[0]) < rules.min_leaf:
        return NO_SPLIT
    left_weight = _weight(left, rules)
    if min(left_weight, weight - left_weight) < rules.min_weight:
        return NO_SPLIT
    lw, rw, whole = float(left_weight), float(weight - left_weight), float(weight)
    if rules.logarithmic and not rules.classes and min(left[2], total[2] - left[2]) <= 0:
        return NO_SPLIT
    gain = 0.0
    for channel in range(1 if rules.classes else 2, len(total)):
        own, other = float(left[channel]), float(total[channel] - left[channel])
        if rules.logarithmic:
            both = float(total[channel])
            gain += _information(own, lw, both, whole) + _information(other, rw, both, whole)
        else:
            gain += imbalance(own, lw, other, rw)
    return max(gain, 0.0) if rules.logarithmic else gain / (lw * rw * whole)


@_borrowing
def _sort_categories(cells: Array, order: Array, total: Array, rules: Rules, ratios: Array) -> None:
    """By their mean target, or by their share of the node's heaviest class."""
    channel = 1 if rules.classes else 2
    for other in range(2, 1 + rules.classes):
        channel = other if total[other] > total[channel] else channel
    for rank in range(len(order)):  # an insertion sort: stable, and quick for these sizes
        code, at = order[rank], rank
        ratio = cells[code, channel] / _weight(cells[code], rules)
        while at and ratios[at - 1] > ratio:
            ratios[at], order[at] = ratios[at - 1], order[at - 1]
            at -= 1
        ratios[at], order[at] = ratio, code


@_borrowing
def _write_mask(order: Array, cut: int, last: int, heavier_left: bool, mask: Array) -> None:
    """Categories that the node has not seen go with the missing ones, or else the heavier side."""
    absent_left = heavier_left
    for rank in range(len(order)):
        absent_left = rank <= cut if order[rank] == last else absent_left
    for word in range(MASK_WORDS):
        mask[word] = -1 if absent_left else 0
    for rank in range(len(order)):
        if (rank <= cut) != absent_left:
            mask[order[rank] >> 6] ^= 1 << (order[rank] & 63)


@_borrowing
def _list_present(cells: Array, order: Array) -> int:
    present = 0
    for code in range(len(cells)):
        order[present] = code
        present += cells[code, 0] != 0
    return present


@_borrowing
def _tally(
    rows: Rows, listed: Array, feature: int, classes: int, cells: Array, order: Array
) -> int:
    """Fills `cells`, lists the codes that are present in `order`, and counts those."""
    present, few = 0, len(listed) <= _FEW_ROWS
    for index in range(len(listed)):
        row = np.uint64(listed[index])
        code = rows.codes[row, np.uint64(feature)]
        if few and not cells[code, 0]:
            at = present
            while at and order[at - 1] > code:
                order[at], at = order[at - 1], at - 1
            order[at], present = code, present + 1
        add_row(cells, code, rows.terms[row, 0], rows.terms[row, 1], classes)
    return present if few else _list_present(cells, order)


@_borrowing
def _targets_differ(terms: Array, listed: Array, sums: Array) -> bool:
    for index in range(len(listed)):
        weight, value = float(terms[listed[index], 0]), float(terms[listed[index], 1])
        if deviation(value, weight, sums[2] / sums[1]) > 1:
            return True
    return False


@_borrowing
def _scan(
    cells: Array,
    order: Array,
    feature: int,
    features: Array,
    node: Array,
    best: float,
    rules: Rules,
    work: Array,
) -> float:
    """Returns the larger of `best` and this feature's gain, and clears `cells`.

    A larger gain's rule goes to `node`, and its left side's sums to work[0].
    """
    last, kind, channels = features[feature, 1] - 1, features[feature, 2], cells.shape[1]
    total, left, present = node[SUMS : SUMS + channels], work[1], len(order)
    weight = _weight(total, rules)
    if kind == CATEGORICAL:
        _sort_categories(cells, order, total, rules, work[3].view(np.float64))
    has_missing = kind == NUMERIC_WITH_MISSING and order[-1] == last
    cut = missing_left = -1
    for side in range(1 + has_missing):
        for channel in range(channels):
            left[channel] = side * cells[last, channel]
        for rank in range(present - 1 - side):
            for channel in range(channels):
                left[channel] += cells[order[rank], channel]
            gain = _gain(left, total, weight, rules)
            if gain > best:
                best, cut, missing_left = gain, rank, side
                for channel in range(channels):
                    work[0, channel] = left[channel]
    if cut >= 0:
        heavier_left = 2 * _weight(work[0], rules) > weight
        limit = (order[cut] + order[cut + 1] - 1) >> 1  # midway across the empty bins
        if kind == CATEGORICAL:
            limit = MASKED
            _write_mask(order, cut, last, heavier_left, node[len(node) - MASK_WORDS :])
        elif kind == NUMERIC_WITH_MISSING:
            limit = last - 1 if order[cut + 1] == last else limit
            missing_left = missing_left if has_missing else int(heavier_left)
        node[RULE] = feature << 16 | missing_left * last << 8 | limit
    for rank in range(present):
        for channel in range(channels):
            cells[order[rank], channel] = 0
    return best


@_borrowing
def _add_children(nodes: Array, at: Any, child: Any, left: Array, channels: int) -> None:
    nodes[at, RULE] |= (child - at) << 32
    for word in range(nodes.shape[1]):
        nodes[child, word] = nodes[child + 1, word] = 0
    for channel in range(channels):
        nodes[child, SUMS + channel] = left[channel]
        nodes[child + 1, SUMS + channel] = nodes[at, SUMS + channel] - left[channel]


@kernel
def _search(
    start: int, stop: int, cells: Array, keys: Array, first: int, features: Array, rest: Any
) -> None:
    rules, found = rest
    _, tried, bins, channels = cells.shape
    work = np.empty((4, max(257, channels)), np.int64)
    for at in range(start, stop):
        node, best = found[at, 0], NO_SPLIT
        for code in range(bins):
            for channel in range(channels):
                node[SUMS + channel] += cells[at, 0, code, channel]
        if not _is_open(node[SUMS:], rules):
            continue
        for slot in range(min(tried, len(features) - first)):
            if first and best >= 0:
                break
            feature = feature_at(keys[at], first + slot, len(features))
            order = work[2, : _list_present(cells[at, slot], work[2])]
            best = _scan(cells[at, slot], order, feature, features, node, best, rules, work)
        node[GAIN] = np.float64(best).view(np.int64)
        if best >= 0:
            _add_children(found[at], np.int64(0), np.int64(1), work[0], channels)


def search(cells: Array, keys: Array, first: int, features: Array, rules: Rules) -> Array:
    """int64[nodes, 3, node words]: each tallied node and, if it splits, its children.

    Of a node's first `tried` features the best wins, and of later ones the first that can split.
    Ties go to the earlier feature, then to missing values on the right, then to the lower bin.
    """
    found = np.zeros((len(cells), 3, rules.node_words), np.int64)
    spread(_search, len(cells), 5 * cells[0].size, cells, keys, first, features, (rules, found))
    return found


@kernel
def _finish(rows: Rows, subtrees: Array, features: Array, rules: Rules, nodes: Array) -> int:
    codes, channels, size = rows.codes, 1 + (rules.classes or 2), len(subtrees)
    cells = np.zeros((rules.bins, channels), np.int64)
    work = np.empty((4, max(257, channels)), np.int64)
    for root in range(len(subtrees)):
        first, count, key, depth, floor, _ = subtrees[root]
        listed = np.arange(first, first + count)
        stack: list[Any] = [(root, np.int64(0), count, key, depth)]
        while stack:
            at, start, stop, key, depth = stack.pop()
            node, best = nodes[at], NO_SPLIT
            if depth >= rules.max_depth or not _is_open(node[SUMS:], rules):
                continue
            if not (rules.classes or _targets_differ(rows.terms, listed[start:stop], node[SUMS:])):
                continue
            for position in range(len(features)):
                if position >= rules.tried and best >= 0:
                    break
                feature = feature_at(key, position, len(features))
                seen = _tally(rows, listed[start:stop], feature, rules.classes, cells, work[2])
                best = _scan(cells, work[2, :seen], feature, features, node, best, rules, work)
            if best < np.int64(floor).view(np.float64):
                node[RULE] = 0
                continue
            node[GAIN], middle = np.float64(best).view(np.int64), start
            for index in range(start, stop):
                moving = listed[index]
                listed[index], listed[middle] = listed[middle], moving
                middle += goes_left(node, codes[moving, node[RULE] >> 16])
            _add_children(nodes, at, size, work[0], channels)
            stack.append((size, start, middle, stream(key, np.int64(0)), depth + 1))
            stack.append((size + 1, middle, stop, stream(key, np.int64(1)), depth + 1))
            size += 2
    return size


def finish(
    rows: Rows, subtrees: np.ndarray, roots: np.ndarray, features: Array, rules: Rules, spare: int
) -> tuple[Array, np.ndarray]:
    """Grows subtrees to the end. Returns their nodes, and where the roots lie among them.

    `subtrees` is a host array, int64[roots, 6]: the first row, the count, the key, the depth, the
    bits of the least gain, and the most nodes there can be. Histograms may take `spare` bytes.
    """

    def grow(own: slice) -> Array:
        nodes = np.empty((subtrees[own, 5].sum(), rules.node_words), np.int64)
        nodes[: len(roots[own])] = roots[own]
        return nodes[: _finish(rows, np.ascontiguousarray(subtrees[own]), features, rules, nodes)]

    threads = len(share_out(len(roots), 100 * rules.tried * subtrees[:, 1].mean()))
    parts = run_each(grow, [(slice(thread, None, threads),) for thread in range(threads)])
    starts, turns = np.cumsum([0, *map(len, parts)]), np.arange(len(roots))
    return np.concatenate(parts), starts[turns % threads] + turns // threads
