import cupy as cp
import numpy as np

from tallywood.kernels.cuda.launch import C_TYPES, ceil_div, kernel, launch, resident_blocks
from tallywood.kernels.linear_records import MARGINS, LinearRows, LinearTerms
from tallywood.kernels.records import Array

_MAX_THREADS = 512


def linear_pass(task: int, rows: LinearRows, terms: LinearTerms, out: Array, room: int) -> None:
    outputs, width = len(out), terms.coefficients.shape[1] - 1
    dense = 0 if rows.numbers is None else rows.numbers.shape[1]
    columns = 4 if dense > 64 else 2 if dense else 0
    tile = 16 if columns == 2 else 8
    threads = min(32 * max(ceil_div(dense, 128), 1), _MAX_THREADS)
    simple = outputs == 1 and dense <= 4 * threads
    floats = next((a.dtype.char for a in (rows.numbers, rows.values) if a is not None), "d")
    function = kernel(
        "linear",
        "linear_pass",
        slopes=terms.slopes,
        value=terms.value,
        NUMBER=C_TYPES[floats],
        COLUMNS=columns,
        SIMPLE=int(simple),
    )
    blocks, scratch = min(ceil_div(rows.rows, tile), resident_blocks(function, threads)), None
    if not simple:
        scores = threads * ceil_div(outputs, 32 // tile)
        blocks = min(blocks, max(room // (16 * scores), 1))
        scratch = cp.empty(blocks * scores)
    # Blocks that add to one place wait for each other, so they get copies of the sums. Only
    # categories, sparse rows and several outputs add there for every row.
    busy = task < MARGINS and not (simple and rows.places is None)
    copies = max(min(blocks, room // (2 * out.nbytes)), 1) if busy else 1
    sums = out if copies == 1 else cp.zeros((copies, *out.shape))
    each = 0 if rows.places is None else rows.places.size // rows.rows
    sizes = map(np.int32, (dense, each, outputs, width, copies))
    launch(function, blocks, threads, np.int32(task), *rows, *terms[2:], *sizes, scratch, sums)
    if copies > 1:
        out += sums.sum(axis=0)
