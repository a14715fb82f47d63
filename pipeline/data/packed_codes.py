"""Pages with four bits a code, for boosting on features of up to 16 bins."""

import numpy as np

from tallywood.device import Device
from tallywood.kernels.records import Array, PackedCodes, Trees, row_bytes

PACKED_BINS = 16
_UNPACKED_BYTES = 2**22


def packed_width(features: int) -> int:
    return (features + 1) // 2


def pack(codes: Array, features: int, device: Device) -> Array:
    width = packed_width(features)
    pairs = device.xp.zeros((len(codes), row_bytes(width)), np.uint8)
    pairs[:, :width] = codes[:, 0 : 2 * width : 2] | codes[:, 1 : 2 * width : 2] << np.uint8(4)
    return pairs


def unpack(pairs: Array, device: Device) -> Array:
    halves = pairs & np.uint8(15), pairs >> np.uint8(4)
    return device.xp.stack(halves, axis=2).reshape(len(pairs), -1)


def predict_packed(codes: PackedCodes, trees: Trees, margins: Array, device: Device) -> None:
    """The `predict` primitive, on a few rows at a time."""
    step = max(1, _UNPACKED_BYTES // (2 * codes.pairs.shape[1]))
    for start in range(0, len(codes.pairs), step):
        span = slice(start, start + step)
        part = device.xp.ascontiguousarray(margins[:, span])
        device.kernels.predict(unpack(codes.pairs[span], device), trees, part)
        margins[:, span] = part
