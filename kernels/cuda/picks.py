"""It has no twin: a CPU reads a tree's sampled features where they lie."""

from tallywood.kernels.cuda.launch import ceil_div, kernel, launch
from tallywood.kernels.records import Array

_THREADS = 256


def pick_codes(columns: Array, tallied: Array, out: Array) -> None:
    """out[row, k] becomes the row's code in the column that tallied[k] names. Columns are dense."""
    rows, width = len(out), min(out.shape[1], 16)
    row_chunks = out.shape[1] // width
    chunks = min(1 << (row_chunks - 1).bit_length(), 8)
    blocks = ceil_div(row_chunks, chunks) * ceil_div(rows, 4 * _THREADS // chunks)
    function = kernel("picks", "pick_codes", WIDTH=width, CHUNKS=chunks)
    launch(function, blocks, _THREADS, columns, rows, tallied, len(tallied), out, row_chunks)
