from typing import Any

import numpy as np

from tallywood.kernels.cuda.launch import C_TYPES, ceil_div, kernel, launch, sweep
from tallywood.kernels.records import Array, Lists, Restrictions

_THREADS = 512
_TILE = 8 * _THREADS


def _kernel(name: str, at: Array | None = None) -> Any:
    return kernel("restrict", name, ID=C_TYPES["B" if at is None else at.dtype.char])


def begin_tree(features: Array, rules: Restrictions) -> None:
    arguments = features, len(features), rules.keys, rules.tallied, len(rules.tallied)
    launch(_kernel("begin_tree"), 1, _THREADS, *arguments, rules.left_out)


def sample_rows(
    numbers: Array, keys: Array, odds: int, low: Array, at: Array, lists: Lists
) -> None:
    arguments = numbers, len(at), keys, odds, low, at, int(np.iinfo(at.dtype).max), *lists
    sweep(_kernel("sample_rows", at), ceil_div(len(at), _TILE), _THREADS, *arguments)


def count_terms(low: Array, segments: Array | None, out: Array) -> None:
    pairs = 1 if segments is None else len(segments)
    grid = min(ceil_div(len(low), _TILE), max(1024 // pairs, 16)), pairs
    launch(_kernel("count_terms"), grid, _THREADS, low, len(low), segments, out)


def renumber(at: Array, count: int, homes: Array | None) -> None:
    sweep(_kernel("renumber", at), ceil_div(len(at), _TILE), _THREADS, at, len(at), count, homes)


def constrain_leaves(nodes: Array, rules: Restrictions, limit: float) -> None:
    arguments = nodes, len(nodes), rules.paths, rules.paths.shape[1], rules.directions
    launch(_kernel("constrain_leaves"), 1, _THREADS, *arguments, limit, rules.bounds)
