"""Counts of a table's values that merge exactly, whatever the partitioning.

Each region of a feature's keys is cut into aligned cells of 2^shift keys, with the least shift
that covers the keys seen in a fixed number of cells. More rows can only raise the shift, and cells
then join whole, so the result is a function of the rows alone.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tallywood.data.sparse import SparseRows, row_of_entries
from tallywood.device import Device, to_host
from tallywood.kernels.cpu.keys import slice_columns
from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import Array, Regions

CELLS = 2**14  # for one feature in one pass
_FEATURES_AT_ONCE = 64
_SPARSE_CELLS_AT_ONCE = 2**21


class Net(NamedTuple):
    """What one pass counts."""

    regions: Regions
    resolution: np.ndarray  # the most cells in each region


class Sketch(NamedTuple):
    starts: np.ndarray  # int64[regions + 1], into cells
    cells: np.ndarray  # int64[occupied cells, 3]: lowest key, highest key, weight


def make_net(bounds: Sequence[np.ndarray], whole: np.ndarray) -> Net:
    """`bounds` has each feature's regions. Its cells are shared among those wider than one key."""
    counts = [len(regions) for regions in bounds]
    wide = [max(1, int((regions[:, 0] < regions[:, 1]).sum())) for regions in bounds]
    regions = Regions(whole, np.cumsum([0, *counts]), np.concatenate(bounds).astype(np.int64))
    return Net(regions, np.repeat(CELLS // np.array(wide), counts))


@kernel
def _shift(low: int, high: int, resolution: int) -> int:
    shift = 0
    while np.uint64((high >> shift) - (low >> shift)) >= np.uint64(resolution):
        shift += 1
    return shift


@kernel
def _grids(ranges: Array, resolution: Array) -> tuple[Array, Array]:
    grids, starts = np.zeros((len(ranges), 3), np.int64), np.zeros(len(ranges) + 1, np.int64)
    for region in range(len(ranges)):
        low, high, size = ranges[region, 0], ranges[region, 1], 0
        if low <= high:
            shift = _shift(low, high, resolution[region])
            grids[region, 0], grids[region, 1], grids[region, 2] = (
                shift,
                low >> shift,
                starts[region],
            )
            size = (high >> shift) - (low >> shift) + 1
        starts[region + 1] = starts[region] + size
    return grids, starts


def _some_regions(net: Net, first: int, stop: int) -> tuple[Regions, slice]:
    """Those of a range of features, and where they lie among all."""
    whole, starts, bounds = net.regions
    span = slice(starts[first], starts[stop])
    return Regions(whole[first:stop], starts[first : stop + 1] - span.start, bounds[span]), span


def _occupied(cells: Array, starts: np.ndarray, device: Device) -> Sketch:
    occupied = device.xp.flatnonzero(cells[:, 2])
    kept = np.searchsorted(to_host(occupied), starts)
    return Sketch(kept, to_host(cells[:, :3][occupied]))


def _side_by_side(parts: Sequence[Sketch]) -> Sketch:
    counts = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
    cells = np.concatenate([np.empty((0, 3), np.int64), *(part.cells for part in parts)])
    return Sketch(np.cumsum(counts), cells)


def sketch_block(groups: Sequence[Array], units: Array | None, net: Net, device: Device) -> Sketch:
    features, parts = len(net.regions.whole), []
    for first in range(0, features, _FEATURES_AT_ONCE):
        stop = min(first + _FEATURES_AT_ONCE, features)
        regions, span = _some_regions(net, first, stop)
        if span.start == span.stop:
            continue
        columns = [values for values, _ in slice_columns(groups, first, stop)]
        ranges = np.ascontiguousarray(to_host(device.kernels.key_ranges(columns, regions)))
        grids, starts = _grids(ranges, net.resolution[span])
        cells = device.kernels.count_cells(columns, regions, grids, units, int(starts[-1]))
        parts.append(_occupied(cells, starts, device))
    return _side_by_side(parts)


def sketch_sparse(
    rows: SparseRows, units: Array | None, absent: int, net: Net, device: Device
) -> Sketch:
    """The sketch of the dense table, in which absent entries have the key `absent`.

    That key is either a region of its own, in a net that covers all keys, or in no region.
    """
    xp, count = device.xp, device.primitives("cells").count_entries
    total = len(rows.starts) - 1 if units is None else int(units.sum())
    own_units = None if units is None else units[row_of_entries(rows.starts, device)]
    entries, (_, region_starts, bounds) = (rows.places, rows.values, own_units), net.regions
    ranges = to_host(count(entries, 0, net.regions, None, len(bounds)))[:, :2].copy()
    holds_absent = (bounds == absent).all(axis=1)
    ranges[holds_absent] = absent
    batches = _grids(ranges, net.resolution)[1][region_starts[:-1]] // _SPARSE_CELLS_AT_ONCE
    parts = []
    for first, stop in pairwise(
        [0, *(np.flatnonzero(np.diff(batches)) + 1).tolist(), len(batches)]
    ):
        regions, span = _some_regions(net, first, stop)
        grids, starts = _grids(ranges[span], net.resolution[span])
        if not starts[-1]:
            parts.append(Sketch(starts, np.empty((0, 3), np.int64)))
            continue
        cells = count(entries, first, regions, grids, int(starts[-1]))
        if holds_absent.any():
            ends = device.upload(starts[regions.starts[1:]] - 1)
            running = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(cells[:, 2])[ends]])
            at = device.upload(starts[:-1][holds_absent[span]])
            cells[at, :2] = absent
            cells[at, 2] += total - xp.diff(running)
        parts.append(_occupied(cells, starts, device))
    return _side_by_side(parts)


@kernel
def _merge(first: Sketch, second: Sketch, resolution: Array) -> tuple[Array, Array]:
    starts = np.zeros_like(first.starts)
    cells = np.empty((len(first.cells) + len(second.cells), 3), np.int64)
    size = 0
    for region in range(len(resolution)):
        ours = first.cells[first.starts[region] : first.starts[region + 1]]
        theirs = second.cells[second.starts[region] : second.starts[region + 1]]
        shift = 0
        if len(ours) and len(theirs):
            low, high = min(ours[0, 0], theirs[0, 0]), max(ours[-1, 1], theirs[-1, 1])
            shift = _shift(low, high, resolution[region])
        i = j = 0
        while i < len(ours) or j < len(theirs):
            if j == len(theirs) or (i < len(ours) and ours[i, 0] <= theirs[j, 0]):
                low, high, weight = ours[i, 0], ours[i, 1], ours[i, 2]
                i += 1
            else:
                low, high, weight = theirs[j, 0], theirs[j, 1], theirs[j, 2]
                j += 1
            if size > starts[region] and cells[size - 1, 0] >> shift == low >> shift:
                cells[size - 1, 1] = max(cells[size - 1, 1], high)
                cells[size - 1, 2] += weight
            else:
                cells[size, 0], cells[size, 1], cells[size, 2] = low, high, weight
                size += 1
        starts[region + 1] = size
    return starts, cells[:size]


def merge_sketches(first: Sketch | None, second: Sketch | None, net: Net) -> Sketch | None:
    if first is None or second is None:
        return first or second
    return Sketch(*_merge(first, second, net.resolution))


def feature_cells(sketch: Sketch, net: Net) -> list[np.ndarray]:
    return np.split(sketch.cells, sketch.starts[net.regions.starts[1:-1]])
