"""Weights of a text column's labels, merged by value in bounded memory."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tallywood.data.columns import Label, Text
from tallywood.device import Device, to_host
from tallywood.kernels.records import Array, Regions

CAPACITY = 2**14


class Tally(NamedTuple):
    """A Misra-Gries summary: exact up to CAPACITY labels; past that it keeps all frequent ones."""

    weights: dict[Label, int]
    total: int
    exact: bool


def _trimmed(
    labels: Sequence[Label] | pa.Array, weights: np.ndarray, capacity: int
) -> tuple[dict[Label, int], bool]:
    exact = np.count_nonzero(weights) <= capacity
    if not exact:
        weights = weights - np.partition(weights, -capacity - 1)[-capacity - 1]
    kept = np.flatnonzero(weights > 0)
    values = (
        labels.take(kept).to_pylist()
        if isinstance(labels, pa.Array)
        else [labels[at] for at in kept.tolist()]
    )
    merged: Counter[Label] = Counter()
    for label, weight in zip(values, weights[kept].tolist(), strict=True):
        merged[label] += weight
    return dict(merged), bool(exact)


def positions_in(known: Sequence[Label], labels: pa.Array) -> np.ndarray:
    """Each label's place among the known ones, as float32; NaN if it has none."""
    if pa.types.is_large_string(labels.type) and all(isinstance(label, str) for label in known):
        places = pc.index_in(labels, pa.array(known, pa.large_string()))
        return np.asarray(places.cast(pa.float32()).to_numpy(zero_copy_only=False))
    place = {label: at for at, label in enumerate(known)}
    return np.array([place.get(label, np.nan) for label in labels.to_pylist()], np.float32)


def tally_text(
    text: Text,
    units: Array | None,
    only: Sequence[Label] | None,
    device: Device,
    capacity: int = CAPACITY,
) -> Tally:
    """With `only`, counts just those labels, so that the counts stay exact."""
    count = len(text.labels)
    regions = Regions(np.ones(1, bool), np.array([0, 1]), np.array([[0, count - 1]]))
    grids = np.zeros((1, 3), np.int64)
    cells = device.kernels.count_cells([text.codes[:, None]], regions, grids, units, count)
    weights = to_host(cells[:, 2]) * text.labels.is_valid().to_numpy(zero_copy_only=False)
    total = int(weights.sum())
    if only is not None:
        weights = weights * ~np.isnan(positions_in(only, text.labels))
    kept, exact = _trimmed(text.labels, weights, capacity)
    return Tally(kept, total, exact)


def merge_tallies(
    first: Tally | None, second: Tally | None, capacity: int = CAPACITY
) -> Tally | None:
    if first is None or second is None:
        return first or second
    merged = Counter(first.weights) + Counter(second.weights)
    kept, exact = _trimmed(list(merged), np.array(list(merged.values()), np.int64), capacity)
    return Tally(kept, first.total + second.total, exact and first.exact and second.exact)


def in_order(labels: Sequence[Label], name: str) -> list[Label]:
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError(f"{name} holds text in some partitions and numbers in others")
    return sorted(labels)


def choose_categories(tally: Tally, recounted: bool, most: int, name: str) -> tuple[Label, ...]:
    """The heaviest labels, in sorted order. The rest will count as missing."""
    # After a recount, only labels above this share are sure to be there for any partitioning.
    labels = [
        label
        for label in in_order(list(tally.weights), name)
        if not recounted or tally.weights[label] * CAPACITY > tally.total
    ]
    heaviest = sorted(labels, key=lambda label: -tally.weights[label])[:most]
    return tuple(in_order(heaviest, name))
