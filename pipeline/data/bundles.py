"""Joins tiny partitions, so that thousands of them are read for the price of a few."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tallywood.data.blocks import Block, Partition, Reading, file_frames, read_blocks
from tallywood.data.columns import is_array
from tallywood.data.cudf_pieces import CudfPiece, is_cudf_frame
from tallywood.data.fingerprint import Fingerprint, fingerprints
from tallywood.data.sparse import is_sparse
from tallywood.device import Device, to_host
from tallywood.io.part import FilePart

FEW_PARTITIONS = 32  # up to this many cost less than copying them would
TINY_CELLS = 2**20
_BUNDLE_CELLS = 2**22
_CELL_BYTES = 16  # at most: a value and its copy in the bundle


class Parcel(NamedTuple):
    """A block, with the fingerprint of each partition's rows in it, in their order."""

    block: Block
    prints: dict[int, Fingerprint]
    hashed: bool = False  # or else the fingerprints only count rows

    def verified(self, device: Device) -> "Parcel":
        if self.hashed:
            return self
        prints = fingerprints(self.block, [own.rows for own in self.prints.values()], device)
        return Parcel(self.block, dict(zip(self.prints, prints, strict=True)), True)


class Bundle(NamedTuple):
    """Partitions by their numbers: any one, or tiny ones of one layout."""

    members: dict[int, Partition]

    def read(self, reading: Reading, device: Device, size: int, verify: bool) -> Iterator[Parcel]:
        """Parcels of about `size` bytes at most."""
        partition, *others = partitions = list(self.members.values())
        if others or isinstance(partition.features, CudfPiece):
            partition = Partition(*map(end_to_end, *map(_fields, partitions)))
            size = 2**62  # they were chosen to fit
        for block in read_blocks(partition, reading, device, size):
            ends = np.cumsum([len(part.features) for part in partitions] if others else block.rows)
            if others and block.places is not None:
                ends = to_host(block.places).searchsorted(ends)
            lengths = np.diff(ends, prepend=0).tolist()
            prints = dict(zip(self.members, map(Fingerprint, lengths), strict=True))
            parcel = Parcel(block._replace(places=None), prints)
            yield parcel.verified(device) if verify else parcel
            del block, parcel


def _fields(partition: Partition) -> tuple[Any, ...]:
    return partition.features, *partition.sides


def end_to_end(*parts: Any) -> Any:
    """Runs of rows of any one library as one. None and a column's name stay as they are."""
    first = parts[0]
    if first is None or isinstance(first, str):
        return first
    if is_array(first):
        return np.concatenate(parts)
    if isinstance(first, pa.Table):
        return pa.concat_tables(parts)
    if isinstance(first, CudfPiece):
        return CudfPiece.join(parts)
    from dask.dataframe.dispatch import concat

    return concat(list(parts), ignore_index=True)


def _layout(data: Any) -> object:
    """Equal for data that can be joined with no change of type. None if it cannot be joined."""
    if data is None or isinstance(data, str):
        return (data,)
    if isinstance(data, pa.Table):
        return data.schema.remove_metadata()
    if isinstance(data, CudfPiece):
        return data.layout
    if is_array(data):
        return None if data.dtype.kind == "O" else (type(data), data.dtype, data.shape[1:])
    if not hasattr(data, "iloc"):
        return None
    kinds = data.dtypes.tolist() if data.ndim == 2 else [data.dtype]
    # The type of Python objects is inferred for each partition.
    if isinstance(data, pd.DataFrame | pd.Series) and np.dtypes.ObjectDType in map(type, kinds):
        return None
    names = data.columns.tolist() if data.ndim == 2 else [data.name]
    return type(data), *names, *kinds


class Bundler:
    """Holds tiny partitions back until enough of one layout have come."""

    def __init__(self, reading: Reading, block_bytes: int) -> None:
        self._reading = reading
        cells = min(_BUNDLE_CELLS, block_bytes // _CELL_BYTES)
        self._most_rows = cells // (reading.width + 4)
        self._tiny_rows = min(TINY_CELLS // reading.width, self._most_rows // 2)
        self._waiting: dict[int, Partition] = {}
        self._layout: object = None
        self._rows = 0

    def opened(self, partition: Partition) -> tuple[Partition, object]:
        """The partition, with its layout if it is tiny and sound. A tiny file is read at once."""
        features = partition.features
        if isinstance(features, FilePart):
            if not 0 < features.rows <= self._tiny_rows:
                return partition, None
            frames = file_frames(partition, self._reading, features.rows, on_gpu=False)
            partition = replace(partition, features=end_to_end(*frames))
        elif is_sparse(features) or len(features) > self._tiny_rows:
            return partition, None
        held = partition
        if is_cudf_frame(partition.features):
            held = replace(partition, features=CudfPiece(partition.features))
        layouts = tuple(map(_layout, _fields(held)))
        own = [data for data in _fields(partition) if not isinstance(data, str | None)]
        if None in layouts or len(set(map(len, own))) > 1:
            return partition, None
        # Copies, since a view of a few rows would keep all the others alive while it waits.
        copies = (data.copy() if hasattr(data, "copy") else data for data in _fields(held))
        return Partition(*copies), layouts

    def put(self, index: int, partition: Partition, layout: object) -> list[Bundle]:
        """The bundles that are now ready to be read."""
        if layout is None:
            return [Bundle({index: partition})]
        rows = len(partition.features)
        ready = (
            self.drain() if self._rows + rows > self._most_rows or layout != self._layout else []
        )
        self._waiting[index], self._layout, self._rows = partition, layout, self._rows + rows
        return ready

    def drain(self) -> list[Bundle]:
        waiting, self._waiting, self._rows = self._waiting, {}, 0
        return [Bundle(waiting)] if waiting else []
