"""Tells whether two readings of a table gave the same rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tallywood.data.blocks import Block
from tallywood.data.columns import Text, look_up
from tallywood.data.sparse import SparseRows
from tallywood.device import Device
from tallywood.kernels.records import Array


class DataChanged(RuntimeError):
    """A second reading of the table gave other rows than the first."""


class Fingerprint(NamedTuple):
    """Sums of row hashes, which do not depend on where the rows were cut into partitions."""

    rows: int = 0
    content: int = 0  # the same for any order of the rows
    order: int = 0


def _row_hashes(sparse: SparseRows, device: Device) -> Array:
    running = device.xp.zeros(len(sparse.places) + 1, np.uint64)
    if len(sparse.places):
        entries = [sparse.places.astype(np.int64)[:, None], sparse.values[:, None]]
        running[1:] = device.xp.cumsum(device.kernels.hash_rows(entries))
    return device.xp.diff(running[sparse.starts]).view(np.int64)


def _hashable(column: Array | Text | SparseRows, device: Device) -> Array:
    if isinstance(column, SparseRows):
        column = _row_hashes(column, device)
    if isinstance(column, Text):
        labels = column.labels.to_numpy(zero_copy_only=False)
        if labels.dtype == object:
            labels = pd.util.hash_array(labels, categorize=False) >> np.uint64(11)
        column = look_up(column, labels.astype(np.float64), device)
    return column if column.ndim == 2 else column[:, None]


def fingerprint(block: Block, device: Device) -> Fingerprint:
    columns = (*block.groups, block.target, block.weight, block.base_margin, block.query)
    hashes = device.kernels.hash_rows([_hashable(c, device) for c in columns if c is not None])
    content = int(hashes.sum())
    hashes *= device.xp.arange(block.rows, dtype=np.uint64)
    return Fingerprint(block.rows, content, int(hashes.sum()))


def concatenated(parts: Iterable[Fingerprint]) -> Fingerprint:
    rows = content = order = 0
    for part in parts:
        order += part.order + rows * part.content
        rows, content = rows + part.rows, content + part.content
    return Fingerprint(rows, content % 2**64, order % 2**64)
