from collections.abc import Sequence

import cupy as cp

from tallywood.kernels.cuda.launch import ceil_div, describe_columns, kernel, sweep
from tallywood.kernels.records import LARGEST_KEY, MISSING, Array, Regions


def count_cells(
    groups: Sequence[Array], regions: Regions, grids: Array | None, units: Array | None, size: int
) -> Array:
    cells = cp.zeros((size, 4), cp.int64)
    cells[:, 0], cells[:, 1] = LARGEST_KEY, MISSING
    rows, columns = len(groups[0]), describe_columns(groups)
    layout = [None if array is None else cp.asarray(array) for array in (*regions, grids)]
    function = kernel("cells", "count_cells")
    sweep(function, ceil_div(rows, 256), 256, columns, len(columns), rows, *layout, units, cells)
    return cells


def key_ranges(groups: Sequence[Array], regions: Regions) -> Array:
    return count_cells(groups, regions, None, None, len(regions.bounds))[:, :2]
