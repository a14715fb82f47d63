"""Finds each node's best split from its histogram."""

from typing import Any

import numpy as np

from tallywood.kernels.cpu.threads import kernel, spread
from tallywood.kernels.formulas import leaf_score, leaf_value, score_to_beat, split_score
from tallywood.kernels.records import (
    CATEGORICAL,
    NUMERIC_WITH_MISSING,
    Array,
    Penalties,
    Step,
    node_records,
)


@kernel
def _scan(cells: Array, missing: bool, found: Any, limits: tuple[float, float, float]) -> bool:
    """Records the best prefix of `cells`; says whether the last cell, if missing, joins it."""
    alpha, ridge, least = limits
    g = h = 0
    for cell in range(len(cells)):
        g += cells[cell, 0]
        h += cells[cell, 1]
    extra_g, extra_h = (cells[-1, 0], cells[-1, 1]) if missing else (0, 0)
    best, best_bin, best_side, best_g, best_h = 0.0, -1, 0, 0, 0
    prefix_g = prefix_h = 0
    for cell in range(len(cells) - 1):
        if cells[cell, 1] == 0:
            continue
        prefix_g += cells[cell, 0]
        prefix_h += cells[cell, 1]
        for side in range(2 if extra_h else 1):
            left_g, left_h = prefix_g + side * extra_g, prefix_h + side * extra_h
            left, right = float(left_h), float(h - left_h)
            if left >= least and right >= least:
                score = split_score(float(left_g), left, float(g - left_g), right, alpha, ridge)
                if score > best:
                    best, best_bin, best_side, best_g, best_h = score, cell, side, left_g, left_h
    found.gain, found.bin, found.left_g, found.left_h = best, best_bin, best_g, best_h
    found.g, found.h = g, h
    return best_side == 1


@kernel
def _scan_categories(cells: Array, found: Any, limits: tuple[float, float, float]) -> None:
    ratios = np.empty(len(cells))
    order = np.empty(len(cells), np.int64)
    present = 0
    for code in range(len(cells)):
        if cells[code, 1]:  # an insertion sort: stable, and quick for these sizes
            ratio, at = cells[code, 0] / (cells[code, 1] + limits[1]), present
            while at and ratios[at - 1] > ratio:
                ratios[at], order[at] = ratios[at - 1], order[at - 1]
                at -= 1
            ratios[at], order[at] = ratio, code
            present += 1
    ranked = np.empty((present, 2), np.int64)
    for rank in range(present):
        ranked[rank, 0], ranked[rank, 1] = cells[order[rank], 0], cells[order[rank], 1]
    _scan(ranked, False, found, limits)
    # Categories that the node has not seen go with the missing ones, or else the heavier side.
    absent_left = cells[-1, 1] == 0 and 2 * found.left_h > found.h
    for rank in range(found.bin + 1):
        absent_left |= order[rank] == len(cells) - 1
    for word in range(8):
        found.mask[word] = 0xFFFFFFFF * absent_left
    for rank in range(present):
        if (rank <= found.bin) != absent_left:
            found.mask[order[rank] >> 5] ^= 1 << (order[rank] & 31)


@kernel
def _scan_feature(cells: Array, kind: int, found: Any, limits: tuple[float, float, float]) -> None:
    if kind == CATEGORICAL:
        _scan_categories(cells, found, limits)
        return
    missing_left = _scan(cells, kind == NUMERIC_WITH_MISSING, found, limits)
    for word in range(8):
        found.mask[word] = (1 << min(max(found.bin + 1 - 32 * word, 0), 32)) - 1
    if missing_left:
        found.mask[(len(cells) - 1) >> 5] |= 1 << ((len(cells) - 1) & 31)


