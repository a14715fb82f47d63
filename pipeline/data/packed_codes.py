"""Pages in which features with few bins share bytes: which do, and how to read them."""

import numpy as np

from tallywood.data.expansion import predict_expanded
from tallywood.device import Device
from tallywood.kernels.packing_records import Packing
from tallywood.kernels.records import Array, Trees, row_bytes

# Each node takes its joint histograms apart, which must be won back on the rows.
LEAST_ROWS = 2**16
MOST_BYTES = 0.8  # of a plain row's
_NIBBLE_COLUMNS = 1.25  # times the fewest: what a nibble for each feature may take
_UNPACKED_BYTES = 2**22, 2**25  # at once: within a CPU's cache, or enough rows to fill a GPU


def _bit_fields(bins: np.ndarray) -> np.ndarray:
    """The widest features go first, each into the fullest byte that has room."""
    fields = np.empty((len(bins), 3), np.int32)
    by_used_bits: list[list[int]] = [[] for _ in range(9)]
    columns = 0
    for feature in np.argsort(-bins, kind="stable").tolist():
        bits = max(int(bins[feature] - 1).bit_length(), 1)
        used = next((used for used in range(8 - bits, 0, -1) if by_used_bits[used]), 0)
        column = by_used_bits[used].pop() if used else columns
        columns += not used
        by_used_bits[used + bits].append(column)
        fields[feature] = column, used, bits
    return fields


def in_nibbles(fields: np.ndarray) -> bool:
    """Whether each feature has a nibble to itself. They then lie in order."""
    return bool((fields[:, 2] == 4).all())


def _layout(bins: np.ndarray) -> np.ndarray:
    """A GPU can tally nibbles one by one, so narrower features are widened if that costs little."""
    fields = _bit_fields(bins)
    fewest, columns = int(fields[:, 0].max()) + 1, (len(bins) + 1) // 2
    is_cheap = columns <= min(_NIBBLE_COLUMNS * fewest, row_bytes(fewest))
    return _bit_fields(np.full_like(bins, 16)) if is_cheap and bins.max() <= 16 else fields


def joint_table(sizes: np.ndarray) -> np.ndarray:
    """The feature table of columns with that many codes each."""
    table = np.zeros((len(sizes), 4), np.int32)
    table[:, 1] = sizes + sizes % 2
    table[1:, 0] = np.cumsum(table[:-1, 1])
    return table


def choose_packing(bins: np.ndarray, rows: float) -> Packing | None:
    """None where plain bytes do as well."""
    if rows < LEAST_ROWS:
        return None
    fields = _layout(bins)
    column, shift, _ = fields.T
    counts = np.bincount(column)
    if row_bytes(len(counts)) > MOST_BYTES * row_bytes(len(fields)):
        return None
    order, starts = np.lexsort((shift, column)), np.append(0, np.cumsum(counts))
    highest = order[starts[1:] - 1]
    columns = joint_table(bins[highest] << shift[highest])
    return Packing(fields, columns, order.astype(np.int32), starts.astype(np.int32))


def uploaded(packing: Packing, device: Device) -> Packing:
    return Packing(*map(device.upload, packing))


def pack(codes: Array, packing: Packing, device: Device) -> Array:
    packed = device.xp.empty((len(codes), row_bytes(len(packing.columns))), np.uint8)
    device.primitives("packing").pack_codes(codes, packing, packed)
    return packed


def unpack(packed: Array, packing: Packing, device: Device) -> Array:
    codes = device.xp.empty((len(packed), row_bytes(len(packing.fields))), np.uint8)
    device.primitives("packing").unpack_codes(packed, packing, codes)
    return codes


def predict_packed(
    packed: Array, packing: Packing, trees: Trees, margins: Array, device: Device
) -> None:
    """The `predict` primitive, on a few rows at a time."""
    step = max(1, _UNPACKED_BYTES[device.is_gpu] // row_bytes(len(packing.fields)))
    predict_expanded(
        lambda span: unpack(packed[span], packing, device), step, trees, margins, device
    )
