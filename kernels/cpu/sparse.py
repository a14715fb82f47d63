"""Bins and tallies the stored entries of sparse rows."""

import numpy as np

from tallywood.kernels.cpu.binning import code_of
from tallywood.kernels.cpu.intrinsics import add_pair
from tallywood.kernels.cpu.threads import kernel, run_each, share_out, spread
from tallywood.kernels.records import LOW_BITS, Array, Edges, Lists
from tallywood.kernels.sparse_records import SparseCodes

_NO_ROWS = np.empty(0, np.int32)


@kernel
def _count(start: int, stop: int, starts: Array, places: Array, homes: Array, out: Array) -> None:
    for row in range(start, stop):
        count = 0
        for at in range(starts[row], starts[row + 1]):
            count += homes[places[at]] < 0
        out[row] = count


def count_outside_slab(starts: Array, places: Array, homes: Array, out: Array) -> None:
    """How many entries each CSR row will keep."""
    spread(_count, len(out), len(places) / len(out), starts, places, homes, out)


@kernel
def _bin(
    start: int, stop: int, csr: tuple[Array, Array, Array], edges: Edges, codes: SparseCodes
) -> None:
    starts, places, values = csr
    for row in range(start, stop):
        kept = codes.starts[row]
        for at in range(starts[row], starts[row + 1]):
            feature = np.int64(places[at])
            keys, whole, last = edges.keys[feature], edges.whole[feature], edges.last_code[feature]
            code = code_of(values[at], keys, whole, last)
            if codes.homes[feature] >= 0:
                codes.slab[row, codes.homes[feature]] = code
            else:
                codes.entries[kept] = feature << 8 | code
                kept += 1


def bin_entries(
    starts: Array, places: Array, values: Array, edges: Edges, codes: SparseCodes
) -> None:
    """Writes the CSR rows' values into the slab and the entries of `codes`."""
    rows = len(codes.slab)
    spread(_bin, rows, 20 * len(places) / rows, (starts, places, values), edges, codes)


@kernel
def _tally(
    lowest: int,
    beyond: int,
    codes: SparseCodes,
    first_cells: Array,
    table: tuple[Array, Array, Array, Array],
    out: Array,
) -> None:
    """A thread takes a range of features, since a histogram is too large to have one of each."""
    rows, low, segments, high = table
    starts, entries, terms = codes.starts, codes.entries, np.empty(2, np.int64)
    for pair in range(len(out)):
        sums = out[pair]
        for position in range(segments[pair, 0], segments[pair, 0] + segments[pair, 1]):
            row = np.int64(rows[position]) if len(rows) else np.int64(position)
            g, h = np.int64(low[position, 0]), np.int64(low[position, 1])
            if h < 0:
                g += np.int64(high[row, 0]) << LOW_BITS
                h += (np.int64(high[row, 1]) << LOW_BITS) + (1 << 31)
            terms[0], terms[1] = g, h
            for at in range(starts[row], starts[row + 1]):
                entry = np.int64(entries[np.uint64(at)])
                if entry >> 8 >= beyond:
                    break
                first = first_cells[np.uint64(entry >> 8)]
                if entry >> 8 >= lowest and first >= 0:
                    add_pair(sums, 2 * (first + (entry & 255)), terms, 0)


def note_first_cells(tallied: Array, first_cells: Array) -> None:
    """Copies them from some rows of the feature table."""
    first_cells[tallied[:, 3]] = tallied[:, 0]


def tally_entries(
    codes: SparseCodes, first_cells: Array, low: Array, high: Array, lists: Lists | None, out: Array
) -> None:
    """As `histogram`, for the entries alone. `first_cells` is -1 for a feature to leave out."""
    rows = len(codes.slab)
    if lists is None:
        table = _NO_ROWS, low, np.array([[0, rows, 0, 0]], np.int32), high
    else:
        table = lists.rows, lists.low, lists.segments[: len(out)], high
    entries = int(table[2][:, 1].sum()) * len(codes.entries) / rows
    shares = share_out(len(first_cells), 3 * entries / len(first_cells))
    run_each(_tally, [(*share, codes, first_cells, table, out) for share in shares])


@kernel
def _fill(
    start: int, stop: int, layout: tuple[Array, Array, Array], whole: int, out: Array
) -> None:
    features, first_cells, homes = layout
    for sums in out:
        g = h = 0
        for cell in range(features[whole, 0], features[whole, 0] + features[whole, 1]):
            g, h = g + sums[cell, 0], h + sums[cell, 1]
        for feature in range(start, stop if h else start):
            if homes[feature] < 0 <= first_cells[feature]:
                first, rest_g, rest_h = features[feature, 0], g, h
                for cell in range(first, first + features[feature, 1]):
                    rest_g, rest_h = rest_g - sums[cell, 0], rest_h - sums[cell, 1]
                sums[first + ~homes[feature], 0] += rest_g
                sums[first + ~homes[feature], 1] += rest_h


def tally_absent(features: Array, first_cells: Array, homes: Array, whole: int, out: Array) -> None:
    """Gives each sparse feature's bin of zero what its cells lack of the node's total.

    That total is the sum over `whole`, a feature in the slab.
    """
    spread(
        _fill, len(features), out.size / len(features), (features, first_cells, homes), whole, out
    )
