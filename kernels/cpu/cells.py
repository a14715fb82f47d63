"""Counts a table's values in fine cells, from which bin edges are chosen."""

from collections.abc import Sequence

import numpy as np

from tallywood.kernels.cpu.keys import TILE, key_of, slice_columns
from tallywood.kernels.cpu.threads import kernel, spread
from tallywood.kernels.records import LARGEST_KEY, MISSING, Array, Regions

_NO_GRIDS = np.empty((0, 3), np.int64)


def _blank_cells(size: int, units: Array | None) -> tuple[Array, Array]:
    cells = np.zeros((size, 4), np.int64)
    cells[:, 0], cells[:, 1] = LARGEST_KEY, MISSING
    return cells, np.empty(0, np.int64) if units is None else units


@kernel
def _visit(
    values: Array, first_feature: int, regions: Regions, grids: Array, units: Array, cells: Array
) -> None:
    bounds = regions.bounds
    for tile in range(0, len(values), 8 * TILE):
        for column in range(values.shape[1]):
            feature = first_feature + column
            first, stop = regions.starts[feature], regions.starts[feature + 1]
            if first == stop:
                continue
            whole = regions.whole[feature]
            for row in range(tile, min(tile + 8 * TILE, len(values))):
                key = key_of(values[row, column], whole)
                region, size = first, stop - first
                while size > 1:
                    half = size >> 1
                    region += half * (bounds[np.uint64(region + half), 0] <= key)
                    size -= half
                at = np.uint64(region)
                if bounds[at, 0] <= key <= bounds[at, 1]:
                    if len(grids):
                        at = np.uint64((key >> grids[at, 0]) - grids[at, 1] + grids[at, 2])
                        cells[at, 2] += units[row] if len(units) else 1
                        cells[at, 0] = min(cells[at, 0], key)
                        cells[at, 1] = max(cells[at, 1], key)
                    elif key < cells[at, 0] or key > cells[at, 1]:
                        cells[at, 0] = min(cells[at, 0], key)
                        cells[at, 1] = max(cells[at, 1], key)


def count_cells(
    groups: Sequence[Array], regions: Regions, grids: Array, units: Array | None, size: int
) -> Array:
    """int64[size, 4]: each cell's lowest key, highest key and weight.

    A region's grid is (shift, base, offset): a key falls in cell (key >> shift) - base + offset.
    `units` are the rows' integer weights. `regions` and `grids` are host arrays.
    """
    cells, weights = _blank_cells(size, units)

    def visit(start: int, stop: int) -> None:
        for values, feature in slice_columns(groups, start, stop):
            _visit(values, feature, regions, grids, weights, cells)

    spread(visit, len(regions.whole), 4 * len(groups[0]))
    return cells


def key_ranges(groups: Sequence[Array], regions: Regions) -> Array:
    """int64[regions, 2]: the lowest and highest key in each; the wrong way round if it has none."""
    return count_cells(groups, regions, _NO_GRIDS, None, len(regions.bounds))[:, :2]


@kernel
def _visit_entries(
    start: int,
    stop: int,
    entries: tuple[Array, Array, Array],
    first: int,
    regions: Regions,
    grids: Array,
    cells: Array,
) -> None:
    """Sorts the entries of some features by feature, so that one's cells stay in cache."""
    places, values, units = entries
    lowest, count = first + start, np.uint64(stop - start)
    ends = np.zeros(stop - start + 1, np.int64)
    for place in places:
        if np.uint64(place - lowest) < count:
            ends[place - lowest + 1] += 1
    ends = np.cumsum(ends)
    cursors = ends.copy()
    column = np.empty((ends[-1], 1), values.dtype)
    weights = np.empty(ends[-1] if len(units) else 0, np.int64)
    for at in range(len(places)):
        own = np.uint64(places[at] - lowest)
        if own < count:
            column[cursors[own], 0] = values[at]
            if len(units):
                weights[cursors[own]] = units[at]
            cursors[own] += 1
    for feature in range(start, stop):
        span = slice(ends[feature - start], ends[feature - start + 1])
        _visit(column[span], feature, regions, grids, weights[span], cells)


def count_entries(
    entries: tuple[Array, Array, Array | None],
    first: int,
    regions: Regions,
    grids: Array | None,
    size: int,
) -> Array:
    """As `count_cells`, for a sparse matrix's (columns, values, units) from column `first` on.

    Without grids, a cell is a whole region, and only its keys are found.
    """
    places, values, units = entries
    cells, weights = _blank_cells(size, units)
    layout = first, regions, _NO_GRIDS if grids is None else grids, cells
    features = len(regions.whole)
    spread(_visit_entries, features, len(places) / features, (places, values, weights), *layout)
    return cells
