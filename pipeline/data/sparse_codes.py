"""Binned sparse rows: how they are made and joined, and how finished trees read them."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tallywood.data.expansion import predict_expanded
from tallywood.data.sparse import SparseRows, row_of_entries
from tallywood.data.store import Arrays, concatenate
from tallywood.device import Device
from tallywood.kernels.records import Array, Edges, Trees, row_bytes
from tallywood.kernels.sparse_records import SparseCodes

# A feature that more rows hold is tallied faster as a dense one, in at most twice the memory.
_SLAB_SHARE = 1 / 8
_EXPANDED_BYTES = 2**22, 2**27  # at once: within a CPU's cache, or enough rows to fill a GPU


def choose_slab(stored: np.ndarray, rows: int) -> np.ndarray:
    """The features to keep dense. There is always one, whose cells give a node's totals."""
    return np.flatnonzero(
        (stored >= _SLAB_SHARE * rows) | (np.arange(len(stored)) == stored.argmax())
    )


def find_homes(zero_codes: np.ndarray, slab: np.ndarray) -> np.ndarray:
    homes = ~zero_codes.astype(np.int32)
    homes[slab] = np.arange(len(slab))
    return homes


def mark_words(entries: int, rows: int) -> int:
    """A byte for each entry, which leaves about one row in twenty to be searched in vain."""
    return -(-entries // (4 * rows))


def bin_rows(
    rows: SparseRows, edges: Edges, zero_codes: np.ndarray, slab: np.ndarray, device: Device
) -> SparseCodes:
    xp, kernels = device.xp, device.primitives("sparse")
    homes, starts = device.upload(find_homes(zero_codes, slab)), xp.zeros_like(rows.starts)
    kernels.count_outside_slab(rows.starts, rows.places, homes, starts[1:])
    starts = xp.cumsum(starts)
    dense = xp.zeros((len(starts) - 1, row_bytes(len(slab))), np.uint8)
    dense[:, : len(slab)] = device.upload(zero_codes[slab])
    codes = SparseCodes(dense, starts, xp.empty(int(starts[-1]), np.uint32), homes)
    kernels.bin_entries(rows.starts, rows.places, rows.values, edges, codes)
    return codes


def _entry_rows(codes: SparseCodes) -> SparseRows:
    """For slicing and joining. An entry holds its own code, so there are no values."""
    return SparseRows(codes.starts, codes.entries, codes.entries[:0])


def page_arrays(codes: SparseCodes) -> Arrays:
    return {"codes": codes.slab, "entries": _entry_rows(codes)}


def join_pieces(pieces: Sequence[Arrays], device: Device) -> Iterator[tuple[str, Array]]:
    joined = SparseRows.joined([piece["entries"] for piece in pieces], device)
    yield from (("starts", joined.starts), ("entries", joined.places))
    del joined
    yield from concatenate([{n: a for n, a in p.items() if n != "entries"} for p in pieces], device)


def expanded(codes: SparseCodes, features: Array, span: slice, device: Device) -> Array:
    """Dense codes of some rows, with a column for each of `features` and padding after them."""
    xp, homes, count = device.xp, codes.homes[features], len(features)
    slab, rows = codes.slab[span], _entry_rows(codes)[span]
    dense = xp.zeros((len(slab), row_bytes(count + 1)), np.uint8)
    dense[:, :count] = (~homes).astype(np.uint8)
    in_slab = xp.flatnonzero(homes >= 0)
    dense[:, in_slab] = slab[:, homes[in_slab]]
    column = xp.full(len(codes.homes), count, np.int32)  # other features land in the padding
    column[features] = xp.arange(count, dtype=np.int32)
    own = row_of_entries(rows.starts, device), column[(rows.places >> 8).view(np.int32)]
    dense[own] = rows.places.astype(np.uint8)
    return dense


def dense_codes(codes: Array | SparseCodes, span: slice, device: Device) -> Array:
    """Some rows' codes of every feature."""
    if not isinstance(codes, SparseCodes):
        return codes[span]
    return expanded(codes, device.xp.arange(len(codes.homes)), span, device)


def predict_codes(codes: Array | SparseCodes, trees: Trees, margins: Array, device: Device) -> None:
    """The `predict` primitive. Sparse rows are expanded a few at a time, to the features in use."""
    if not isinstance(codes, SparseCodes):
        device.kernels.predict(codes, trees, margins)
        return
    xp, rows, nodes = device.xp, len(codes.slab), trees.nodes.copy()
    used, place = xp.unique(nodes[:, 1] >> 16, return_inverse=True)
    nodes[:, 1] = place.astype(np.uint32) << 16 | nodes[:, 1] & 0xFFFF
    size = len(used) + 32 * len(codes.entries) // rows + 8 * len(margins)
    step = max(1, _EXPANDED_BYTES[device.is_gpu] // size)
    expand = partial(expanded, codes, used.astype(np.int64), device=device)
    predict_expanded(expand, step, trees._replace(nodes=nodes), margins, device)
