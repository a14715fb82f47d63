"""Chooses a feature's bin edges from its counted cells."""

import numpy as np

from tallywood.kernels.cpu.threads import kernel
from tallywood.kernels.records import LARGEST_KEY, Array


def keys_to_floats(keys: np.ndarray) -> np.ndarray:
    return np.asarray(keys ^ ((keys >> 63) & LARGEST_KEY)).view(np.float64)


def floats_to_keys(values: np.ndarray) -> np.ndarray:
    return keys_to_floats((values + 0.0).view(np.int64)).view(np.int64)


@kernel
def _fair_share(cells: Array, bins: int) -> float:
    """The weight of a bin, once each cell heavier than that has a bin of its own."""
    share, heavy = np.inf, -1
    while len(cells) > bins:
        count, light = 0, 0
        for cell in range(len(cells)):
            count += cells[cell, 2] > share
            light += 0 if cells[cell, 2] > share else cells[cell, 2]
        if count <= heavy or count >= bins:
            return share
        share, heavy = light / (bins - count), count
    return 0.0


def crowded(cells: np.ndarray, bins: int) -> np.ndarray:
    """Which cells hold several values and deserve more than one bin."""
    return np.asarray((cells[:, 0] < cells[:, 1]) & (cells[:, 2] > _fair_share(cells, bins)))


@kernel
def _cuts(cells: Array, bins: int) -> Array:
    """The cells after which a bin ends."""
    if len(cells) <= bins:
        return np.arange(len(cells) - 1)
    share = _fair_share(cells, bins)
    weights = np.empty(len(cells))
    beside_heavy = np.zeros(len(cells), np.bool_)
    for cell in range(len(cells)):
        weights[cell] = min(float(cells[cell, 2]), share)
        if cell + 1 < len(cells):
            beside_heavy[cell] = max(cells[cell, 2], cells[cell + 1, 2]) > share
    reserved = beside_heavy.sum()
    if reserved >= bins:
        beside_heavy[:], reserved = False, 0
    cuts = np.empty(bins - 1, np.int64)
    made, filled, remaining = 0, 0.0, weights.sum()
    for cell in range(len(cells) - 1):
        filled += weights[cell]
        spare = bins - 1 - made
        due = (
            filled + weights[cell + 1] / 2 >= remaining / (spare + 1)
            or len(cells) - 1 - cell <= spare
        )
        if beside_heavy[cell] or (due and spare > reserved):
            cuts[made] = cell
            made, reserved = made + 1, reserved - beside_heavy[cell]
            filled, remaining = 0.0, remaining - filled
    return cuts[:made]


def choose_edges(cells: np.ndarray, bins: int, whole: bool) -> np.ndarray:
    """At most bins - 1 keys, each midway between the values on its two sides."""
    cuts = _cuts(cells, bins)
    below, above = cells[cuts, 1], cells[cuts + 1, 0]
    if whole:
        return np.asarray((below >> 1) + (above >> 1)).clip(below, above - 1)
    with np.errstate(invalid="ignore"):
        middle = keys_to_floats(below) / 2 + keys_to_floats(above) / 2
    keys = floats_to_keys(middle)
    return np.where((below <= keys) & (keys < above), keys, below)
