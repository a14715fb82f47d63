from typing import Any

import cupy as cp
import numpy as np

from tallywood.kernels.cuda.launch import attribute, ceil_div, kernel, launch
from tallywood.kernels.forest_records import FORMULAS, Rows, Rules
from tallywood.kernels.records import Array

THREADS = 256
_TILE = 8 * THREADS
_TALLY_TILE = 8192
_GROUP_BYTES = 48 * 1024
_STATIC_BYTES = 20 * 1024  # the most shared memory that a kernel declares itself
_ANY_RULES = Rules(0, 0, 1, 0, 0, 0, 0, 0)
_RULES = np.dtype([("words", "i8", (7,))])


def shared_room(rules: Rules) -> int:
    """How many features' histograms, each with one more row, fit a block's shared memory."""
    room = min(attribute("MaxSharedMemoryPerBlockOptin"), 112 * 1024) - _STATIC_BYTES
    return room // (8 * (rules.bins + 1) * rules.channels)


def forest_kernel(name: str, rules: Rules) -> Any:
    return kernel(
        "forest",
        name,
        **{formula.__name__: formula for formula in FORMULAS},
        CLASSES=rules.classes,
        LOGARITHMIC=rules.logarithmic,
        MASKS=rules.masks,
        SHARED=int(shared_room(rules) > 0),
    )


def rules_struct(rules: Rules, features: int) -> np.ndarray:
    limits = rules.min_leaf, rules.min_split, rules.max_depth, rules.min_weight
    return np.array([features, rules.bins, rules.tried, *limits], np.int64).view(_RULES)


def _tiled(spans: np.ndarray, tile: int) -> tuple[Array, int]:
    """The spans with their first tiles, and the number of tiles."""
    tiles = -(-spans[:, 1] // tile)
    return cp.asarray(np.column_stack([spans, np.cumsum(tiles) - tiles])), int(tiles.sum())


def draw(numbers: Array, trees: Array, odds: Array, lists: Array) -> Array:
    counts, rows = cp.zeros(len(trees), np.int64), len(numbers)
    grid = ceil_div(rows, _TILE), len(trees)
    arguments = numbers, rows, trees, odds, len(odds), lists, counts
    launch(forest_kernel("draw", _ANY_RULES), grid, THREADS, *arguments)
    return counts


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
    size, slots = 8 * rules.bins * rules.channels, min(rules.tried, features - first)
    most = min(max(_GROUP_BYTES // size, 1), THREADS) if shared_room(rules) else THREADS
    group = ceil_div(slots, ceil_div(slots, most))
    described, tiles = _tiled(spans, _TALLY_TILE)
    launch(
        forest_kernel("tally", rules),
        (tiles, ceil_div(slots, group)),
        2 * THREADS,
        *(rows.codes, rows.codes.shape[1], rows.terms, lists, described, len(spans), _TALLY_TILE),
        *(keys, first, group, rules_struct(rules, features), cells),
        shared=group * size if shared_room(rules) else 0,
    )


def partition(columns: Array, lists: Array, spans: np.ndarray, nodes: Array) -> Array:
    cursors, (described, tiles) = cp.zeros(len(spans), np.int64), _tiled(spans, _TILE)
    launch(
        forest_kernel("partition", _ANY_RULES),
        tiles,
        THREADS,
        *(columns, *columns.strides, lists, lists.size // 2, described, len(spans)),
        *(nodes, nodes.shape[1], cursors),
    )
    return cursors >> 32


def gather(
    rows: Rows, lists: Array, spans: np.ndarray, places: Array, rules: Rules, out: Rows
) -> None:
    source = rows.codes, rows.codes.shape[1] // 8, rows.terms, lists, cp.asarray(spans)
    launch(forest_kernel("gather", rules), len(spans), THREADS, *source, places, *out)