@kernel
def _search(
    start: int,
    stop: int,
    tables: tuple[Array, Array, Array, Array, Array, Array],
    is_root: bool,
    keep: bool,
    limits: tuple[float, float, float],
) -> None:
    fresh, pool, features, pairs, nodes, candidates = tables
    larger = np.empty((256, 2), np.int64)
    for item in range(start, stop):
        pair, feature = divmod(item, len(features))
        first, bins, kind = features[feature, 0], features[feature, 1], features[feature, 2]
        built = fresh[pair, first : first + bins]
        built_side = 0
        if not is_root:
            parent = nodes[pairs[pair, 0]]
            if parent.feature < 0:
                continue
            built_side = int(2 * parent.left_h > parent.h)
            whole = pool[pairs[pair, 1], first : first + bins]
            for cell in range(bins):
                larger[cell, 0] = whole[cell, 0] - built[cell, 0]
                larger[cell, 1] = whole[cell, 1] - built[cell, 1]
        for side in range(1 if is_root else 2):
            cells = built if side == built_side else larger[:bins]
            _scan_feature(cells, kind, candidates[2 * pair + side, feature], limits)
            if keep:
                kept = pool[pairs[pair, 1 + side], first : first + bins]
                for cell in range(bins):
                    kept[cell, 0], kept[cell, 1] = cells[cell, 0], cells[cell, 1]
        for cell in range(bins):
            built[cell, 0] = built[cell, 1] = 0


@kernel
def _choose(
    candidates: Array,
    pairs: Array,
    first_child: int,
    nodes: Array,
    scale: Array,
    limits: tuple[float, float, float],
    gamma: float,
    rate: float,
) -> None:
    alpha, ridge, _ = limits
    for child in range(2 * len(pairs) if first_child else 1):
        at = first_child + child
        if first_child:
            parent = nodes[pairs[child >> 1, 0]]
            if parent.feature < 0:
                nodes[at].feature, nodes[at].left = -1, 0
                continue
            parent.left = at - (child & 1)
        best = 0
        for feature in range(1, candidates.shape[1]):
            if candidates[child, feature].gain > candidates[child, best].gain:
                best = feature
        nodes[at] = candidates[child, best]
        node = nodes[at]
        g, h = float(node.g), float(node.h)
        node.feature = best if node.gain > score_to_beat(g, h, alpha, ridge, gamma) else -1
        node.gain = (node.gain - leaf_score(g, h, alpha, ridge)) / scale[0] * scale[1] / scale[0]
        node.left, node.h_unit = 0, 1.0 / scale[1]
        unit = scale[1] / scale[0] * rate
        right_g, right_h = float(node.g - node.left_g), float(node.h - node.left_h)
        node.value = unit * leaf_value(g, h, alpha, ridge)
        node.left_value = unit * leaf_value(float(node.left_g), float(node.left_h), alpha, ridge)
        node.right_value = unit * leaf_value(right_g, right_h, alpha, ridge)


def search_splits(
    fresh: Array,
    pool: Array,
    features: Array,
    step: Step,
    scale: Array,
    penalties: Penalties,
    candidates: Array,
    nodes: Array,
) -> None:
    """Writes the step's children into `nodes`, each with its best split.

    `fresh` holds the smaller children's histograms, and is cleared. Their siblings' come by
    subtraction from the parents' in `pool`. Ties go to the lowest feature, then the lowest bin.
    """
    g_scale, h_scale = scale.tolist()
    least = max(penalties.min_child_weight * h_scale, 1.0)
    limits = penalties.reg_alpha * g_scale, penalties.reg_lambda * h_scale, least
    records, found = node_records(nodes), node_records(candidates)
    tables = fresh, pool, features, step.pairs, records, found
    items, cost = len(step.pairs) * len(features), 4 * fresh.shape[1] / len(features) + 50
    spread(_search, items, cost, tables, step.first_child == 0, step.keep, limits)
    gamma = penalties.gamma * g_scale / h_scale * g_scale
    rate = penalties.learning_rate
    _choose(found, step.pairs, step.first_child, records, scale, limits, gamma, rate)
