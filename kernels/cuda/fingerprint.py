from collections.abc import Sequence

import cupy as cp

from tallywood.kernels.cuda.launch import ceil_div, describe_columns, kernel, sweep
from tallywood.kernels.records import Array


def hash_rows(groups: Sequence[Array]) -> Array:
    rows, columns = len(groups[0]), describe_columns(groups)
    hashes = cp.empty(rows, cp.uint64)
    function = kernel("fingerprint", "hash_rows")
    sweep(function, ceil_div(rows, 256), 256, columns, len(columns), rows, hashes)
    return hashes
