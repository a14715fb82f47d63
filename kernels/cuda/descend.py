"""`route` and `histogram` in one pass, for steps whose histograms fit in shared memory.

It has no twin: the results are those of the two primitives, and a CPU has no such memory.
"""

import numpy as np

from tallywood.kernels.cuda.histogram import slab_shares
from tallywood.kernels.cuda.launch import C_TYPES, attribute, ceil_div, kernel, launch
from tallywood.kernels.packing_records import Digits
from tallywood.kernels.records import Array, Step, slab_width

_THREADS = 1024
_BINS = 16, 64, 256  # that a digit has room for
_BIN_BYTES = 2 * 32 * 4
_MOST_PAIRS = 32  # of one block
_MOST_NODES = 511  # from a step's first parent to its last child
_RULE_BYTES = 4096  # of shared memory, at most
_MANY_ROWS = 2**21  # from here on, memory traffic costs more than launches


def _shape(digits: Digits) -> dict[str, int]:
    count = len(digits.features)
    width = (16 if count <= 16 else 32) if digits.nibbles else slab_width(count)
    bins = next(bins for bins in _BINS if bins >= digits.bins)
    return {"BINS": bins, "WIDTH": width, "UNROLL": 4 if digits.nibbles and width == 16 else 2}


def _groups(shape: dict[str, int], pairs: int) -> int:
    """Among how many blocks the pairs must be shared out. Each of them reads all rows."""
    queues = 8 * _THREADS * (shape["UNROLL"] + 1)
    room = attribute("MaxSharedMemoryPerBlockOptin") - queues - _RULE_BYTES
    held = min(room // (shape["BINS"] * _BIN_BYTES), _MOST_PAIRS)
    return ceil_div(pairs, held) if held > 0 else 0


def pays(rows: int, step: Step, digits: Digits) -> bool:
    """Whether `descend` can take the step, and beats lists on a page of that many rows."""
    shape, pairs = _shape(digits), len(step.pairs)
    slabs, groups = ceil_div(len(digits.features), shape["WIDTH"]), _groups(shape, pairs)
    if not 0 < groups <= 2 or step.first_child + 2 * pairs - step.first_parent > _MOST_NODES:
        return False
    if digits.nibbles:  # twice the additions of joint bytes, but two more launches are spared
        return slabs == 1 or rows * slabs <= 2 * _MANY_ROWS
    return slabs == 1 and groups * shape["WIDTH"] <= 32 and rows >= _MANY_ROWS


def descend(
    codes: Array,
    columns: Array,
    digits: Digits,
    low: Array,
    high: Array,
    nodes: Array,
    step: Step,
    at: Array,
    spans: Array,
    counters: Array,
    constant: bool,
) -> None:
    """Rows are split on `columns`, and their `codes` are tallied. `nodes` are not translated."""
    rows, pairs, shape, out = len(at), len(step.pairs), _shape(digits), digits.out
    slabs, groups = ceil_div(len(digits.features), shape["WIDTH"]), _groups(shape, pairs)
    variant = {"NIBBLES": int(digits.nibbles), "CONSTANT": int(constant), **shape}
    limits = {"THREADS": _THREADS, "MOST_PAIRS": _MOST_PAIRS, "MOST_NODES": _MOST_NODES}
    shares = slab_shares(slabs * groups, attribute("MultiProcessorCount"))
    if digits.nibbles and 4 * pairs > codes.shape[1]:
        columns = codes.T  # these are read anyway, and so many columns would add as much again
    sizes = pairs, step.first_parent, step.first_child, groups
    launch(
        kernel("descend", "descend", ID=C_TYPES[at.dtype.char], **variant, **limits),
        (slabs * groups, min(shares, ceil_div(rows, _THREADS * shape["UNROLL"]))),
        _THREADS,
        *(codes, np.uint32(codes.shape[1]), columns, *map(np.uint32, columns.strides)),
        *(np.int32(rows), digits.fields, digits.features, len(digits.features), low, high),
        *(nodes, step.pairs, *map(np.int32, sizes), at, spans, counters, out, out.shape[1]),
        shared=ceil_div(pairs, groups) * shape["BINS"] * _BIN_BYTES,
    )
