from collections.abc import Sequence

import cupy as cp

from tallywood.kernels.cuda.launch import ceil_div, describe_columns, kernel, sweep
from tallywood.kernels.records import LARGEST_KEY, MISSING, Array, Regions


def _count(
    name: str,
    items: int,
    table: tuple[Array, ...],
    regions: Regions,
    grids: Array | None,
    units: Array | None,
    size: int,
) -> Array:
    cells = cp.zeros((size, 4), cp.int64)
    cells[:, 0], cells[:, 1] = LARGEST_KEY, MISSING
    layout = [None if array is None else cp.asarray(array) for array in (*regions, grids)]
    sweep(kernel("cells", name), ceil_div(items, 256), 256, *table, *layout, units, cells)
    return cells


def count_cells(
    groups: Sequence[Array], regions: Regions, grids: Array | None, units: Array | None, size: int
) -> Array:
    rows, columns = len(groups[0]), describe_columns(groups)
    return _count("count_cells", rows, (columns, len(columns), rows), regions, grids, units, size)


def count_entries(
    entries: tuple[Array, Array, Array | None],
    first: int,
    regions: Regions,
    grids: Array | None,
    size: int,
) -> Array:
    places, values, units = entries
    table = places, describe_columns([values[:, None]]), len(places), first, len(regions.whole)
    return _count("count_entries", len(places), table, regions, grids, units, size)


def key_ranges(groups: Sequence[Array], regions: Regions) -> Array:
    return count_cells(groups, regions, None, None, len(regions.bounds))[:, :2]
