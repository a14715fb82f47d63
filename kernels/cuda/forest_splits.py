import cupy as cp
import numpy as np

from tallywood.kernels.cuda.forest_rows import THREADS, forest_kernel, rules_struct, shared_room
from tallywood.kernels.cuda.launch import ceil_div, launch, resident_blocks
from tallywood.kernels.forest_records import Rows, Rules
from tallywood.kernels.records import Array

_SUMS_BYTES = 32 * 1024  # of shared memory, for the warps' left sums


def _warps(rules: Rules, most: int) -> int:
    """As few as take a node's features in the fewest turns."""
    most = max(1, min(most, THREADS // 32, _SUMS_BYTES // (8 * rules.channels)))
    return ceil_div(rules.tried, ceil_div(rules.tried, most))


def search(cells: Array, keys: Array, first: int, features: Array, rules: Rules) -> Array:
    found, warps = cp.zeros((len(cells), 3, rules.node_words), np.int64), _warps(rules, THREADS)
    arguments = cells, keys, first, features, rules_struct(rules, len(features)), found
    shared = 8 * warps * rules.channels
    launch(forest_kernel("search", rules), len(cells), 32 * warps, *arguments, shared=shared)
    return found


def finish(
    rows: Rows, subtrees: np.ndarray, roots: np.ndarray, features: Array, rules: Rules, spare: int
) -> tuple[Array, np.ndarray]:
    nodes = cp.empty((int(subtrees[:, 5].sum()), rules.node_words), np.int64)
    nodes[: len(roots)].set(roots)
    counters = cp.asarray(np.array([0, len(roots)], np.int32))
    function, room = forest_kernel("finish", rules), shared_room(rules)
    warps, size = _warps(rules, room or THREADS), rules.bins * rules.channels
    shared = 8 * warps * (rules.channels + (size if room else 0))
    blocks = min(len(roots), resident_blocks(function, 32 * warps, shared))
    blocks = blocks if room else max(1, min(blocks, spare // (8 * warps * size)))
    cells = None if room else cp.empty((blocks, warps, size), np.int64)
    launch(
        function,
        blocks,
        32 * warps,
        *(rows.codes, rows.codes.shape[1], rows.terms, cp.asarray(subtrees), len(roots), features),
        *(rules_struct(rules, len(features)), nodes, counters, cells),
        shared=shared,
    )
    return nodes[: int(counters[1])], np.arange(len(roots))
