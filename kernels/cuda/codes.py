"""Hands a dense or a sparse page to a kernel that declares CODE_PARAMETERS."""

from typing import Any

from tallywood.kernels.records import Array, PackedCodes
from tallywood.kernels.sparse_records import SparseCodes


def code_arguments(columns: Array) -> tuple[dict[str, int], tuple[Any, ...]]:
    """The constants to compile with, and the arguments."""
    if isinstance(columns, SparseCodes):
        return {"SPARSE": 1}, (columns.slab, columns.slab.shape[1], *columns[1:])
    if isinstance(columns, PackedCodes):
        return {"PACKED": 1}, (columns.pairs, *columns.pairs.strides)
    return {}, (columns, *columns.strides)
